"""The C extension as a kernel: finding it, choosing an instruction set, and calling it."""

import ctypes
import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.formats.activations import fake_quantize_activations
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.kernels import c_structs
from hf_quant_plugin.kernels.c_layer import FLOAT_TYPES, CLayer, packed_layout, quantizes_in_c
from hf_quant_plugin.kernels.reference import ReferenceKernel

#: The environment variable that forces an instruction set, by a name from `instruction_sets()`.
ISA_VARIABLE = "HF_QUANT_ISA"

#: The reason why there are no C kernels, or None if there are.
MISSING = c_structs.MISSING
if not MISSING:
    import hf_quant_plugin.kernels._native as extension

#: The tensor classes that kernels may read by address. Others, such as fake or distributed tensors, may have no memory.
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# These run for every layer and token, so each is looked up only once.
_address = Tensor.data_ptr
_threads = torch.get_num_threads
_is_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack


@cache
def share_torch_threads() -> None:
    """Hand the extension the OpenMP runtime that torch is linked to. Without one it starts its own threads."""
    if "parallel backend: OpenMP" in torch.__config__.parallel_info():
        # A library's handle also finds the symbols of its dependencies. LLVM's and Intel's runtimes have this one too.
        entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
        extension.use_openmp(0 if entry is None else ctypes.cast(entry, ctypes.c_void_p).value or 0)


def instruction_sets() -> tuple[str, ...]:
    """The names of the instruction sets that this CPU runs, fastest first. There are none without the extension."""
    return () if MISSING else extension.instruction_sets()


@cache
def choose_isa() -> str:
    """The instruction set that this process uses: the one that HF_QUANT_ISA names, or else the fastest."""
    share_torch_threads()
    supported = instruction_sets()
    forced = os.environ.get(ISA_VARIABLE)
    if forced and forced not in supported:
        raise HfQuantError(f"{ISA_VARIABLE} is {forced!r}, but this CPU runs {', '.join(supported)}. Unset it.")
    return forced or supported[0]


class NativeProduct:
    """The kernel that computes `x @ weight.T + bias` in C. A layout that C cannot read raises ValueError.

    `in_torch` computes the same with torch's operators, for calls that torch traces. A call does as little as it can in
    Python: the weights have pushed the interpreter out of the CPU's caches, so each step costs about a microsecond.
    """

    joins_experts = False

    def __init__(self, layout: CLayer, isa: str, in_torch: Callable[[Tensor, Tensor | None], Tensor]) -> None:
        self.layout = layout
        self.name = self._isa = isa
        self._in_torch = in_torch
        self._rows, self._columns = layout.rows, layout.columns
        self._tensors = tuple(layout.tensors.values())
        self._bind()

    def _bind(self) -> None:
        """Give the C code the present addresses of the layer's tensors."""
        self._plan = extension.plan(self._isa, self.layout.to_struct())
        self._addresses = [*map(_address, self._tensors)]

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeProduct, (self.layout, self._isa, self._in_torch)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if type(x) not in PLAIN_TYPES or _is_tracing() or _dispatch_modes():
            return self._in_torch(x, bias)
        # Sending a tensor to another process, or assigning its `data`, moves it without telling its module.
        if [*map(_address, self._tensors)] != self._addresses:
            self._bind()
        *shape, columns = x.shape
        kind = FLOAT_TYPES.get(x.dtype)
        if columns != self._columns or not x.is_cpu or (kind is None and not x.is_floating_point()):
            raise RuntimeError(f"Expected floats [..., {self._columns}] on the CPU, got {x.type()} {list(x.shape)}.")
        if kind is None:
            return self(x.float(), bias).to(x.dtype)
        if bias is not None:
            bias = bias.contiguous() if bias.is_cpu and bias.dtype in FLOAT_TYPES else bias.to("cpu", torch.float32)
        x = x.contiguous()
        out = x.new_empty((*shape, self._rows))
        if size := x.nbytes:
            added = (0, 0, 0) if bias is None else (bias.data_ptr(), bias.nbytes, FLOAT_TYPES[bias.dtype])
            extension.linear(self._plan, x.data_ptr(), size, kind, *added, out.data_ptr(), _threads())
        return out


def is_traced() -> bool:
    """Whether something in torch records or replaces operators, and would miss what the C code does."""
    return _is_tracing() or _dispatch_modes() > 0


class _QuantizeInTorch:
    """A kernel that quantizes the activations in torch and then multiplies in C, for formats that C cannot quantize."""

    joins_experts = False

    def __init__(self, product: NativeProduct, inputs: QuantArgs, tensors: Mapping[str, Tensor]) -> None:
        self.name = product.name
        self._product = product
        self._inputs = inputs
        self._tensors = tensors

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._product(fake_quantize_activations(x, self._inputs, self._tensors), bias).to(x.dtype)


def native_kernel(
    scheme: Scheme,
    tensors: Mapping[str, Tensor],
    columns: int,
    quantize_activations: bool,
    isa: str,
    int8: bool = False,
) -> NativeProduct | _QuantizeInTorch:
    """The C kernel for a packed Linear, on the instruction set `isa`.

    With `int8`, a layer that does not quantize its activations rounds those of a prompt to int8 in blocks.
    """
    inputs = scheme.input_activations if quantize_activations else None
    if inputs is None or quantizes_in_c(inputs):
        reference = ReferenceKernel(scheme, tensors, quantize_activations)
        return NativeProduct(packed_layout(scheme, tensors, columns, inputs, int8), isa, reference)
    product = NativeProduct(packed_layout(scheme, tensors, columns, None), isa, ReferenceKernel(scheme, tensors, False))
    return _QuantizeInTorch(product, inputs, tensors)
