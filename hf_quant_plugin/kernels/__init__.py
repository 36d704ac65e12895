"""Matrix products on packed weights: the torch reference, the C extension and Triton."""

from hf_quant_plugin.kernels.dispatch import BACKENDS, select_experts_kernel, select_kernel
from hf_quant_plugin.kernels.protocols import ExpertsKernel, Kernel

__all__ = ["BACKENDS", "ExpertsKernel", "Kernel", "select_experts_kernel", "select_kernel"]
