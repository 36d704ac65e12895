"""Intel's GPUs."""

import math
from contextlib import suppress
from functools import cached_property

import torch

from hf_quant_plugin.kernels.devices.base import Device, Precision
from hf_quant_plugin.kernels.torch_products import Method, int8_methods


class Xpu(Device):
    """An Intel GPU."""

    @property
    def model_name(self) -> str:
        return torch.xpu.get_device_name(self.place)

    @property
    def torch_methods(self) -> list[Method]:
        # Both int4 products read the stored layout. The first is oneDNN's.
        return [
            Method("int4 product with zero points", "zero points", torch._weight_int4pack_mm_with_scales_and_zeros),
            Method("int4 product", "offsets", torch._weight_int4pack_mm),
            *int8_methods(math.inf),
        ]

    @cached_property
    def missing_dtypes(self) -> frozenset[torch.dtype]:  # type: ignore[override]
        return frozenset() if torch.xpu.get_device_properties(self.place).has_fp64 else frozenset({torch.float64})

    @cached_property
    def fast_precision(self) -> Precision:
        has_matrix_units = torch.xpu.get_device_properties(self.place).has_subgroup_matrix_multiply_accumulate
        return "bfloat16" if has_matrix_units else "float32"

    def free_memory(self) -> int:
        reserved = torch.xpu.memory_reserved(self.place)
        free = torch.xpu.get_device_properties(self.place).total_memory - reserved
        with suppress(RuntimeError):  # Some drivers cannot tell what other processes hold.
            free = torch.xpu.mem_get_info(self.place)[0]
        return free + reserved - torch.xpu.memory_allocated(self.place)
