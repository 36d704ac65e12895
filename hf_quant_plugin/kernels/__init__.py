"""Matrix products on packed weights: the torch reference, the C extension and Triton."""

from hf_quant_plugin.kernels.dispatch import BACKENDS, ExpertsKernel, Kernel, select_experts_kernel, select_kernel

__all__ = ["BACKENDS", "ExpertsKernel", "Kernel", "select_experts_kernel", "select_kernel"]
