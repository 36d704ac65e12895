"""Min-max ranges of activations, and the static scales that follow from them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_quant_plugin.formats import grids
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.make.algorithms.observers import observer_search
from hf_quant_plugin.utils.ranks import Ranks


class RangeObserver:
    """The min-max range of a tensor that gets one static scale.

    `minmax` and `mse` keep a moving average over batches, as they do in llm-compressor. The rest keep the extremes.
    """

    def __init__(self, args: QuantArgs) -> None:
        self.args = args
        self._ranges: list[tuple[float, float]] = []

    def add(self, x: Tensor) -> None:
        if not x.numel():
            return
        x = x.nan_to_num(0.0, 0.0, 0.0)
        low, high = torch.aminmax(x)
        if (search := observer_search(self.args)) and not self.args.is_nvfp4:
            emphasis = torch.hypot(x, torch.maximum(-low, high)) if search.by_magnitude else 1

            def loss(factor: float) -> float:
                grid = grids.scale_and_zero_point(low * factor, high * factor, self.args)
                error = grids.fake_quantize(x, *grid, self.args).sub_(x).abs_()
                return error.pow_(search.norm).mul_(emphasis).sum().item()

            best = min(search.factors, key=loss)
            low, high = low * best, high * best
        self._ranges.append((low.item(), high.item()))

    def reduce(self, ranks: Ranks) -> tuple[float, float] | None:
        ranges = [pair for part in ranks.gather(self._ranges) for pair in part]
        if not ranges or self.args.observer not in ("minmax", "mse"):
            return widest(ranges)
        (low, high), rate = ranges[0], self.args.observer_kwargs.get("averaging_constant", 0.01)
        for count, (new_low, new_high) in enumerate(ranges[1:], 2):
            # A plain mean at first; otherwise a short run would keep little but its first batch.
            share = max(rate, 1 / count)
            low, high = low + share * (new_low - low), high + share * (new_high - high)
        return low, high


def widest(ranges: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None


def static_scales(args: QuantArgs, bounds: Sequence[float], dtype: torch.dtype, prefix: str) -> dict[str, Tensor]:
    """What a checkpoint stores for activations in this range."""
    low, high = torch.tensor([bounds[0]]), torch.tensor([bounds[1]])
    if args.is_nvfp4:
        return {f"{prefix}_global_scale": grids.global_scale_for(torch.maximum(-low, high))}
    scale, zero_point = grids.scale_and_zero_point(low, high, args, dtype)
    zero_points = {} if zero_point is None else {f"{prefix}_zero_point": zero_point.to(torch.int8)}
    return {f"{prefix}_scale": scale.to(dtype), **zero_points}
