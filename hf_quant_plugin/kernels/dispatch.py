"""Choosing the kernel for a layer."""

import warnings
from collections.abc import Mapping
from functools import cache
from typing import Protocol

from torch import Tensor

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels import native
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
    device = tensors["weight_scale"].device
    if backend == "auto" and device.type == "cpu" and native.MISSING:
        warn_once("the C extension is not built. Install a C compiler, then reinstall hf-quant-plugin")
    elif backend == "auto" and device.type == "cpu":
        isa = native.choose_isa()
        try:
            return native.native_kernel(scheme, tensors, in_features, quantize_activations, isa)
        except ValueError as error:
            warn_once(f"the C kernels cannot read a layer of {scheme}: {error}")
    return ReferenceKernel(scheme, tensors, quantize_activations)


@cache
def warn_once(reason: str) -> None:
    warnings.warn(f"Packed layers run on the slow torch reference: {reason}.", FallbackWarning, stacklevel=3)
