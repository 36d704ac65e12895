/* Reading one row of an embedding table, which is stored as a Linear's weight is. */
#pragma once

#include "arena.h"
#include "numbers.h"
#include "vector.h"
#include "weights.h"

/* Writes a row of the table in `type`, and then multiplies it by `scale`, rounding both times as torch does. */
static bool embed(const hfq_layer *l, i64 row, float scale, i64 type, uint8_t *out) {
    const i64 width = round_up(l->columns, 2 * LANES);
    arena memory = {0};
    float *scales, *shifts, *x;
    int32_t *groups;
    do {
        scales = take(&memory, table_size(l, 1) * 4), shifts = take(&memory, table_size(l, 1) * 4);
        x = take(&memory, width * 4), groups = take(&memory, width * 4);
    } while (next_pass(&memory));
    if (!memory.block) return false;
    load_tables(l, row, 1, scales, shifts);
    if (groups_align(l, LANES)) groups = NULL;
    else column_groups(l, width, groups);
    expand_floats(l, row, 0, l->columns, (row_grid){scales, shifts, groups}, x);
    const float factors[] = {layer_factor(l), scale};
    for (int pass = 0; pass < 2; pass++) {
        if (pass) read_floats(out, type, l->columns, x);
        for (i64 k = 0; k < l->columns; k += LANES) store(x + k, (vi)((vf)load(x + k) * factors[pass]));
        write_floats(out, type, l->columns, x);
    }
    hfq_release(memory.block);
    return true;
}
