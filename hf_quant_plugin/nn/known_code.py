"""Telling the code that the C kernels may replace from code that a program has put in its place."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

from torch import nn

#: The packages whose code may be replaced. Any other code may do more than its result shows. The `kernels` package is
#: among them because transformers has it wrap the attention.
_KNOWN_PACKAGES = ("transformers.", "kernels.", "torch.", "peft.", "hf_quant_plugin.")


def is_known_code(function: Any) -> bool:
    """Whether a function, and all that it wraps, come from transformers, torch, PEFT or this package."""
    is_known = getattr(function, "__globals__", {}).get("__name__", "").startswith(_KNOWN_PACKAGES)
    return is_known and (not hasattr(function, "__wrapped__") or is_known_code(function.__wrapped__))


def _names_in(code: CodeType) -> Iterator[str]:
    """The names of the globals and attributes that a function's code uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def foreign_helper(classes: Iterable[type[nn.Module]]) -> str | None:
    """The name of a patched method or function that the `forward` of one of these classes calls, or None.

    A patched helper may agree with the original on the few tokens of a check, and differ on longer inputs.
    """
    waiting: list[tuple[type[nn.Module], Callable[..., Any]]] = [(cls, cls.forward) for cls in classes]
    seen = set()
    while waiting:
        cls, function = waiting.pop()
        function = inspect.unwrap(function)
        if function in seen or not function.__globals__["__name__"].startswith("transformers.models."):
            continue
        seen.add(function)
        for name in _names_in(function.__code__):
            helper = function.__globals__.get(name, vars(cls).get(name))
            # The `kernels` package turns some functions into modules.
            helper = helper.forward if isinstance(helper, nn.Module) else getattr(helper, "__func__", helper)
            if callable(helper) and not isinstance(helper, type):
                if not is_known_code(helper):
                    return name
                waiting.append((cls, helper))
    return None
