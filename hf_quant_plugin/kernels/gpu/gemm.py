# mypy: ignore-errors
# ruff: noqa: RUF005
"""The GEMM with fused dequantization, and the programs around torch's own products.

Weights are decoded exactly in float32 and rounded once to the input's dtype, as a dense model's would be.
"""

import triton
import triton.language as tl

from hf_quant_plugin.kernels.gpu import decode


@triton.jit
def _weights(
    tensors,
    n,
    chunk,
    one,
    F: tl.constexpr,
    RAGGED: tl.constexpr,
    SCALED: tl.constexpr,
    TYPE: tl.constexpr,
):
    """Decode one chunk of each of the weight rows `n`, as `[len(n), 32]` of TYPE.

    The zero points are subtracted, and the scales and offsets are applied if SCALED. `one` holds the bits of 1.0. As
    a run-time value, it lets one instruction mask a code and put an exponent on it.
    """
    weight, scales, zeros, g_idx, block_scales, block_zeros = tensors
    row = weight + n.to(tl.int64) * F.row_words
    words = decode.load_columns(
        row, chunk, 32 * F.bits // F.word_bits, F.row_words, F.vector, "clamp" if RAGGED else "never"
    )
    codes = decode.chunk_codes(words, F)
    groups, values = decode.run_groups(g_idx, chunk, F, RAGGED), ()
    run_scales, run_zeros = decode.chunk_grids(scales, zeros, block_scales, block_zeros, n, groups, F)
    for run in tl.static_range(32 // F.run):
        scale, zero = run_scales[run], 0.0 if F.zeros == "offsets" else run_zeros[run]
        for i in tl.static_range(run * F.run, (run + 1) * F.run):
            value = codes[i]
            if F.is_integer:
                # Under this exponent, the code's lowest bit counts 1.
                power = (one + ((23 - F.shifts[i]) << 23)).to(tl.uint32, bitcast=True)
                value = (value | power).to(tl.float32, bitcast=True) - (zero + (1 << (23 - F.shifts[i])))
            elif F.codes != "e4m3_native":
                value = value.to(tl.float32, bitcast=True) * 2.0 ** (149 - F.shifts[0])
            if F.zeros == "offsets":
                value = tl.fma(value, scale, -run_zeros[run])
            elif SCALED:
                value *= scale
            values = values + (value,)
    for level in tl.static_range(5):
        joined = ()
        for i in tl.static_range(16 >> level):
            joined = joined + (tl.join(values[i], values[i + (16 >> level)]),)
        values = joined
    return tl.reshape(values[0], (n.shape[0], 32)).to(TYPE)


@triton.jit
def _expert_block(bounds, block, EXPERTS: tl.constexpr, PADDED: tl.constexpr, BLOCK_M: tl.constexpr):
    """The expert that a block of tokens belongs to, and the block's range among the tokens sorted by expert.

    A block beyond those that are needed gets an empty range.
    """
    experts = tl.arange(0, PADDED)
    starts = tl.load(bounds + experts, experts < EXPERTS, other=0)
    ends = tl.load(bounds + experts + 1, experts < EXPERTS, other=0)
    blocks = (ends - starts + BLOCK_M - 1) // BLOCK_M
    within = block - (tl.cumsum(blocks, 0) - blocks)
    hit = (within >= 0) & (within < blocks)
    start = tl.sum(tl.where(hit, starts + within * BLOCK_M, 0))
    return tl.sum(tl.where(hit, experts, 0)), start, tl.sum(tl.where(hit, ends, 0))


# fmt: off
@triton.jit(do_not_specialize=["M", "share", "steps", "one"], do_not_specialize_on_alignment=["bias"])
def gemm(
    x, token_scale, bias, out, order, bounds, M, share,
    weight, scales, zeros, g_idx, divisor, block_scales, block_zeros, table, steps, one,
    F: tl.constexpr, EXPERTS: tl.constexpr, PADDED: tl.constexpr, BIAS_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr,
):
    # fmt: on
    """Compute one tile of `x @ weight.T`, in `steps` of 128 columns.

    The weights are the left operand, which suits Hopper's matrix units. If SPLITS is above 1, `out[split]` gets partial
    sums, which `gather` finishes. An int8 `x` is multiplied in integers.

    With a table of EXPERTS, `order[bounds[e]:bounds[e + 1]]` are expert e's outputs, and output m reads the input `m //
    share`.
    """
    RAGGED: tl.constexpr = F.K % (128 * SPLITS) != 0
    IN_INTEGERS: tl.constexpr = x.dtype.element_ty == tl.int8
    if table is None:
        start, end = tl.program_id(0) * BLOCK_M, M
    else:
        expert, start, end = _expert_block(bounds, tl.program_id(0), EXPERTS, PADDED, BLOCK_M)
        if start >= end:
            return
        weight, scales, zeros, g_idx, divisor, block_scales, block_zeros = decode.expert_weight(
            weight, scales, zeros, g_idx, divisor, block_scales, block_zeros, table, expert
        )
        if bias is not None:
            bias = decode.of_expert(bias, table, expert, decode.BIAS_SLOT)
    tokens, rows = start + tl.arange(0, BLOCK_M), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    m, n = tl.minimum(tokens, end - 1).to(tl.int64), tl.minimum(rows, F.N - 1)
    source = m
    if table is not None:
        m = tl.load(order + m)
        source = m // share
    # Each thread decodes rows that the matrix units want from it. For few tokens that goes for the columns too, which
    # are put in the order (pair, chunk, column in the pair): moving the inputs then costs less than moving the weights.
    REORDERED: tl.constexpr = BLOCK_M == 16 and x.dtype.element_ty.primitive_bitwidth == 16
    WARPS: tl.constexpr = BLOCK_N // 16
    lanes, columns = tl.arange(0, 4 * BLOCK_N), tl.arange(0, 128)
    lane_rows = lanes // 32 % WARPS * 16 + lanes // (32 * WARPS) * 8 + lanes // 4 % 8
    lane_rows = tl.minimum(tl.program_id(1) * BLOCK_N + lane_rows, F.N - 1)
    if REORDERED:
        columns = tl.max_contiguous(tl.multiple_of(columns // 2 % 4 * 32 + columns // 8 * 2 + columns % 2, 2), 2)
    tensors = weight, scales, zeros, g_idx, block_scales, block_zeros
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.int32 if IN_INTEGERS else tl.float32)
    for step in range(steps):
        block = tl.program_id(2) * steps + step
        k = block * 128 + columns
        at = x + source[:, None] * F.K + k[None, :]
        inputs = tl.load(at, (k < F.K)[None, :], other=0) if RAGGED else tl.load(at)
        if IN_INTEGERS:
            codes = weight.to(tl.pointer_type(tl.int8)) + n.to(tl.int64)[:, None] * F.K + k[None, :]
            tile = tl.load(codes, (k < F.K)[None, :], other=0) if RAGGED else tl.load(codes)
            total = tl.dot(tile, tl.trans(inputs), total, out_dtype=tl.int32)
        else:
            chunk = block * 4 + lanes % 4
            tile = _weights(tensors, lane_rows, chunk, one, F, RAGGED, not F.has_row_scales, inputs.dtype)
            tile = tl.reshape(tile, (2, WARPS, 8, 4, 16, 2))
            tile = tl.permute(tile, (1, 0, 2, 4, 3, 5)) if REORDERED else tl.permute(tile, (1, 0, 2, 3, 4, 5))
            total = tl.dot(tl.reshape(tile, (BLOCK_N, 128)), tl.trans(inputs), total, input_precision="ieee")
    result = total.to(tl.float32)
    if F.has_row_scales:
        result *= decode.load_grid(scales, zeros, n, 0, F)[0][:, None]
    if SPLITS == 1:
        result = decode.finish(result, m[None, :], n[:, None] * BIAS_STRIDE, token_scale, divisor, bias, F)
    out += (tl.program_id(2) * M + m)[None, :] * F.N + rows[:, None]
    tl.store(out, result, (rows < F.N)[:, None] & (tokens < end)[None, :])


# fmt: off
@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias"])
def gather(
    parts, token_scale, bias, out, M, scales, divisor, F: tl.constexpr, SPLITS: tl.constexpr, BLOCK_N: tl.constexpr
):
    # fmt: on
    """Add up the partial sums `[SPLITS, M, N]` of a product, and write its finished output.

    Atomic additions in the GEMM would vary from run to run. Integer sums also get the weight's scales here.
    """
    m, rows = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    n, total = tl.minimum(rows, F.N - 1), tl.zeros((BLOCK_N,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + (split * M + m) * F.N + rows, rows < F.N, other=0).to(tl.float32)
    if parts.dtype.element_ty == tl.int32:
        total *= tl.load(scales + n // F.height).to(tl.float32)
    tl.store(out + m * F.N + rows, decode.finish(total, m, n, token_scale, divisor, bias, F), rows < F.N)


@triton.jit(do_not_specialize=["one"])
def dequantize(
    out, weight, scales, zeros, g_idx, divisor, block_scales, block_zeros, one, F: tl.constexpr, CHUNKS: tl.constexpr
):
    """Write CHUNKS chunks of the dense `[N, K]` weight. Chunks are numbered row by row."""
    ROW: tl.constexpr = (F.K + 31) // 32
    index = tl.program_id(0) * CHUNKS + tl.arange(0, CHUNKS)
    n, chunk = index // ROW, index % ROW
    rows = tl.minimum(n, F.N - 1)
    tensors = weight, scales, zeros, g_idx, block_scales, block_zeros
    tile = _weights(tensors, rows, chunk, one, F, F.K % 32 != 0, True, tl.float32)
    if F.has_divisor:
        tile *= 1.0 / tl.load(divisor).to(tl.float32)
    k = chunk[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + n.to(tl.int64)[:, None] * F.K + k, tile, (n < F.N)[:, None] & (k < F.K))
