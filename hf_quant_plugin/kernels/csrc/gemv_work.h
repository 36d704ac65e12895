/* GEMV: a thread's walk through the matrix. It is cut into BANDS bands, and an item of work is a block of
 * LANES rows from each, so that scales are converted and results are written in whole vectors. */
#pragma once

#include "activations.h"
#include "bytes.h"
#include "gemv.h"
#include "gemv_ggml.h"
#include "numbers.h"
#include "shuffles.h"
#include "vector.h"
#include "weights.h"

/* One item of work, and the thread's scratch memory for it. */
typedef struct {
    i64 first[BANDS];  /* each band's first row; a band that has run out repeats the first one */
    bool readable;       /* see is_readable */
    float *scales;       /* [BANDS][table_size]: LANES rows of `groups` */
    float *shifts;       /* the same shape. GEMV_EXPANDED keeps the plain zero points here. */
    float *spare;        /* [BANDS][width]: rows that had to be copied */
    vf *sums;            /* [tokens][BANDS][LANES] */
} gemv_block;

static i64 gemv_scratch_size(const hfq_call *call) {
    i64 floats = 2 * table_size(call->layer, LANES) + padded_columns(call->layer) + call->tokens * LANES * LANES;
    return round_up(BANDS * floats * 4, 64);
}

INLINE gemv_block divide_scratch(const gemv_job *job, void *scratch) {
    const hfq_layer *l = job->call->layer;
    gemv_block block = {.scales = scratch};
    block.shifts = block.scales + BANDS * table_size(l, LANES);
    block.spare = block.shifts + BANDS * table_size(l, LANES);
    block.sums = (vf *)(block.spare + BANDS * job->width);
    return block;
}

/* Loads the scales and shifts of one band of the block. */
static void load_band(const gemv_job *job, const gemv_block *block, int band) {
    const hfq_layer *l = job->call->layer;
    const i64 size = table_size(l, LANES);
    float *scales = block->scales + band * size, *shifts = block->shifts + band * size;
    load_tables(l, block->first[band], LANES, scales, shifts);
    if (!l->zero_point.data || job->kind == GEMV_EXPANDED) return;
    float offset = code_offset(l, job->kind);
    for (i64 i = 0; i < size; i += LANES)
        store(shifts + i, (vi)(((vf)load(shifts + i) + offset) * (vf)load(scales + i)));
}

/* Returns the number of bytes that a tile may read from each row. Shuffles load more than they use. */
INLINE i64 bytes_read(const gemv_job *job) {
    const hfq_layer *l = job->call->layer;
    if (!has_floats(job->kind)) return job->chunks * chunk_bytes(l, job->kind) + 2 * VECTOR_BYTES;
    return round_up(l->columns, 2 * LANES) * type_size(GEMV[job->kind].float_type);
}

/* Whether tiles can read a block where it is stored. Integer chunks may run into the next row, since the input is
 * zero there; a float there could be a NaN. */
static bool is_readable(const gemv_job *job, i64 first) {
    const hfq_layer *l = job->call->layer;
    if (job->kind == GEMV_EXPANDED || (has_floats(job->kind) && bytes_read(job) != l->row_bytes)) return false;
    return (first + LANES - 1) * l->row_bytes + bytes_read(job) <= l->weight.size;
}

/* Returns row `i` of a band, which is copied if tiles cannot read it where it is stored. */
static const uint8_t *copy_row(const gemv_job *job, const gemv_block *block, int band, int i) {
    const hfq_layer *l = job->call->layer;
    const i64 row = min(block->first[band] + i, l->rows - 1), at = band * table_size(l, LANES) + i * l->groups;
    const uint8_t *codes = weight_row(l, row);
    float *spare = block->spare + band * job->width;
    if (!has_floats(job->kind)) return padded(codes, bytes_read(job), weight_end(l), spare);
    if (job->kind != GEMV_EXPANDED) return padded(codes, bytes_read(job), codes + l->row_bytes, spare);
    for (i64 line = 0; line < l->row_bytes; line += 64) prefetch_far(codes, l->row_bytes + line);
    store((uint8_t *)spare + bytes_read(job) - VECTOR_BYTES, (vi){0});
    row_grid grid = {block->scales + at, block->shifts + at, groups_align(l, LANES) ? NULL : job->lane_group};
    expand_floats(l, row, 0, l->columns, grid, spare);
    return (const uint8_t *)spare;
}

/* Multiplies one row of each band by `T` tokens, in as few steps as the registers allow. */
INLINE void gemv_tile(const gemv_job *job, gemv_kind kind, int T, const gemv_rows *rows, i64 token, vf *out) {
    const int R = T == 4 && REGISTERS < 32 ? BANDS / 2 : BANDS;
    UNROLL for (int first = 0; first < BANDS; first += R) {
        vf sums[BANDS][TILE_TOKENS];
        if (!has_floats(kind)) integer_tile(job, kind, first, R, T, rows, token, sums);
        else float_tile(job, kind, first, R, T, rows, token, sums);
        UNROLL for (int r = first; r < first + R; r++) UNROLL for (int t = 0; t < T; t++)
            out[((token + t) * BANDS + r) * LANES] = sums[r][t];
    }
}

/* Multiplies the whole block by `repeats` sets of `T` tokens, from `token` on. */
INLINE void multiply_tokens(const gemv_job *job, gemv_kind kind, int T, const gemv_block *block,
                            i64 token, i64 repeats) {
    const hfq_layer *l = job->call->layer;
    const i64 row_bytes = l->row_bytes, groups = l->groups;
    /* Without zero points or offsets, a shift is the scale times code_offset, which is part of `group_sums`. */
    gemv_rows rows = {{0}, block->scales, has_shifts(l) ? block->shifts : block->scales, table_size(l, LANES)};
    UNROLL for (int r = 0; r < BANDS; r++) rows.codes[r] = weight_row(l, block->first[r]);
    for (int i = 0; i < LANES; i++, rows.scales += groups, rows.shifts += groups) {
        if (__builtin_expect(!block->readable, 0))
            UNROLL for (int r = 0; r < BANDS; r++) rows.codes[r] = copy_row(job, block, r, i);
        for (i64 n = 0; n < repeats; n++) gemv_tile(job, kind, T, &rows, token + n * T, block->sums + i);
        UNROLL for (int r = 0; r < BANDS; r++) rows.codes[r] += row_bytes;
    }
}

INLINE void multiply_block(const gemv_job *job, gemv_kind kind, const gemv_block *block) {
    const i64 tokens = job->call->tokens;
    if (tokens >= 4) multiply_tokens(job, kind, 4, block, 0, tokens / 4);
    if (tokens & 2) multiply_tokens(job, kind, 2, block, tokens & ~3, 1);
    if (tokens & 1) multiply_tokens(job, kind, 1, block, tokens - 1, 1);
}

/* Adds up the lanes of one band's sums, and writes its outputs for every token. */
static void write_band(const gemv_job *job, const gemv_block *block, int band, float factor) {
    const hfq_layer *l = job->call->layer;
    for (i64 t = 0; t < job->call->tokens; t++) {
        const vf *sums = block->sums + (t * BANDS + band) * LANES;
        vf total;
        if (GEMV[job->kind].exact) {
            /* The offset may wrap the sum around; the true value fits. */
            uint32_t shift = (uint32_t)(int64_t)job->group_sums[t * scale_stride(l)];
            vf scales = (vf)load(block->scales + band * table_size(l, LANES));
            total = to_float((vi)((vu)sum_each(sums, true) - shift)) * scales;
        } else {
            total = sum_each(sums, false);
        }
        write_output(job->call, t, block->first[band], total * (factor * job->token_scale[t]));
    }
}

typedef void (*block_function)(const gemv_job *, const gemv_block *);

/* Each kind gets a function of its own, in which the kind is a constant. */
#define BLOCK_FUNCTION(kind) \
    static void multiply_##kind(const gemv_job *job, const gemv_block *block) { \
        multiply_block(job, GEMV_##kind, block); \
    }
BLOCK_FUNCTION(INT2)
BLOCK_FUNCTION(INT2_LANES)
BLOCK_FUNCTION(INT3)
BLOCK_FUNCTION(INT3_DOUBLE)
BLOCK_FUNCTION(PICKED)
BLOCK_FUNCTION(INT4)
BLOCK_FUNCTION(INT4_SINGLE)
BLOCK_FUNCTION(INT4_DOUBLE)
BLOCK_FUNCTION(FP4)
BLOCK_FUNCTION(FP4_BYTES)
BLOCK_FUNCTION(LEVELS)
BLOCK_FUNCTION(INT5)
BLOCK_FUNCTION(INT6)
BLOCK_FUNCTION(INT6_HALF)
BLOCK_FUNCTION(INT7)
BLOCK_FUNCTION(INT8)
BLOCK_FUNCTION(INT8_DOUBLE)
BLOCK_FUNCTION(EXACT16)
BLOCK_FUNCTION(EXACT8)
BLOCK_FUNCTION(F32)
BLOCK_FUNCTION(BF16)
BLOCK_FUNCTION(F16)
BLOCK_FUNCTION(FP8)
BLOCK_FUNCTION(EXPANDED)

/* Prefetches the first bytes of a band, which lie before the point where the inner loops start to prefetch. */
static void start_streams(const hfq_layer *l, i64 row) {
    prefetch_rows(&l->scale, l->scale_row_bytes, row, 2 * LANES);
    prefetch_rows(&l->offset, l->scale_row_bytes, row, 2 * LANES);
    prefetch_rows(&l->block_scale, l->blocks * type_size(l->block_scale.type), row, 2 * LANES);
    prefetch_rows(&l->block_offset, l->blocks * type_size(l->block_offset.type), row, 2 * LANES);
    for (i64 at = 0; at < STREAM_BYTES; at += 64) prefetch_far(l->weight.data, row * l->row_bytes + at);
}

/* Computes items [item, end) of one job. */
static void multiply_items(const gemv_job *job, i64 item, i64 end, void *scratch) {
    static const block_function functions[] = {
        [GEMV_INT2] = multiply_INT2,
        [GEMV_INT2_LANES] = multiply_INT2_LANES,
        [GEMV_INT3] = multiply_INT3,
        [GEMV_INT3_DOUBLE] = multiply_INT3_DOUBLE,
        [GEMV_PICKED] = HAS_PICK_BITS ? multiply_PICKED : NULL,
        [GEMV_INT4] = multiply_INT4,
        [GEMV_INT4_SINGLE] = multiply_INT4_SINGLE,
        [GEMV_INT4_DOUBLE] = multiply_INT4_DOUBLE,
        [GEMV_FP4] = multiply_FP4,
        [GEMV_FP4_BYTES] = multiply_FP4_BYTES,
        [GEMV_LEVELS] = multiply_LEVELS,
        [GEMV_INT5] = HAS_PICK_BITS ? NULL : multiply_INT5,
        [GEMV_INT6] = HAS_PICK_BITS ? NULL : multiply_INT6,
        [GEMV_INT6_HALF] = HAS_PICK_BITS ? NULL : multiply_INT6_HALF,
        [GEMV_INT7] = HAS_PICK_BITS ? NULL : multiply_INT7,
        [GEMV_INT8] = multiply_INT8,
        [GEMV_INT8_DOUBLE] = multiply_INT8_DOUBLE,
        [GEMV_EXACT16] = multiply_EXACT16,
        [GEMV_EXACT8] = HAS_DOT8 ? multiply_EXACT8 : NULL,
        [GEMV_F32] = multiply_F32,
        [GEMV_BF16] = multiply_BF16,
        [GEMV_F16] = multiply_F16,
        [GEMV_FP8] = multiply_FP8,
        [GEMV_EXPANDED] = multiply_EXPANDED,
    };
    const hfq_layer *l = job->call->layer;
    const float factor = layer_factor(l) * (job->kind == GEMV_FP8 ? FP8_FACTOR : 1);
    gemv_block block = divide_scratch(job, scratch);
    for (int band = 0; band < BANDS; band++) start_streams(l, (item + band * job->items) * LANES);
    for (; item < end; item++) {
        block.readable = true;
        for (int band = 0; band < BANDS; band++) {
            i64 first = (item + band * job->items) * LANES;
            block.first[band] = first < l->rows ? first : item * LANES;
            block.readable &= is_readable(job, block.first[band]);
            load_band(job, &block, band);
        }
        functions[job->kind](job, &block);
        for (int band = 0; band < BANDS; band++)
            if (band == 0 || block.first[band] != block.first[0]) write_band(job, &block, band, factor);
    }
}

/* Returns a row of scales or offsets, which is copied to `spare` if it lies at the end of its tensor. */
INLINE const uint8_t *fields_of_row(const hfq_layer *l, const hfq_buffer *fields, i64 row, float *spare) {
    return padded(fields->data + row * l->scale_row_bytes, l->scale_row_bytes + 16, fields->data + fields->size, spare);
}

/* Computes items [item, end) of a job that has a loop of gemv_ggml.h. That loop is bound by its arithmetic and reads
 * up to five tensors, so an item is BANDS * LANES neighbouring rows. The rows at a tensor's end are copied. */
static void multiply_ggml_items(const gemv_job *job, i64 item, i64 end, void *scratch) {
    const hfq_layer *l = job->call->layer;
    const i64 size = bytes_read(job), width = job->width, tokens = job->call->tokens;
    const i64 readable = min((l->weight.size - size) / l->row_bytes, (l->scale.size - 16) / l->scale_row_bytes);
    const float factor = layer_factor(l);
    const gemv_block block = divide_scratch(job, scratch);
    start_streams(l, item * BANDS * LANES);
    for (i64 first = item * BANDS * LANES; item < end; item++, first += BANDS * LANES) {
        const i64 count = min(BANDS * LANES, l->rows - first);
        prefetch_rows(&l->block_scale, l->blocks * type_size(l->block_scale.type), first + 2 * count, count);
        prefetch_rows(&l->block_offset, l->blocks * type_size(l->block_offset.type), first + 2 * count, count);
        if (l->block_scale.data) convert_floats(&l->block_scale, first * l->blocks, count * l->blocks, block.scales);
        if (l->block_offset.data) convert_floats(&l->block_offset, first * l->blocks, count * l->blocks, block.shifts);
        for (i64 i = 0, together; i < count; i += together) {
            together = max(1, min(count - i, readable - first - i));
            const ggml_rows rows = {
                padded(weight_row(l, first + i), size, weight_end(l), block.spare),
                fields_of_row(l, &l->scale, first + i, block.spare + width),
                l->offset.data ? fields_of_row(l, &l->offset, first + i, block.spare + 2 * width) : NULL,
                block.scales + i * l->blocks,
                block.shifts + i * l->blocks,
                together,
            };
            for (i64 t = 0; t < tokens; t++) job->loop->multiply(job, &rows, t, block.sums + t * BANDS * LANES + i);
        }
        for (i64 t = 0; t < tokens; t++) {
            vf *sums = block.sums + t * BANDS * LANES;
            for (i64 i = count; i % LANES; i++) sums[i] = splat(0);
            for (i64 i = 0; i < count; i += LANES)
                write_output(job->call, t, first + i, sum_each(sums + i, false) * (factor * job->token_scale[t]));
        }
    }
}

/* A thread's share of several jobs, whose items are numbered in one range. */
static void run_gemv(hfq_work *work, void *scratch) {
    const gemv_job *job = work->job;
    for (i64 item, end; hfq_claim(work, &item, &end);)
        for (i64 stop; item < end; item = stop) {
            while (item >= job->first_item + job->items) job++;
            stop = min(end, job->first_item + job->items);
            const __auto_type multiply = job->loop ? multiply_ggml_items : multiply_items;
            multiply(job, item - job->first_item, stop - job->first_item, scratch);
        }
}
