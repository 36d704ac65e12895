"""Forward hooks, and replaying a module's call to see what a change of weights does to its output."""

import copy
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_plugin.kernels.devices import widen


def first_tensor(args: Iterable[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """A module's main input: the first tensor among its arguments."""
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


def float_tensors(value: object, depth: int = 6) -> Iterator[Tensor]:
    """The float tensors in a module's output or arguments, including those inside containers and caches."""
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield value
        return
    if not depth or isinstance(value, nn.Module | type):
        return
    items: Iterable[object]
    if isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, list | tuple):
        items = value
    else:
        items = getattr(value, "__dict__", {}).values()
    for item in items:
        yield from float_tensors(item, depth - 1)


def distance(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The largest relative L2 distance between a tensor in `actual` and its counterpart in `expected`.

    Entries that are huge or not finite in `expected` are taken for masks, and left out. Tensors of different shapes are
    infinitely far apart.
    """
    actual, expected = list(actual), list(expected)
    worst = 0.0
    if [t.shape for t in actual] != [t.shape for t in expected]:
        return torch.inf
    for got, wanted in zip(actual, expected, strict=True):
        if not torch.equal(got, wanted):
            usable = wanted.abs() < 1e30
            error = widen(torch.where(usable, got - wanted, 0)).norm()
            error = error / widen(torch.where(usable, wanted, 0)).norm().clamp(min=1e-30)
            worst = max(worst, error.nan_to_num(torch.inf).item())
    return worst


@contextmanager
def on_entry(modules: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """A context in which `hook(module, args, kwargs)` is called before each of these modules."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


@contextmanager
def on_exit(modules: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """A context in which `hook(module, args, output)` is called after each of these modules."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        yield


class Replay:
    """A recorded call of a module, which can be repeated.

    Each repetition gets a copy of the arguments, since a call may write to them, as it does to a cache. The objects in
    `uncopied`, which are keyed by their id, are shared instead. While the original call is `paused`, its own arguments
    serve as the record, which saves a copy.
    """

    def __init__(
        self, module: nn.Module, args: Any, kwargs: Any, uncopied: dict[int, Any], paused: bool = False
    ) -> None:
        self.module = module
        self._uncopied = uncopied
        self._arguments = (args, kwargs) if paused else self._copy((args, kwargs))

    def of(self, other: nn.Module) -> "Replay":
        """A replay that calls the module `other` with the same arguments."""
        replay = copy.copy(self)
        replay.module = other
        return replay

    def _copy(self, arguments: Any) -> Any:
        return copy.deepcopy(arguments, ChainMap({}, self._uncopied))  # type: ignore[arg-type]

    def run(self) -> Any:
        """Repeat the call, and return the module's output."""
        args, kwargs = self._copy(self._arguments)
        return self.module(*args, **kwargs)

    def __call__(self) -> list[Tensor]:
        """Repeat the call, and return every float tensor of it that the rest of the model could see.

        Those are the output's tensors, followed by the arguments' as the call has left them.
        """
        args, kwargs = self._copy(self._arguments)
        output = self.module(*args, **kwargs)
        return [*float_tensors(output), *float_tensors([args, kwargs])]
