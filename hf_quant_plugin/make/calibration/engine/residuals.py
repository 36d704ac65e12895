"""Finding the layers whose output is added to the residual stream."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hf_quant_plugin.kernels.devices import widen
from hf_quant_plugin.make.calibration.engine.find_folds import own_modules
from hf_quant_plugin.make.sequential.replay import Replay, first_tensor, on_entry, on_exit
from hf_quant_plugin.nn.experts import SplitExperts


@dataclass(frozen=True)
class Residual:
    """A layer's link to the residual stream: its output, times `gain`, is added to the input of the module `anchor`."""

    anchor: nn.Module
    gain: float


def find_residuals(replay: Replay, layers: Collection[nn.Module]) -> dict[nn.Module, Residual]:
    """The link to the residual stream of each of `layers` in the replayed block that has one.

    A layer has a link if some later tensor in the block equals an earlier one plus a multiple of the layer's output.
    """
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
        earlier = [(module, x) for index, module, x in alike if index < position]
        later = [x for index, _, x in alike if index >= position]
        gains = ((anchor, _gain(start, end, output)) for anchor, start in earlier for end in later)
        if link := next((Residual(anchor, gain) for anchor, gain in gains if gain), None):
            found[layer] = link
    return found


def _gain(start: Tensor, end: Tensor, output: Tensor) -> float | None:
    """The positive factor for which `end = start + factor * output`, to four digits, or None if there is none."""
    change = widen(end.flatten() - start.flatten())
    output = widen(output.flatten())
    gain = change @ output / (output @ output)
    exact = gain > 1e-3 and (change - gain * output).norm() < 1e-3 * change.norm()
    return float(f"{gain.item():.4g}") if exact else None
