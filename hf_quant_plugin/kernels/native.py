"""The C extension as a kernel: finding it, choosing an instruction set, and calling it."""

import ctypes
import os
from array import array
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.formats.grids import round_activations
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels.layout import FLOAT_TYPES, Layout, packed_layout, rounds_inside
from hf_quant_plugin.kernels.reference import ReferenceKernel

#: Forces an instruction set, by a name from `instruction_sets()`.
ISA_VARIABLE = "HF_QUANT_ISA"

try:
    from hf_quant_plugin.kernels import _native as extension
except ImportError as error:
    #: Why there are no native kernels, or None.
    MISSING: str | None = str(error)
else:
    MISSING = None

_address = Tensor.data_ptr
_is_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack


@cache
def share_torch_threads() -> None:
    """Hand the extension the OpenMP runtime that torch is linked to. Without one it starts its own threads."""
    if "parallel backend: OpenMP" in torch.__config__.parallel_info():
        # A library's handle also finds the symbols of its dependencies. LLVM's and Intel's runtimes have this one too.
        entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
        extension.use_openmp(0 if entry is None else ctypes.cast(entry, ctypes.c_void_p).value or 0)


def instruction_sets() -> tuple[str, ...]:
    """What this CPU runs, fastest first. Empty without the extension."""
    return () if MISSING else extension.instruction_sets()


@cache
def choose_isa() -> str:
    """The instruction set of this process."""
    share_torch_threads()
    supported, forced = instruction_sets(), os.environ.get(ISA_VARIABLE)
    if forced and forced not in supported:
        raise HfQuantError(f"{ISA_VARIABLE} is {forced!r}, but this CPU runs {', '.join(supported)}. Unset it.")
    return forced or supported[0]


class Product:
    """`x @ weight.T + bias` by the C code, for plain CPU tensors. A layout that it cannot read raises ValueError."""

    def __init__(self, layout: Layout, isa: str) -> None:
        self._layout, self.isa = layout, isa
        self._rows, self._columns = layout.numbers[:2]
        self._tensors = tuple(layout.tensors.values())
        self._bind()

    def _bind(self) -> None:
        self._plan = extension.plan(self.isa, array("q", self._layout.fields()).tobytes())
        self._addresses = [*map(_address, self._tensors)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Product, (self._layout, self.isa)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        # Sending a tensor to another process, or assigning its `data`, moves it without telling its module.
        if [*map(_address, self._tensors)] != self._addresses:
            self._bind()
        *leading, columns = x.shape
        x_type = FLOAT_TYPES.get(x.dtype)
        if columns != self._columns or not x.is_cpu or (x_type is None and not x.is_floating_point()):
            raise RuntimeError(f"Expected floats [..., {self._columns}] on the CPU, got {x.type()} {list(x.shape)}.")
        if x_type is None:
            return self(x.float(), bias).to(x.dtype)
        x = x.contiguous()
        out = x.new_empty((*leading, self._rows))
        if bias is None:
            bias_fields = 0, 0, 0
        else:
            bias = bias.contiguous() if bias.is_cpu and bias.dtype in FLOAT_TYPES else bias.to("cpu", torch.float32)
            bias_fields = bias.data_ptr(), bias.nbytes, FLOAT_TYPES[bias.dtype]
        if size := x.nbytes:
            extension.linear(
                self._plan, x.data_ptr(), size, x_type, *bias_fields, out.data_ptr(), torch.get_num_threads()
            )
        return out


def is_plain(x: Tensor) -> bool:
    """Whether the C code may read `x`. A tracer or a tensor subclass has to see torch operators instead."""
    return type(x) in (Tensor, torch.nn.Parameter) and not (_is_tracing() or _dispatch_modes())


class NativeKernel:
    """A packed Linear on the CPU."""

    def __init__(
        self, scheme: Scheme, tensors: Mapping[str, Tensor], columns: int, quantize_activations: bool, isa: str
    ) -> None:
        self.name = isa
        self._reference = ReferenceKernel(scheme, tensors, quantize_activations)
        inputs = self._reference.inputs
        self._rounded_first = inputs if inputs is not None and not rounds_inside(inputs) else None
        self._product = Product(packed_layout(scheme, tensors, columns, None if self._rounded_first else inputs), isa)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not is_plain(x):
            return self._reference(x, bias)
        if self._rounded_first is None:
            return self._product(x, bias)
        return self._product(round_activations(x, self._rounded_first, self._reference.tensors), bias).to(x.dtype)
