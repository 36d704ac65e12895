"""Turning the rows of a GGUF tensor into floats, or into the tensors of a packed layer. No weight changes.

A type that is one of our grids is only rearranged. Others are widened to a grid that holds each of their values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint.gguf.container import require_gguf
from hf_quant_plugin.formats.ggml_blocks import BLOCK_TYPES
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import QuantizedWeight, decode, encode

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_BLOCK = 256


def to_floats(kind: str, data: Tensor) -> Tensor:
    """The `[N, K]` values of uint8 `[N, row bytes]`: in their own dtype if they are floats, and else in float32."""
    if kind in FLOAT_TYPES:
        return data.view(FLOAT_TYPES[kind])
    gguf = require_gguf()
    return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))


def can_decode(kind: str) -> bool:
    """Whether `to_floats` reads a type."""
    return kind in FLOAT_TYPES or hasattr(require_gguf().quants, kind)


class _Lattice(NamedTuple):
    """Where a block of a lattice type has its scales. A weight is `unit * d * (2 * s + 1)` times a level of `grid`."""

    grid: str
    unit: float
    #: From `[blocks, size]` bytes, this gives each group's s.
    multiples: Callable[[Tensor], Tensor]
    #: From the same, this gives the two bytes of d.
    scale_bytes: Callable[[Tensor], Tensor] = lambda blocks: blocks[:, :2]


def _nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(1)


def _iq1_m_multiples(blocks: Tensor) -> Tensor:
    words = blocks[:, -8::2].int() | blocks[:, -7::2].int() << 8
    return torch.stack([words >> shift & 7 for shift in (0, 3, 6, 9)], -1).flatten(1)


def _iq1_m_scale(blocks: Tensor) -> Tensor:
    """IQ1_M spreads d over the top nibbles of its last four 16-bit words."""
    return blocks[:, -7::4] >> 4 | blocks[:, -5::4] & 0xF0


LATTICES = {
    "IQ1_S": _Lattice("IQ2_WIDE", 1 / 8, lambda blocks: blocks[:, 35::2] >> 4 & 7),
    "IQ1_M": _Lattice("IQ2_WIDE", 1 / 8, _iq1_m_multiples, _iq1_m_scale),
    "IQ2_XXS": _Lattice("IQ2_WIDE", 1 / 8, lambda blocks: blocks[:, 9::8] >> 4),
    "IQ2_XS": _Lattice("IQ2_WIDE", 1 / 8, lambda blocks: _nibbles(blocks[:, -8:])),
    "IQ2_S": _Lattice("IQ2_WIDE", 1 / 8, lambda blocks: _nibbles(blocks[:, -8:])),
    "IQ3_XXS": _Lattice("IQ3_XXS_WIDE", 1 / 4, lambda blocks: blocks[:, 69::4] >> 4),
    "IQ3_S": _Lattice("IQ3_S_WIDE", 1, lambda blocks: _nibbles(blocks[:, -4:])),
}


def _named(grid: str) -> Scheme:
    return Scheme(weights=QuantArgs.model_validate({"type": grid}))


def _lattice_weight(kind: str, data: Tensor) -> QuantizedWeight:
    """The weight in the rows of a lattice type, on its wide grid. The `gguf` package looks up the lattice's points."""
    lattice = LATTICES[kind]
    args = _named(lattice.grid).weights
    values = to_floats(kind, data)
    rows, columns = values.shape
    blocks = data.view(rows * columns // _BLOCK, -1)
    unit = lattice.scale_bytes(blocks).contiguous().view(torch.float16).float() * lattice.unit
    scale = unit * (2 * lattice.multiples(blocks).float() + 1)
    groups = _BLOCK // (args.group_size or _BLOCK)
    scale = scale.repeat_interleave(groups // scale.shape[1], 1).view(rows, -1)
    codes = values.view(*scale.shape, -1) / scale.masked_fill(scale == 0, 1)[..., None]
    return QuantizedWeight(args, codes.round_().flatten(1), scale, block_scale=unit.view(rows, -1))


def _without_blocks(scheme: Scheme) -> Scheme:
    """The scheme that has the same codes and groups, and a float32 scale and offset for each group."""
    args = scheme.weights
    if args.grid.has_offset or args.grid.name == "IQ4_XS":
        return _named(f"{args.grid.name}_WIDE")
    bits = args.num_bits if args.grid.levels is None else 8
    return Scheme(weights=QuantArgs(num_bits=bits, strategy="group", group_size=args.group_size))


@dataclass(frozen=True)
class Packing:
    """How the rows of a quantized type become a packed layer's tensors. Make one with `of`."""

    kind: str
    scheme: Scheme
    columns: int
    #: The file's column for each of the model's, or None if they are in the same order.
    order: Tensor | None
    #: Whether the order cuts the type's blocks, which are then dissolved into their groups.
    cuts_blocks: bool

    @classmethod
    def of(cls, kind: str, columns: int, order: Tensor | None, run: int) -> "Packing | None":
        """The packing for a type whose columns move in runs of `run`, or None if no grid holds it."""
        if kind in LATTICES:
            scheme, block = _named(LATTICES[kind].grid), _BLOCK
        elif kind in BLOCK_TYPES:
            scheme, block = BLOCK_TYPES[kind].scheme, BLOCK_TYPES[kind].columns
        else:
            return None
        if run % block == 0:
            return cls(kind, scheme, columns, order, cuts_blocks=False)
        if block == _BLOCK and run % (scheme.weights.group_size or block) == 0:
            return cls(kind, _without_blocks(scheme), columns, order, cuts_blocks=True)
        return None

    @property
    def scale_dtype(self) -> torch.dtype:
        """The dtype of the scales, where the grid does not fix it."""
        return torch.float32 if self.cuts_blocks else torch.float16

    def convert(self, data: Tensor) -> dict[str, Tensor]:
        """The layer's tensors for some rows, from their uint8 `[N, row bytes]`."""
        if self.order is not None and not self.cuts_blocks:
            block = _BLOCK if self.kind in LATTICES else BLOCK_TYPES[self.kind].columns
            data = _reordered(data, self.order, block)
        if self.kind in LATTICES:
            weight = _lattice_weight(self.kind, data)
        elif self.cuts_blocks:
            own = BLOCK_TYPES[self.kind]
            weight = decode(own.scheme, own.from_blocks(data), self.columns)
        else:
            return BLOCK_TYPES[self.kind].from_blocks(data)
        if self.order is not None and self.cuts_blocks:
            group = self.columns // weight.scale.shape[1]
            weight = replace(
                weight,
                args=self.scheme.weights,
                codes=weight.codes[:, self.order],
                scale=_reordered(weight.scale, self.order, group),
                zero_point=None if weight.zero_point is None else _reordered(weight.zero_point, self.order, group),
            )
        return encode(self.scheme, weight, self.scale_dtype)


def _reordered(data: Tensor, order: Tensor, run: int) -> Tensor:
    """`data`, whose rows have an equal share for each run of `run` columns, with those shares in the given order."""
    return data.unflatten(1, (len(order) // run, -1))[:, order[::run] // run].flatten(1)
