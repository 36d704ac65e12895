"""NVIDIA's and AMD's GPUs. torch calls both "cuda"."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels.devices.base import Device, KernelMaker, Precision, T
from hf_quant_plugin.kernels.torch_products import Method, int8_methods


def _int4_product(x: Tensor, words: Tensor, group_size: int, scales_and_offsets: Tensor) -> Tensor:
    """torch's int4 product, whose layout is made for each call, so that the layer holds its weights once."""
    tiles = torch._convert_weight_to_int4pack(words.view(torch.uint8), 2 if x.shape[1] % 128 else 8)
    # torch takes the upper half of a byte for the earlier column, so the inputs change places instead.
    swapped = x.unflatten(1, (-1, 2)).flip(2).flatten(1).contiguous()
    return torch._weight_int4pack_mm(swapped, tiles, group_size, scales_and_offsets)


class TritonDevice(Device):
    """A GPU that `torch.cuda` drives, and whose best kernels are Triton's."""

    collective_backend = "cpu:gloo,cuda:nccl"
    has_graphs = True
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
            return super().kernels()
        from hf_quant_plugin.kernels.gpu.linear import TritonKernel

        return [TritonKernel, *super().kernels()]

    @property
    def torch_methods(self) -> list[Method]:
        # The int8 product uses no matrix units. The int4 one needs those that multiply bfloat16.
        int4 = Method("int4 product", "offsets", _int4_product, most_tokens=256, dtypes=(torch.bfloat16,))
        return [int4, *int8_methods(8)] if self.fast_precision == "bfloat16" else int8_methods(8)

    def decodes_fast(self, scheme: Scheme) -> bool:
        if not self.has_triton:
            return super().decodes_fast(scheme)
        from hf_quant_plugin.kernels.gpu.tiling import FORMATS

        return scheme.format in FORMATS or super().decodes_fast(scheme)

    @property
    def missing_kernels(self) -> str | None:
        return None if self.has_triton else f"Triton is missing. {self.triton_advice}"

    @property
    def joins_experts(self) -> bool:
        return self.has_triton

    @property
    def column_loop(self) -> Literal["c", "triton"]:
        return "triton" if self.has_triton else "c"

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    @cached_property
    def _recording_stream(self) -> torch.cuda.Stream:
        stream = torch.cuda.Stream(self.place)
        with torch.cuda.stream(stream):  # cuBLAS sets itself up for each stream, which it cannot do in a graph.
            square = torch.ones(16, 16, dtype=torch.float32, device=self.place)
            torch.nn.functional.linear(square, square, square[0])
        return stream

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        recording = torch.cuda.graph(graph, stream=self._recording_stream, capture_error_mode="thread_local")
        with torch.cuda.device(self.place), recording, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            # A wait then raises in torch. If it reached the driver, the recording could not be ended cleanly.
            torch.cuda.set_sync_debug_mode("error")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return result, graph.replay

    def free_memory(self) -> int:
        # The driver counts the blocks that torch has cached as taken.
        cached = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        return torch.cuda.mem_get_info(self.place)[0] + cached


class Nvidia(TritonDevice):
    """An NVIDIA GPU."""

    triton_advice = "Run pip install triton, or on Windows pip install 'hf-quant-plugin[triton]'"

    @cached_property
    def fast_precision(self) -> Precision:
        return "bfloat16" if torch.cuda.get_device_capability(self.place) >= (8, 0) else "float32"


class Rocm(TritonDevice):
    """An AMD GPU. Its version is no compute capability, although torch reports it as one."""

    triton_advice = "Reinstall torch's build for ROCm, which brings its own"

    @cached_property
    def fast_precision(self) -> Precision:
        # The matrix units of CDNA 2 and later, and of RDNA 3 and later, take bfloat16.
        target = torch.cuda.get_device_properties(self.place).gcnArchName
        return "bfloat16" if target.startswith(("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")) else "float32"
