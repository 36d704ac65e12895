"""AWQ (Lin et al., arXiv 2306.00978): scale up the weight columns that meet large inputs, before quantization.

For a `[N, K]` weight W and `[tokens, K]` inputs X, the paper looks for the `[K]` scale `s` that minimises
`|(X / s) Q(W s)ᵀ - X Wᵀ|²`. Its candidates are `s = s_x^alpha` for alpha from 0 to 1, where `s_x` is each input
channel's mean magnitude. As in llm-compressor, `duo_scaling` also divides by `s_w^(1 - alpha)`, where `s_w` is each
column's relative magnitude. The Hessian `XᵀX` gives that error exactly, so no candidate needs a forward pass.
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
    """The AWQ modifier, which searches `n_grid` exponents for each smooth scale. A later modifier quantizes."""

    name = "AWQModifier"
    mappings: Mappings = None
    duo_scaling: bool | Literal["both"] = True
    n_grid: int = Field(20, ge=1, le=1000)

    @property
    def needs(self) -> Needs:
        """What AWQ needs from calibration: channel magnitudes and the Hessian, at the folds of quantized layers."""
        return Needs(smoothing=Smoothing({"channels", "hessian"}, self.mappings, layers="quantized"))

    def smooth_scale(self, layers: BalanceLayers) -> Tensor:
        """The `[K]` candidate with the least output error. All ones is a candidate, so smoothing never does harm."""
        statistics = layers.statistics
        pairs = list(zip(layers.weights, layers.rules, strict=True))
        input_magnitude = statistics.magnitude / statistics.count
        weight_magnitude = _relative_magnitude(layers.weights, layers.rules)
        best_scale, least_loss = torch.ones_like(input_magnitude), torch.inf
        for alpha, duo in _candidate_exponents(self.n_grid, self.duo_scaling):
            smooth_scale = input_magnitude**alpha
            if duo:
                smooth_scale = smooth_scale / (weight_magnitude ** (1 - alpha) + 1e-4)
            smooth_scale = smooth_scale.clamp(min=1e-4)
            smooth_scale = layers.storable(smooth_scale / (smooth_scale.max() * smooth_scale.min()).sqrt())
            errors = (_quantization_error(weight, smooth_scale, rule) for weight, rule in pairs)
            loss = sum(output_energy(error, statistics.hessian).item() for error in errors)
            if loss < least_loss:
                best_scale, least_loss = smooth_scale, loss
        return best_scale

    def smoothing_cost(self, active: float, total: int, width: int, tokens: int) -> Cost:
        """The estimated cost of summing the Hessians and of scoring every candidate."""
        return Cost(flops=active * (tokens + 2 * self.n_grid * width))


def _quantization_error(weight: Tensor, smooth_scale: Tensor, rule: GridRule) -> Tensor:
    """The error of min-max round-to-nearest on `weight`, if its columns are multiplied by `smooth_scale` first."""
    scaled = weight * smooth_scale
    rule = replace(rule, args=rule.args.model_copy(update={"observer": None}))
    if rule.args.grid.has_global_scale:
        rule = replace(rule, global_scale=global_scale_for(scaled.abs().max()))
    return round_to_nearest(scaled, rule).dequantize().sub_(scaled).div_(smooth_scale)


def _relative_magnitude(weights: Sequence[Tensor], rules: Sequence[GridRule]) -> Tensor:
    """AWQ's `[K]` `s_w`: each column's mean magnitude, with every value taken as a share of its tile's largest."""
    total = weights[0].new_zeros(weights[0].shape[1])
    for weight, rule in zip(weights, rules, strict=True):
        magnitude = weight.abs()
        peaks = tiles(magnitude, rule.args).amax(-1) + 1e-6
        total += (magnitude / spread(peaks, rule.args, *weight.shape)).sum(0)
    return total / sum(map(len, weights))


def _candidate_exponents(n_grid: int, duo_scaling: bool | Literal["both"]) -> Iterator[tuple[float, bool]]:
    """The exponent alpha of each candidate, and whether it uses duo scaling. The first candidate is no smoothing."""
    yield 0.0, False
    if duo_scaling == "both":
        counts = {False: n_grid // 2, True: n_grid // 2}
    elif duo_scaling:
        counts = {True: n_grid - 1}
    else:
        counts = {False: n_grid}
    for duo, count in counts.items():
        first = 0 if duo else 1  # without duo scaling, alpha = 0 would repeat the first candidate
        for index in range(first, count):
            yield index / max(count - 1, 1), duo
