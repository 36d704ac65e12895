"""Forward hooks, and replaying a module's call to see what a change of weights does to its output."""

import copy
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def first_tensor(args: Iterable[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """A module's main input: the first tensor among its arguments."""
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


def float_tensors(value: Any, depth: int = 6) -> Iterator[Tensor]:
    """The float tensors in an output or in arguments, those inside caches too."""
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield value
    elif depth and not isinstance(value, nn.Module | type):
        items = value.values() if isinstance(value, Mapping) else value
        for item in items if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {}).values():
            yield from float_tensors(item, depth - 1)


def distance(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The largest relative L2 distance between pairs. Entries that are not finite in `expected` are masks."""
    actual, expected, worst = list(actual), list(expected), 0.0
    if [t.shape for t in actual] != [t.shape for t in expected]:
        return torch.inf
    for got, wanted in zip(actual, expected, strict=True):
        if not torch.equal(got, wanted):
            usable = wanted.abs() < 1e30
            error = torch.where(usable, got - wanted, 0).double().norm()
            error = error / torch.where(usable, wanted, 0).double().norm().clamp(min=1e-30)
            worst = max(worst, error.nan_to_num(torch.inf).item())
    return worst


@contextmanager
def on_entry(modules: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """Call `hook(module, args, kwargs)` before each of these modules."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


@contextmanager
def on_exit(modules: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """Call `hook(module, args, output)` after each of these modules."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        yield


class Replay:
    """One call of a module. The arguments are copied, since a call may write to them, as it does to a cache.

    While the original call is `paused`, its own arguments serve as the record.
    """

    def __init__(
        self, module: nn.Module, args: Any, kwargs: Any, uncopied: dict[int, Any], paused: bool = False
    ) -> None:
        self.module, self._uncopied = module, uncopied
        self._arguments = (args, kwargs) if paused else self._copy((args, kwargs))

    def of(self, other: nn.Module) -> "Replay":
        """The same arguments for another module."""
        replay = copy.copy(self)
        replay.module = other
        return replay

    def _copy(self, arguments: Any) -> Any:
        return copy.deepcopy(arguments, ChainMap({}, self._uncopied))  # type: ignore[arg-type]

    def run(self) -> Any:
        """The call's output."""
        args, kwargs = self._copy(self._arguments)
        return self.module(*args, **kwargs)

    def __call__(self) -> list[Tensor]:
        """Everything that the rest of the model can see of the call: its output, then its arguments afterwards."""
        args, kwargs = self._copy(self._arguments)
        output = self.module(*args, **kwargs)
        return [*float_tensors(output), *float_tensors([args, kwargs])]
