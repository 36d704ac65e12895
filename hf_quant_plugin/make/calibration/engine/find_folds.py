"""Finding, from the data flow, where a smooth scale can move between weights without changing the model.

A candidate's channels are each multiplied by a different large factor. A later layer whose input comes out
multiplied by some of those factors is a balance layer, and gets its old input back. The fold is exact if nothing
else changes. So offset norms, grouped-query attention, fused projections and routers need no table.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_plugin.make.sequential.replay import Replay, distance, first_tensor, on_entry
from hf_quant_plugin.modeling.blocks import matrix
from hf_quant_plugin.modeling.layer_kinds import is_norm, is_reader
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.linear import is_conv1d, is_packable

#: The relative error in float32 below which a fold counts as exact.
TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Fold:
    """A smooth scale divides the smooth layer's output channels, and multiplies the balance layers' columns."""

    smooth_layer: str
    #: In the order of their calls. An experts module stands for the first projections of all its experts.
    balance_layers: tuple[str, ...]
    #: `[K]`, the smooth layer's channel behind each input column of a balance layer.
    channels: Tensor
    #: For a norm, what it adds to its weight before multiplying. None for a Linear.
    offset: float | None

    def under(self, prefix: str) -> "Fold":
        balance_layers = tuple(prefix + name for name in self.balance_layers)
        return replace(self, smooth_layer=prefix + self.smooth_layer, balance_layers=balance_layers)


def own_modules(scope: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules in `scope`, without the insides of experts, which are scopes of their own."""
    for name, child in scope.named_children():
        yield prefix + name, child
        if not isinstance(child, SplitExperts):
            yield from own_modules(child, f"{prefix}{name}.")


def weighted_layers(name: str, module: nn.Module) -> dict[str, nn.Module]:
    """The modules whose weights meet a balance layer's input."""
    if not isinstance(module, SplitExperts):
        return {name: module}
    return {f"{name}.{n}": m for n, m in module.named_modules() if n.endswith(("gate_proj", "up_proj"))}


def _divided(smooth_layer: Any, divisor: Tensor, offset: float | None) -> dict[str, Tensor]:
    """The smooth layer's parameters with its outputs divided by `divisor`."""
    if offset is not None:
        changed = {"weight": (smooth_layer.weight + offset) / divisor - offset}
    else:
        changed = {"weight": smooth_layer.weight / (divisor if is_conv1d(smooth_layer) else divisor[:, None])}
    if smooth_layer._parameters.get("bias") is not None:
        changed["bias"] = smooth_layer.bias / divisor
    return changed


def probing_factors(count: int, device: torch.device) -> Tensor:
    """All different, and large enough to run into any clamp."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return torch.logspace(0.3, 3, count)[order].to(device)


def find_folds(replay: Replay, only: Iterable[str] | None = None) -> list[Fold]:
    """The folds inside the replayed module, or those of the smooth layers named, relative to that module."""
    modules = dict(own_modules(replay.module))
    candidates = {module: name for name, module in modules.items() if is_reader(module)}
    inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        if (x := first_tensor(args, kwargs)) is not None:
            inputs[module].append(x.clone())

    with on_entry(candidates, record):
        expected = replay()
    widths = sorted({calls[0].shape[-1] for calls in inputs.values()})
    folds = []
    for name in modules if only is None else only:
        for rows, offset in _attempts(modules[name], widths):
            found = _Attempt(inputs, modules[name], rows, offset).run(replay, expected)
            if found is not None:
                folds.append(Fold(name, tuple(candidates[module] for module in found[0]), found[1], offset))
                break
    return folds


def _attempts(smooth_layer: nn.Module, widths: Sequence[int]) -> Iterator[tuple[slice, float | None]]:
    if is_norm(smooth_layer):
        yield from ((slice(None), offset) for offset in (0.0, 1.0))
    elif is_packable(smooth_layer):
        # All rows; then `up` in a fused gate and up, on either side; then `v` at the end of a fused q, k and v.
        count = len(matrix(smooth_layer))
        tails = [count, count // 2, *((count - width) // 2 for width in widths if count - width > 1)]
        yield from ((slice(count - tail, None), None) for tail in dict.fromkeys(tails) if tail)
        yield slice(count // 2), None


class _Inexact(Exception):
    pass


class _Attempt:
    """One run with some of a smooth layer's rows scaled up."""

    def __init__(self, inputs: dict[Any, list[Tensor]], smooth_layer: Any, rows: slice, offset: float | None) -> None:
        self.pending = {module: iter(calls) for module, calls in inputs.items()}
        self.smooth_layer, self.offset = smooth_layer, offset
        self.factors = torch.ones(len(matrix(smooth_layer)), device=smooth_layer.weight.device)
        self.factors[rows] = probing_factors(len(self.factors), self.factors.device)[rows]
        self.maps: dict[nn.Module, Tensor] = {}
        self.untouched: set[nn.Module] = set()

    def run(self, replay: Replay, expected: list[Tensor]) -> tuple[list[nn.Module], Tensor] | None:
        twin = copy.copy(self.smooth_layer)
        twin._parameters = self.smooth_layer._parameters | _divided(self.smooth_layer, 1 / self.factors, self.offset)
        scaled = self.smooth_layer.register_forward_hook(
            lambda _, args, kwargs, __: type(twin).forward(twin, *args, **kwargs), with_kwargs=True, prepend=True
        )
        try:
            with scaled, on_entry(self.pending, self._compare):
                exact = distance(replay(), expected) < TOLERANCE
        except _Inexact:
            return None
        maps = list(self.maps.values())
        # A layer that is called twice cannot scale only one of its inputs.
        if not (exact and maps) or self.untouched & self.maps.keys() or self.smooth_layer in self.maps:
            return None
        return (list(self.maps), maps[0].cpu()) if all(torch.equal(m, maps[0]) for m in maps) else None

    def _compare(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        x, before = first_tensor(args, kwargs), next(self.pending[module], None)
        if x is None or before is None or x.shape != before.shape:
            raise _Inexact
        if not x.is_floating_point() or distance([x], [before]) < TOLERANCE:
            self.untouched.add(module)
            return None
        self.maps[module] = self._channel_map(x.reshape(-1, x.shape[-1]), before.reshape(-1, x.shape[-1]))
        return tuple(before if a is x else a for a in args), {k: before if v is x else v for k, v in kwargs.items()}

    def _channel_map(self, x: Tensor, before: Tensor) -> Tensor:
        energy = before.double().square().sum(0)
        live = energy > 0
        ratio = ((x.double() * before).sum(0) / energy).float().nan_to_num(1.0)
        ordered, order = self.factors.sort()
        channels = order[torch.bucketize(ratio, (ordered[1:] + ordered[:-1]) / 2)]
        if not live.all():
            # A channel that is silent, as after a ReLU, is placed only if the others are in plain order.
            columns = torch.arange(len(live), device=live.device)
            shifts = (channels - columns)[live].unique()
            if len(shifts) != 1 or not 0 <= shifts[0] <= len(self.factors) - len(live):
                raise _Inexact
            channels = columns + shifts[0]
        factors = self.factors[channels]
        if (factors == 1).any() or distance([x / factors], [before]) >= TOLERANCE:
            raise _Inexact
        return channels
