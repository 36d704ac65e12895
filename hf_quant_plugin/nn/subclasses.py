"""Giving one module a faster `forward` through a subclass, which keeps its tensors, its hooks and its class's name."""

from collections.abc import Callable
from functools import cache, wraps
from inspect import isfunction
from typing import Any

from torch import nn

#: A faster version of a module's `forward`. It takes the module and the call's positional and keyword arguments, and
#: returns None to leave the call to the original `forward`.
Fast = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_Members = tuple[tuple[str, Any], ...]


def original_class(module: nn.Module) -> Any:
    """The class that a module had before `set_fast_function`, or else its present class."""
    return type(module).__dict__.get("_unaccelerated", type(module))


def fast_function(module: nn.Module) -> Fast | None:
    """The function that `set_fast_function` has given a module, or None."""
    return type(module).__dict__.get("_fast")


def is_patched(module: nn.Module) -> bool:
    """Whether a method of the original class has been replaced since the module got its fast function."""
    accelerated: Any = type(module)
    original = accelerated._unaccelerated
    return any(getattr(original, name, None) is not method for name, method in accelerated._replaced)


def _methods(cls: type[nn.Module]) -> _Members:
    """The `forward` of a class, and the functions that the class itself defines."""
    names = dict.fromkeys(["forward", *(name for name, member in vars(cls).items() if isfunction(member))])
    return tuple((name, getattr(cls, name)) for name in names)


def set_fast_function(module: nn.Module, fast: Fast | None, **members: Any) -> None:
    """Make a module try `fast` before its own `forward`. If `fast` is None, the module gets its original class back.

    `members` are further methods for the subclass.
    """
    original = original_class(module)
    wanted = original if fast is None else _subclass(original, _methods(original), fast, tuple(members.items()))
    if type(module) is not wanted:
        module.__class__ = wanted


def _blank(original: Any, fast: Fast, members: _Members) -> nn.Module:
    """An uninitialized module of the fast subclass. Pickle calls this, since it cannot find that class by name."""
    return object.__new__(_subclass(original, _methods(original), fast, members))


@cache
def _subclass(original: type[nn.Module], replaced: _Members, fast: Fast, members: _Members) -> type[nn.Module]:
    """Return a subclass in which `fast` stands for `replaced`, the original's present methods.

    The subclass has the original's name, which recipes, device maps and weight initialisers go by.
    """

    @wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = fast(self, args, kwargs)
        return original.forward(self, *args, **kwargs) if result is None else result

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original, fast, members), self.__getstate__()

    own = {"forward": forward, "__reduce_ex__": reduce, "__module__": original.__module__, "_replaced": replaced}
    return type(original.__name__, (original,), {**own, **dict(members), "_unaccelerated": original, "_fast": fast})
