"""The kernel that runs on torch's own int4 and int8 products, for accelerators without Triton.

The products read the stored codes, so the weights are held once. Only the scales are kept a second time, in the form
that torch takes.

torch's int4 product computes `x @ ((field - 8) * scale + offset).T` for unsigned fields of 4 bits. It serves 8-bit
fields too: each is two fields of 4 bits, of which the lower gets a sixteenth of the input.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant_plugin.formats.scheme import INT_BYTES, NAIVE_BYTES, QuantArgs, Scheme
from hf_quant_plugin.formats.storage import decode_scales
from hf_quant_plugin.kernels.c_layer import FLOAT_DTYPES
from hf_quant_plugin.kernels.first_use import CheckedKernel
from hf_quant_plugin.kernels.reference import ReferenceKernel, multiply_in_strips

#: The int4 products take groups whose size is a power of two in this range.
_SMALLEST_GROUP, _LARGEST_GROUP = 32, 256


class Method(NamedTuple):
    """One way to multiply. A device lists those that it has."""

    name: str
    #: What the method reads: "offsets" or "zero points" for the two int4 products, "bytes" or "any".
    reads: str
    #: The operator. An int4 product takes the input, the codes as int32 `[N, K / 8]` with the first in the lowest
    #: bits, and the group size. Then comes `[groups, N, 2]` of scales and offsets, or `[groups, N]` of scales and of
    #: int8 zero points.
    operator: Any = None
    #: For more tokens than this, expanding the weight for torch's dense product is taken to be faster.
    most_tokens: float = math.inf
    dtypes: tuple[torch.dtype, ...] = tuple(FLOAT_DTYPES)
    trial_tokens: int = 3


EXPAND = Method("dense product", "any")


def int8_methods(most_tokens: float) -> list[Method]:
    """The methods of the int8 product, for up to this many tokens. From 12 on, MPS runs code with its own check."""
    few = Method("int8 product", "bytes", torch._weight_int8pack_mm, min(most_tokens, 11))
    return [few] if most_tokens < 12 else [few, few._replace(most_tokens=most_tokens, trial_tokens=35)]


def readable_as(scheme: Scheme) -> set[str]:
    """The values of `Method.reads` that suit the layers of a scheme, if their shapes do."""
    args = scheme.weights
    if not args.grid.is_uniform or args.actorder == "group" or args.strategy == "block":
        return set()
    group_size = args.grid.group_size or args.group_size
    if scheme.format in (INT_BYTES, NAIVE_BYTES):
        return {"bytes"} if args.symmetric and not group_size else set()
    if args.grid.bits not in (4, 8) or (group_size or 0) * args.grid.bits // 4 % _SMALLEST_GROUP:
        return set()
    return {"offsets", "zero points"} if args.grid.bits == 4 and not args.grid.has_offset else {"offsets"}


class TorchProduct:
    """The `Product` of one layer by those of a device's methods that can read it. If none can, ValueError is raised."""

    def __init__(
        self, reference: ReferenceKernel, columns: int, methods: list[Method], is_capturing: Callable[[], bool]
    ) -> None:
        self.scheme = scheme = reference.scheme
        self.is_capturing = is_capturing
        self._reference = reference
        tensors = reference.tensors
        kinds = readable_as(scheme)
        self._methods = [method for method in methods if method.reads in kinds]
        if not self._methods or "weight_g_idx" in tensors:
            raise ValueError("torch has products only for 4 and 8 bits, in groups of 32 or more")
        self._codes = codes = tensors["weight" if "bytes" in kinds else "weight_packed"]
        self.device, self.shape = codes.device, (len(codes), columns)
        if len(codes) % (32 if "bytes" in kinds else 16) or columns % 32:
            raise ValueError(f"torch's products do not take a weight of {len(codes)} x {columns}")
        if not codes.is_contiguous() or codes.nbytes * 8 != len(codes) * columns * self._stored_bits(kinds):
            raise ValueError("its tensors do not match its shape")
        #: The number of 4-bit fields in a code.
        self._fields = scheme.weights.grid.bits // 4
        self._others = [tensor for tensor in tensors.values() if tensor is not codes and not tensor.is_inference()]
        self._operands: dict[tuple[str, torch.dtype], tuple[Any, ...]] = {}
        self._versions: list[int] = []
        self.key = repr((scheme, reference.inputs, self.shape, self.device, [t.dtype for t in tensors.values()]))

    def _stored_bits(self, kinds: set[str]) -> int:
        return 8 if "bytes" in kinds else self.scheme.weights.grid.bits

    def methods(self, tokens: int, dtype: torch.dtype) -> list[Method]:
        """The methods that can multiply this many tokens of `dtype`, best first."""
        if tokens > max(method.most_tokens for method in self._methods):
            return [EXPAND]
        return [method for method in self._methods if tokens <= method.most_tokens and dtype in method.dtypes]

    def run(self, method: Method, x: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply an input `[M, K]` by the given method, and return `[M, N]`."""
        if self._reference.changes_inputs:
            x = self._reference.changed_inputs(x).to(x.dtype)
        if method is EXPAND:
            output = multiply_in_strips(x, self.scheme, self._reference.tensors)
        else:
            spread, *operands = self._operands_for(method.reads, x.dtype)
            rows = x.contiguous() if spread is None else (x[:, :, None] * spread).flatten(1)
            output = method.operator(rows, self._codes, *operands)
        return (output if bias is None else output + bias).to(x.dtype)

    def _operands_for(self, reads: str, dtype: torch.dtype) -> tuple[Any, ...]:
        """The factors that spread an input over the fields of a code, or None, and a method's last arguments."""
        if (versions := [tensor._version for tensor in self._others]) != self._versions:
            self._versions = versions
            self._operands.clear()
        if (reads, dtype) not in self._operands:
            self._operands[reads, dtype] = self._make_operands(reads, dtype)
        return self._operands[reads, dtype]

    def _make_operands(self, reads: str, dtype: torch.dtype) -> tuple[Any, ...]:
        args: QuantArgs = self.scheme.weights
        rows, columns = self.shape
        scale, zero_point, *_ = decode_scales(self.scheme, self._reference.tensors, columns)
        if reads == "bytes":
            return None, scale.expand(rows, 1).flatten().to(dtype).contiguous()
        width = min(args.tile(rows, columns)[1], columns) * self._fields
        group_size = math.gcd(width, columns * self._fields, _LARGEST_GROUP)

        def by_group(per_tile: Tensor, kind: torch.dtype) -> Tensor:
            repeated = per_tile.to(kind).expand(rows, -1).T.repeat_interleave(width // group_size, 0)
            return repeated[: columns * self._fields // group_size].contiguous()

        lowest_code = torch.full_like(scale, args.grid.code_range[0])
        if reads == "zero points":
            fields = -lowest_code if zero_point is None else zero_point - lowest_code
            return None, group_size, by_group(scale, dtype), by_group(fields, torch.int8)
        lowest, spread = args.grid.from_codes(lowest_code, scale, zero_point), None
        if self._fields == 1:
            offset = lowest + 8 * scale
        else:
            # x / 16 * (low - 8) + x * (high - 8) is x * (code - 136) / 16, and both halves add the offset.
            scale, offset = 16 * scale, (lowest + 136 * scale) * (16 / 17)
            spread = torch.linspace(1 / 16, 1, 2, dtype=torch.float32, device=self.device).to(dtype)
        return spread, group_size, torch.stack([by_group(scale, dtype), by_group(offset, dtype)], 2)


class TorchKernel(CheckedKernel):
    """The `Kernel` of a packed Linear on the `methods` that torch has for its device."""

    own_name = "torch"
    token_counts = (1, 12, 1024)

    def __init__(
        self,
        scheme: Scheme,
        tensors: Mapping[str, Tensor],
        columns: int,
        quantize_activations: bool,
        methods: list[Method],
        is_capturing: Callable[[], bool],
    ) -> None:
        super().__init__(scheme, tensors, quantize_activations)
        self.product = TorchProduct(self.reference, columns, methods, is_capturing)
