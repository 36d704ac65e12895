"""The bytes of GGUF's block types, converted to and from a layer's stored tensors. No number changes either way.

A row is a run of blocks, and a block is a run of the parts that `BLOCK_TYPES` lists. Codes and the integer scales of
groups are spread over bit planes. In a `_Plane`, each run of `run` bytes holds `8 // bits` runs of fields: the first
`run` fields in the bytes' lowest bits, the next `run` fields above them, and so on.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hf_quant_plugin.formats.packing import pack_fields, unpack_fields
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import row_strips, tensor_specs

#: Blocks are written in strips of about this many weights, whose temporaries stay in the cache.
_STRIP = 1 << 19
_CODES, _SCALE, _OFFSET = "weight_packed", "weight_scale", "weight_offset"
_BLOCK_SCALE, _BLOCK_OFFSET = "weight_block_scale", "weight_block_offset"


class _Part(Protocol):
    """Some bytes of a block. Fields are uint8 `[blocks, fields per block]`, by the name of their stored tensor."""

    @property
    def size(self) -> int:
        """The number of bytes."""

    def read(self, data: Tensor) -> dict[str, Tensor]:
        """The bits that this part's `[blocks, size]` bytes give to the fields."""

    def write(self, fields: Mapping[str, Tensor]) -> Tensor:
        """This part's `[blocks, size]` bytes."""


class _Plane(NamedTuple):
    """A part that holds `bits` bits of each field of one tensor, from the bit `lowest` upward."""

    tensor: str
    size: int
    bits: int
    run: int
    lowest: int = 0

    def read(self, data: Tensor) -> dict[str, Tensor]:
        fields = _split(data, self.bits, self.run)
        return {self.tensor: fields << self.lowest if self.lowest else fields}

    def write(self, fields: Mapping[str, Tensor]) -> Tensor:
        return _join(fields[self.tensor] >> self.lowest, self.bits, self.run)


class _Bytes(NamedTuple):
    """A part that holds whole bytes of one tensor."""

    tensor: str
    size: int
    #: How many of the last bytes differ in their top bit: signed bytes are stored plus 128, and an offset negated.
    flipped: int = 0

    def read(self, data: Tensor) -> dict[str, Tensor]:
        return {self.tensor: self.write({self.tensor: data})}

    def write(self, fields: Mapping[str, Tensor]) -> Tensor:
        data = fields[self.tensor].clone()
        data[:, self.size - self.flipped :] ^= 0x80
        return data


class _NibblePairs:
    """Q2_K's scales and offsets: one byte for each group, with s in its low half and m in its high half."""

    size = 16

    def read(self, data: Tensor) -> dict[str, Tensor]:
        return {_SCALE: data & 15, _OFFSET: data >> 4}

    def write(self, fields: Mapping[str, Tensor]) -> Tensor:
        return fields[_SCALE] | fields[_OFFSET] << 4


class _SixBitPairs:
    """The scales and offsets of Q4_K and Q5_K: 8 of each, with 6 bits.

    The first 8 bytes hold s and m of the first four groups, and in their top bits, the top bits of the other four. The
    last 4 bytes hold the low halves of those: s below, m above.
    """

    size = 12

    def read(self, data: Tensor) -> dict[str, Tensor]:
        s, m, halves = data.split(4, 1)
        return {
            _SCALE: torch.cat([s & 63, halves & 15 | s >> 6 << 4], 1),
            _OFFSET: torch.cat([m & 63, halves >> 4 | m >> 6 << 4], 1),
        }

    def write(self, fields: Mapping[str, Tensor]) -> Tensor:
        (s, later_s), (m, later_m) = fields[_SCALE].split(4, 1), fields[_OFFSET].split(4, 1)
        return torch.cat([s | later_s >> 4 << 6, m | later_m >> 4 << 6, later_s & 15 | later_m << 4], 1)


def _split(data: Tensor, bits: int, run: int) -> Tensor:
    """The fields in a plane's `[blocks, size]` bytes."""
    words, mask = _as_words(data, bits, run)
    return torch.stack([words >> shift & mask for shift in range(0, 8, bits)], 1).view(torch.uint8).view(len(data), -1)


def _join(fields: Tensor, bits: int, run: int) -> Tensor:
    """The bytes of a plane that holds the lowest `bits` bits of each of the `[blocks, count]` fields."""
    words, mask = _as_words(fields, bits, run)
    first, *others = (words & mask).unflatten(0, (-1, 8 // bits)).unbind(1)
    joined = first.clone(memory_format=torch.contiguous_format)
    for index, other in enumerate(others, 1):
        joined |= other << index * bits
    return joined.view(torch.uint8).view(len(fields), -1)


def _as_words(data: Tensor, bits: int, run: int) -> tuple[Tensor, int]:
    """Bytes as one row for each run, eight to a word if they allow, and the mask of each byte's lowest `bits` bits."""
    runs = data.clone(memory_format=torch.contiguous_format).view(-1, run)
    mask = (1 << bits) - 1
    return (runs, mask) if run % 8 else (runs.view(torch.int64), mask * 0x0101010101010101)


@dataclass(frozen=True)
class BlockType:
    """One of GGUF's quantized types: the scheme that holds the same numbers, and the layout of a block."""

    name: str
    scheme: Scheme
    #: The number of columns in a block. A row of a GGUF tensor must be a multiple of it.
    columns: int
    parts: tuple[_Part, ...]

    @property
    def size(self) -> int:
        """The number of bytes in a block."""
        return sum(part.size for part in self.parts)

    def _stream_bits(self, tensor: str) -> int | None:
        """The width of the fields in a stored tensor that is a bit stream, or None if its bytes are the block's."""
        grid = self.scheme.weights.grid
        if tensor == _CODES:
            return grid.bits
        return getattr(grid, "scale_bits", None) if tensor in (_SCALE, _OFFSET) else None

    def from_blocks(self, data: Tensor) -> dict[str, Tensor]:
        """The stored tensors of `scheme`, from uint8 `[N, row bytes]`. Scales are float16 where they are floats.

        NVFP4's global scale is not among the blocks, and is 1 here. The temporaries take several bytes for each weight,
        so a large layer should come in strips of rows.
        """
        rows, columns = len(data), data.shape[1] // self.size * self.columns
        specs = tensor_specs(self.scheme, rows, columns, torch.float16)
        fields: dict[str, Tensor] = {}
        pieces = data.reshape(-1, self.size).split([part.size for part in self.parts], 1)
        for part, piece in zip(self.parts, pieces, strict=True):
            for name, found in part.read(piece).items():
                fields[name] = fields[name].bitwise_or_(found) if name in fields else found
        tensors = {name: data.new_ones(specs[name][0], dtype=specs[name][1]) for name in specs.keys() - fields.keys()}
        if "weight_shape" in tensors:
            tensors["weight_shape"] = torch.tensor([rows, columns], device=data.device)
        for name, found in fields.items():
            if bits := self._stream_bits(name):
                found = pack_fields(found.reshape(rows, -1), bits)
            shape, dtype = specs[name]
            tensors[name] = found.flatten().view(dtype).view(shape)
        return tensors

    def to_blocks(self, tensors: Mapping[str, Tensor], columns: int) -> Tensor:
        """The uint8 `[N, row bytes]` blocks of a layer whose tensors are as `from_blocks` gives them."""
        codes = tensors[_CODES]
        data = codes.new_empty(len(codes), columns // self.columns * self.size, dtype=torch.uint8)
        groups = columns // (self.scheme.weights.group_size or columns)
        for strip in row_strips(len(codes), columns, _STRIP):
            blocks = data[strip].view(-1, self.size)
            fields = {}
            for name in tensors.keys() & {_CODES, _SCALE, _OFFSET, _BLOCK_SCALE, _BLOCK_OFFSET}:
                stored = tensors[name][strip].flatten().view(torch.uint8).clone().view(len(data[strip]), -1)
                if bits := self._stream_bits(name):
                    count = columns if name == _CODES else groups
                    stored = unpack_fields(stored.view(torch.int32), bits, count, straddle=True)
                fields[name] = stored.reshape(len(blocks), -1)
            for part, piece in zip(self.parts, blocks.split([part.size for part in self.parts], 1), strict=True):
                piece.copy_(part.write(fields))
        return data


def _block_types() -> list[BlockType]:
    def integers(bits: int) -> Scheme:
        return Scheme(weights=QuantArgs(num_bits=bits, strategy="group", group_size=32))

    def own(name: str, columns: int, *parts: _Part) -> BlockType:
        return BlockType(name, Scheme(weights=QuantArgs.model_validate({"type": name})), columns, parts)

    scale, minimum = _Bytes(_SCALE, 2), _Bytes(_OFFSET, 2, flipped=1)
    d, e = _Bytes(_BLOCK_SCALE, 2), _Bytes(_BLOCK_OFFSET, 2)
    nibbles, fifth_bits = _Plane(_CODES, 16, bits=4, run=16), _Plane(_CODES, 4, bits=1, run=1, lowest=4)
    k_pairs, k_nibbles = _Plane(_CODES, 64, bits=2, run=32), _Plane(_CODES, 128, bits=4, run=32)
    q3_scales = _Plane(_SCALE, 8, bits=4, run=8), _Plane(_SCALE, 4, bits=2, run=4, lowest=4)
    q6_codes = _Plane(_CODES, 128, bits=4, run=64), _Plane(_CODES, 64, bits=2, run=32, lowest=4)
    xs_scales = _Plane(_SCALE, 2, bits=2, run=1, lowest=4), _Plane(_SCALE, 4, bits=4, run=1)
    return [
        BlockType("Q4_0", integers(4), 32, (scale, nibbles)),
        BlockType("Q5_0", integers(5), 32, (scale, fifth_bits, nibbles)),
        BlockType("Q8_0", integers(8), 32, (scale, _Bytes(_CODES, 32, flipped=32))),
        own("Q4_1", 32, scale, minimum, nibbles),
        own("Q5_1", 32, scale, minimum, fifth_bits, nibbles),
        own("IQ4_NL", 32, scale, nibbles),
        own("IQ4_XS", 256, d, *xs_scales, _Plane(_CODES, 128, bits=4, run=16)),
        own("Q2_K", 256, _NibblePairs(), k_pairs, d, e),
        own("Q3_K", 256, _Plane(_CODES, 32, bits=1, run=32, lowest=2), k_pairs, *q3_scales, d),
        own("Q4_K", 256, d, e, _SixBitPairs(), k_nibbles),
        own("Q5_K", 256, d, e, _SixBitPairs(), _Plane(_CODES, 32, bits=1, run=32, lowest=4), k_nibbles),
        own("Q6_K", 256, *q6_codes, _Bytes(_SCALE, 16, flipped=16), d),
        BlockType("MXFP4", PRESETS["MXFP4A16"], 32, (_Bytes(_SCALE, 1), nibbles)),
        BlockType("NVFP4", PRESETS["NVFP4A16"], 64, (_Bytes(_SCALE, 4), _Plane(_CODES, 32, bits=4, run=8))),
    ]


#: Each block type that a scheme holds as it is, by its name in GGML.
BLOCK_TYPES = {kind.name: kind for kind in _block_types()}
