"""Launching Triton programs, and what the choice of one needs to know about the device."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: The options of every launch. Triton warns if the first is left to its default, and decoding lets integers overflow
#: on purpose.
OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}


class Hardware(NamedTuple):
    """The facts about a GPU that decide the methods and the tile sizes."""

    #: The number of streaming multiprocessors.
    processors: int
    #: The compute capability, such as 90 for sm_90.
    architecture: int


@cache
def hardware(device: torch.device) -> Hardware:
    """The `Hardware` of a device. Triton's interpreter, which runs on the CPU, counts as a small Hopper GPU."""
    if device.type != "cuda":
        return Hardware(4, 90)
    properties = torch.cuda.get_device_properties(device)
    return Hardware(properties.multi_processor_count, 10 * properties.major + properties.minor)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which programs are launched on this device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class Launcher:
    """A Triton program with its last arguments bound, which is launched without Triton's own dispatch.

    That dispatch takes several times as long as a layer's product for one token. Without it, the first arguments must
    have the same types and alignment in every call.
    """

    def __init__(self, program: Any, bound: dict[str, Any], **options: int) -> None:
        self.program = program
        self._options = OPTIONS | options
        self.bound = {name: bound[name] for name in program.arg_names if name in bound}
        self._last = tuple(self.bound.values())
        self._compiled: Any = None

    def compile(self, *arguments: Any) -> Any:
        """Compile the program for these first arguments, without running it."""
        return self.program.warmup(*arguments, *self._last, grid=(1,), **self._options)

    def __call__(self, grid: tuple[int, int, int], first: Tensor, *others: Any) -> None:
        if not first.is_cuda:  # Triton's interpreter compiles nothing.
            self.program[grid](first, *others, *self._last, **self._options)
            return
        if self._compiled is None:
            self._compiled = self.compile(first, *others)
        self._compiled[grid](first, *others, *self._last)
