"""The GPU of a Mac."""

import math

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids import FP8
from hf_quant_plugin.kernels.devices.base import Device
from hf_quant_plugin.kernels.torch_products import Method, int8_methods
from hf_quant_plugin.utils.memory import free_host_memory


def _int4_product(x: Tensor, words: Tensor, group_size: int, scales_and_offsets: Tensor) -> Tensor:
    # On MPS, torch's layout is the stored one, under the shape that CUDA's has.
    return torch._weight_int4pack_mm(x, words.view(len(words) // 8, -1, 32, 1), group_size, scales_and_offsets)


class Mps(Device):
    """Apple's GPU, which shares its memory with the CPU."""

    missing_dtypes = frozenset({torch.float64, FP8})

    @property
    def torch_methods(self) -> list[Method]:
        # The int4 product reads the weights once for each token.
        return [Method("int4 product", "offsets", _int4_product, most_tokens=64), *int8_methods(math.inf)]

    @property
    def outruns_cpu(self) -> bool:
        # Both read the weights from the same memory, and only the CPU decodes a token in one call.
        return False

    def free_memory(self) -> int:
        in_use = torch.mps.current_allocated_memory()
        cached = torch.mps.driver_allocated_memory() - in_use
        return max(min(torch.mps.recommended_max_memory() - in_use, free_host_memory() + cached), 0)
