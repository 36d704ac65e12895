"""Matrix products on packed weights: the torch reference, the C extension and Triton."""

from hf_quant_plugin.kernels.dispatch import BACKENDS, Kernel, select_kernel

__all__ = ["BACKENDS", "Kernel", "select_kernel"]
