"""Choosing the scales of llama.cpp's grids by trying them.

A group's scale and offset are small multiples of its block's d and e, so rounding a fitted scale would lose much of
what the fit gained. Here d and e come first, from the groups' min-max ranges. Each group then tries the multiples near
its own range, and keeps those with the least weighted error on its weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids import GgmlGrid, Scales
from hf_quant_plugin.make.algorithms.column_loop import score_scales

#: Weights are searched in slices of this many values on a CPU, so that their trials stay in the cache.
_SLICE = 1 << 16


class _Trials(NamedTuple):
    """The scales that a group tries."""

    #: The middle of the scales, as a multiple of the min-max scale.
    centre: float
    #: The number of neighbouring scales.
    scales: int
    #: With offsets, the number of them for each scale. Without, the number of further scales of the other sign.
    others: int
    #: The block's d and e, as a multiple of the least that reach the min-max scales and offsets.
    room: float


#: The trials of the grids of each width, without and with offsets. With few levels it pays to clip, and with many to
#: look among the larger scales for one on which the weights happen to lie well.
_TRIALS = {
    (2, True): _Trials(0.8, 5, 5, 0.95),
    (3, False): _Trials(0.95, 10, 4, 1.05),
    (4, False): _Trials(1.0, 8, 8, 1.1),
    (4, True): _Trials(1.0, 6, 6, 1.1),
    (5, True): _Trials(1.0, 6, 6, 1.1),
    (6, False): _Trials(1.08, 24, 0, 1.2),
}


def first_scales(weight: Tensor, grid: GgmlGrid) -> Scales:
    """The final d and e of a `[N, K]` weight's blocks, with min-max scales and offsets for its groups."""
    room = _TRIALS[grid.bits, grid.has_offset].room
    low, high = weight.unflatten(1, (-1, grid.group_size)).aminmax(dim=-1)
    return grid.cover(low * room, high * room)


def best_scales(
    grid: GgmlGrid,
    wanted: Tensor,
    costs: Tensor,
    units: tuple[Tensor | None, Tensor | None],
    reference: Tensor | None = None,
    feedback: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The `[M]` scales and offsets with the least loss for M groups, whose values `wanted` are `[group size, M]`.

    `units` has the `[M]` d and e of the groups' blocks. The other arguments are those of `score_scales`.
    """
    scale, offset = _trial_scales(grid, *wanted.aminmax(dim=0), *units)
    losses = score_scales(wanted, wanted if reference is None else reference, feedback, costs, scale, offset, grid)
    best = losses.min(0, keepdim=True).indices
    return scale.gather(0, best)[0], None if offset is None else offset.gather(0, best)[0]


def _trial_scales(
    grid: GgmlGrid, low: Tensor, high: Tensor, scale_unit: Tensor | None, offset_unit: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The `[trials, M]` storable scales and offsets to try for M groups whose values lie from `low` to `high`."""
    trials = _TRIALS[grid.bits, grid.has_offset]
    low, high = low.clamp(max=0), high.clamp(min=0)
    bottom, top = grid.code_range

    def around(middle: Tensor, count: int, unit: Tensor | None, step: Tensor) -> Tensor:
        """`count` neighbouring storable values for each of `middle`. Without a block's `unit` they are `step` apart."""
        places = torch.arange(count, device=low.device).sub((count - 1) / 2).view(-1, *[1] * middle.dim())
        if unit is None:
            return grid.storable_scale(middle + places * step, grid.dtype)
        multiples = middle / unit.masked_fill(unit == 0, 1) + places
        return multiples.round_().clamp_(*grid.multiple_range).mul_(unit)

    # Without blocks, the steps are about those that the same grid has with them.
    if grid.has_offset:
        middle = (high - low) * (trials.centre / top)
        scale = around(middle, trials.scales, scale_unit, middle / 48)
        offset = around((scale * top - low - high) / 2, trials.others, offset_unit, middle / 6)
        return scale.repeat(trials.others, 1), offset.flatten(0, 1)
    extreme = torch.where(high > -low, high, low) * trials.centre
    step = extreme / (24 * bottom)
    scales = around(extreme / bottom, trials.scales, scale_unit, step)
    return torch.cat([scales, around(extreme / top, trials.others, scale_unit, step)]), None


def try_scales(weight: Tensor, grid: GgmlGrid, importance: Tensor | None) -> Scales:
    """The scales with which rounding a `[N, K]` weight to nearest has the least `sum(importance * error ** 2)`.

    `importance` is `[K]` or `[N, K]`.
    """
    first = first_scales(weight, grid)
    groups = first.scale.shape[1]
    costs = torch.ones_like(weight[0]) if importance is None else importance / importance.mean().clamp(min=1e-30)
    step = max(_SLICE // weight.shape[1], 1) if weight.is_cpu else len(weight)
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        values, own = (matrix[rows].reshape(-1, grid.group_size).T for matrix in (weight, costs.expand_as(weight)))
        d, e = (None if unit is None else grid.per_group(unit[rows], groups).flatten() for unit in first[-2:])
        scale, offset = best_scales(grid, values.contiguous(), own, (d, e))
        first.scale[rows] = scale.view(-1, groups)
        if first.zero_point is not None and offset is not None:
            first.zero_point[rows] = offset.view(-1, groups)
    return first
