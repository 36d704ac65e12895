# mypy: ignore-errors
# ruff: noqa: RUF005
"""The GEMV, for decode. An integer weight costs one mask and one multiply-add.

A code that is masked where it lies and read as float32 is the denormal `code * 2**(shift - 149)`. So the inputs are
multiplied by a large power of two, once for all of a program's rows, and the sums are scaled back. That power follows
each chunk's magnitude, so no input overflows. A GPU that flushed denormals would fail the first-use check.
"""

import triton
import triton.language as tl

from hf_quant_plugin.kernels.gpu import decode


@triton.jit
def _inputs(x, chunk, K: tl.constexpr, VECTOR: tl.constexpr, OVERRUN: tl.constexpr):
    """Load one chunk of a token as 32 float32 values.

    Pairs of bfloat16 are split by shifts and masks, for which the compiler's own conversion needs one more step.
    """
    inputs = ()
    if x.dtype.element_ty == tl.bfloat16 and VECTOR > 1:
        pairs = decode.load_columns(x.to(tl.pointer_type(tl.int32)), chunk, 16, K // 2, VECTOR // 2, OVERRUN)
        for i in tl.static_range(16):
            low, high = pairs[i] << 16, pairs[i] & -0x10000
            inputs = inputs + (low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True))
    else:
        stored = decode.load_columns(x, chunk, 32, K, VECTOR, OVERRUN)
        for i in tl.static_range(32):
            inputs = inputs + (stored[i].to(tl.float32),)
    return inputs


@triton.jit
def _against_denormals(inputs, F: tl.constexpr):
    """Scale a chunk's inputs up, so that their products with denormal codes keep their precision.

    Returns the scaled inputs, the sum of each run, and the factor that scales the products back. The sums, and the
    products after that factor, are 2**-23 times their true values.
    """
    size = tl.abs(inputs[0])
    for i in tl.static_range(1, 32):
        size += tl.abs(inputs[i])
    # With `size` below 2**(e + 1), `down` is 2**e and `up` is 2**(126 - e).
    down = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, 126 << 23)
    up = ((190 << 23) - down + (190 << 23)).to(tl.float32, bitcast=True)
    raised, sums = (), ()
    for run in tl.static_range(32 // F.run):
        total = inputs[run * F.run]
        for i in tl.static_range(run * F.run, (run + 1) * F.run):
            raised = raised + (inputs[i] * (up * (1.0 / (1 << F.shifts[i]))),)
            if i > run * F.run:
                total += inputs[i]
        sums = sums + (total * (1.0 / (1 << 23)),)
    return raised, sums, down.to(tl.float32, bitcast=True)


# fmt: off
@triton.jit(do_not_specialize=["M", "share", "steps"], do_not_specialize_on_alignment=["bias", "chosen"])
def gemv(
    x, token_scale, bias, out, chosen, M, share,
    weight, scales, zeros, g_idx, divisor, block_scales, block_zeros, table, steps,
    F: tl.constexpr, EXPERTS: tl.constexpr, BIAS_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, THREADS: tl.constexpr, X_VECTOR: tl.constexpr,
):
    # fmt: on
    """Compute ROWS outputs for one of M tokens, in `steps` in which each thread takes one chunk.

    The tokens share the weights through the L2 cache. With a table of EXPERTS, output m is input `m // share` through
    expert `chosen[m]`, or zeros if there is no such expert.
    """
    RAGGED: tl.constexpr = F.K % (32 * THREADS) != 0
    DENORMAL: tl.constexpr = F.codes != "e4m3_native"
    OVERRUN: tl.constexpr = "clamp" if RAGGED else "never"
    WORDS: tl.constexpr = 32 * F.bits // F.word_bits
    m = tl.program_id(0) % M
    first, source = tl.program_id(0) // M * ROWS, m
    if F.N % ROWS != 0:
        first = tl.minimum(first, F.N - ROWS)  # some rows are computed twice, with equal results
    if table is not None:
        expert, source = tl.load(chosen + m), m // share
        exists = (expert >= 0) & (expert < EXPERTS)
        expert, steps = tl.where(exists, expert, 0), tl.where(exists, steps, 0)
        weight, scales, zeros, g_idx, divisor, block_scales, block_zeros = decode.expert_weight(
            weight, scales, zeros, g_idx, divisor, block_scales, block_zeros, table, expert
        )
        if bias is not None:
            bias = decode.of_expert(bias, table, expert, decode.BIAS_SLOT)
    x += source.to(tl.int64) * F.K
    weight += first.to(tl.int64) * F.row_words
    totals = ()
    for _ in tl.static_range(ROWS):
        totals = totals + (tl.zeros((THREADS,), tl.float32),)
    for step in range(steps):
        chunk = step * THREADS + tl.arange(0, THREADS)
        words, updated = (), ()
        for row in tl.static_range(ROWS):
            start = weight + row * F.row_words
            words = words + (decode.load_columns(start, chunk, WORDS, F.row_words, F.vector, OVERRUN),)
        inputs = _inputs(x, chunk, F.K, X_VECTOR, "zero" if RAGGED else "never")
        if DENORMAL:
            inputs, sums, down = _against_denormals(inputs, F)
        groups = decode.run_groups(g_idx, chunk, F, RAGGED)
        for row in tl.static_range(ROWS):
            codes, total = decode.chunk_codes(words[row], F), totals[row]
            run_scales, run_zeros = decode.chunk_grids(scales, zeros, block_scales, block_zeros, first + row, groups, F)
            for run in tl.static_range(32 // F.run):
                part = codes[run * F.run].to(tl.float32, bitcast=True) * inputs[run * F.run]
                for i in tl.static_range(run * F.run + 1, (run + 1) * F.run):
                    part = tl.fma(codes[i].to(tl.float32, bitcast=True), inputs[i], part)
                if F.zeros == "offsets":
                    part, total = part * down, tl.fma(-run_zeros[run], sums[run], total)
                elif F.is_integer:
                    part = tl.fma(part, down, -run_zeros[run] * sums[run])
                elif DENORMAL:
                    part *= down
                total = tl.fma(part, run_scales[run], total)
            updated = updated + (total,)
        totals = updated
    rows = tl.arange(0, ROWS)
    tile = tl.zeros((ROWS, THREADS), tl.float32)
    for row in tl.static_range(ROWS):
        tile = tl.where(rows[:, None] == row, totals[row][None, :], tile)
    result = tl.sum(tile, 1) * (2.0**23 if DENORMAL else 1.0)
    result = decode.finish(result, m, (first + rows) * BIAS_STRIDE, token_scale, divisor, bias, F)
    if table is not None:
        result = tl.where(exists, result, 0.0)
    tl.store(out + m.to(tl.int64) * F.N + first + rows, result)
