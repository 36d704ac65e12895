"""AWQ (Lin et al., arXiv 2306.00978): scale up the weight columns that meet large inputs, before quantization.

The candidates are llm-compressor's. Each is scored by its layers' output error, which the Hessian
gives exactly, so no candidate needs a forward pass.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from hf_quant_plugin.formats.grids import global_scale_for
from hf_quant_plugin.formats.storage import spread
from hf_quant_plugin.make.algorithms.modifier import BalanceLayers, Cost, Modifier, Needs, Smoothing
from hf_quant_plugin.make.algorithms.observers import GridRule, round_to_nearest, tiles
from hf_quant_plugin.make.algorithms.settings import Mappings
from hf_quant_plugin.make.algorithms.statistics import output_energy


class Awq(Modifier):
    name = "AWQModifier"
    mappings: Mappings = None
    duo_scaling: bool | Literal["both"] = True
    n_grid: int = Field(20, ge=1, le=1000)

    @property
    def needs(self) -> Needs:
        return Needs(smoothing=Smoothing({"channels", "hessian"}, self.mappings, layers="quantized"))

    def smooth_scale(self, layers: BalanceLayers) -> Tensor:
        """It is never worse than no smoothing."""
        statistics, pairs = layers.statistics, list(zip(layers.weights, layers.rules, strict=True))
        input_magnitude = statistics.magnitude / statistics.count
        weight_magnitude = _relative_magnitude(layers.weights, layers.rules)
        best, least = torch.ones_like(input_magnitude), torch.inf
        for ratio, duo in _exponents(self.n_grid, self.duo_scaling):
            smooth_scale = input_magnitude**ratio / (weight_magnitude ** (1 - ratio) + 1e-4 if duo else 1)
            smooth_scale = smooth_scale.clamp(min=1e-4)
            smooth_scale = layers.storable(smooth_scale / (smooth_scale.max() * smooth_scale.min()).sqrt())
            errors = (_quantization_error(weight, smooth_scale, rule) for weight, rule in pairs)
            if (loss := sum(output_energy(error, statistics.hessian).item() for error in errors)) < least:
                best, least = smooth_scale, loss
        return best

    def smoothing_cost(self, active: float, total: int, width: int, tokens: int) -> Cost:
        return Cost(flops=active * (tokens + 2 * self.n_grid * width))


def _quantization_error(weight: Tensor, smooth_scale: Tensor, rule: GridRule) -> Tensor:
    """The error of min-max round-to-nearest on `weight`, if its columns are multiplied by `smooth_scale` first."""
    scaled = weight * smooth_scale
    rule = replace(rule, args=rule.args.model_copy(update={"observer": None}))
    if rule.args.is_nvfp4:
        rule = replace(rule, global_scale=global_scale_for(scaled.abs().max()))
    return round_to_nearest(scaled, rule).dequantize().sub_(scaled).div_(smooth_scale)


def _relative_magnitude(weights: Sequence[Tensor], rules: Sequence[GridRule]) -> Tensor:
    """The mean of each column's magnitudes, as shares of their tiles' largest."""
    total = weights[0].new_zeros(weights[0].shape[1])
    for weight, rule in zip(weights, rules, strict=True):
        magnitude = weight.abs()
        peaks = tiles(magnitude, rule.args).amax(-1) + 1e-6
        total += (magnitude / spread(peaks, rule.args, *weight.shape)).sum(0)
    return total / sum(map(len, weights))


def _exponents(n_grid: int, duo_scaling: bool | Literal["both"]) -> Iterator[tuple[float, bool]]:
    yield 0.0, False
    for duo in (False, True) if duo_scaling == "both" else (duo_scaling,):
        count = n_grid // 2 if duo_scaling == "both" else n_grid - duo
        yield from ((index / max(count - 1, 1), duo) for index in range(not duo, count))
