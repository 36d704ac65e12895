/* RMSNorm and LayerNorm. torch spends eight operators on one, and for one token their overhead is all of its cost. */
#pragma once

#include "arena.h"
#include "numbers.h"
#include "shuffles.h"
#include "vector.h"

/* Normalizes the floats of one token or head in place. They are padded with zeros to whole vectors. */
static void normalize_floats(const hfq_gain *gain, i64 columns, float *x) {
    vf sums = {0}, squares = {0};
    for (i64 k = 0; gain->centers && k < columns; k += LANES) sums += (vf)load(x + k);
    const float mean = sum_lanes(sums) / columns;
    for (i64 k = 0; k < columns; k += LANES) {
        vf centered = (vf)((vi)((vf)load(x + k) - mean) & (IOTA < (int32_t)(columns - k)));
        squares += centered * centered;
    }
    const float factor = 1 / sqrtf(sum_lanes(squares) / (gain->sums ? 1 : columns) + (float)gain->epsilon);
    const float offset = gain->offset;
    for (i64 k = 0; k < columns; k += LANES) {
        vf y = ((vf)load(x + k) - mean) * factor * (floats_at(&gain->weight, k) + offset);
        store(x + k, (vi)(gain->bias.data ? y + floats_at(&gain->bias, k) : y));
    }
}

static void run_norm(hfq_work *work, void *scratch) {
    const hfq_norm *n = work->job;
    const i64 bytes = n->columns * type_size(n->x.type);
    for (i64 token, end; hfq_claim(work, &token, &end);)
        for (; token < end; token++) {
            read_floats(n->x.data + token * bytes, n->x.type, n->columns, scratch);
            normalize_floats(&n->gain, n->columns, scratch);
            write_floats(n->out + token * bytes, n->x.type, n->columns, scratch);
        }
}

static bool normalize(const hfq_norm *n) {
    hfq_work work = {run_norm, n, n->tokens, ceil_div(32768, n->columns), n->tokens, .threads = n->threads};
    return run_with_scratch(&work, round_up(n->columns, LANES) * 4);
}
