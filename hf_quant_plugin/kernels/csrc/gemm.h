/* GEMM for prefill, which is compute-bound. Lanes hold tokens, and each weight is broadcast, so weights are
 * never transposed: a thread unpacks a panel of rows by PANEL_WORDS into its cache, and uses it for every token.
 *
 * A word is 32 bits of neighbouring columns: one float, two int16 or bfloat16, or four bytes. Sums are scaled
 * and added to float sums after each run, a stretch of columns that lies inside one group. */
#pragma once

#include "bytes.h"
#include "fields.h"
#include "vector.h"
#include "weights.h"

#define PANEL_WORDS 128
#define PANEL_ROWS 96
#define STRIP 12 /* rows unpacked at a time */
#define HAS_FAST_BYTES (HAS_DOT8 || FAST_DOT16)
#define TILE_VECTORS (REGISTERS / 8)

/* The number types that GEMM multiplies in. */
typedef enum { FLOATS, BFLOATS, SHORTS, BYTES } arithmetic;

static const struct {
    int word_columns; /* the columns in a word */
    bool float_sums;  /* a run is summed in float32, not in int32 */
} ARITHMETIC[] = {[FLOATS] = {1, true}, [BFLOATS] = {2, true}, [SHORTS] = {2, false}, [BYTES] = {4, false}};

/* The constant by which the panel's bytes exceed the weight's codes. */
#define BYTE_OFFSET (HAS_DOT8 ? DOT8_OFFSET : 16)

INLINE int word_columns(arithmetic kind) { return ARITHMETIC[kind].word_columns; }

/* Whether a code times its scale is still a bfloat16, so that the panel can hold their product. */
INLINE bool folds_scales(const hfq_layer *l) {
    return l->scale.type == E8M0 || (l->weight.type == FP4 && l->scale.type == FP8);
}

/* One call of GEMM, with a block of its input transposed into words. */
typedef struct {
    const hfq_call *call;
    arithmetic kind;
    i64 first_token, tokens, vectors; /* this block of the input; a vector is LANES tokens */
    i64 words, run_words, runs;
    int run_shift; /* run_words is 1 << run_shift */
    i64 input_stride;
    vi *inputs;     /* [vectors][input_stride] words */
    vf *run_scales;  /* [vectors][runs] */
    vi *run_starts; /* [vectors][runs]: what cancels BYTE_OFFSET */
    vf *group_sums; /* [vectors][groups]: the input summed over each group, if the offsets are not in the panel */
    bool folds_integers; /* the panel holds each level times its group's integer scale, and a run is a block */
    i64 row_scales;      /* the scales of runs that a row has: one for each group, or else for each block */
    int32_t *run_group, *column_group;
    field_shuffles shuffles;
    field_map scale_map;
} gemm_job;

/* A thread's scratch memory: the unpacked weights, and the tables that go with them. */
typedef struct {
    int32_t weights[PANEL_ROWS][PANEL_WORDS];
    float tables[]; /* scales and shifts, each a table of PANEL_ROWS; then sums, [vectors][PANEL_ROWS] vectors */
} panel;

/* Multiplies `R` rows by `V` vectors of tokens, over the panel that starts at `first_word`. */
INLINE void gemm_tile(const gemm_job *job, arithmetic kind, int R, int V, const int32_t *weights, const float *scales,
                       i64 first_word, i64 vector, vf *sums) {
    const i64 end = min(PANEL_WORDS, job->words - first_word), stride = job->row_scales;
    const i64 input_stride = job->input_stride, run_words = job->run_words, runs = job->runs;
    const vi *inputs = job->inputs + vector * input_stride + first_word;
    for (i64 w = 0, run = first_word >> job->run_shift; w < end; run++) {
        /* One array for each type: GCC spills sums that are cast back and forth. */
        vi parts[STRIP][TILE_VECTORS];
        vf floats[STRIP][TILE_VECTORS];
        UNROLL for (int v = 0; v < V; v++) {
            vi start = kind == BYTES ? job->run_starts[(vector + v) * runs + run] : (vi){0};
            UNROLL for (int r = 0; r < R; r++) parts[r][v] = start, floats[r][v] = splat(0);
        }
        i64 stop = min(w + run_words, end);
        _Pragma("GCC unroll 2") do {
            vi x[TILE_VECTORS];
            UNROLL for (int v = 0; v < V; v++) x[v] = inputs[v * input_stride + w];
            UNROLL for (int r = 0; r < R; r++) {
                const int32_t *word = weights + r * PANEL_WORDS + w;
                UNROLL for (int v = 0; v < V; v++) {
                    if (kind == FLOATS) floats[r][v] += *(const float *)word * (vf)x[v];
                    else if (kind == BFLOATS) floats[r][v] = add_dot_bf16(floats[r][v], splat_int(*word), x[v]);
                    else if (kind == SHORTS) parts[r][v] = add_dot16(parts[r][v], splat_int(*word), x[v]);
                    else parts[r][v] = add_dot8(parts[r][v], splat_int(*word), x[v]);
                }
            }
        } while (++w < stop);
        const float *scale = scales + job->run_group[run];
        UNROLL for (int v = 0; v < V; v++) {
            vf input_scale = job->run_scales[(vector + v) * runs + run];
            UNROLL for (int r = 0; r < R; r++) {
                vf part = ARITHMETIC[kind].float_sums ? floats[r][v] : to_float(parts[r][v]);
                sums[v * PANEL_ROWS + r] += kind == FLOATS ? part : part * input_scale * scale[r * stride];
            }
        }
    }
}

/* Does the work of gemm_tile for bytes in runs of only `W` words, whose float sums stay in registers. `spans` says
 * that a group has several runs: its scale is then applied after the last of them. */
INLINE void short_run_tile(const gemm_job *job, int W, bool spans, int R, int V, const int32_t *weights,
                           const float *scales, i64 first_word, i64 vector, vf *sums) {
    const i64 end = min(PANEL_WORDS, job->words - first_word), stride = job->row_scales;
    const i64 input_stride = job->input_stride, runs = job->runs;
    const vi *inputs = job->inputs + vector * input_stride + first_word, *starts = job->run_starts + vector * runs;
    const vf *input_scales = job->run_scales + vector * runs;
    const int32_t *run_group = job->run_group;
    for (i64 w = 0, run = first_word / W; w < end;) {
        const int32_t group = run_group[run];
        vf floats[STRIP][2];
        UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) floats[r][v] = splat(0);
        do {
            vi parts[STRIP][2];
            UNROLL for (int v = 0; v < V; v++) UNROLL for (int r = 0; r < R; r++) parts[r][v] = starts[v * runs + run];
            UNROLL for (int i = 0; i < W; i++) {
                vi x[2];
                UNROLL for (int v = 0; v < V; v++) x[v] = inputs[v * input_stride + w + i];
                UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
                    parts[r][v] = add_small(parts[r][v], splat_int(weights[r * PANEL_WORDS + w + i]), x[v]);
            }
            UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
                vf scale = input_scales[v * runs + run] * (spans ? 1 : scales[r * stride + run_group[run]]);
                floats[r][v] += to_float(widen_small(parts[r][v], 0)) * scale;
            }
            w += W, run++;
        } while (w < end && (!spans || run_group[run] == group));
        UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
            sums[v * PANEL_ROWS + r] += floats[r][v] * (spans ? scales[r * stride + group] : 1);
    }
}

INLINE void short_run_strip(const gemm_job *job, int W, bool spans, const int32_t *weights, const float *scales,
                            i64 first_word, i64 vector, i64 count, vf *sums) {
    for (; count > 0; count -= 2, vector += 2, sums += 2 * PANEL_ROWS)
        UNROLL for (int V = 1; V <= 2; V++) {
            const int R = REGISTERS == 32 ? STRIP / 2 : STRIP / 2 / V;
            if (min(count, 2) != V) continue;
            _Pragma("GCC unroll 1") for (int r = 0; r < STRIP; r += R)
                short_run_tile(job, W, spans, R, V, weights + r * PANEL_WORDS, scales + r * job->row_scales,
                               first_word, vector, sums + r);
        }
}

static __attribute__((noinline)) void multiply_short_runs(const gemm_job *job, const int32_t *weights,
                                                          const float *scales, i64 first_word, i64 vector, i64 count,
                                                          vf *sums) {
    const bool spans = job->call->layer->group > 32;
    if (job->run_words == 4) short_run_strip(job, 4, false, weights, scales, first_word, vector, count, sums);
    else if (spans) short_run_strip(job, 8, true, weights, scales, first_word, vector, count, sums);
    else short_run_strip(job, 8, false, weights, scales, first_word, vector, count, sums);
}

/* Multiplies STRIP rows by `count` vectors of tokens. Narrow tiles are taller, to keep enough sums in flight. */
INLINE void strip_as(const gemm_job *job, arithmetic kind, const int32_t *weights, const float *scales, i64 first_word,
                     i64 vector, i64 count, vf *sums) {
    UNROLL for (int V = 1; V <= TILE_VECTORS; V++) {
        const int R = 2 * V <= TILE_VECTORS ? STRIP : STRIP / 2;
        if (count != V) continue;
        _Pragma("GCC unroll 1") for (int r = 0; r < STRIP; r += R)
            gemm_tile(job, kind, R, V, weights + r * PANEL_WORDS, scales + r * job->row_scales, first_word,
                       vector, sums + r);
    }
}

static __attribute__((noinline)) void multiply_strip(const gemm_job *job, const int32_t *weights, const float *scales,
                                                     i64 first_word, i64 vector, i64 count, vf *sums) {
    if (HAS_DOT_BF16 && job->kind == BFLOATS)
        strip_as(job, BFLOATS, weights, scales, first_word, vector, count, sums);
    else if (HAS_DOT8 && job->kind == BYTES) strip_as(job, BYTES, weights, scales, first_word, vector, count, sums);
    else if (job->kind == SHORTS) strip_as(job, SHORTS, weights, scales, first_word, vector, count, sums);
    else strip_as(job, FLOATS, weights, scales, first_word, vector, count, sums);
}
