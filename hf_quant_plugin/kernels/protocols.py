"""What a module needs of its kernel, on any device."""

from typing import Protocol

import torch
from torch import Tensor


class Kernel(Protocol):
    """The product of one packed Linear, from `[..., K]` to `[..., N]` in the input's dtype.

    A kernel refers to the layer's codes without copying them, and records no gradient.
    """

    #: Whether `select_experts_kernel` can join the kernels of this kind into one for all experts.
    joins_experts: bool

    @property
    def name(self) -> str:
        """The name that `print(model)` shows for the kernel."""

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor: ...


class ExpertsKernel(Protocol):
    """The product of one projection for all experts of a mixture at once.

    It takes inputs `[T, K]` and each token's chosen experts `[T, C]`, and returns `[T * C, N]`. An index that names no
    expert gives zeros. The result is None if the kernel cannot take the call.
    """

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor | None: ...

    def check(self, dtype: torch.dtype) -> None:
        """Compare the kernel with the reference now, for every number of tokens of `dtype`."""
