"""Finding, from the data flow, where a smooth scale can move between weights without changing the model.

The output channels of a candidate smooth layer are each multiplied by a different large factor. A later layer whose
input comes out multiplied by some of those factors is a balance layer, and gets its old input back. The fold is exact
if nothing else changes. So offset norms, grouped-query attention, fused projections and routers need no table.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from hf_quant_plugin.kernels.devices import widen
from hf_quant_plugin.make.sequential.replay import Replay, distance, first_tensor, on_entry
from hf_quant_plugin.modeling.blocks import matrix
from hf_quant_plugin.modeling.layer_kinds import is_norm, is_reader
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.linear import is_conv1d, is_packable

#: The relative error in float32 below which a fold counts as exact.
TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Fold:
    """A place where a smooth scale can be folded into the weights: a smooth layer, and the balance layers after it.

    The scale divides the smooth layer's output channels, and multiplies the balance layers' columns.
    """

    smooth_layer: str
    #: The balance layers in the order of their calls. An experts module stands for its experts' first projections.
    balance_layers: tuple[str, ...]
    #: For each of the balance layers' K input columns, the smooth layer's output channel that feeds it.
    channels: Tensor
    #: What a norm adds to its weight before multiplying, as Gemma's adds 1. It is None if the smooth layer is a Linear.
    offset: float | None

    def under(self, prefix: str) -> "Fold":
        """The same fold with `prefix` put before the names of its layers."""
        balance_layers = tuple(prefix + name for name in self.balance_layers)
        return replace(self, smooth_layer=prefix + self.smooth_layer, balance_layers=balance_layers)


def own_modules(scope: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The names and modules in `scope`, without the insides of experts modules, whose experts are searched apart."""
    for name, child in scope.named_children():
        yield prefix + name, child
        if not isinstance(child, SplitExperts):
            yield from own_modules(child, f"{prefix}{name}.")


def weighted_layers(name: str, module: nn.Module) -> dict[str, nn.Module]:
    """The modules whose weights multiply a balance layer's input, by name.

    That is the layer itself, or the gate and up projections of all experts in an experts module.
    """
    if not isinstance(module, SplitExperts):
        return {name: module}
    return {f"{name}.{n}": m for n, m in module.named_modules() if n.endswith(("gate_proj", "up_proj"))}


def _divided(smooth_layer: nn.Module, divisor: Tensor, offset: float | None) -> dict[str, Tensor]:
    """The smooth layer's parameters with its outputs divided by `divisor`."""
    weight = cast(Tensor, smooth_layer.weight)
    if offset is not None:
        changed = {"weight": (weight + offset) / divisor - offset}
    else:
        changed = {"weight": weight / (divisor if is_conv1d(smooth_layer) else divisor[:, None])}
    if (bias := smooth_layer._parameters.get("bias")) is not None:
        changed["bias"] = bias / divisor
    return changed


def probing_factors(count: int, device: torch.device) -> Tensor:
    """Factors for testing a fold: `count` values that all differ, and that are large enough to run into any clamp."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return torch.logspace(0.3, 3, count)[order].to(device)


def find_folds(replay: Replay, only: Iterable[str] | None = None) -> list[Fold]:
    """The exact folds inside the replayed module, with names relative to that module.

    If `only` is given, just the smooth layers of those names are tried.
    """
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
    names = modules.keys() if only is None else only
    for name in names:
        for rows, offset in _attempts(modules[name], widths):
            found = _Attempt(inputs, modules[name], rows, offset).run(replay, expected)
            if found is not None:
                balance_layers, channels = found
                folds.append(Fold(name, tuple(candidates[module] for module in balance_layers), channels, offset))
                break
    return folds


def _attempts(smooth_layer: nn.Module, widths: Sequence[int]) -> Iterator[tuple[slice, float | None]]:
    """The ways in which a layer might be a smooth layer: the output rows to scale, and a norm's offset.

    `widths` are the input widths of the layers around it, from which the parts of a fused projection are guessed.
    """
    if is_norm(smooth_layer):
        yield from ((slice(None), offset) for offset in (0.0, 1.0))
    elif is_packable(smooth_layer):
        # Try all rows, then `up` as the second half of a fused gate and up, then `v` at the end of a fused q, k and v,
        # and last `up` as the first half.
        count = len(matrix(smooth_layer))
        tails = [count, count // 2, *((count - width) // 2 for width in widths if count - width > 1)]
        yield from ((slice(count - tail, None), None) for tail in dict.fromkeys(tails) if tail)
        yield slice(count // 2), None


class _Inexact(Exception):
    """An attempt has changed some layer's input in a way that no fold can undo."""


class _Attempt:
    """One test for a fold: a replay in which some of a smooth layer's outputs are scaled up.

    `inputs` has the inputs of each candidate balance layer in an unchanged replay, call by call.
    """

    def __init__(
        self, inputs: dict[nn.Module, list[Tensor]], smooth_layer: nn.Module, rows: slice, offset: float | None
    ) -> None:
        self.pending = {module: iter(calls) for module, calls in inputs.items()}
        self.smooth_layer = smooth_layer
        self.offset = offset
        weight = matrix(smooth_layer)
        self.factors = torch.ones(len(weight), device=weight.device)
        self.factors[rows] = probing_factors(len(self.factors), self.factors.device)[rows]
        #: For each layer whose input came out scaled, the smooth layer's channel behind each of its columns.
        self.maps: dict[nn.Module, Tensor] = {}
        #: The layers that had a call whose input did not change.
        self.untouched: set[nn.Module] = set()

    def run(self, replay: Replay, expected: list[Tensor]) -> tuple[list[nn.Module], Tensor] | None:
        """The fold's balance layers and `Fold.channels`, or None if the replay shows no exact fold."""
        twin = copy.copy(self.smooth_layer)
        scaled_up = _divided(self.smooth_layer, 1 / self.factors, self.offset)
        twin._parameters = self.smooth_layer._parameters | cast(dict[str, nn.Parameter], scaled_up)
        scaled = self.smooth_layer.register_forward_hook(
            lambda _, args, kwargs, __: type(twin).forward(twin, *args, **kwargs), with_kwargs=True, prepend=True
        )
        try:
            with scaled, on_entry(self.pending, self._restore_input):
                exact = distance(replay(), expected) < TOLERANCE
        except _Inexact:
            return None
        maps = list(self.maps.values())
        # A layer that is called twice cannot scale only one of its inputs.
        if not (exact and maps) or self.untouched & self.maps.keys() or self.smooth_layer in self.maps:
            return None
        if not all(torch.equal(channels, maps[0]) for channels in maps):
            return None
        return list(self.maps), maps[0].cpu()

    def _restore_input(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """A forward pre-hook that notes how a layer's input was scaled, and gives the layer its unscaled input back."""
        x = first_tensor(args, kwargs)
        before = next(self.pending[module], None)
        if x is None or before is None or x.shape != before.shape:
            raise _Inexact
        if not x.is_floating_point() or distance([x], [before]) < TOLERANCE:
            self.untouched.add(module)
            return None
        self.maps[module] = self._channel_map(x.reshape(-1, x.shape[-1]), before.reshape(-1, x.shape[-1]))
        return tuple(before if a is x else a for a in args), {k: before if v is x else v for k, v in kwargs.items()}

    def _channel_map(self, x: Tensor, before: Tensor) -> Tensor:
        """The smooth layer's channel behind each column of `x`, recognised by the factor between `x` and `before`.

        Both are `[tokens, K]`. `_Inexact` is raised unless every column was multiplied by one of the factors.
        """
        energy = widen(before).square().sum(0)
        live = energy > 0
        ratio = ((widen(x) * before).sum(0) / energy).float().nan_to_num(1.0)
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
