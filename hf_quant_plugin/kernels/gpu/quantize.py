# mypy: ignore-errors
"""The programs that round to a grid: a layer's inputs, and the columns of GPTQ."""

import triton
import triton.language as tl

from hf_quant_plugin.kernels.gpu import decode


@triton.jit
def _round(x, bottom: tl.constexpr, top: tl.constexpr, first_power: tl.constexpr, magic: tl.constexpr):
    """Round `x` to the nearest code of the grid that `Grid.rounding_constants` describes."""
    x = tl.where(x < bottom, bottom, tl.where(x > top, top, x))
    power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    shift = tl.maximum(power, first_power) * magic
    return (x + shift) - shift


@triton.jit
def _nearest_level(x, LEVELS: tl.constexpr):
    """Round `x` to the nearest of 16 rising levels. A tie goes to the higher one."""
    code = tl.zeros_like(x) + LEVELS[0]
    for k in tl.static_range(15):
        code = tl.where(x >= (LEVELS[k] + LEVELS[k + 1]) / 2, LEVELS[k + 1] * 1.0, code)
    return code


@triton.jit
def _stored_scale(input_scale, table, chosen, m, EXPERTS: tl.constexpr):
    """The layer's static input scale, or with a table of experts, that of the expert which output `m` goes through."""
    if table is not None:
        expert = tl.minimum(tl.maximum(tl.load(chosen + m), 0), EXPERTS - 1)
        input_scale = decode.of_expert(input_scale, table, expert, decode.INPUT_SCALE_SLOT)
    return tl.load(input_scale).to(tl.float32)


# fmt: off
@triton.jit(do_not_specialize=["share"], do_not_specialize_on_alignment=["chosen"])
def quantize_token(
    x, codes, token_scale, chosen, share, input_scale, table, K, EXPERTS: tl.constexpr, BLOCK_K: tl.constexpr,
    DYNAMIC: tl.constexpr, BOTTOM: tl.constexpr, TOP: tl.constexpr, FIRST_POWER: tl.constexpr, MAGIC: tl.constexpr,
):
    # fmt: on
    """Quantize one token to symmetric integer or FP8 codes, and write the codes and their scale.

    Output m is made from input `m // share`.
    """
    m = tl.program_id(0)
    x += (m // share).to(tl.int64) * K
    absmax, invalid = tl.zeros((BLOCK_K,), tl.float32), tl.zeros((BLOCK_K,), tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        values = tl.load(x + k, k < K, other=0).to(tl.float32)
        absmax = tl.maximum(absmax, tl.abs(values))
        invalid += tl.where(values == values, 0.0, values)
    if DYNAMIC:
        scale = tl.maximum(tl.div_rn(tl.max(absmax), (TOP - BOTTOM) / 2), 1.1754944e-38)
    else:
        scale = _stored_scale(input_scale, table, chosen, m, EXPERTS)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        values = tl.load(x + k, k < K, other=0).to(tl.float32)
        rounded = _round(tl.div_rn(values, scale), BOTTOM, TOP, FIRST_POWER, MAGIC)
        tl.store(codes + m.to(tl.int64) * K + k, rounded, k < K)
    # An integer cannot hold a NaN, so the scale carries it.
    tl.store(token_scale + m, scale + tl.sum(invalid))


# fmt: off
@triton.jit(do_not_specialize=["share"], do_not_specialize_on_alignment=["chosen"])
def quantize_groups(
    x, out, token_scale, chosen, share, input_scale, table, K, EXPERTS: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr, SCALES: tl.constexpr,
    BOTTOM: tl.constexpr, TOP: tl.constexpr, FIRST_POWER: tl.constexpr, MAGIC: tl.constexpr,
):
    # fmt: on
    """Round BLOCK_K columns of one token to a symmetric grid with a scale per group, and write codes times scales.

    SCALES is the type of the scales: "float", "e8m0", or NVFP4's "e4m3". NVFP4's global scale goes to `token_scale`, so
    that any 16-bit float holds the products exactly.
    """
    m, divisor = tl.program_id(0), 1.0
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(x + (m // share).to(tl.int64) * K + k, k < K, other=0).to(tl.float32)
    absmax = tl.max(tl.abs(values), 1)[:, None]
    if SCALES == "e4m3":
        divisor = _stored_scale(input_scale, table, chosen, m, EXPERTS)
        scales = _round(tl.div_rn(absmax, TOP) * divisor, -448.0, 448.0, 0.015625, 1572864.0)
        scales = tl.where(scales == 0, 0.125, scales)
        tl.store(token_scale + m, tl.div_rn(1.0, divisor), tl.program_id(1) == 0)
        scaled = tl.div_rn(values, tl.div_rn(scales, divisor))
    elif SCALES == "e8m0":
        # See `MxGrid.cover`. The least scale is a denormal, which a GPU's division may take for zero.
        exponent = tl.maximum(((absmax.to(tl.int32, bitcast=True) + 0x200000) >> 23) - (2 if TOP == 6 else 8), 0)
        scales = tl.maximum(exponent << 23, 0x400000).to(tl.float32, bitcast=True)
        scaled = values * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    else:
        scales = tl.maximum(tl.div_rn(absmax, (TOP - BOTTOM) / 2), 1.1754944e-38)
        scaled = tl.div_rn(values, scales)
    codes = _round(scaled, BOTTOM, TOP, FIRST_POWER, MAGIC)
    tl.store(out + m.to(tl.int64) * K + k, codes * scales, k < K)


# fmt: off
@triton.jit(do_not_specialize=["B"])
def quantize_columns(
    wanted, reference, feedback, scales, zero_points, codes, errors, B, N,
    BOTTOM: tl.constexpr, TOP: tl.constexpr, FIRST_POWER: tl.constexpr, MAGIC: tl.constexpr, LEVELS: tl.constexpr,
    BLOCK_B: tl.constexpr, BLOCK_N: tl.constexpr,
):
    # fmt: on
    """Run the GPTQ column loop, as `column_loop.quantize_columns` defines it, on BLOCK_N rows.

    All B columns of those rows stay in registers.
    """
    b, n = tl.arange(0, BLOCK_B), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    tile = tl.load(wanted + b.to(tl.int64)[:, None] * N + n[None, :], (b < B)[:, None] & (n < N)[None, :], other=0)
    for done in range(B):
        i = B - 1 - done
        at = (tl.zeros((BLOCK_N,), tl.int64) + i) * N + n
        scale, zero_point = tl.load(scales + at, n < N, other=1), 0.0
        if zero_points is not None:
            zero_point = tl.load(zero_points + at, n < N, other=0)
        value = tl.sum(tl.where(b[:, None] == i, tile, 0.0), 0)
        if LEVELS is None:
            code = _round(tl.div_rn(value, scale) + zero_point, BOTTOM, TOP, FIRST_POWER, MAGIC)
        else:
            code = _nearest_level(tl.div_rn(value, scale) + zero_point, LEVELS)
        error = tl.load(reference + at, n < N, other=0) - (code - zero_point) * scale
        tl.store(codes + at, code, n < N)
        tl.store(errors + at, error, n < N)
        tile += tl.load(feedback + b * B + i, b < i, other=0)[:, None] * error[None, :]
