"""Checking that a private function is as we know it, and wrapping it."""

import inspect
from collections.abc import Callable, Iterator
from functools import wraps
from pkgutil import resolve_name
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
