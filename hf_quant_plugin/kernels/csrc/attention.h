/* Attention for one new token. It reads the whole cache once, so like a Linear it is limited by memory. */
#pragma once

#include <float.h>

#include "arena.h"
#include "numbers.h"
#include "shuffles.h"
#include "vector.h"

/* Returns e ** x for x <= 0, within 2e-7. Below -87 the result is 0. */
INLINE vf exp_negative(vf x) {
    vf clamped = at_least(x, splat(-87)), shifted = clamped * 1.44269504f + 0x1.8p23f, twos = shifted - 0x1.8p23f;
    vf r = clamped - twos * 0.693359375f + twos * 2.12194440e-4f;
    vf series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
    return (vf)((vi)(series * (vf)(((vu)shifted + 127) << 23)) & ~(x < -87));
}

/* The number of tokens whose values stay in the first-level cache while the heads that share them take turns. */
#define VALUE_TOKENS 32

INLINE i64 score_stride(const hfq_attention *a) { return round_up(a->length, LANES); }

/* Writes the products of `count` queries with every key. Meanwhile it prefetches the values, as a second stream. */
INLINE void score_keys(const hfq_attention *a, i64 type, const float *queries, i64 count, const uint8_t *keys,
                       const uint8_t *values, float *scores) {
    const i64 head_dim = a->head_dim, length = a->length, size = type_size(type), row_bytes = head_dim * size;
    for (i64 first = 0; first < length; first += LANES) {
        const uint8_t *rows[LANES];
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = keys + min(first + i, length - 1) * row_bytes;
        for (i64 at = first * row_bytes; at < (first + LANES) * row_bytes; at += 64)
            prefetch_far(keys, at + 2 * STREAM_BYTES), prefetch_far(values, at);
        for (i64 q = 0; q < count; q++) {
            vf sums[LANES];
            UNROLL for (int i = 0; i < LANES; i++) sums[i] = splat(0);
            for (i64 k = 0; k < head_dim; k += LANES)
                UNROLL for (int i = 0; i < LANES; i++)
                    sums[i] += load_floats(rows[i] + k * size, type) * (vf)load(queries + q * head_dim + k);
            store(scores + q * score_stride(a) + first, (vi)(sum_each(sums, false) * a->scale));
        }
    }
}

/* Replaces a head's scores by their exponentials, and returns what makes those sum to one, along with its sink's. */
static float soften(const hfq_attention *a, i64 head, const uint8_t *mask, float *scores) {
    const float sink = a->sinks.data ? floats_at(&a->sinks, head)[0] : -INFINITY;
    const i64 length = a->length;
    for (i64 s = mask ? 0 : length; s < round_up(length, LANES); s++)
        if (s >= length || !mask[s]) scores[s] = -INFINITY;
    vf tops = splat(-FLT_MAX), total = {0};
    for (i64 s = 0; s < length; s += LANES) tops = at_least(tops, (vf)load(scores + s));
    float top = sink;
    for (int i = 0; i < LANES; i++) top = tops[i] > top ? tops[i] : top;
    for (i64 s = 0; s < length; s += LANES) {
        vf weights = exp_negative((vf)load(scores + s) - top);
        store(scores + s, (vi)weights);
        total += weights;
    }
    if (a->sinks.data) total[0] += expf(sink - top);
    /* As in torch, a query that may see nothing gives zeros. */
    return sum_lanes(total) == 0 ? 0 : 1 / sum_lanes(total);
}

/* Adds `tokens` weighted values to `V` vectors of the output. */
INLINE void mix_values(i64 type, int V, const uint8_t *values, i64 row_bytes, const float *weights, i64 tokens,
                       float *out) {
    vf sums[8];
    UNROLL for (int v = 0; v < V; v++) sums[v] = (vf)load(out + v * LANES);
    for (i64 s = 0; s < tokens; s++, values += row_bytes)
        UNROLL for (int v = 0; v < V; v++)
            sums[v] += load_floats(values + v * LANES * type_size(type), type) * weights[s];
    UNROLL for (int v = 0; v < V; v++) store(out + v * LANES, (vi)sums[v]);
}

/* Computes `count` heads from `item` on, which share their keys and values. `heads` is scratch that holds their
 * queries, and then their results. */
INLINE void attend_as(const hfq_attention *a, i64 type, i64 item, i64 count, float *heads) {
    const i64 head_dim = a->head_dim, size = type_size(type), stride = score_stride(a), row_bytes = head_dim * size;
    const i64 batch = item / a->heads, shared = item % a->heads / (a->heads / a->kv_heads);
    const uint8_t *keys = a->keys.buffer.data + (batch * a->keys.strides[0] + shared * a->keys.strides[1]) * size;
    const uint8_t *values =
        a->values.buffer.data + (batch * a->values.strides[0] + shared * a->values.strides[1]) * size;
    float *scores = heads + count * head_dim, *factors = scores + count * stride;
    convert_floats(&a->queries, item * head_dim, count * head_dim, heads);
    score_keys(a, type, heads, count, keys, values, scores);
    const uint8_t *mask = a->mask.data ? a->mask.data + batch * (a->length + a->mask_gap) : NULL;
    for (i64 q = 0; q < count; q++) factors[q] = soften(a, item % a->heads + q, mask, scores + q * stride);
    memset(heads, 0, count * head_dim * sizeof *heads);
    for (i64 s = 0; s < a->length; s += VALUE_TOKENS, values += VALUE_TOKENS * row_bytes)
        for (i64 q = 0, tokens = min(VALUE_TOKENS, a->length - s); q < count; q++) {
            const float *weights = scores + q * stride + s;
            i64 k = 0;
            UNROLL for (int tier = 3; tier >= 0; tier--)
                for (const int V = 1 << tier; k + V * LANES <= head_dim; k += V * LANES)
                    mix_values(type, V, values + k * size, row_bytes, weights, tokens, heads + q * head_dim + k);
        }
    for (i64 k = 0; k < count * head_dim; k += LANES)
        store_floats(a->out + (item * head_dim + k) * size, type, LANES, (vf)load(heads + k) * factors[k / head_dim]);
}

static void run_attention(hfq_work *work, void *scratch) {
    const hfq_attention *a = work->job;
    const i64 group = a->heads / a->kv_heads;
    for (i64 item, end; hfq_claim(work, &item, &end);)
        for (i64 count; item < end; item += count) {
            count = min(end - item, group - item % group);
            if (a->queries.type == BF16) attend_as(a, BF16, item, count, scratch);
            else if (a->queries.type == F16) attend_as(a, F16, item, count, scratch);
            else attend_as(a, F32, item, count, scratch);
        }
}

static bool attend_token(const hfq_attention *a) {
    const i64 count = a->batch * a->heads, group = a->heads / a->kv_heads;
    /* Groups stay whole if there are enough of them for the threads. */
    const i64 unit = round_up(ceil_div(8192, a->length * a->head_dim), count >= 2 * group * a->threads ? group : 1);
    hfq_work work = {run_attention, a, count, unit, count, .threads = a->threads};
    return run_with_scratch(&work, group * (a->head_dim + score_stride(a) + 1) * 4);
}
