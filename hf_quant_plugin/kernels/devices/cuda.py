"""NVIDIA's and AMD's GPUs. torch calls both "cuda"."""

from functools import cached_property
from typing import Literal

import torch

from hf_quant_plugin.kernels.devices.base import Device, KernelMaker, Precision


class TritonDevice(Device):
    """A GPU that `torch.cuda` drives, and whose best kernels are Triton's."""

    collective_backend = "cpu:gloo,cuda:nccl"
    #: How a user gets Triton for this kind of GPU.
    triton_advice: str

    @property
    def model_name(self) -> str:
        return torch.cuda.get_device_name(self.place)

    @cached_property
    def has_triton(self) -> bool:
        """Whether the Triton kernels can be imported."""
        try:
            import hf_quant_plugin.kernels.gpu.linear  # noqa: F401
        except ImportError:
            return False
        return True

    def kernels(self, int8: bool = False) -> list[KernelMaker]:
        if not self.has_triton:
            return []
        from hf_quant_plugin.kernels.gpu.linear import TritonKernel

        return [TritonKernel]

    @property
    def missing_kernels(self) -> str | None:
        return None if self.has_triton else f"Triton is missing. {self.triton_advice}"

    @property
    def joins_experts(self) -> bool:
        return self.has_triton

    @property
    def column_loop(self) -> Literal["c", "triton"]:
        return "triton" if self.has_triton else "c"

    def free_memory(self) -> int:
        # The driver counts the blocks that torch has cached as taken.
        cached = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        return torch.cuda.mem_get_info(self.place)[0] + cached


class Nvidia(TritonDevice):
    """An NVIDIA GPU."""

    triton_advice = "Run pip install triton, or on Windows pip install 'hf-quant-plugin[triton]'"

    @cached_property
    def fast_precision(self) -> Precision:  # type: ignore[override]
        return "bfloat16" if torch.cuda.get_device_capability(self.place) >= (8, 0) else "float32"


class Rocm(TritonDevice):
    """An AMD GPU. Its version is no compute capability, although torch reports it as one."""

    triton_advice = "Reinstall torch's build for ROCm, which brings its own"

    @cached_property
    def fast_precision(self) -> Precision:  # type: ignore[override]
        # The matrix units of CDNA 2 and later, and of RDNA 3 and later, take bfloat16.
        target = torch.cuda.get_device_properties(self.place).gcnArchName
        return "bfloat16" if target.startswith(("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")) else "float32"
