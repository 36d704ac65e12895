"""Faster products for the Linear layers that stay unquantized, such as the head."""

from torch import nn


def accelerate_dense(model: nn.Module, backend: str) -> None:
    """Route the model's 16-bit Linear layers through the native kernel, where there is one."""
