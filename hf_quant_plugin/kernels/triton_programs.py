# mypy: ignore-errors
# ruff: noqa: SIM108, SIM109
"""The Triton programs. triton_kernel.py and column_loop.py launch them.

Weights are read as bytes in their stored layout. FP8 is decoded with integer operations, since sm_80 lacks the type.
"""

import triton
import triton.language as tl

#: Triton warns where this is left to its default.
OPTIONS = {"enable_fp_fusion": True}
#: How a weight's codes are stored.
INT4, INT8, OFFSET_INT8, FP4, FP8 = (tl.constexpr(index) for index in range(5))
#: How its scales are.
FLOAT, E4M3, E8M0 = (tl.constexpr(index) for index in range(3))
#: How its zero points are.
NO_ZEROS, BYTE_ZEROS, PACKED_ZEROS = (tl.constexpr(index) for index in range(3))


@triton.jit
def _from_e4m3(byte):
    bits = byte.to(tl.int32)
    size = ((bits & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return tl.where(bits >= 128, -size, size)


@triton.jit
def _from_e2m1(nibble):
    size = ((nibble & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    return tl.where(nibble >= 8, -size, size)


@triton.jit
def _codes(weight, n, first, N, K, row_bytes, CODES: tl.constexpr, BLOCK_K: tl.constexpr):
    """The codes of rows `n` and BLOCK_K columns: int32 or float32, and finite outside the matrix."""
    rows = weight + n.to(tl.int64)[:, None] * row_bytes
    if CODES == INT4 or CODES == FP4:
        at = first // 2 + tl.arange(0, BLOCK_K // 2)
        pairs = tl.load(rows + at[None, :], (n < N)[:, None] & (2 * at < K)[None, :], other=0).to(tl.int32)
        nibbles = tl.interleave(pairs & 15, pairs >> 4)
        codes = _from_e2m1(nibbles) if CODES == FP4 else nibbles - 8
    else:
        at = first + tl.arange(0, BLOCK_K)
        stored = tl.load(rows + at[None, :], (n < N)[:, None] & (at < K)[None, :], other=0).to(tl.int32)
        codes = _from_e4m3(stored) if CODES == FP8 else (stored ^ 128 if CODES == INT8 else stored) - 128
    return codes


@triton.jit
def _grid(
    scales, zero_points, n, group, N, height, groups, CODES: tl.constexpr, SCALES: tl.constexpr, ZEROS: tl.constexpr
):
    """Scales and zero points, for rows `n` and groups that broadcast against each other."""
    n, group = tl.minimum(n, N - 1), tl.minimum(tl.maximum(group, 0), groups - 1)
    tile = (n // height).to(tl.int64) * groups + group
    stored = tl.load(scales + tile)
    if SCALES == E4M3:
        scale = _from_e4m3(stored)
    elif SCALES == E8M0:
        scale = tl.where(stored == 0, 0x400000, stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        scale = stored.to(tl.float32)
    if ZEROS == PACKED_ZEROS:
        BITS: tl.constexpr = 4 if CODES == INT4 else 8
        word = tl.load(zero_points + (n // (32 // BITS)).to(tl.int64) * groups + group)
        zero_point = ((word >> n % (32 // BITS) * BITS) & ((1 << BITS) - 1)) - (1 << (BITS - 1))
    elif ZEROS == BYTE_ZEROS:
        zero_point = tl.load(zero_points + tile).to(tl.int32)
    else:
        zero_point = 0
    return scale, zero_point


@triton.jit
def _column_groups(g_idx, k, K, group_size):
    if g_idx is None:
        groups = k // group_size
    else:
        groups = tl.load(g_idx + k, k < K, other=0)
    return groups


@triton.jit
def _finish(total, m, n, token_scale, divisor, bias, M, N):
    """`total * token_scale / divisor + bias`, for tokens `m` and rows `n` that broadcast against each other."""
    if token_scale is not None:
        total *= tl.load(token_scale + m, m < M, other=0)
    if divisor is not None:
        total /= tl.load(divisor).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + n, n < N, other=0).to(tl.float32)
    return total


# fmt: off
@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias"])
def gemv(
    x, token_scale, bias, out, M, divisor,
    weight, scales, zero_points, g_idx, N, K, row_bytes, height, group_size, groups,
    CODES: tl.constexpr, SCALES: tl.constexpr, ZEROS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
):
    # fmt: on
    """As `gemm`, one token at a time and without the matrix units. Each RUN of columns lies inside one group."""
    m = tl.program_id(0)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_N, BLOCK_K // RUN), tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        token = tl.load(x + m * K + k, k < K, other=0).to(tl.float32)
        codes = _codes(weight, n, first, N, K, row_bytes, CODES, BLOCK_K)
        if codes.dtype == tl.int32:  # quicker than a conversion
            codes = (codes + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
        sums = tl.sum(tl.reshape(codes * token[None, :], (BLOCK_N, BLOCK_K // RUN, RUN)), 2)
        group = (first + RUN * tl.arange(0, BLOCK_K // RUN)) // group_size
        scale, zero_point = _grid(
scales, zero_points, n[:, None], group[None, :], N, height, groups, CODES, SCALES, ZEROS
)
        if ZEROS != NO_ZEROS:
            sums -= zero_point * tl.sum(tl.reshape(token, (BLOCK_K // RUN, RUN)), 1)[None, :]
        total += sums * scale
    tl.store(out + m * N + n, _finish(tl.sum(total, 1), m, n, token_scale, divisor, bias, M, N), n < N)


# fmt: off
@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias"])
def gemm(
    x, token_scale, bias, out, M, span, divisor,
    weight, scales, zero_points, g_idx, N, K, row_bytes, height, group_size, groups,
    CODES: tl.constexpr, SCALES: tl.constexpr, ZEROS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr, ALIGNED: tl.constexpr,
):
    # fmt: on
    """`out[split] = (x @ weight.T) * token_scale / divisor + bias` over the split's `span` of columns.

    Where each block of columns is ALIGNED inside one group, the codes are multiplied exactly and scaled afterward.
    An int8 `x` is multiplied in integers.
    """
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(2)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for offset in range(0, span, BLOCK_K):
        first = split * span + offset
        k = first + tl.arange(0, BLOCK_K)
        tokens = tl.load(x + m.to(tl.int64)[:, None] * K + k[None, :], (m < M)[:, None] & (k < K)[None, :], other=0)
        codes = _codes(weight, n, first, N, K, row_bytes, CODES, BLOCK_K)
        if ALIGNED:
            scale, zero_point = _grid(
scales, zero_points, n, first // group_size, N, height, groups, CODES, SCALES, ZEROS
)
            if ZEROS != NO_ZEROS:
                codes -= zero_point[:, None]
            if tokens.dtype == tl.int8:
                product = tl.dot(tokens, tl.trans(codes.to(tl.int8)), out_dtype=tl.int32).to(tl.float32)
            else:
                product = tl.dot(tokens, tl.trans(codes.to(tl.float32).to(tokens.dtype)), input_precision="ieee")
            total += product * scale[None, :]
        else:
            group = _column_groups(g_idx, k, K, group_size)[None, :]
            scale, zero_point = _grid(scales, zero_points, n[:, None], group, N, height, groups, CODES, SCALES, ZEROS)
            values = ((codes - zero_point) * scale).to(tokens.dtype)
            total = tl.dot(tokens, tl.trans(values), total, input_precision="ieee")
    total = _finish(total, m[:, None], n[None, :], token_scale, divisor, bias, M, tl.where(split == 0, N, 0))
    at = (split * M + m).to(tl.int64)[:, None] * N + n[None, :]
    tl.store(out + at, total, (m < M)[:, None] & (n < N)[None, :])


# fmt: off
@triton.jit
def dequantize(
    out, divisor,
    weight, scales, zero_points, g_idx, N, K, row_bytes, height, group_size, groups,
    CODES: tl.constexpr, SCALES: tl.constexpr, ZEROS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):
    # fmt: on
    """The dense `[N, K]` weight, over `divisor`."""
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    first = tl.program_id(0) * BLOCK_K
    k = first + tl.arange(0, BLOCK_K)
    group = _column_groups(g_idx, k, K, group_size)[None, :]
    scale, zero_point = _grid(scales, zero_points, n[:, None], group, N, height, groups, CODES, SCALES, ZEROS)
    values = (_codes(weight, n, first, N, K, row_bytes, CODES, BLOCK_K) - zero_point) * scale
    if divisor is not None:
        values /= tl.load(divisor).to(tl.float32)
    tl.store(out + n.to(tl.int64)[:, None] * K + k[None, :], values, (n < N)[:, None] & (k < K)[None, :])


@triton.jit
def _round(x, bottom: tl.constexpr, top: tl.constexpr, first_power: tl.constexpr, magic: tl.constexpr):
    """The nearest code. See `grids.rounding_constants`."""
    x = tl.where(x < bottom, bottom, tl.where(x > top, top, x))
    power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    shift = tl.maximum(power, first_power) * magic
    return (x + shift) - shift


# fmt: off
@triton.jit
def quantize_token(
    x, codes, token_scale, stored_scale, K, BLOCK_K: tl.constexpr,
    BOTTOM: tl.constexpr, TOP: tl.constexpr, FIRST_POWER: tl.constexpr, MAGIC: tl.constexpr,
):
    # fmt: on
    """One token's symmetric int8 or FP8 codes and their scale, which is dynamic unless it is stored."""
    token = tl.program_id(0).to(tl.int64)
    absmax, invalid = tl.zeros((BLOCK_K,), tl.float32), tl.zeros((BLOCK_K,), tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        values = tl.load(x + token * K + k, k < K, other=0).to(tl.float32)
        absmax = tl.maximum(absmax, tl.abs(values))
        invalid += tl.where(values == values, 0.0, values)
    if stored_scale is None:
        scale = tl.maximum(tl.div_rn(tl.max(absmax), (TOP - BOTTOM) / 2), 1.1754944e-38)
    else:
        scale = tl.load(stored_scale).to(tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        values = tl.load(x + token * K + k, k < K, other=0).to(tl.float32)
        rounded = _round(tl.div_rn(values, scale), BOTTOM, TOP, FIRST_POWER, MAGIC)
        tl.store(codes + token * K + k, rounded, k < K)
    # An integer cannot hold a NaN, so the scale carries it.
    tl.store(token_scale + token, scale + tl.sum(invalid))


@triton.jit
def quantize_nvfp4(x, out, token_scale, global_scale, K, BLOCK_K: tl.constexpr):
    """A block of one token as codes times their FP8 scales, which any 16-bit float holds exactly."""
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K // 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    at = tl.program_id(0).to(tl.int64) * K + k
    values, divisor = tl.load(x + at, k < K, other=0).to(tl.float32), tl.load(global_scale).to(tl.float32)
    scales = _round(tl.div_rn(tl.max(tl.abs(values), 1), 6.0) * divisor, -448.0, 448.0, 0.015625, 1572864.0)
    scales = tl.where(scales == 0, 0.125, scales)[:, None]
    codes = _round(tl.div_rn(values, tl.div_rn(scales, divisor)), -6.0, 6.0, 1.0, 6291456.0)
    tl.store(out + at, codes * scales, k < K)
    tl.store(token_scale + tl.program_id(0), tl.div_rn(1.0, divisor), tl.program_id(1) == 0)


# fmt: off
@triton.jit(do_not_specialize=["B"])
def quantize_columns(
    wanted, reference, feedback, scales, zero_points, codes, errors, B, N,
    BOTTOM: tl.constexpr, TOP: tl.constexpr, FIRST_POWER: tl.constexpr, MAGIC: tl.constexpr,
    BLOCK_B: tl.constexpr, BLOCK_N: tl.constexpr,
):
    # fmt: on
    """See `column_loop.quantize_columns`. All B columns of BLOCK_N rows stay in registers."""
    b, n = tl.arange(0, BLOCK_B), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    tile = tl.load(wanted + b.to(tl.int64)[:, None] * N + n[None, :], (b < B)[:, None] & (n < N)[None, :], other=0)
    for done in range(B):
        i = B - 1 - done
        at = (tl.zeros((BLOCK_N,), tl.int64) + i) * N + n
        scale, zero_point = tl.load(scales + at, n < N, other=1), 0.0
        if zero_points is not None:
            zero_point = tl.load(zero_points + at, n < N, other=0)
        value = tl.sum(tl.where(b[:, None] == i, tile, 0.0), 0)
        code = _round(tl.div_rn(value, scale) + zero_point, BOTTOM, TOP, FIRST_POWER, MAGIC)
        error = tl.load(reference + at, n < N, other=0) - (code - zero_point) * scale
        tl.store(codes + at, code, n < N)
        tl.store(errors + at, error, n < N)
        tile += tl.load(feedback + b * B + i, b < i, other=0)[:, None] * error[None, :]
