# mypy: ignore-errors
# ruff: noqa: RUF005, SIM108
"""Reading the stored formats in Triton. `F` is a `tiling.TritonFormat`.

A thread decodes a chunk of 32 columns. Every value is a 1-D tensor with an element for each chunk, and the columns
are the items of a tuple, so that all shifts and masks are constants and nothing passes between threads.
Indices beyond the matrix are clamped into it. Callers multiply what they get there by zero, or do not store it.
"""

import triton
import triton.language as tl

from hf_quant_plugin.kernels.gpu import launch, tiling

#: Whether NVIDIA's assembly is out of reach, as it is in the interpreter and on an AMD GPU.
_LACKS_PTX = tl.constexpr(triton.knobs.runtime.interpret or launch.IS_AMD)
#: The places in a row of an experts' table, which has the addresses of `tiling.ARGUMENTS` and then that of the bias.
INPUT_SCALE_SLOT = tl.constexpr(tiling.ARGUMENTS.index("input_scale"))
BIAS_SLOT = tl.constexpr(len(tiling.ARGUMENTS))


@triton.jit
def load_columns(row, chunk, COUNT: tl.constexpr, LENGTH: tl.constexpr, VECTOR: tl.constexpr, OVERRUN: tl.constexpr):
    """Load each chunk's COUNT elements from a row of LENGTH elements, VECTOR at a time.

    OVERRUN says what happens past the row's end: "zero" gives zeros, "clamp" repeats the last elements, and "never"
    promises that no chunk reaches there.
    """
    columns = ()
    for first in tl.static_range(0, COUNT, VECTOR):
        at = chunk * COUNT + first
        if OVERRUN == "clamp":
            at = tl.minimum(at, LENGTH - VECTOR)
        pointers = (row + at)[:, None] + tl.arange(0, VECTOR)[None, :]
        if OVERRUN == "zero":
            parts = (tl.load(pointers, (at < LENGTH)[:, None], other=0),)
        else:
            parts = (tl.load(pointers),)
        if row.dtype.element_ty.is_fp8():
            parts = (parts[0].to(tl.float16).to(tl.float32),)  # The GPU converts pairs, so this precedes the split.
        for level in tl.static_range(4):
            if (1 << level) < VECTOR:
                evens, odds = (), ()
                for i in tl.static_range(1 << level):
                    even, odd = tl.split(tl.reshape(parts[i], (chunk.shape[0], VECTOR >> (level + 1), 2)))
                    evens, odds = evens + (even,), odds + (odd,)
                parts = evens + odds
        for i in tl.static_range(VECTOR):
            columns = columns + (tl.reshape(parts[i], (chunk.shape[0],)),)
    return columns


@triton.jit
def _permute(low, high, picks):
    """Four of the eight bytes of the words `low` and `high`, picked by the low nibbles of `picks`, all under 8."""
    if _LACKS_PTX:
        picked = tl.zeros_like(picks)
        for i in tl.static_range(4):
            pick = picks >> (4 * i) & 7
            picked |= (tl.where(pick < 4, low, high) >> (8 * (pick & 3)) & 0xFF) << (8 * i)
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, picks], dtype=tl.uint32, is_pure=True, pack=1
        )
    return picked


@triton.jit
def _look_up(words, F: tl.constexpr):
    """A chunk's four words of 4-bit codes, as eight words of their bytes in `F.levels`."""
    table, found = (), ()
    for i in tl.static_range(4):
        table = table + (tl.full(words[0].shape, F.levels[i], tl.uint32),)
    for i in tl.static_range(4):
        word = words[i].to(tl.uint32, bitcast=True)
        # A code's low three bits pick a byte from each half of the table, and its top bit then picks one of the two.
        within, halves = word & 0x77777777, word >> 1 & 0x44444444 | 0x32103210
        for shift in tl.static_range(0, 32, 16):
            low, high = _permute(table[0], table[1], within >> shift), _permute(table[2], table[3], within >> shift)
            found = found + (_permute(low, high, halves >> shift),)
    return found


@triton.jit
def _integer_fields(stored, F: tl.constexpr):
    """The 32 unsigned codes or levels of a chunk, each still shifted left by its `F.shifts`."""
    BITS: tl.constexpr = F.field_bits
    if F.field_bits == F.bits:
        words = stored
    else:
        words = _look_up(stored, F)
    fields = ()
    for i in tl.static_range(32):
        word = words[i * BITS // F.word_bits].to(tl.uint32, bitcast=F.word_bits == 32)
        if F.codes == "signed":
            word = word ^ 0x80808080
        if F.shifts[i] != i * BITS % F.word_bits:
            word = word >> 16
            if i * BITS % 32 + BITS > 32:
                word = word | (words[i * BITS // 32 + 1].to(tl.uint32, bitcast=True) << 16)
        fields = fields + (word & (((1 << BITS) - 1) << F.shifts[i]),)
    return fields


@triton.jit
def _float_fields(words, F: tl.constexpr):
    """The 32 FP4 or FP8 codes of a chunk, with their sign, exponent and mantissa moved to where float32 has them."""
    EACH: tl.constexpr = F.word_bits // F.bits
    fields = ()
    for i in tl.static_range(32):
        word = words[i // EACH].to(tl.int32)
        if F.bits == 4 and i % EACH < 7:
            # One product makes two copies of a nibble, for its sign and for the rest. One 12 bits away misses both.
            spaced = word & (0x0F00F00F << (i % EACH % 3 * 4) & 0x0FFFFFFF)
            moved = (spaced >> 24) * 0x10400000 if i % EACH == 6 else spaced * (0x10400000 >> (i % EACH * 4))
        else:
            moved = word << (32 - F.bits - i % EACH * F.bits) >> (6 if F.bits == 4 else 4)
        fields = fields + (moved.to(tl.uint32, bitcast=True) & (0x81C00000 if F.bits == 4 else 0x87F00000),)
    return fields


@triton.jit
def chunk_codes(words, F: tl.constexpr):
    """A chunk's 32 codes, each as the bits of the float32 `code * 2**(shift - 149)` with its shift in `F.shifts`.

    For native FP8, the result is the codes themselves.
    """
    if F.is_integer:
        codes = _integer_fields(words, F)
    elif F.codes == "e4m3_native":
        codes = words
    else:
        codes = _float_fields(words, F)
    return codes


@triton.jit
def run_groups(g_idx, chunk, F: tl.constexpr, RAGGED: tl.constexpr):
    """The index of the scale group for each of a chunk's runs of `F.run` columns.

    If RAGGED, a chunk may reach past the end of the row.
    """
    if F.has_g_idx:
        stored = load_columns(g_idx, chunk, 32, F.K, 4 if F.K % 4 == 0 else 1, "clamp" if RAGGED else "never")
    groups = ()
    for i in tl.static_range(32 // F.run):
        if F.has_g_idx:
            group = tl.maximum(stored[i], 0)
        elif F.groups == 1:
            group = chunk * 0
        elif 32 % F.group_size == 0:
            group = chunk * (32 // F.group_size) + i
        else:
            group = ((chunk * 32 + i * F.run).to(tl.uint32) // F.group_size).to(tl.int32)
        if F.has_g_idx or RAGGED:
            group = tl.minimum(group, F.groups - 1)
        groups = groups + (group,)
    return groups


@triton.jit
def load_grid(scales, zeros, n, group, F: tl.constexpr):
    """The float32 scale of rows `n` in `group`, and their offset or else the unsigned code that stands for zero."""
    band = n.to(tl.int64)
    if F.height > 1:
        band = (n // F.height).to(tl.int64)
    stored = tl.load(scales + band * F.groups + group)
    if F.scales == "e4m3":
        moved = (stored.to(tl.int32) << 20).to(tl.uint32, bitcast=True) & 0x87F00000
        scale = moved.to(tl.float32, bitcast=True) * 2.0**120
    elif F.scales == "e8m0":
        scale = tl.maximum(stored.to(tl.int32) << 23, 0x400000).to(tl.float32, bitcast=True)
    else:
        scale = stored.to(tl.float32)
    if F.zeros == "packed":
        # They are packed down the rows.
        at, shift = (n * F.bits >> 5).to(tl.int64) * F.groups + group, (n * F.bits & 31).to(tl.uint32)
        field = tl.load(zeros + at).to(tl.uint32, bitcast=True) >> shift
        if 32 % F.bits != 0:
            above = tl.load(zeros + at + tl.where(shift + F.bits > 32, F.groups, 0)).to(tl.uint32, bitcast=True)
            field = field | (above << 1 << (31 - shift))
        zero = (field & ((1 << F.bits) - 1)).to(tl.float32)
    elif F.zeros == "bytes":
        zero = tl.load(zeros + band * F.groups + group).to(tl.float32) + (1 << (F.bits - 1))
    elif F.zeros == "offsets":
        zero = tl.load(zeros + band * F.groups + group).to(tl.float32)
    else:
        zero = tl.full(scale.shape, 1 << (F.field_bits - 1), tl.float32)
    return scale, zero


@triton.jit
def _two_levels(fields, blocks, n, group, MIDDLE: tl.constexpr, F: tl.constexpr):
    """The float32 two-level scales or offsets of rows `n`, for each run of the chunk that starts with `group`."""
    RUNS: tl.constexpr = 32 // F.run
    row, start = n.to(tl.int64), group * F.scale_bits
    at, shift = start >> 5, (start & 31).to(tl.uint32)
    word = tl.load(fields + row * F.scale_words + at).to(tl.uint32, bitcast=True)
    if 32 % F.scale_bits == 0:
        word = word >> shift
    else:
        above = tl.load(fields + row * F.scale_words + tl.minimum(at + 1, F.scale_words - 1))
        word = ((above.to(tl.uint32, bitcast=True).to(tl.uint64) << 32 | word) >> shift).to(tl.uint32)
    unit = tl.load(blocks + row * ((F.K + 255) // 256) + (group >> (2 + RUNS))).to(tl.float32)
    values = ()
    for run in tl.static_range(RUNS):
        # The field stays where it lies, under an exponent at which its lowest bit counts 1.
        field = word & (((1 << F.scale_bits) - 1) << (run * F.scale_bits)) | (150 - run * F.scale_bits << 23)
        integer = field.to(tl.float32, bitcast=True) - (2.0 ** (23 - run * F.scale_bits) + MIDDLE)
        values = values + (integer * unit,)
    return values


@triton.jit
def chunk_grids(scales, zeros, block_scales, block_zeros, n, groups, F: tl.constexpr):
    """What `load_grid` gives for rows `n` in each of a chunk's `groups`, as one tuple of scales and one of zeros."""
    found_scales, found_zeros = (), ()
    if F.scale_bits == 0:
        for run in tl.static_range(32 // F.run):
            scale, zero = load_grid(scales, zeros, n, groups[run], F)
            found_scales, found_zeros = found_scales + (scale,), found_zeros + (zero,)
    else:
        found_scales = _two_levels(scales, block_scales, n, groups[0], F.scale_middle, F)
        if F.zeros == "offsets":
            found_zeros = _two_levels(zeros, block_zeros, n, groups[0], 0, F)
        else:
            for run in tl.static_range(32 // F.run):
                found_zeros = found_zeros + (tl.full(found_scales[run].shape, 1 << (F.field_bits - 1), tl.float32),)
    return found_scales, found_zeros


@triton.jit
def of_expert(like, table, expert, SLOT: tl.constexpr):
    """The pointer to one of an expert's tensors, read from the table of addresses, with the type of `like`.

    SLOT counts through `tiling.ARGUMENTS`, and then the bias.
    """
    pointer = tl.load(table + expert * (BIAS_SLOT + 1) + SLOT).to(like.dtype)
    if SLOT < BIAS_SLOT:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def expert_weight(weight, scales, zeros, g_idx, divisor, block_scales, block_zeros, table, expert):
    """The pointers to the tensors of an expert's weight, typed like those given."""
    return (
        of_expert(weight, table, expert, 0),
        of_expert(scales, table, expert, 1),
        of_expert(zeros, table, expert, 2),
        of_expert(g_idx, table, expert, 3),
        of_expert(divisor, table, expert, 4),
        of_expert(block_scales, table, expert, 5),
        of_expert(block_zeros, table, expert, 6),
    )


@triton.jit
def finish(total, m, n, token_scale, divisor, bias, F: tl.constexpr):
    """The finished output `total * token_scale / divisor + bias`.

    `m` and `n` are the indices of the tokens and of the biases. They must be in range, and broadcast against `total`.
    """
    if token_scale is not None:
        total *= tl.load(token_scale + m)
    if F.has_divisor:
        total /= tl.load(divisor).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + n).to(tl.float32)
    return total
