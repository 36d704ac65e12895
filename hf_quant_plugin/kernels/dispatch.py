"""Choosing the kernel for a layer."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels.reference import ReferenceKernel

BACKENDS = ("auto", "reference")


class Kernel(Protocol):
    """`[..., K]` to `[..., N]` in the input's dtype. It refers to the layer's tensors and records no gradient."""

    name: str

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor: ...


def select_kernel(
    scheme: Scheme,
    tensors: Mapping[str, Tensor],
    in_features: int,
    backend: str = "auto",
    quantize_activations: bool = True,
) -> Kernel:
    """The fastest kernel for these tensors, given under their stored names and dtypes, on their device."""
    return ReferenceKernel(scheme, tensors, quantize_activations)
