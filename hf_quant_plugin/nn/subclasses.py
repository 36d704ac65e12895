"""Giving one module a faster `forward`, by a subclass. It keeps its tensors, its hooks and the name of its class."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

#: Takes the module and the positional and keyword arguments. None hands the call to the original `forward`.
Fast = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_Members = tuple[tuple[str, Any], ...]


def original_class(module: nn.Module) -> Any:
    return type(module).__dict__.get("_unaccelerated", type(module))


def fast_function(module: nn.Module) -> Fast | None:
    return type(module).__dict__.get("_fast")


def is_patched(module: nn.Module) -> bool:
    """Whether the `forward` of the original class has been replaced since the module got its fast function."""
    accelerated: Any = type(module)
    return accelerated._replaced is not accelerated._unaccelerated.forward


def set_fast_function(module: nn.Module, fast: Fast | None, **members: Any) -> None:
    """Try `fast` before the module's own `forward`, or with None stop doing so. `members` are further methods."""
    original = original_class(module)
    wanted = original if fast is None else _subclass(original, original.forward, fast, tuple(members.items()))
    if type(module) is not wanted:
        module.__class__ = wanted


def _blank(original: Any, fast: Fast, members: _Members) -> nn.Module:
    return object.__new__(_subclass(original, original.forward, fast, members))


@cache
def _subclass(
    original: type[nn.Module], replaced: Callable[..., Any], fast: Fast, members: _Members
) -> type[nn.Module]:
    """Return a subclass in which `fast` stands for `replaced`, the original's present `forward`.

    The subclass has the original's name, which recipes, device maps and weight initialisers go by.
    """

    @wraps(replaced)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = fast(self, args, kwargs)
        return original.forward(self, *args, **kwargs) if result is None else result

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original, fast, members), self.__getstate__()

    own = {"forward": forward, "__reduce_ex__": reduce, "__module__": original.__module__, "_replaced": replaced}
    return type(original.__name__, (original,), {**own, **dict(members), "_unaccelerated": original, "_fast": fast})
