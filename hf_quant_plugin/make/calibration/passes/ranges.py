"""Min-max ranges of activations, and the static scales that follow from them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids import global_scale_for
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.make.algorithms.observers import observer_search
from hf_quant_plugin.utils.ranks import Ranks


class RangeObserver:
    """An observer of the range of an activation that gets one static scale.

    The `minmax` and `mse` observers keep a moving average over batches, as they do in llm-compressor. The others keep
    the extremes.
    """

    def __init__(self, args: QuantArgs) -> None:
        self.args = args
        self._ranges: list[tuple[float, float]] = []

    def add(self, x: Tensor) -> None:
        """Record the range of one batch's values: their min-max range, or the best multiple of it by a search."""
        if not x.numel():
            return
        x = x.nan_to_num(0.0, 0.0, 0.0)
        low, high = torch.aminmax(x)
        if (search := observer_search(self.args)) and not self.args.grid.has_global_scale:
            emphasis = torch.hypot(x, torch.maximum(-low, high)) if search.by_magnitude else 1

            def loss(factor: float) -> float:
                scales = self.args.grid.cover(low * factor, high * factor)
                error = self.args.grid.fake_quantize(x, scales.scale, scales.zero_point).sub_(x).abs_()
                return error.pow_(search.norm).mul_(emphasis).sum().item()

            best = min(search.factors, key=loss)
            low, high = low * best, high * best
        self._ranges.append((low.item(), high.item()))

    def reduce(self, ranks: Ranks) -> tuple[float, float] | None:
        """The lowest and highest value to cover, over the batches of all ranks, or None if no value was seen."""
        ranges = [pair for part in ranks.gather(self._ranges) for pair in part]
        if not ranges or self.args.observer not in ("minmax", "mse"):
            return widest(ranges)
        low, high = ranges[0]
        rate = self.args.observer_kwargs.get("averaging_constant", 0.01)
        for count, (new_low, new_high) in enumerate(ranges[1:], 2):
            # The average starts as a plain mean. Otherwise a short run would keep little but its first batch.
            share = max(rate, 1 / count)
            low, high = low + share * (new_low - low), high + share * (new_high - high)
        return low, high


def widest(ranges: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """The `(low, high)` range that covers all of these, or None if there are none."""
    return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None


def static_scales(args: QuantArgs, bounds: Sequence[float], dtype: torch.dtype, prefix: str) -> dict[str, Tensor]:
    """The static scale and zero point that a checkpoint stores for activations within `bounds`, by tensor name.

    The names start with `prefix`, as in `input_scale`. NVFP4 stores only a global scale.
    """
    low, high = torch.tensor([bounds[0]]), torch.tensor([bounds[1]])
    if args.grid.has_global_scale:
        return {f"{prefix}_global_scale": global_scale_for(torch.maximum(-low, high))}
    scale, zero_point, *_ = args.grid.cover(low, high, dtype)
    tensors = {f"{prefix}_scale": scale.to(dtype)}
    if zero_point is not None:
        tensors[f"{prefix}_zero_point"] = zero_point.to(torch.int8)
    return tensors
