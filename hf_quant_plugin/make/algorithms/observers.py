"""Weight observers, which choose each tile's scale and zero point, and rounding to the nearest code.

A tile is the part of a weight that shares one scale: a group, a row, a block or the whole tensor.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_quant_plugin.formats.grids import GgmlGrid, Scales
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.formats.storage import QuantizedWeight, spread
from hf_quant_plugin.make.algorithms.column_loop import score_scales
from hf_quant_plugin.make.algorithms.scale_trials import try_scales

_MSE = {"maxshrink": 0.2, "grid": 100.0, "norm": 2.4, "expand": 1.0}
#: The expanded observers try from 1.8 times the min-max range down to 0.8 times. MX scales are powers of two, so
#: their factors go from 1 to 1/64 instead.
_EXPANDED = {"maxshrink": 1 - 0.8 / 1.8, "grid": 200.0, "norm": 2.4, "expand": 1.8}
_EXPANDED_MX = {**_EXPANDED, "maxshrink": 1 - 1 / 64, "expand": 1.0}
#: The options of the observers that search, with llm-compressor's defaults.
SEARCH_DEFAULTS: dict[str, dict[str, Any]] = {
    "mse": _MSE,
    "memoryless_mse": _MSE,
    "imatrix_mse": {"maxshrink": 0.95, "grid": 20.0, "norm": 3.0, "expand": 1.0},
    "nvfp4_expanded_mse": _EXPANDED,
    "nvfp4_expanded_imatrix": _EXPANDED,
    "fouroversix": _EXPANDED,
}
#: The observers that need calibration data.
IMATRIX_OBSERVERS = ("imatrix_mse", "nvfp4_expanded_imatrix")
#: Weights are searched in slices of this many values, so that every candidate is scored in cache.
_SLICE = 1 << 17


@dataclass(frozen=True)
class DoubleQuant:
    """The settings of double quantization (Dettmers et al., arXiv 2305.14314).

    A weight's scales are themselves quantized to `bits`, in runs of `group_size`.
    """

    bits: int
    symmetric: bool
    group_size: int


@dataclass(frozen=True)
class GridRule:
    """The settings that decide a weight's scales and zero points, apart from the weight's own values."""

    args: QuantArgs
    #: The dtype in which the scales are stored.
    dtype: torch.dtype
    global_scale: Tensor | None = None
    #: How symmetric integers use their range. For 4 bits the scale is absmax / 7.5 if this is None, absmax / 7 if it
    #: is False, and the least that fits the values into -8..7 if it is True.
    full_range: bool | None = None
    double_quant: DoubleQuant | None = None

    def cover(self, low: Tensor, high: Tensor) -> Scales:
        """The storable scales and zero points that cover the ranges from `low` to `high`."""
        grid = self.args.grid
        if self.full_range is None or not grid.symmetric:
            return grid.cover(low, high, self.dtype, self.global_scale)
        bottom, top = grid.code_range
        scale = torch.maximum(high / top, low / (bottom if self.full_range else -top))
        return Scales(self.storable(scale.clamp(min=0)))

    def storable(self, scale: Tensor) -> Tensor:
        """The nearest scales that can be stored, on a grid whose scales are stored one by one."""
        return self.args.grid.storable_scale(scale, self.dtype, self.global_scale)


@dataclass(frozen=True)
class Search:
    """The ranges that a searching observer tries, and the loss by which it chooses one."""

    #: The multiples of the min-max range to try, largest first.
    factors: list[float]
    #: The power to which each error is raised.
    norm: float
    #: Whether each error is weighted by the mean square of its input channel.
    by_importance: bool
    #: Whether each error is weighted by `sqrt(value² + absmax²)`.
    by_magnitude: bool


def observer_search(args: QuantArgs) -> Search | None:
    """The search that the scheme's observer makes, or None if it takes the min-max range."""
    if (defaults := SEARCH_DEFAULTS.get(args.observer or "")) is None:
        return None
    if defaults is _EXPANDED and args.grid.has_exponent_scales:
        defaults = _EXPANDED_MX
    options = defaults | args.observer_kwargs
    count = max(int(options["maxshrink"] * options["grid"]), 1)
    factors = [1 - index / options["grid"] for index in range(count)]
    if options.get("grid_type", "exponential" if args.grid.has_exponent_scales else "linear") == "exponential":
        halves = (2.0**-index for index in range(count))
        factors = sorted({factors[-1], *(half for half in halves if half >= 1 - options["maxshrink"])}, reverse=True)
    if args.grid.has_global_scale:
        factors = _one_per_fp8_scale(factors)
    return Search(
        [options["expand"] * factor for factor in factors],
        options["norm"],
        by_importance=args.observer in IMATRIX_OBSERVERS,
        by_magnitude=bool(options.get("magnitude_normalization")),
    )


def _one_per_fp8_scale(factors: list[float]) -> list[float]:
    """A subset of the falling `factors` that reaches the same FP8 scales.

    The values that round to one FP8 scale span at least 6.8%, so factors that lie closer together are redundant.
    """
    kept = factors[:1]
    for factor, following in zip(factors[1:], [*factors[2:], 0], strict=False):
        if following * 1.06 < kept[-1]:
            kept.append(factor)
    return kept


def observer_headroom(args: QuantArgs) -> float:
    """The largest multiple of the min-max range that the observer may choose. NVFP4's global scale must cover it."""
    search = observer_search(args)
    return search.factors[0] if search else 1.0


def tiles(weight: Tensor, args: QuantArgs) -> Tensor:
    """A `[N, K]` weight as `[tile rows, tile columns, values per tile]`. Ragged edges are filled with zeros."""
    rows, columns = weight.shape
    height, width = args.tile(rows, columns)
    if rows % height or columns % width:
        weight = pad(weight, (0, -columns % width, 0, -rows % height))
    return weight.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2).flatten(2)


def search_scales(
    weight: Tensor,
    rule: GridRule,
    factors: list[float],
    importance: Tensor | None,
    norm: float,
    by_magnitude: bool = False,
) -> Scales:
    """The scale and zero point with the least loss for each tile, both `[tile rows, tile columns]`.

    The candidates cover the tile's min-max range times each of `factors`. The loss is
    `sum(importance * |error| ** norm)`, where `importance` is `[K]` or `[N, K]`. See `Search` for `by_magnitude`.
    llama.cpp's grids have their own candidates, and always count the squared error.
    """
    args = rule.args
    if isinstance(args.grid, GgmlGrid):
        return try_scales(weight, args.grid, importance)
    tiled = tiles(weight, args)
    if importance is not None:
        height = args.tile(*weight.shape)[0] if importance.dim() == 1 else len(weight)
        importance = tiles((importance / importance.mean().clamp(min=1e-30)).expand(height, -1), args)
    if norm == 2 and not by_magnitude and args.strategy in ("group", "tensor_group"):
        return _least_squared_error(tiled, rule, factors, importance)
    per_slice = max(_SLICE // tiled[0].numel(), 1) if weight.is_cpu else len(tiled)
    scales, zero_points = [], []
    for number, part in enumerate(tiled.split(per_slice)):
        low, high = part.amin(-1, keepdim=True), part.amax(-1, keepdim=True)
        # Errors are taken relative to the tile's largest value, so that high powers of small weights do not underflow.
        unit = torch.maximum(-low, high).clamp(min=1e-30)
        emphasis = importance if importance is None or len(importance) == 1 else importance.split(per_slice)[number]
        if by_magnitude:
            emphasis = (part / unit).square_().add_(1).sqrt_().mul_(1 if emphasis is None else emphasis)
        least = torch.full_like(low, torch.inf)
        best_scale, best_zero_point = torch.ones_like(low), torch.zeros_like(low)
        for scale, zero_point, *_ in (rule.cover(low * factor, high * factor) for factor in factors):
            error = args.grid.fake_quantize(part, scale, zero_point).sub_(part)
            error = error.square_() if norm == 2 else error.abs_().div_(unit).pow_(norm)
            loss = (error if emphasis is None else error.mul_(emphasis)).sum(-1, keepdim=True)
            better = loss < least
            least, best_scale = torch.where(better, loss, least), torch.where(better, scale, best_scale)
            if zero_point is not None:
                best_zero_point = torch.where(better, zero_point, best_zero_point)
        scales.append(best_scale)
        zero_points.append(best_zero_point)
    zero_point = None if args.symmetric else torch.cat(zero_points)[..., 0]
    return Scales(torch.cat(scales)[..., 0], zero_point, rule.global_scale)


def _least_squared_error(tiled: Tensor, rule: GridRule, factors: list[float], importance: Tensor | None) -> Scales:
    """The result of `search_scales` for the squared error of many small tiles, which compiled code scores at once."""
    costs = (tiled.new_ones(()) if importance is None else importance).expand_as(tiled)
    step = max(_SLICE // tiled[0].numel(), 1) if tiled.is_cpu else len(tiled)
    multiples = tiled.new_tensor(factors)[:, None]
    scales, zero_points = [], []
    for part, own_costs in zip(tiled.split(step), costs.split(step), strict=True):
        values = part.flatten(0, 1).T.contiguous()
        scale, zero_point, *_ = rule.cover(values.amin(0) * multiples, values.amax(0) * multiples)
        losses = score_scales(values, values, None, own_costs.flatten(0, 1).T, scale, zero_point, rule.args.grid)
        best = losses.nan_to_num_(torch.inf).min(0, keepdim=True).indices
        scales.append(scale.gather(0, best).view(len(part), -1))
        if zero_point is not None:
            zero_points.append(zero_point.gather(0, best).view(len(part), -1))
    return Scales(torch.cat(scales), torch.cat(zero_points) if zero_points else None, rule.global_scale)


def fit_scales(weight: Tensor, rule: GridRule, importance: Tensor | None = None, quick: bool = False) -> Scales:
    """The scales with the least squared error on a `[N, K]` weight, each column counting by its `[K]` importance.

    A `quick` search tries about half as many.
    """
    factors = rule.args.grid.range_factors
    return search_scales(weight, rule, factors[::2] if quick else factors, importance, norm=2)


def observe(weight: Tensor, rule: GridRule, importance: Tensor | None = None) -> Scales:
    """The scale and zero point that the scheme's observer picks for each tile of a `[N, K]` weight.

    `importance` is the `[K]` mean square of the inputs, which only the imatrix observers use.
    """
    if (search := observer_search(rule.args)) is None:
        tiled = tiles(weight, rule.args)
        scales = rule.cover(tiled.amin(-1), tiled.amax(-1))
    else:
        importance = importance if search.by_importance else None
        scales = search_scales(weight, rule, search.factors, importance, search.norm, search.by_magnitude)
    if rule.double_quant:
        scales = scales._replace(scale=rule.storable(_quantize_scales(scales.scale, rule.double_quant)))
    return scales


def round_to_nearest(
    weight: Tensor, rule: GridRule, importance: Tensor | None = None, scales: Scales | None = None
) -> QuantizedWeight:
    """The `[N, K]` weight rounded to the nearest codes, on `scales` or else on those that the observer picks."""
    args = rule.args
    rows, columns = weight.shape
    scales = observe(weight, rule, importance) if scales is None else scales
    zero_points = None if scales.zero_point is None else spread(scales.zero_point, args, rows, columns)
    codes = args.grid.to_codes(weight, spread(scales.scale, args, rows, columns), zero_points)
    g_idx = None
    if args.actorder == "group":  # the format promises the tensor, whichever algorithm quantizes
        g_idx = torch.arange(columns, device=weight.device) // args.tile(rows, columns)[1]
    return QuantizedWeight.of(args, codes, scales, g_idx)


def _quantize_scales(scale: Tensor, double: DoubleQuant) -> Tensor:
    """The scales after double quantization, as floats again."""
    flat = scale.flatten()
    runs = torch.cat([flat, flat[-1].expand(-len(flat) % double.group_size)]).view(-1, double.group_size)
    low = torch.zeros_like(runs[:, :1]) if double.symmetric else runs.amin(1, keepdim=True)
    levels = 2 ** (double.bits - 1 if double.symmetric else double.bits) - 1
    unit = ((runs.amax(1, keepdim=True) - low) / levels).clamp(min=torch.finfo(torch.float32).tiny)
    # A scale must not round to zero.
    rounded = low + ((runs - low) / unit).round().clamp(min=1 if double.symmetric else 0) * unit
    return rounded.flatten()[: len(flat)].view_as(scale)
