/* GEMM: choosing the arithmetic, and transposing the input for it. */
#pragma once

#include "activations.h"
#include "arena.h"
#include "bytes.h"
#include "fields.h"
#include "gemm.h"
#include "gemm_work.h"
#include "shuffles.h"
#include "vector.h"
#include "weights.h"

/* The most tokens in a block of the input. This bounds the scratch memory, and keeps a thread's sums in its cache. */
#define BLOCK_TOKENS 512

/* Unquantized inputs that become bytes share a scale in blocks of this many columns. */
#define ROUNDED_COLUMNS 32

/* The largest magnitude of a code less its zero point. */
INLINE int code_reach(const hfq_layer *l) {
    const int bits = l->weight.type == PACKED ? l->bits : 8;
    /* Zero points that are stored as bytes could be any. */
    if (l->zero_point.data) return l->zero_point.type == PACKED ? (1 << bits) - 1 : 255;
    if (l->offset.data) return (1 << bits) - 1;
    return l->weight.type == FP4 ? 12 : l->levels.data ? 128 : 1 << (bits - 1);
}

/* The largest magnitude of a level times its group's integer scale, in a layer with two levels of scales. */
INLINE int folded_reach(const hfq_layer *l) {
    return code_reach(l) * (l->signed_scales ? scale_middle(l) : (1 << l->scale_bits) - 1);
}

/* Up to this reach, a block's sum fits in int32 with inputs that average 11 bits. See pack_run. */
#define MOST_FOLDED 4096

/* Whether weights and inputs are bfloat16, but for the scales of runs. FP8 inputs count by their codes. */
static bool fits_bfloats(const hfq_call *call) {
    const hfq_layer *l = call->layer;
    const i64 type = l->weight.type;
    const bool is_usual_fp4 = type == FP4 && folds_scales(l) && (l->group == 16 || l->group == 32);
    if (!(type == BF16 || type == FP8 || is_usual_fp4) || !groups_align(l, 16)) return false;
    if (!quantizes_inputs(l)) return call->x.type == BF16 && !l->channel_scale.data;
    if (l->input_format == INPUT_MXFP8) return !l->input_scale.data;
    if (l->input_format != INPUT_FP8 || !l->input_symmetric || l->input_zero_point.data) return false;
    return !l->input_group || (l->input_group == 128 && groups_align(l, 128) && !l->input_scale.data);
}

/* Returns the fastest number type that is exact enough for the call. */
static arithmetic choose_arithmetic(const hfq_call *call) {
    const hfq_layer *l = call->layer;
    const bool has_integer_codes = has_byte_codes(l) || has_narrow_fields(l) || l->weight.type == FP4;
    const bool integer = has_integer_codes && groups_align(l, l->zero_point.data ? 32 : 16);
    /* Without add_dot8, an int16 holds the 16 products of a block. */
    const bool fits_bytes = integer && HAS_FAST_BYTES && code_reach(l) <= (HAS_DOT8 ? 128 : 16);
    if (fits_bytes && (l->input_format == INPUT_ROUNDABLE || (has_fp4_inputs(l) && l->input_group))) return BYTES;
    if (integer && has_integer_inputs(l)) return HAS_DOT8 && fits_bytes && l->input_symmetric ? BYTES : SHORTS;
    if (HAS_DOT_BF16 && fits_bfloats(call)) return BFLOATS;
    return integer && FAST_DOT16 ? SHORTS : FLOATS;
}

/* Returns the words in a run: as many as share their scales, up to a panel. A panel of SHORTS is 256 columns, and
 * that many products with a code of up to 255 just fit in int32. */
static i64 choose_run_words(const gemm_job *job) {
    const hfq_layer *l = job->call->layer;
    const arithmetic kind = job->kind;
    if (job->folds_integers) return BLOCK_COLUMNS / 2;
    i64 columns = PANEL_WORDS * word_columns(kind);
    if (kind == BYTES && !has_integer_inputs(l)) columns = l->input_group % 32 ? 16 : ROUNDED_COLUMNS;
    if (kind == BFLOATS && l->input_format == INPUT_FP8 && l->input_group) columns = l->input_group;
    while (kind != FLOATS && !(kind == BFLOATS && folds_scales(l)) && !groups_align(l, columns)) columns /= 2;
    return columns / word_columns(kind);
}

/* Whether GEMM takes each token as codes under one scale, and not as values. */
INLINE bool loads_codes(const gemm_job *job) {
    const hfq_layer *l = job->call->layer;
    if (job->kind == BFLOATS) return l->input_format == INPUT_FP8 && !l->input_group;
    return job->kind != FLOATS && has_integer_inputs(l);
}

/* Returns the value that a run's largest input is scaled to, or 0 if the input is taken as it is. */
INLINE float run_top(const gemm_job *job) {
    const hfq_layer *l = job->call->layer;
    if (job->kind == FLOATS || loads_codes(job)) return 0;
    /* A group's largest FP8 code is the grid's top, so this finds its codes again. Any FP4 value divides 120. */
    if (job->kind == BFLOATS) return l->input_format == INPUT_FP8 ? FP8_GRID.top : 0;
    return job->kind == SHORTS ? 32767 : has_fp4_inputs(l) ? 120 : 127;
}

/* Adds a run's words, which have the `scale`, to the sums of their groups. */
INLINE void sum_run(const gemm_job *job, i64 vector, i64 run, const vi *words, i64 count, vf scale) {
    const hfq_layer *l = job->call->layer;
    const i64 step = 16 / word_columns(job->kind);
    i64 column = run * job->run_words * word_columns(job->kind);
    for (i64 w = 0; w < count && column < l->columns; column += 16) {
        vi total = {0};
        for (const i64 stop = w + step; w < stop; w++)
            total += job->kind == SHORTS ? dot16(words[w], splat_int(0x10001))
                                         : widen_small(dot_small(splat_int(0x01010101), words[w]), 0);
        vf *sum = job->group_sums + vector * l->groups + column / l->group;
        *sum = column % l->group ? *sum + to_float(total) * scale : to_float(total) * scale;
    }
}

/* Turns a run of `columns`, one token in each lane, into words. */
INLINE void pack_run(const gemm_job *job, i64 vector, i64 run, const vf *columns, i64 words, vf scale) {
    const arithmetic kind = job->kind;
    const float top = run_top(job);
    vi *out = job->inputs + vector * job->input_stride + run * job->run_words, total = {0};
    vf inverse = splat(1);
    if (top) {
        vf absmax = {0}, mean = {0};
        for (i64 k = 0; k < words * word_columns(kind); k++) absmax = raise_absmax(absmax, columns[k]);
        if (job->folds_integers) {
            /* The inputs' magnitudes, summed and times the reach, must stay under 2 ** 31 even after rounding. */
            for (i64 k = 0; k < 2 * words; k++) mean += (vf)((vi)columns[k] & 0x7FFFFFFF) * (1.0f / BLOCK_COLUMNS);
            absmax = raise_absmax(absmax, mean * (folded_reach(job->call->layer) * top * BLOCK_COLUMNS / 2.14e9f));
        }
        scale *= integer_scale(absmax, top, &inverse);
    }
    for (i64 w = 0; w < words; w++, columns += word_columns(kind)) {
        if (kind == FLOATS) {
            out[w] = (vi)columns[0];
        } else if (kind == SHORTS) {
            out[w] = pair16(columns[0] * inverse, columns[1] * inverse);
        } else if (kind == BFLOATS) {
            vu low = (vu)(columns[0] * inverse) + 0x8000, high = (vu)(columns[1] * inverse) + 0x8000;
            out[w] = (vi)(low >> 16 | (high & 0xFFFF0000));
        } else {
            vu16 even = (vu16)pair16(columns[0] * inverse, columns[2] * inverse);
            out[w] = low_bytes(even, (vu16)pair16(columns[1] * inverse, columns[3] * inverse));
            total = add_small(total, splat_int(0x01010101), out[w]);
        }
    }
    job->run_scales[vector * job->runs + run] = scale;
    if (job->group_sums) sum_run(job, vector, run, out, words, scale);
    /* Sums of two int16 may wrap around on the way; their true values fit. */
    job->run_starts[vector * job->runs + run] = HAS_DOT8 ? total * -BYTE_OFFSET : (vi)-((vu16)total * BYTE_OFFSET);
}

/* Returns the floats from one token to the next in scratch memory. The extra vector keeps the tokens of a transpose
 * out of each other's cache sets. */
INLINE i64 token_stride(const hfq_layer *l) { return padded_columns(l) + 16; }

/* A thread's share of transposing the input into words, one vector of tokens at a time. */
static void run_packing(hfq_work *work, void *scratch) {
    const gemm_job *job = work->job;
    const hfq_layer *l = job->call->layer;
    const i64 stride = token_stride(l), each = word_columns(job->kind);
    vf *columns = scratch;
    float *x = (float *)(columns + PANEL_WORDS * each);
    for (i64 vector, end; hfq_claim(work, &vector, &end);) {
        vf scale = {0};
        for (i64 i = 0, token = vector * LANES; i < LANES; i++, token++) {
            if (token < job->tokens)
                scale[i] = load_token(job->call, job->first_token + token, loads_codes(job), x + i * stride);
            else memset(x + i * stride, 0, stride * sizeof *x);
        }
        for (i64 word = 0; word < job->words; word += PANEL_WORDS) {
            i64 words = min(PANEL_WORDS, job->words - word);
            for (i64 k = 0; k < words * each; k += LANES) {
                vf block[LANES];
                UNROLL for (int i = 0; i < LANES; i++) block[i] = (vf)load(x + i * stride + word * each + k);
                transpose(block);
                UNROLL for (int i = 0; i < LANES; i++) columns[k + i] = block[i];
            }
            for (i64 w = 0; w < words; w += job->run_words)
                pack_run(job, vector, (word + w) >> job->run_shift, columns + w * each,
                         min(job->run_words, words - w), scale);
        }
    }
}

/* Runs several calls that share their input by GEMM. The input is transposed once for all of them. */
static bool gemm_linears(const hfq_call *call, i64 count) {
    const hfq_layer *l = call->layer;
    gemm_job job = {call, choose_arithmetic(call)};
    job.shuffles = make_field_shuffles(has_narrow_fields(l) ? l->bits : 4);
    /* Short runs are always whole. Past the last column, the input is zero. */
    job.words = round_up(ceil_div(l->columns, word_columns(job.kind)), job.kind == BYTES ? 8 : 1);
    job.input_stride = job.words + 1;
    job.folds_integers = job.kind == SHORTS && l->block_scale.data && l->bits < 8 && folded_reach(l) <= MOST_FOLDED;
    job.scale_map = map_fields(l->scale_bits);
    job.row_scales = job.folds_integers ? l->blocks : l->groups;
    job.run_words = choose_run_words(&job);
    job.run_shift = __builtin_ctzll(job.run_words);
    job.runs = ceil_div(job.words, job.run_words);
    const i64 vectors = ceil_div(ceil_div(call->tokens, ceil_div(call->tokens, BLOCK_TOKENS)), LANES);
    const i64 packing = 4 * PANEL_WORDS * VECTOR_BYTES + LANES * token_stride(l) * 4;
    const i64 multiplying = sizeof(panel) + 2 * table_size(l, PANEL_ROWS) * 4 + PANEL_ROWS * vectors * VECTOR_BYTES;
    const i64 scratch_size = round_up(max(packing, multiplying), 64);

    arena memory = {0};
    uint8_t *scratch;
    do {
        job.inputs = take(&memory, vectors * job.input_stride * VECTOR_BYTES);
        job.run_scales = take(&memory, vectors * job.runs * VECTOR_BYTES);
        job.run_starts = take(&memory, vectors * job.runs * VECTOR_BYTES);
        if (l->offset.data && job.kind != FLOATS) job.group_sums = take(&memory, vectors * l->groups * VECTOR_BYTES);
        job.run_group = take(&memory, job.runs * 4);
        job.column_group = take(&memory, padded_columns(l) * 4);
        scratch = take(&memory, call->threads * scratch_size);
    } while (next_pass(&memory));
    if (!memory.block) return false;
    for (i64 run = 0; run < job.runs; run++)
        job.run_group[run] =
            job.folds_integers ? run : min(run * job.run_words * word_columns(job.kind) / l->group, l->groups - 1);
    if (groups_align(l, LANES)) job.column_group = NULL;
    else column_groups(l, padded_columns(l), job.column_group);

    for (; job.first_token < call->tokens; job.first_token += job.tokens) {
        job.tokens = min(vectors * LANES, call->tokens - job.first_token);
        job.vectors = ceil_div(job.tokens, LANES);
        hfq_run(&(hfq_work){run_packing, &job, job.vectors, 1, 1, scratch, scratch_size, call->threads});
        for (gemm_job each = job; each.call < call + count; each.call++) {
            /* 48 rows are whole strips and whole vectors. */
            const i64 rows = each.call->layer->rows;
            hfq_run(&(hfq_work){run_gemm, &each, rows, 48, PANEL_ROWS, scratch, scratch_size, call->threads});
        }
    }
    hfq_release(memory.block);
    return true;
}
