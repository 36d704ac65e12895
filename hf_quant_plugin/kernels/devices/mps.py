"""The GPU of a Mac."""

import torch

from hf_quant_plugin.formats.grids import FP8
from hf_quant_plugin.kernels.devices.base import Device
from hf_quant_plugin.utils.memory import free_host_memory


class Mps(Device):
    """Apple's GPU, which shares its memory with the CPU."""

    missing_dtypes = frozenset({torch.float64, FP8})

    @property
    def outruns_cpu(self) -> bool:
        # Both read the weights from the same memory, and only the CPU decodes a token in one call.
        return False

    def free_memory(self) -> int:
        in_use = torch.mps.current_allocated_memory()
        cached = torch.mps.driver_allocated_memory() - in_use
        return max(min(torch.mps.recommended_max_memory() - in_use, free_host_memory() + cached), 0)
