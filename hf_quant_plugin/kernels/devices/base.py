"""The interface of a device, with the answers for an accelerator of which nothing else is known."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Literal, TypeVar

import torch
from torch import Tensor

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.grids import FP8
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.kernels.protocols import Kernel
from hf_quant_plugin.kernels.torch_products import Method, TorchKernel, readable_as
from hf_quant_plugin.utils.memory import free_host_memory

T = TypeVar("T")
#: A number type in which calibration multiplies large matrices.
Precision = Literal["float32", "bfloat16", "int8"]
#: A function that makes a layer's kernel from its scheme, its stored tensors, its number of inputs, and whether it
#: quantizes them. It raises ValueError for a layer that it cannot read.
KernelMaker = Callable[[Scheme, Mapping[str, Tensor], int, bool], Kernel]


class Device:
    """What this package knows about one torch device: its kernels, its memory, and how to calibrate on it."""

    #: Whether the device's memory is the host's, as torch sees it.
    is_host = False
    #: The dtypes of which the device cannot hold a tensor.
    missing_dtypes: frozenset[torch.dtype] = frozenset()
    #: The backend of `torch.distributed` for ranks on such devices, or None if they cannot share a run.
    collective_backend: str | None = None
    #: Whether the device can `record` its work.
    has_graphs = False
    #: The tokens in a batch of calibration, and in one of the sensitivity pass, whose logits are held twice.
    batch_tokens = 8192
    sensitivity_tokens = 2048

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def __str__(self) -> str:
        return f"{self.place} ({self.model_name})" if self.model_name else str(self.place)

    @property
    def model_name(self) -> str:
        """The maker's name for the hardware, or an empty string."""
        return ""

    def kernels(self, int8: bool = False) -> list[KernelMaker]:
        """The device's fast kernels, best first. With `int8`, they may round a prompt's activations to 8 bits."""
        if not self.torch_methods:
            return []
        return [partial(TorchKernel, methods=self.torch_methods, is_capturing=self.is_capturing)]

    @property
    def torch_methods(self) -> list[Method]:
        """torch's own int4 and int8 products on the device, best first."""
        return []

    @property
    def missing_kernels(self) -> str | None:
        """Why the device lacks its best kernels, with the remedy, or None if it has them."""
        return None if self.torch_methods else f"there are no kernels for the device {self.place.type!r}"

    def decodes_fast(self, scheme: Scheme) -> bool:
        """Whether the device has a fast kernel for the usual layers of this scheme."""
        return any(method.reads in readable_as(scheme) for method in self.torch_methods)

    @property
    def outruns_cpu(self) -> bool:
        """Whether a packed model writes text faster here than on the C kernels, given a fast kernel for each layer."""
        return True

    @property
    def joins_experts(self) -> bool:
        """Whether the device has kernels that run all experts of a mixture at once."""
        return False

    def is_capturing(self) -> bool:
        """Whether a graph is being recorded, so that nothing may wait for the device."""
        return False

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Record what `work` asks of the device as a graph, without running it. This needs `has_graphs`.

        Returns the result of `work`, and a function that runs the graph and so fills that result's tensors. Work that
        waits for the device raises RuntimeError.
        """
        raise NotImplementedError

    @property
    def column_loop(self) -> Literal["c", "triton"]:
        """The compiled loop that quantizes columns one by one. The one in C takes each block of columns to the host."""
        return "c"

    @property
    def fast_precision(self) -> Precision:
        """The precision in which the device multiplies large matrices fastest.

        It follows from the device's instructions and not from a timing, so that a resumed run computes the same values.
        """
        return "float32"

    @property
    def widest_float(self) -> torch.dtype:
        """The most precise dtype that the device computes in."""
        return torch.float32 if torch.float64 in self.missing_dtypes else torch.float64

    def refusal(self, grids: Iterable[QuantArgs | None]) -> str | None:
        """Why the device cannot compute with one of these grids of weights, inputs or caches, or None if it can."""
        if FP8 in self.missing_dtypes:
            for args in grids:
                if args is not None and args.type == "float" and (args.num_bits == 8 or args.grid.has_global_scale):
                    return f"{self.place.type} has no float8, which {args.grid} needs"
        return None

    def require(self, grids: Iterable[QuantArgs | None]) -> None:
        """Raise UnsupportedError unless the device can compute with all of these grids."""
        if reason := self.refusal(grids):
            raise UnsupportedError(f'The device {reason}. Use the CPU: --device cpu, device="cpu" or device_map="cpu".')

    def free_memory(self) -> int:
        """The number of bytes that this process may still allocate on the device."""
        return free_host_memory()

    def activation_budget(self) -> int:
        """The number of bytes of activations that a run keeps in the device's memory, unless the user sets it."""
        return self.free_memory() // 3

    def release_memory(self) -> None:
        """Give back the memory that torch's allocator has cached."""
        if release := getattr(torch.get_device_module(self.place), "empty_cache", None):
            release()


def grids_of(schemes: Iterable[Scheme]) -> list[QuantArgs | None]:
    """The grids of the weights and of the inputs of these schemes, as `Device.refusal` takes them."""
    return [args for scheme in schemes for args in (scheme.weights, scheme.input_activations)]
