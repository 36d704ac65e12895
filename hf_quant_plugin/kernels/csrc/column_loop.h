/* The GPTQ column loop: each column is corrected for the errors so far, then quantized. The same loop also scores
 * trial scales. See column_loop.py. */
#pragma once

#include "activations.h"
#include "arena.h"
#include "numbers.h"
#include "vector.h"

#define LOOP_VECTORS 4
#define LOOP_ROWS (LOOP_VECTORS * LANES)

/* The rounding of one call: to a grid that follows a rule, or to a table with these middles between its levels. */
typedef struct {
    grid rule;
    const int8_t *levels;
    float middles[15];
} loop_grid;

INLINE vf round_in_loop(vf v, const loop_grid *g) {
    if (!g->levels) return round_to_grid(v, g->rule);
    vi place = {0};
    UNROLL for (int k = 0; k < 15; k++) place -= v >= g->middles[k];
    return to_float((vi)((vu)lookup(g->levels, place) << 24) >> 24);
}

/* Returns vector `v` of a tile's rows in one line of a [lines, rows] tensor. Lanes past the rows hold any value. */
INLINE vf tile_floats(const hfq_column_loop *t, const hfq_buffer *b, i64 line, i64 tile, int v) {
    const i64 row = tile * LOOP_ROWS + v * LANES;
    return b->data && row < t->rows ? floats_at(b, line * t->rows + row) : splat(0);
}

INLINE void store_tile_floats(const hfq_column_loop *t, const hfq_buffer *b, i64 line, i64 tile, int v, vf value) {
    const i64 row = tile * LOOP_ROWS + v * LANES;
    if (row < t->rows) store_floats((uint8_t *)b->data + 4 * (line * t->rows + row), F32, t->rows - row, value);
}

/* Adds to `sums` what the errors of the later columns pass on to column i. */
INLINE void add_feedback(const hfq_column_loop *t, i64 i, const float *errors, vf sums[LOOP_VECTORS]) {
    if (!t->feedback.data) return;
    for (i64 j = t->columns - 1; j > i; j--) {
        float share;
        memcpy(&share, t->feedback.data + 4 * (i * t->columns + j), 4);
        UNROLL for (int v = 0; v < LOOP_VECTORS; v++) sums[v] += (vf)load(errors + j * LOOP_ROWS + v * LANES) * share;
    }
}

/* Writes the codes and the errors of one tile of rows. `errors` is scratch of [columns, LOOP_ROWS]. */
static void quantize_tile(const hfq_column_loop *t, const loop_grid *g, i64 tile, float *errors) {
    for (i64 i = t->columns - 1; i >= 0; i--) {
        vf sums[LOOP_VECTORS] = {0};
        add_feedback(t, i, errors, sums);
        UNROLL for (int v = 0; v < LOOP_VECTORS; v++) {
            vf scale = tile_floats(t, &t->scale, i, tile, v), zero_point = tile_floats(t, &t->zero_point, i, tile, v);
            vf code = round_in_loop((tile_floats(t, &t->wanted, i, tile, v) + sums[v]) / scale + zero_point, g);
            vf error = tile_floats(t, &t->reference, i, tile, v) - (code - zero_point) * scale;
            store_tile_floats(t, &t->codes, i, tile, v, code);
            store_tile_floats(t, &t->errors, i, tile, v, error);
            store(errors + i * LOOP_ROWS + v * LANES, (vi)error);
        }
    }
}

/* Writes the loss of each trial for one tile of rows. `errors` is scratch of [4, columns, LOOP_ROWS]. */
static void score_tile(const hfq_column_loop *t, const loop_grid *g, i64 tile, float *errors) {
    const i64 size = t->columns * LOOP_ROWS;
    float *wanted = errors + size, *reference = wanted + size, *costs = reference + size;
    for (i64 i = 0; i < t->columns; i++)
        for (int v = 0; v < LOOP_VECTORS; v++) {
            store(wanted + i * LOOP_ROWS + v * LANES, (vi)tile_floats(t, &t->wanted, i, tile, v));
            store(reference + i * LOOP_ROWS + v * LANES, (vi)tile_floats(t, &t->reference, i, tile, v));
            store(costs + i * LOOP_ROWS + v * LANES, (vi)tile_floats(t, &t->costs, i, tile, v));
        }
    for (i64 trial = 0; trial < t->trials; trial++) {
        vf scale[LOOP_VECTORS], inverse[LOOP_VECTORS], zero_point[LOOP_VECTORS], loss[LOOP_VECTORS] = {0};
        UNROLL for (int v = 0; v < LOOP_VECTORS; v++) {
            scale[v] = tile_floats(t, &t->scale, trial, tile, v);
            inverse[v] = 1 / scale[v];
            zero_point[v] = tile_floats(t, &t->zero_point, trial, tile, v);
        }
        for (i64 i = t->columns - 1; i >= 0; i--) {
            vf values[LOOP_VECTORS];
            UNROLL for (int v = 0; v < LOOP_VECTORS; v++) values[v] = (vf)load(wanted + i * LOOP_ROWS + v * LANES);
            add_feedback(t, i, errors, values);
            UNROLL for (int v = 0; v < LOOP_VECTORS; v++) {
                const i64 at = i * LOOP_ROWS + v * LANES;
                vf rounded = (round_in_loop(values[v] * inverse[v] + zero_point[v], g) - zero_point[v]) * scale[v];
                loss[v] += (values[v] - rounded) * (values[v] - rounded) * (vf)load(costs + at);
                store(errors + at, (vi)((vf)load(reference + at) - rounded));
            }
        }
        UNROLL for (int v = 0; v < LOOP_VECTORS; v++) store_tile_floats(t, &t->errors, trial, tile, v, loss[v]);
    }
}

static void run_column_loop(hfq_work *work, void *scratch) {
    const hfq_column_loop *t = work->job;
    loop_grid g = {{.bottom = t->bottom, .top = t->top, .first_power = t->first_power, .magic = t->magic}};
    if (t->levels[0] != t->levels[15]) g.levels = t->levels;
    for (int k = 0; k < 15; k++) g.middles[k] = (t->levels[k] + t->levels[k + 1]) / 2.0f;
    for (i64 tile, end; hfq_claim(work, &tile, &end);)
        for (; tile < end; tile++) (t->trials ? score_tile : quantize_tile)(t, &g, tile, scratch);
}

static bool quantize_columns(const hfq_column_loop *t) {
    i64 tiles = ceil_div(t->rows, LOOP_ROWS);
    hfq_work work = {run_column_loop, t, tiles, 2, tiles, .threads = t->threads};
    return run_with_scratch(&work, (t->trials ? 4 : 1) * t->columns * LOOP_ROWS * 4);
}
