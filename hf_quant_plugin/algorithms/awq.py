"""AWQ (Lin et al., arXiv 2306.00978): scale up the weight columns that meet large inputs, before rounding.

The candidates are llm-compressor's. Each is scored by its layers' output error, which the inputs' second
moments give exactly, so no candidate needs a forward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from hf_quant_plugin.algorithms.gptq import output_energy
from hf_quant_plugin.algorithms.observers import GridRule, round_to_nearest, tiles
from hf_quant_plugin.formats.grids import global_scale_for
from hf_quant_plugin.formats.storage import spread

#: The nearest `[K]` scale that can be folded: under grouped-query attention, one channel feeds several columns.
Tie = Callable[[Tensor], Tensor]


def _rounding_error(weight: Tensor, scale: Tensor, rule: GridRule) -> Tensor:
    """What min-max rounding does to `weight` if its columns are multiplied by `scale` first."""
    scaled = weight * scale
    rule = replace(rule, args=rule.args.model_copy(update={"observer": None}))
    if rule.args.is_nvfp4:
        rule = replace(rule, global_scale=global_scale_for(scaled.abs().max()))
    return round_to_nearest(scaled, rule).dequantize().sub_(scaled).div_(scale)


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


def awq_scale(
    weights: Sequence[Tensor],
    rules: Sequence[GridRule],
    mean_magnitude: Tensor,
    hessian: Tensor,
    tie: Tie,
    n_grid: int,
    duo_scaling: bool | Literal["both"],
) -> Tensor:
    """The `[K]` divisor of the input that `[N, K]` weights share. It is never worse than no scaling."""
    weight_magnitude = _relative_magnitude(weights, rules)
    best, least = torch.ones_like(mean_magnitude), torch.inf
    for ratio, duo in _exponents(n_grid, duo_scaling):
        scale = mean_magnitude**ratio / (weight_magnitude ** (1 - ratio) + 1e-4 if duo else 1)
        scale = scale.clamp(min=1e-4)
        scale = tie(scale / (scale.max() * scale.min()).sqrt())
        pairs = zip(weights, rules, strict=True)
        loss = sum(output_energy(_rounding_error(weight, scale, rule), hessian).item() for weight, rule in pairs)
        if loss < least:
            best, least = scale, loss
    return best
