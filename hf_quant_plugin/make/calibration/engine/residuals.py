"""Finding the layers whose output is added to the residual stream."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hf_quant_plugin.make.calibration.engine.find_folds import own_modules
from hf_quant_plugin.make.sequential.replay import Replay, first_tensor, on_entry, on_exit
from hf_quant_plugin.nn.experts import SplitExperts


@dataclass(frozen=True)
class Residual:
    """The layer's output, times `gain`, is added to the tensor that `anchor` got as its input."""

    anchor: nn.Module
    gain: float


def find_residuals(replay: Replay, layers: Collection[nn.Module]) -> dict[nn.Module, Residual]:
    """For those of `layers` in the replayed block where some later tensor is an earlier one plus their output."""
    leaves = [m for _, m in own_modules(replay.module) if not m._modules or isinstance(m, SplitExperts)]
    seen: list[tuple[nn.Module, Tensor]] = []
    outputs: dict[nn.Module, tuple[int, Tensor]] = {}

    def entered(module: nn.Module, args: Any, kwargs: Any) -> None:
        if (x := first_tensor(args, kwargs)) is not None and x.is_floating_point():
            seen.append((module, x.clone()))

    def left(module: nn.Module, _: Any, output: Tensor) -> None:
        outputs.setdefault(module, (len(seen), output.clone()))

    with on_entry([replay.module, *leaves], entered), on_exit((m for m in leaves if m in layers), left):
        seen += [(replay.module, output) for output in replay()[:1]]
    found = {}
    for layer, (position, output) in outputs.items():
        size = output.numel(), output.shape[-1]
        alike = [(index, m, x) for index, (m, x) in enumerate(seen) if (x.numel(), x.shape[-1]) == size]
        earlier, later = [(m, x) for i, m, x in alike if i < position], [x for i, _, x in alike if i >= position]
        gains = ((anchor, _gain(start, end, output)) for anchor, start in earlier for end in later)
        if link := next((Residual(anchor, gain) for anchor, gain in gains if gain), None):
            found[layer] = link
    return found


def _gain(start: Tensor, end: Tensor, output: Tensor) -> float | None:
    change, output = (end.flatten() - start.flatten()).double(), output.flatten().double()
    gain = change @ output / (output @ output)
    exact = gain > 1e-3 and (change - gain * output).norm() < 1e-3 * change.norm()
    return float(f"{gain.item():.4g}") if exact else None
