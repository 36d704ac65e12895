"""Launching Triton programs, and what the choice of one needs to know about the device."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from itertools import starmap
from operator import itemgetter
from threading import Timer
from typing import Any, NamedTuple

import torch
from torch import Tensor

Grid = tuple[int, int, int]
#: Whether the devices that torch calls "cuda" are AMD's.
IS_AMD = torch.version.hip is not None
#: A compilation that takes longer than this many seconds is no mere read of Triton's cache.
_NOTICEABLE = 0.5
#: The options of every launch. Triton warns if the first is left to its default, and decoding lets integers overflow
#: on purpose.
OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}


class Hardware(NamedTuple):
    """The facts about a GPU that decide the methods and the tile sizes."""

    #: The number of streaming multiprocessors.
    processors: int
    #: NVIDIA's compute capability, such as 90 for sm_90, or 0 for another maker's GPU.
    architecture: int
    #: The number of threads in a warp.
    lanes: int = 32

    @property
    def suits_gemm(self) -> bool:
        """Whether Triton's `dot` gets the matrix units. On NVIDIA's GPUs before sm_80 it does not."""
        return not 0 < self.architecture < 80


@cache
def hardware(device: torch.device) -> Hardware:
    """The `Hardware` of a device. Triton's interpreter, which runs on the CPU, counts as a small Hopper GPU."""
    if device.type != "cuda":
        return Hardware(4, 90)
    return hardware_of(torch.cuda.get_device_properties(device), IS_AMD)


def hardware_of(properties: Any, is_amd: bool) -> Hardware:
    """The `Hardware` with these properties of torch's. For AMD, torch gives a version that only looks like NVIDIA's."""
    architecture = 0 if is_amd else 10 * properties.major + properties.minor
    return Hardware(properties.multi_processor_count, architecture, properties.warp_size)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which programs are launched on this device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _is_current(device: torch.device) -> Callable[[], bool]:
    """A quick test for whether programs are launched on this device."""
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return lambda: True
    current, index = torch._C._cuda_getDevice, device.index
    return lambda: current() == index


def _allocator(device: torch.device) -> Callable[..., Tensor]:
    """The quickest function from sizes, strides and a dtype to an empty tensor, for a device that is the current one.

    The code that `torch.compile` writes calls the same function. It takes memory from torch's allocator as
    `torch.empty` does, but parses no arguments and skips the dispatcher.
    """
    quick = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    return quick or (lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device))


@cache
def _announce_compiling() -> None:
    message = "Compiling GPU kernels, which takes a few seconds for each shape of layer. Later runs reuse them."
    logging.getLogger("hf_quant_plugin").warning(message)


@contextmanager
def _announcing() -> Iterator[None]:
    """A context for a compilation, which tells the user, once, if it keeps them waiting."""
    timer = Timer(_NOTICEABLE, _announce_compiling)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Launcher:
    """A Triton program with its last arguments bound, which is launched without Triton's own dispatch.

    That dispatch takes several times as long as a layer's product for one token. Without it, the first arguments must
    have the same types and alignment in every call.
    """

    def __init__(self, program: Any, bound: dict[str, Any], **options: int) -> None:
        self.program = program
        self._options = OPTIONS | options
        self.bound = {name: bound[name] for name in program.arg_names if name in bound}
        self.last = tuple(self.bound.values())
        self._compiled: Any = None

    def compile(self, *arguments: Any) -> Any:
        """Compile the program for these first arguments, without running it."""
        with _announcing():
            return self.program.warmup(*arguments, *self.last, grid=(1,), **self._options)

    def __call__(self, grid: Grid, first: Tensor, *others: Any) -> None:
        if not first.is_cuda:  # Triton's interpreter compiles nothing.
            self.program[grid](first, *others, *self.last, **self._options)
            return
        if self._compiled is None:
            self._compiled = self.compile(first, *others)
        self._compiled[grid](first, *others, *self.last)

    def again(self, grid: Grid) -> tuple[Callable[..., None], tuple[Any, ...]]:
        """The quickest function that launches the program again on this grid, and the last arguments that it needs."""
        return (partial(self, grid), ()) if self._compiled is None else (self._compiled[grid], self.last)


class Launch(NamedTuple):
    """One launch of a program, with its first arguments."""

    launcher: Launcher
    grid: Grid
    arguments: tuple[Any, ...]


class Repeat:
    """The launches of one product, ready to be repeated for another input of the same shape and dtype.

    Any tensor among their first arguments but the input and the bias is one that they fill. Each call allocates those
    anew, so that threads, streams and CUDA graphs never share one.
    """

    def __init__(
        self, launches: Sequence[Launch], x: Tensor, bias: Tensor | None, output: Tensor, shape: tuple[int, ...]
    ) -> None:
        self._bias = bias
        self._is_current = _is_current(x.device)
        self._allocate = _allocator(x.device)
        given = [value for launch in launches for value in launch.arguments]
        scratch = {id(t): t for t in given if isinstance(t, Tensor) and not any(t is u for u in (x, bias, output))}
        self._filled = [(tuple(t.shape), t.stride(), t.dtype) for t in (output.view(shape), *scratch.values())]
        self._constants = [value for value in given if value is bias or not isinstance(value, Tensor)]
        # A call lists its values in this order, and each launch picks its own from that list.
        order = [id(value) for value in (x, output, *scratch.values(), *self._constants)]
        self._launches = [
            (*launch.launcher.again(launch.grid), itemgetter(*(order.index(id(value)) for value in launch.arguments)))
            for launch in launches
        ]

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """The product for `x`, or None if the launches do not suit this call."""
        if bias is not self._bias or x.data_ptr() % 16 or not (x.is_contiguous() and self._is_current()):
            return None
        values = [x, *starmap(self._allocate, self._filled), *self._constants]
        for run, last, pick in self._launches:
            run(*(pick(values) + last))
        return values[1]
