/* Causal attention of a whole prompt, with a running softmax over tiles of keys, as in FlashAttention (arXiv
 * 2205.14135). Each lane holds one query, so the softmax needs no sums across lanes, and keys and values are only
 * broadcast. */
#pragma once

#include <float.h>

#include "arena.h"
#include "attention.h"
#include "numbers.h"
#include "shuffles.h"
#include "vector.h"

#define QUERY_VECTORS (REGISTERS / 8)
#define QUERY_TILE (QUERY_VECTORS * LANES)
#define KEY_TILE 32

/* out[r] = out[r] * keep + the sum over k of a[r * row_step + k * step] * b[k], for 4 rows. A null `keep` is 0. */
INLINE void weigh_rows(const float *a, i64 row_step, i64 step, const vf *b, i64 count, const vf *keep, vf *out) {
    vf sums[4][QUERY_VECTORS];
    UNROLL for (int r = 0; r < 4; r++) UNROLL for (int v = 0; v < QUERY_VECTORS; v++)
        sums[r][v] = keep ? out[r * QUERY_VECTORS + v] * keep[v] : splat(0);
    for (i64 k = 0; k < count; k++, a += step, b += QUERY_VECTORS) {
        vf column[QUERY_VECTORS];
        UNROLL for (int v = 0; v < QUERY_VECTORS; v++) column[v] = (vf)load_once(b + v);
        UNROLL for (int r = 0; r < 4; r++) UNROLL for (int v = 0; v < QUERY_VECTORS; v++)
            sums[r][v] += column[v] * a[r * row_step];
    }
    UNROLL for (int r = 0; r < 4; r++) UNROLL for (int v = 0; v < QUERY_VECTORS; v++)
        out[r * QUERY_VECTORS + v] = sums[r][v];
}

/* Replaces the scores of `count` keys by their exponentials. The first key lies `ahead` tokens after the first query.
 * `keep` becomes the factor for what earlier keys have added up. */
static void soften_tile(vf *scores, i64 count, i64 ahead, vf *tops, vf *totals, vf *keep) {
    for (int v = 0; v < QUERY_VECTORS; v++) {
        vf top = tops[v], total = {0}, *own = scores + v;
        for (i64 j = 0; j < count; j++) {
            const vi is_later = (vi)IOTA + v * LANES < (int32_t)(ahead + j);
            own[j * QUERY_VECTORS] = (vf)choose(is_later, (vi)splat(-INFINITY), (vi)own[j * QUERY_VECTORS]);
            top = at_least(top, own[j * QUERY_VECTORS]);
        }
        for (i64 j = 0; j < count; j++) total += own[j * QUERY_VECTORS] = exp_negative(own[j * QUERY_VECTORS] - top);
        keep[v] = exp_negative(tops[v] - top);
        tops[v] = top, totals[v] = totals[v] * keep[v] + total;
    }
}

/* Computes the attention of one head's QUERY_TILE queries from token `first` on. */
static void attend_tile(const hfq_attention *a, i64 batch, i64 head, i64 first, vf *scratch) {
    const i64 head_dim = a->head_dim, type = a->queries.type, size = type_size(type), row_bytes = head_dim * size;
    const i64 tokens = min(QUERY_TILE, a->length - first), shared = head / (a->heads / a->kv_heads);
    const i64 start = ((batch * a->length + first) * a->heads + head) * row_bytes, token_bytes = a->heads * row_bytes;
    const uint8_t *keys = a->keys.buffer.data + (batch * a->keys.strides[0] + shared * a->keys.strides[1]) * size;
    const uint8_t *values =
        a->values.buffer.data + (batch * a->values.strides[0] + shared * a->values.strides[1]) * size;
    /* The queries and the results are [head_dim][QUERY_TILE]. */
    vf *queries = memset(scratch, 0, 2 * head_dim * QUERY_TILE * 4), *results = queries + head_dim * QUERY_VECTORS;
    vf *scores = results + head_dim * QUERY_VECTORS, tops[QUERY_VECTORS], totals[QUERY_VECTORS], keep[QUERY_VECTORS];
    float *rows = (float *)(scores + KEY_TILE * QUERY_VECTORS);
    for (i64 t = 0; t < tokens; t++) {
        read_floats(a->queries.data + start + t * token_bytes, type, head_dim, rows);
        UNROLL for (i64 k = 0; k < head_dim; k++) ((float *)queries)[k * QUERY_TILE + t] = rows[k] * a->scale;
    }
    for (int v = 0; v < QUERY_VECTORS; v++) tops[v] = splat(-FLT_MAX), totals[v] = splat(0);
    for (i64 s = 0; s < first + tokens; s += KEY_TILE) {
        const i64 count = min(KEY_TILE, first + tokens - s);
        read_floats(keys + s * row_bytes, type, count * head_dim, rows);
        memset(rows + count * head_dim, 0, (round_up(count, 4) - count) * head_dim * 4);
        for (i64 j = 0; j < count; j += 4)
            weigh_rows(rows + j * head_dim, head_dim, 1, queries, head_dim, NULL, scores + j * QUERY_VECTORS);
        soften_tile(scores, count, s - first, tops, totals, keep);
        read_floats(values + s * row_bytes, type, count * head_dim, rows);
        for (i64 k = 0; k < head_dim; k += 4)
            weigh_rows(rows + k, 1, head_dim, scores, count, keep, results + k * QUERY_VECTORS);
    }
    for (i64 t = 0; t < tokens; t++) {
        const float factor = 1 / totals[t / LANES][t % LANES];
        UNROLL for (i64 k = 0; k < head_dim; k++) rows[k] = ((float *)results)[k * QUERY_TILE + t] * factor;
        write_floats(a->out + start + t * token_bytes, type, head_dim, rows);
    }
}

static void run_prompt_attention(hfq_work *work, void *scratch) {
    const hfq_attention *a = work->job;
    const i64 tiles = ceil_div(a->length, QUERY_TILE);
    for (i64 item, end; hfq_claim(work, &item, &end);)
        for (; item < end; item++) {
            const i64 head = item / tiles, longest_first = tiles - 1 - item % tiles;
            attend_tile(a, head / a->heads, head % a->heads, longest_first * QUERY_TILE, scratch);
        }
}

static bool attend_prompt(const hfq_attention *a) {
    const i64 tiles = ceil_div(a->length, QUERY_TILE);
    hfq_work work = {run_prompt_attention, a, a->batch * a->heads * tiles, 1, tiles, .threads = a->threads};
    return run_with_scratch(&work, ((2 * a->head_dim + KEY_TILE) * QUERY_TILE + KEY_TILE * a->head_dim + LANES) * 4);
}

static bool attend(const hfq_attention *a) { return a->is_prompt ? attend_prompt(a) : attend_token(a); }
