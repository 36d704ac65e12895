/* The GPTQ column loop: each column is corrected for the errors so far, then quantized. See column_loop.py. */
#pragma once

#include "activations.h"
#include "arena.h"
#include "numbers.h"
#include "vector.h"

#define LOOP_VECTORS 4
#define LOOP_ROWS (LOOP_VECTORS * LANES)

static void run_column_loop(hfq_work *work, void *scratch) {
    const hfq_column_loop *t = work->job;
    const grid g = {.bottom = t->bottom, .top = t->top, .first_power = t->first_power, .magic = t->magic};
    float *errors = scratch; /* [columns, LOOP_ROWS] */
    for (i64 tile, end; hfq_claim(work, &tile, &end);)
        for (; tile < end; tile++)
            for (i64 i = t->columns - 1; i >= 0; i--) {
                vf sums[LOOP_VECTORS] = {0};
                for (i64 j = t->columns - 1; j > i; j--) {
                    float share;
                    memcpy(&share, t->feedback.data + 4 * (i * t->columns + j), 4);
                    UNROLL for (int v = 0; v < LOOP_VECTORS; v++)
                        sums[v] += (vf)load(errors + j * LOOP_ROWS + v * LANES) * share;
                }
                UNROLL for (int v = 0; v < LOOP_VECTORS; v++) {
                    const i64 row = tile * LOOP_ROWS + v * LANES, at = i * t->rows + row;
                    vf error = {0};
                    if (row < t->rows) {
                        vf scale = floats_at(&t->scale, at);
                        vf zero_point = t->zero_point.data ? floats_at(&t->zero_point, at) : splat(0);
                        vf code = round_to_grid((floats_at(&t->wanted, at) + sums[v]) / scale + zero_point, g);
                        error = floats_at(&t->reference, at) - (code - zero_point) * scale;
                        store_floats((uint8_t *)t->codes.data + 4 * at, F32, t->rows - row, code);
                        store_floats((uint8_t *)t->errors.data + 4 * at, F32, t->rows - row, error);
                    }
                    store(errors + i * LOOP_ROWS + v * LANES, (vi)error);
                }
            }
}

static bool quantize_columns(const hfq_column_loop *t) {
    i64 tiles = ceil_div(t->rows, LOOP_ROWS);
    hfq_work work = {run_column_loop, t, tiles, 2, tiles, .threads = t->threads};
    return run_with_scratch(&work, t->columns * LOOP_ROWS * 4);
}
