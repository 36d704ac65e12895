"""Replacing the `forward` of one module for a while."""

from contextlib import ExitStack
from typing import Any

from torch import nn


def override_forward(module: nn.Module, forward: Any, until: ExitStack) -> None:
    """Replace one module's `forward` until the stack closes."""
    if "forward" in module.__dict__:
        until.callback(module.__dict__.update, forward=module.__dict__["forward"])
    else:
        until.callback(module.__dict__.pop, "forward")
    module.__dict__["forward"] = forward
