"""Checking that a private function is as we know it, and wrapping it."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pkgutil import resolve_name
from types import FunctionType
from typing import Any


def moved(ordered: dict[str, str], unordered: dict[str, str]) -> Iterator[str]:
    """The names that are gone, or that lack the parameters given for them."""
    for name, needed in {**ordered, **unordered}.items():
        try:
            target, wanted = resolve_name(name), needed.split()
            found = [key for key in inspect.signature(target).parameters if key in wanted] if wanted else []
        except (ImportError, AttributeError, TypeError, ValueError):
            yield name.partition(":")[2]
            continue
        if (found != wanted) if name in ordered else (len(found) != len(wanted)):
            yield name.partition(":")[2]


def patch(name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function or method by `wrapper(original, ...)`."""
    module, _, path = name.partition(":")
    owner_name, _, attribute = path.rpartition(".")
    owner = resolve_name(f"{module}:{owner_name}")
    found = inspect.getattr_static(owner, attribute)
    original = getattr(found, "__func__", found)

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, attribute, type(found)(patched) if isinstance(found, classmethod | staticmethod) else patched)


def patch_everywhere(name: str, wrapper: Callable[..., Any]) -> bool:
    """Like `patch`, but also for code that has imported the function already. Returns whether that was possible.

    A method is looked up at each call, so it is simply replaced. A function keeps its identity and gets other code.
    """
    if "." in name.partition(":")[2]:
        patch(name, wrapper)
        return True
    function = inspect.unwrap(resolve_name(name))
    if not isinstance(function, FunctionType) or function.__closure__:
        return False
    original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
    function.__code__, function.__defaults__ = _forward.__code__, None
    function.__kwdefaults__ = {"_patched": partial(wrapper, original)}
    vars(function)["__wrapped__"] = original
    return True


def _forward(*args: Any, _patched: Callable[..., Any], **kwargs: Any) -> Any:
    """The code of a patched function. It runs with that function's globals, so it uses only its arguments."""
    return _patched(*args, **kwargs)
