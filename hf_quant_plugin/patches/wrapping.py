"""Checking that another library's function has the signature that we expect, and replacing it by a wrapper.

Targets are named as for `pkgutil.resolve_name`, such as `peft:PeftModel.save_pretrained`. A wrapper is called as
`wrapper(original, *args, **kwargs)`.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from pkgutil import resolve_name
from types import FunctionType
from typing import Any, NamedTuple

import wrapt

#: The function that a wrapper replaces, which is the wrapper's first argument.
Original = Callable[..., Any]


class Patch(NamedTuple):
    """A function or method of another library, and the wrapper that replaces it."""

    target: str
    wrapper: Callable[..., Any]
    #: The names of the parameters that the wrapper needs the target to have, in order and separated by spaces.
    parameters: str = ""


def has_moved(target: str, parameters: str = "", in_order: bool = True) -> bool:
    """Whether `target` is gone, or lacks one of `parameters`, or with `in_order` has them in another order."""
    needed = parameters.split()
    try:
        function = resolve_name(target)
        if not needed:
            return False
        found = [name for name in inspect.signature(function).parameters if name in needed]
    except (ImportError, AttributeError, TypeError, ValueError):
        return True
    return found != needed if in_order else len(found) != len(needed)


def short_name(target: str) -> str:
    """The name of a target without its module, for messages."""
    return target.partition(":")[2]


def patch(target: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function, a method or a read-only property by one that calls `wrapper(original, ...)`."""
    owner, attribute, found = wrapt.resolve_path(*target.split(":"))
    original: Any = found.fget if isinstance(found, property) else getattr(found, "__func__", found)

    # wrapt's own FunctionWrapper is a proxy, which cannot be pickled, so the replacement is a plain function.
    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if isinstance(found, classmethod | staticmethod | property):
        setattr(owner, attribute, type(found)(patched))
    else:
        setattr(owner, attribute, patched)


def patch_everywhere(target: str, wrapper: Callable[..., Any]) -> bool:
    """Patch a function also for code that has already imported it by name, and return whether that was possible.

    A method is looked up at each call, so it is simply replaced. A function keeps its identity and gets other code.
    """
    if "." in short_name(target):
        patch(target, wrapper)
        return True
    function = inspect.unwrap(resolve_name(target))
    if not isinstance(function, FunctionType) or function.__closure__:
        return False
    original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    function.__code__ = _forward.__code__
    function.__defaults__ = None
    function.__kwdefaults__ = {"_patched": partial(wrapper, original)}
    vars(function)["__wrapped__"] = original
    return True


def _forward(*args: Any, _patched: Callable[..., Any], **kwargs: Any) -> Any:
    """The code that `patch_everywhere` gives a function. It runs with that function's globals, so it uses none."""
    return _patched(*args, **kwargs)
