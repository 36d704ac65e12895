/* GEMV for int4 with g_idx. Neighbouring columns have unrelated scales, and gathering them is slow.
 * So a block of rows is transposed, which lets lanes hold rows, and its columns are visited group by group. */
#pragma once

#include "activations.h"
#include "arena.h"
#include "numbers.h"
#include "shuffles.h"
#include "vector.h"
#include "weights.h"

#define SORTED_VECTORS 4
#define SORTED_ROWS (SORTED_VECTORS * LANES)

typedef struct {
    int32_t word;  /* where the column lies in a transposed block */
    uint32_t mask; /* the column's nibble, which stays in place; the input is divided by its place value */
} sorted_column;

typedef struct {
    const hfq_call *call;
    int32_t *group_end;     /* [groups]: where each group's columns end */
    sorted_column *columns; /* [columns], in the order of their groups */
    float *inputs;          /* [tokens][columns], in that order */
    float *group_sums;      /* [tokens][groups][2]: the input's sum, and that over nibbles that are still unsigned */
} sorted_job;

/* Transposes the words of SORTED_ROWS weight rows from `first` on, so that each lane holds a row. */
static void transpose_block(const hfq_layer *l, i64 first, vi *out) {
    for (int v = 0; v < SORTED_VECTORS; v++)
        for (i64 word = 0; 8 * word < l->columns; word += LANES) {
            vf block[LANES];
            UNROLL for (int r = 0; r < LANES; r++) {
                const uint8_t *from = weight_row(l, min(first + v * LANES + r, l->rows - 1)) + 4 * word;
                vi spare;
                block[r] = (vf)load(padded(from, VECTOR_BYTES, weight_end(l), &spare));
            }
            transpose(block);
            /* The top nibble will be read as signed, and this takes its offset away. */
            UNROLL for (int i = 0; i < LANES; i++)
                out[(word + i) * SORTED_VECTORS + v] = (vi)((vu)block[i] ^ 0x80000000);
        }
}

/* Multiplies a transposed block by `T` tokens, group by group, and writes the outputs. */
INLINE void sorted_tile(const sorted_job *job, int T, i64 token, i64 first, const vi *words, const float *scales,
                        const float *zero_points) {
    const hfq_layer *l = job->call->layer;
    const i64 count = l->columns;
    const float *inputs = job->inputs + token * count;
    const uint8_t *codes = weight_row(l, first);
    vf totals[2][SORTED_VECTORS] = {0};
    for (i64 g = 0, k = 0; g < l->groups; g++) {
        vf sums[2][SORTED_VECTORS] = {0};
        for (i64 end = job->group_end[g]; k < end; k++) {
            sorted_column column = job->columns[k];
            prefetch_far(codes, (count + k) * (SORTED_ROWS / 2));
            UNROLL for (int v = 0; v < SORTED_VECTORS; v++) {
                vf code = to_float((vi)((vu)words[column.word + v] & column.mask));
                UNROLL for (int t = 0; t < T; t++) sums[t][v] += code * inputs[t * count + k];
            }
        }
        UNROLL for (int v = 0; v < SORTED_VECTORS; v++) {
            vi at = (IOTA + v * LANES) * (int32_t)l->groups + (int32_t)g;
            vf scale = gather(scales, at), zero_point = l->zero_point.data ? gather(zero_points, at) : splat(0);
            UNROLL for (int t = 0; t < T; t++) {
                const float *sum = job->group_sums + ((token + t) * l->groups + g) * 2;
                totals[t][v] += scale * (sums[t][v] - zero_point * sum[0] - 8 * sum[1]);
            }
        }
    }
    for (int t = 0; t < T; t++)
        for (int v = 0; v < SORTED_VECTORS && first + v * LANES < l->rows; v++)
            write_output(job->call, token + t, first + v * LANES, totals[t][v] * layer_factor(l));
}

static void run_sorted(hfq_work *work, void *scratch) {
    const sorted_job *job = work->job;
    const hfq_layer *l = job->call->layer;
    float *scales = scratch, *zero_points = scales + table_size(l, SORTED_ROWS);
    vi *words = (vi *)(zero_points + table_size(l, SORTED_ROWS));
    for (i64 first, end; hfq_claim(work, &first, &end);)
        for (; first < end; first += SORTED_ROWS) {
            transpose_block(l, first, words);
            load_tables(l, first, SORTED_ROWS, scales, zero_points);
            i64 token = 0;
            for (; token + 2 <= job->call->tokens; token += 2)
                sorted_tile(job, 2, token, first, words, scales, zero_points);
            if (token < job->call->tokens) sorted_tile(job, 1, token, first, words, scales, zero_points);
        }
}

/* Sorts the columns and the inputs by group, with a counting sort. `place` is scratch for two numbers per column. */
static void sort_inputs(const sorted_job *job, int32_t *place, float *x) {
    static const float inverse_place[8] = {1, 0x1p-4f, 0x1p-8f, 0x1p-12f, 0x1p-16f, 0x1p-20f, 0x1p-24f, 0x1p-28f};
    const hfq_layer *l = job->call->layer;
    int32_t *group = place + l->columns, *next = job->group_end;
    column_groups(l, l->columns, group);
    memset(next, 0, (l->groups + 1) * sizeof *next);
    for (i64 k = 0; k < l->columns; k++) next[group[k] + 1]++;
    for (i64 g = 0; g < l->groups; g++) next[g + 1] += next[g];
    for (i64 k = 0; k < l->columns; k++) {
        place[k] = next[group[k]]++;
        job->columns[place[k]] = (sorted_column){k / 8 * SORTED_VECTORS, 15u << 4 * (k & 7)};
    }
    memset(job->group_sums, 0, job->call->tokens * l->groups * 2 * sizeof(float));
    for (i64 t = 0; t < job->call->tokens; t++) {
        float invalid = load_token(job->call, t, false, x) - 1, *sums = job->group_sums + t * l->groups * 2;
        sums[1] = invalid;
        for (i64 k = 0; k < l->columns; k++) {
            job->inputs[t * l->columns + place[k]] = x[k] * inverse_place[k & 7];
            sums[2 * group[k]] += x[k];
            sums[2 * group[k] + 1] += (k & 7) == 7 ? 0 : x[k];
        }
    }
}

static bool gemv_g_idx_linear(const hfq_call *call) {
    const hfq_layer *l = call->layer;
    sorted_job job = {call};
    hfq_work work = {run_sorted, &job, l->rows, SORTED_ROWS, l->rows, .threads = call->threads};
    work.scratch_size = round_up(2 * table_size(l, SORTED_ROWS) * 4 + padded_columns(l) * SORTED_ROWS / 2, 64);
    arena memory = {0};
    float *x;
    int32_t *place;
    do {
        x = take(&memory, padded_columns(l) * 4);
        place = take(&memory, 2 * l->columns * 4);
        job.group_end = take(&memory, (l->groups + 1) * 4);
        job.columns = take(&memory, l->columns * sizeof(sorted_column));
        job.inputs = take(&memory, call->tokens * l->columns * 4);
        job.group_sums = take(&memory, call->tokens * l->groups * 2 * 4);
        work.scratch = take(&memory, work.threads * work.scratch_size);
    } while (next_pass(&memory));
    if (!memory.block) return false;
    sort_inputs(&job, place, x);
    hfq_run(&work);
    hfq_release(memory.block);
    return true;
}
