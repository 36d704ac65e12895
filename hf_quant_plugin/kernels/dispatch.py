"""Choosing the kernel for a layer."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels import native
from hf_quant_plugin.kernels.reference import ReferenceKernel, warn_of_reference

#: The values of `backend`. "int8" is like "auto", except that a CPU rounds a prompt's activations to int8 in blocks.
BACKENDS = ("auto", "int8", "reference")


class Kernel(Protocol):
    """The product of one packed Linear, from `[..., K]` to `[..., N]` in the input's dtype.

    A kernel refers to the layer's tensors without copying them, and records no gradient.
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


def select_kernel(
    scheme: Scheme,
    tensors: Mapping[str, Tensor],
    in_features: int,
    backend: str = "auto",
    quantize_activations: bool = True,
) -> Kernel:
    """The fastest kernel for a packed Linear, on the device that holds its tensors.

    `tensors` have their stored names and dtypes. If no fast kernel can read them, this warns and returns the reference.
    """
    device = tensors["weight_scale"].device.type
    if backend != "reference" and device != "meta":
        try:
            return _fast_kernel(device, scheme, tensors, in_features, quantize_activations, backend == "int8")
        except _Unavailable as error:
            warn_of_reference(str(error))
    return ReferenceKernel(scheme, tensors, quantize_activations)


def select_experts_kernel(kernels: Sequence[Kernel], biases: Sequence[Tensor | None]) -> ExpertsKernel | None:
    """One kernel for the same projection of all experts, or None if the experts' own kernels cannot be joined."""
    if not all(kernel.joins_experts for kernel in kernels):
        return None
    from hf_quant_plugin.kernels.gpu.experts import TritonExperts

    try:
        return TritonExperts(kernels, biases)
    except ValueError as error:
        warnings.warn(f"Packed experts run one by one, which is slow: {error}.", FallbackWarning, stacklevel=2)
        return None


class _Unavailable(Exception):
    """Raised with the reason why no fast kernel can run a layer."""


def _fast_kernel(
    device: str, scheme: Scheme, tensors: Mapping[str, Tensor], columns: int, quantize_activations: bool, int8: bool
) -> Kernel:
    """The C or Triton kernel for a layer on a type of device. Raises `_Unavailable` if there is none."""
    build: Callable[..., Kernel]
    if device == "cpu":
        if native.MISSING:
            raise _Unavailable(f"the C extension is not built ({native.MISSING}). Install a C compiler, then reinstall")
        build = partial(native.native_kernel, isa=native.choose_isa(), int8=int8)
    elif device == "cuda":
        try:
            from hf_quant_plugin.kernels.gpu.linear import TritonKernel as build
        except ImportError:
            raise _Unavailable("Triton is missing. Run pip install 'hf-quant-plugin[triton]'") from None
    else:
        raise _Unavailable(f"there are no kernels for the device {device!r}")
    try:
        return build(scheme, tensors, columns, quantize_activations)
    except ValueError as error:
        raise _Unavailable(f"the kernels cannot read a layer of {scheme}: {error}") from None
