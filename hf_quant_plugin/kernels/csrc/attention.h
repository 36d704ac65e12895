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

/* The keys and values that some heads share, with those heads' scratch memory. */
typedef struct {
    const uint8_t *keys, *values;
    const uint8_t *next_keys; /* the keys that this thread will read next, or NULL */
    i64 count;
    float *heads;  /* [count][head_dim]: the queries, and then the results */
    float *scores; /* [count][score_stride] */
} head_group;

/* Loads `W` vectors of a key or a value. Two vectors of bfloat16 come as the even and the odd columns, which takes one
 * load and no shuffle. */
INLINE void load_columns(const uint8_t *from, i64 type, int W, vf *out) {
    if (W == 2 && type == BF16) {
        const vu both = (vu)load_once(from);
        out[0] = (vf)(both << 16), out[1] = (vf)(both & 0xFFFF0000);
    } else {
        UNROLL for (int w = 0; w < W; w++) out[w] = load_floats(from + w * LANES * type_size(type), type);
    }
}

/* Writes the products of `Q` queries from `q` on with LANES keys from `first` on. The queries share each load. */
INLINE void score_some_keys(const hfq_attention *a, i64 type, int W, int Q, const head_group g, i64 q, i64 first) {
    const i64 head_dim = a->head_dim, size = type_size(type);
    const int T = LANES / Q;
    const float *queries = g.heads + q * head_dim;
    for (i64 s = first; s < first + LANES; s += T) {
        const uint8_t *rows[LANES];
        vf sums[LANES];
        UNROLL for (int t = 0; t < T; t++) rows[t] = g.keys + min(s + t, a->length - 1) * head_dim * size;
        UNROLL for (int i = 0; i < LANES; i++) sums[i] = splat(0);
        for (i64 k = 0; k < head_dim; k += W * LANES)
            UNROLL for (int t = 0; t < T; t++) {
                vf key[2];
                /* Prefetches in one burst would stall, so the first queries fetch the values, and the last the keys. */
                const i64 at = rows[t] - g.keys + k * size;
                if (k * size % 64 == 0 && q == 0) prefetch_far(g.values, at);
                if (k * size % 64 == 0 && q + Q == g.count) prefetch_far(g.keys, at + 2 * STREAM_BYTES);
                load_columns(rows[t] + k * size, type, W, key);
                UNROLL for (int w = 0; w < W; w++) UNROLL for (int i = 0; i < Q; i++)
                    sums[i * T + t] += key[w] * (vf)load(queries + i * head_dim + k + w * LANES);
            }
        const vf scores = sum_each(sums, false) * a->scale;
        UNROLL for (int i = 0; i < Q; i++)
            memcpy(g.scores + (q + i) * score_stride(a) + s, (const float *)&scores + i * T, T * sizeof(float));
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

/* Adds up to VALUE_TOKENS weighted values from token `first` on to the results of `Q` heads from `q` on. */
INLINE void mix_values(const hfq_attention *a, i64 type, int W, int Q, const head_group g, i64 q, i64 first) {
    const i64 head_dim = a->head_dim, size = type_size(type), stride = score_stride(a);
    const i64 last = min(first + VALUE_TOKENS, a->length);
    const float *weights = g.scores + q * stride;
    i64 k = 0;
    /* The widest step keeps eight vectors of sums. */
    UNROLL for (int tier = 0; tier < 2; tier++)
        for (const int V = tier ? W : 8 / Q; k + V * LANES <= head_dim; k += V * LANES) {
            float *out = g.heads + q * head_dim + k;
            vf sums[2][8];
            UNROLL for (int i = 0; i < Q; i++) UNROLL for (int v = 0; v < V; v++)
                sums[i][v] = (vf)load(out + i * head_dim + v * LANES);
            for (i64 s = first; s < last; s++) {
                const i64 at = (s * head_dim + k) * size;
                UNROLL for (int v = 0; v < V; v += W) {
                    vf value[2];
                    /* The values are in the cache by now, which leaves the memory free for the next keys. */
                    if (v * LANES * size % 64 == 0 && q == 0 && g.next_keys)
                        prefetch_far(g.next_keys, at + v * LANES * size);
                    load_columns(g.values + at + v * LANES * size, type, W, value);
                    UNROLL for (int w = 0; w < W; w++) UNROLL for (int i = 0; i < Q; i++)
                        sums[i][v + w] += value[w] * weights[i * stride + s];
                }
            }
            UNROLL for (int i = 0; i < Q; i++) UNROLL for (int v = 0; v < V; v++)
                store(out + i * head_dim + v * LANES, (vi)sums[i][v]);
        }
}

/* Runs the first pass of a group, over its keys, or the second, over its values. */
INLINE void pass_as(const hfq_attention *given, i64 type, int W, const head_group *group, bool is_second) {
    /* The stores below cannot alias these copies. */
    const hfq_attention a = *given;
    const head_group g = *group;
    for (i64 first = 0, q; first < a.length; first += is_second ? VALUE_TOKENS : LANES) {
        for (q = 0; W == 2 && q + 2 <= g.count; q += 2)
            is_second ? mix_values(&a, type, W, 2, g, q, first) : score_some_keys(&a, type, W, 2, g, q, first);
        for (; q < g.count; q++)
            is_second ? mix_values(&a, type, W, 1, g, q, first) : score_some_keys(&a, type, W, 1, g, q, first);
    }
}

/* Whether a head's columns are a multiple of two vectors. */
INLINE bool loads_pairs(const hfq_attention *a) { return LANES <= 8 || a->head_dim % (2 * LANES) == 0; }

INLINE void run_pass(const hfq_attention *a, const head_group *g, bool is_second) {
    if (!loads_pairs(a)) pass_as(a, a->queries.type, 1, g, is_second);
    else if (a->queries.type == BF16) pass_as(a, BF16, 2, g, is_second);
    else if (a->queries.type == F16) pass_as(a, F16, 2, g, is_second);
    else pass_as(a, F32, 2, g, is_second);
}

/* Each pass is a function of its own, since it needs all the registers. */
__attribute__((noinline)) static void score_keys(const hfq_attention *a, const head_group *g) { run_pass(a, g, false); }
__attribute__((noinline)) static void sum_values(const hfq_attention *a, const head_group *g) { run_pass(a, g, true); }

/* Puts each pair of vectors in the order in which load_columns gives bfloat16, or with `back` undoes that. */
static void reorder_pairs(float *x, i64 count, bool back) {
    for (i64 k = 0; k < count; k += 2 * LANES) {
        vf a = (vf)load(x + k), b = (vf)load(x + k + LANES);
        /* Dealing out 2 * LANES elements log2(2 * LANES) times restores their order. */
        for (int stage = back ? __builtin_ctz(LANES) : 1; stage; stage--) {
            const vf even = ALTERNATE(OF_LANES, a, b, 0), odd = ALTERNATE(OF_LANES, a, b, 1);
            a = even, b = odd;
        }
        store(x + k, (vi)a), store(x + k + LANES, (vi)b);
    }
}

/* Returns the keys or values of the head that `item` counts through the whole batch. */
static const uint8_t *states_of(const hfq_attention *a, const hfq_states *states, i64 item) {
    const i64 batch = item / a->heads, shared = item % a->heads / (a->heads / a->kv_heads);
    const i64 start = batch * states->strides[0] + shared * states->strides[1];
    return states->buffer.data + start * type_size(a->queries.type);
}

/* Computes a group's heads, of which `item` is the first. */
static void attend_group(const hfq_attention *a, i64 item, const head_group g) {
    const i64 type = a->queries.type, size = type_size(type);
    const i64 head_dim = a->head_dim, stride = score_stride(a), floats = g.count * head_dim;
    float *factors = g.scores + g.count * stride;
    convert_floats(&a->queries, item * head_dim, floats, g.heads);
    if (type == BF16 && loads_pairs(a)) reorder_pairs(g.heads, floats, false);
    score_keys(a, &g);
    const uint8_t *mask = a->mask.data ? a->mask.data + item / a->heads * (a->length + a->mask_gap) : NULL;
    for (i64 q = 0; q < g.count; q++) factors[q] = soften(a, item % a->heads + q, mask, g.scores + q * stride);
    memset(g.heads, 0, floats * sizeof(float));
    sum_values(a, &g);
    if (type == BF16 && loads_pairs(a)) reorder_pairs(g.heads, floats, true);
    for (i64 q = 0; q < g.count; q++)
        for (i64 k = q * head_dim; k < (q + 1) * head_dim; k += LANES)
            store_floats(a->out + (item * head_dim + k) * size, type, LANES, (vf)load(g.heads + k) * factors[q]);
}

static void run_attention(hfq_work *work, void *scratch) {
    const hfq_attention *a = work->job;
    const i64 group = a->heads / a->kv_heads;
    for (i64 item, end; hfq_claim(work, &item, &end);)
        for (i64 count; item < end; item += count) {
            count = min(end - item, group - item % group);
            const head_group g = {states_of(a, &a->keys, item), states_of(a, &a->values, item),
                                  item + count < end ? states_of(a, &a->keys, item + count) : NULL,
                                  count, scratch, (float *)scratch + count * a->head_dim};
            attend_group(a, item, g);
        }
}

static bool attend_token(const hfq_attention *a) {
    const i64 count = a->batch * a->heads, group = a->heads / a->kv_heads;
    /* Groups stay whole if there are enough of them for the threads. */
    const i64 unit = round_up(ceil_div(8192, a->length * a->head_dim), count >= 2 * group * a->threads ? group : 1);
    hfq_work work = {run_attention, a, count, unit, count, .threads = a->threads};
    return run_with_scratch(&work, group * (a->head_dim + score_stride(a) + 1) * 4);
}
