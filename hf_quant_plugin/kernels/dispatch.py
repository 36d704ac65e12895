"""Choosing the kernel for a layer."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache

from torch import Tensor

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.kernels.protocols import ExpertsKernel, Kernel
from hf_quant_plugin.kernels.reference import ReferenceKernel, warn_of_reference

#: The values of `backend`. "int8" is like "auto", except that a CPU rounds a prompt's activations to int8 in blocks.
BACKENDS = ("auto", "int8", "reference")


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
    place = tensors["weight_scale"].device
    if backend != "reference" and place.type != "meta":
        device = device_for(place)
        reasons = []
        for make in device.kernels(int8=backend == "int8"):
            try:
                kernel = make(scheme, tensors, in_features, quantize_activations)
            except ValueError as error:
                reasons.append(f"the kernels cannot read a layer of {scheme}: {error}")
                continue
            if reason := device.missing_kernels or next(iter(reasons), None):
                _warn_of_second_best(kernel.name, reason)
            return kernel
        warn_of_reference(device.missing_kernels or reasons[0])
    return ReferenceKernel(scheme, tensors, quantize_activations)


@cache
def _warn_of_second_best(name: str, reason: str) -> None:
    warnings.warn(f"Packed layers run on the slower {name} kernel: {reason}.", FallbackWarning, stacklevel=3)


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
