"""Packing codes of a few bits into words and bytes, and unpacking them.

Integers: each row is a stream of unsigned `bits`-wide fields in int32 words, lowest bit first. Fields
straddle words. Older writers, and Neural Compressor, put `32 // bits` whole fields in a word instead;
the two agree at 2, 4 and 8 bits, and otherwise the number of words tells them apart.

FP4: two codes per byte, the even column in the low nibble. Bit 3 is the sign, and bits 0-2 are E2M1.

FP6: a stream of 6-bit fields as for integers, but in bytes. Bit 5 is the sign, and bits 0-4 are E2M3.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

_STRIP_ROWS = 256
#: Packing works on int64 words, as lanes of 1, 2, 4 and at last 8 bytes.
_LANE_DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)
#: For lanes of 2, 4 and 8 bytes: the word with a 1 in each lane, and the mask of each lane's lower half.
_LANE_ONES = (0x0001000100010001, 0x0000000100000001, 1)
_LOW_HALVES = (0x00FF00FF00FF00FF, 0x0000FFFF0000FFFF, 0x00000000FFFFFFFF)


def packed_width(count: int, bits: int, straddle: bool = True) -> int:
    """The number of int32 words that `count` fields take. With `straddle`, a field may span two words."""
    return -(-count * bits // 32) if straddle else -(-count // (32 // bits))


def pack_fields(fields: Tensor, bits: int) -> Tensor:
    """Pack unsigned `[rows, count]` values of `bits` bits into int32 `[rows, packed_width(count, bits)]`."""
    rows, count = fields.shape
    # 32 fields fill exactly `bits` words.
    padded = fields.new_zeros(rows, count + -count % 32, dtype=torch.uint8)
    padded[:, :count] = fields
    # Each step closes the gap within pairs of lanes, until a lane's fields fill whole bytes.
    lanes = padded.flatten().view(torch.int64)
    steps = _steps(bits)
    for step in range(steps):
        low = lanes & _LOW_HALVES[step]
        lanes = lanes.bitwise_xor_(low).bitwise_right_shift_((8 - bits) << step).bitwise_or_(low)
    if 8 % bits == 0:
        stream = lanes.view(_LANE_DTYPES[steps]).to(torch.uint8)
    else:
        stream = lanes.view(torch.uint8).view(-1, 8)[:, :bits].flatten().contiguous()
    words = stream.view(torch.int32).view(rows, padded.shape[1] // 32 * bits)
    return words[:, : packed_width(count, bits)].contiguous()


def unpack_fields(words: Tensor, bits: int, count: int, straddle: bool | None = None) -> Tensor:
    """Unpack int32 `[rows, words]` into uint8 `[rows, count]`. Unless given, `straddle` is told from the width."""
    if straddle is None:
        straddle = words.shape[1] == packed_width(count, bits)
    if 8 % bits and not straddle:
        return take_fields(words, bits, count, torch.arange(count, device=words.device), straddle)
    rows, runs = len(words), -(-count // 32)
    padded = words.new_zeros(rows, runs * bits)
    padded[:, : words.shape[1]] = words[:, : runs * bits]
    stream = padded.flatten().view(torch.uint8)
    steps = _steps(bits)
    if 8 % bits == 0:
        lanes = stream.to(_LANE_DTYPES[steps]).view(torch.int64)
    else:
        lanes = pad(stream.view(-1, bits), (0, 8 - bits)).flatten().view(torch.int64)
    for step in reversed(range(steps)):
        low = lanes & ((1 << (bits << step)) - 1) * _LANE_ONES[step]
        lanes = lanes.bitwise_xor_(low).bitwise_left_shift_((8 - bits) << step).bitwise_or_(low)
    return lanes.view(torch.uint8).view(rows, runs * 32)[:, :count]


def _steps(bits: int) -> int:
    """How often lanes of one field must be joined in pairs until their fields fill whole bytes."""
    return {8: 0, 4: 1, 2: 2}.get(bits, 3)


def take_fields(words: Tensor, bits: int, count: int, index: Tensor, straddle: bool | None = None) -> Tensor:
    """The fields at `index` in each packed row of `count` fields, as uint8. No other field is unpacked."""
    if straddle is None:
        straddle = words.shape[1] == packed_width(count, bits)
    start = index * bits if straddle else index // (32 // bits) * 32 + index % (32 // bits) * bits
    # Shifts of int32 fill with the sign, which the masks remove. A field within one word has no bits in the next.
    shift = (start % 32).int()
    low_bits = (32 - start % 32).clamp(max=bits).int()
    low = (words[:, start // 32] >> shift) & ((1 << low_bits) - 1)
    high = words[:, (start + bits - 1) // 32] << low_bits
    return ((low | high) & ((1 << bits) - 1)).to(torch.uint8)


def transpose_nibbles(words: Tensor, places: Sequence[int]) -> Tensor:
    """Transpose a matrix of 4-bit fields from int32 `[rows, words]` to int32 `[8 * words, packed_width(rows, 4)]`.

    `places` tells where each of eight neighbouring columns lies in its word.
    """
    width = words.shape[1]
    result = words.new_empty(width, 8, packed_width(len(words), 4))
    # A strip at a time stays in the cache, and leaves no large temporaries on the heap.
    for strip, output in zip(words.split(_STRIP_ROWS), result.split(_STRIP_ROWS // 8, 2), strict=True):
        tiles = pad(strip, (0, 0, 0, -len(strip) % 8)).contiguous()
        # Eight words are an 8 x 8 tile. Swapping its off-diagonal quarters, then theirs, then theirs, transposes it.
        for step, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
            upper, lower = tiles.view(-1, 2, step, width).unbind(1)
            difference = ((upper >> 4 * step) ^ lower) & mask
            lower ^= difference
            upper ^= difference << 4 * step
        output.copy_(tiles.view(-1, 8, width)[:, list(places)].permute(2, 1, 0))
    return result.flatten(0, 1)


def pack_fp4(codes: Tensor) -> Tensor:
    """Pack `[rows, K]` values of the FP4 grid, with K even, into uint8 `[rows, K / 2]`."""
    nibbles = _to_fields(codes, 4)
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).contiguous()


def unpack_fp4(packed: Tensor) -> Tensor:
    """Unpack uint8 `[rows, K / 2]` into the float32 `[rows, K]` values of the FP4 grid."""
    return _from_fields(torch.stack([packed & 15, packed >> 4], -1).flatten(1), 4)


def fp6_width(count: int) -> int:
    """The number of bytes that `count` FP6 values take."""
    return -(-count * 6 // 8)


def pack_fp6(codes: Tensor) -> Tensor:
    """Pack `[rows, K]` values of the FP6 grid into uint8 `[rows, fp6_width(K)]`."""
    words = pack_fields(_to_fields(codes, 6), 6)
    return words.flatten().view(torch.uint8).view(len(codes), -1)[:, : fp6_width(codes.shape[1])].contiguous()


def unpack_fp6(packed: Tensor, count: int) -> Tensor:
    """Unpack uint8 `[rows, fp6_width(count)]` into the float32 `[rows, count]` values of the FP6 grid."""
    words = pad(packed, (0, -packed.shape[1] % 4)).flatten().view(torch.int32).view(len(packed), -1)
    return _from_fields(unpack_fields(words, 6, count, straddle=True), 6)


def _magnitudes(bits: int, device: torch.device) -> Tensor:
    """The values from 0 upward of the FP4 or FP6 grid, both of which have two exponent bits.

    They are computed on the device, since a CUDA graph could not copy a list of them there.
    """
    index = torch.arange(2 ** (bits - 1), device=device)
    steps = 2 ** (bits - 3)
    power = (index // steps - 1).clamp(min=0)
    return ((index - power * steps) << power).float() / steps


def _to_fields(codes: Tensor, bits: int) -> Tensor:
    """The bit fields of FP4 or FP6 values: the index among the magnitudes, with the sign in the next bit."""
    magnitudes = _magnitudes(bits, codes.device)
    index = torch.bucketize(codes.abs().contiguous(), magnitudes.to(codes.dtype), out_int32=True).to(torch.uint8)
    return index | (codes < 0).to(torch.uint8) * len(magnitudes)


def _from_fields(fields: Tensor, bits: int) -> Tensor:
    """The float32 values of FP4 or FP6 bit fields."""
    magnitudes = _magnitudes(bits, fields.device)
    return torch.cat([magnitudes, -magnitudes])[fields.int()]
