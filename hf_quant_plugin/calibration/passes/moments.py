"""Statistics of a layer's inputs, summed over batches and ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.algorithms.gptq import add_gram, mirror
from hf_quant_plugin.algorithms.observers import search_options, shrink_factors
from hf_quant_plugin.formats.grids import fake_quantize, global_scale_for, scale_and_zero_point
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.utils.ranks import Ranks

#: Larger inputs would overflow float32 sums of squares.
_LARGEST = 1e15


def usable_tokens(x: Tensor) -> Tensor | None:
    """A mask of the `[tokens, K]` rows that are finite and can be squared, or None if all are."""
    low, high = torch.aminmax(x) if x.numel() else (0, 0)
    return None if low > -_LARGEST and high < _LARGEST else (x.abs() < _LARGEST).all(1)


class Moments:
    """`power` is always kept; `hessian` and the per-channel `low`, `high` and `magnitude` on request."""

    def __init__(self, width: int, device: torch.device, hessian: bool, channels: bool = False) -> None:
        self.count, self.dropped = 0, 0
        self.hessian = torch.zeros((width, width) if hessian else (0, 0), device=device)
        self.power, self.magnitude = torch.zeros(2, width, device=device)
        self.low, self.high = (torch.full((width,), bound, device=device) for bound in (torch.inf, -torch.inf))
        self._channels = channels

    def add(self, x: Tensor) -> None:
        if (usable := usable_tokens(x)) is not None:
            self.dropped += len(x) - int(usable.sum())
            x = x[usable]
        if not len(x):
            return
        self.count += len(x)
        if len(self.hessian):
            add_gram(self.hessian, x)
        else:
            self.power += x.square().sum(0)
        if self._channels:
            self.magnitude += x.abs().sum(0)
            self.low, self.high = torch.minimum(self.low, x.amin(0)), torch.maximum(self.high, x.amax(0))

    def reduce(self, ranks: Ranks) -> None:
        """Call once, after the last `add`."""
        self.count, self.dropped = ranks.sum_(torch.tensor([self.count, self.dropped])).tolist()
        if self.count and len(self.hessian):
            self.power = mirror(ranks.sum_(self.hessian)).diagonal().clone()
        elif self.count:
            ranks.sum_(self.power)
        if self.count and self._channels:
            self.magnitude, self.high = ranks.sum_(self.magnitude), ranks.max_(self.high)
            self.low = -ranks.max_(-self.low)

    @property
    def peaks(self) -> Tensor:
        return torch.maximum(-self.low, self.high)


class RangeObserver:
    """The range of a tensor that gets one static scale.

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
        if (options := search_options(self.args)) and not self.args.is_nvfp4:

            def loss(factor: float) -> float:
                rounded = fake_quantize(x, *scale_and_zero_point(low * factor, high * factor, self.args), self.args)
                return rounded.sub_(x).abs_().pow_(options["norm"]).sum().item()

            best = min(shrink_factors(options), key=loss)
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


def widest(ranges: Sequence[Any]) -> tuple[float, float] | None:
    return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None


def static_scales(args: QuantArgs, span: Sequence[float], dtype: torch.dtype, prefix: str) -> dict[str, Tensor]:
    """What a checkpoint stores for activations in this range."""
    low, high = torch.tensor([span[0]]), torch.tensor([span[1]])
    if args.is_nvfp4:
        return {f"{prefix}_global_scale": global_scale_for(torch.maximum(-low, high))}
    scale, zero_point = scale_and_zero_point(low, high, args, dtype)
    return {f"{prefix}_scale": scale.to(dtype)} | (
        {} if zero_point is None else {f"{prefix}_zero_point": zero_point.to(torch.int8)}
    )
