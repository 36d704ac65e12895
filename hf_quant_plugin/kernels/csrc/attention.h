/* Attention for one new token. It reads the whole cache once, so like a Linear it is limited by memory. */

/* e ** x for x <= 0, within 2e-7. Below -87 it is 0. */
INLINE vf exp_negative(vf x) {
    vf clamped = at_least(x, splat(-87)), shifted = clamped * 1.44269504f + 0x1.8p23f, twos = shifted - 0x1.8p23f;
    vf r = clamped - twos * 0.693359375f + twos * 2.12194440e-4f;
    vf series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
    return (vf)((vi)(series * (vf)(((vu)shifted + 127) << 23)) & ~(x < -87));
}

/* The products of a query with every key. Meanwhile the values are fetched, as a second stream. */
INLINE void score_keys(const hfq_attention *a, i64 type, const float *query, const uint8_t *keys, const uint8_t *values,
                       float *scores) {
    const i64 width = a->width, length = a->length, size = type_size(type), row_bytes = width * size;
    for (i64 first = 0; first < length; first += LANES) {
        vf sums[LANES] = {0};
        const uint8_t *rows[LANES];
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = keys + min(first + i, length - 1) * row_bytes;
        for (i64 at = first * row_bytes; at < (first + LANES) * row_bytes; at += 64)
            prefetch(keys, at + 2048), prefetch_far(values, at);
        for (i64 k = 0; k < width; k += LANES)
            UNROLL for (int i = 0; i < LANES; i++)
                sums[i] += load_floats(rows[i] + k * size, type) * (vf)load(query + k);
        store(scores + first, (vi)(sum_each(sums, false) * a->scale));
    }
}

/* Replaces scores by their exponentials, and returns what makes those sum to one. */
static float soften(const hfq_attention *a, const uint8_t *mask, float *scores) {
    const i64 length = a->length;
    for (i64 s = mask ? 0 : length; s < round_up(length, LANES); s++)
        if (s >= length || !mask[s]) scores[s] = -INFINITY;
    vf tops = splat(-FLT_MAX), total = {0};
    for (i64 s = 0; s < length; s += LANES) tops = at_least(tops, (vf)load(scores + s));
    float top = tops[0];
    for (int i = 1; i < LANES; i++) top = tops[i] > top ? tops[i] : top;
    for (i64 s = 0; s < length; s += LANES) {
        vf weights = exp_negative((vf)load(scores + s) - top);
        store(scores + s, (vi)weights);
        total += weights;
    }
    /* As in torch, a query that may see nothing gives zeros. */
    return sum_lanes(total) == 0 ? 0 : 1 / sum_lanes(total);
}

/* `V` vectors of the output. */
INLINE void mix_values(const hfq_attention *a, i64 type, int V, const uint8_t *values, const float *weights,
                       float factor,
                       uint8_t *out) {
    const i64 length = a->length, row_bytes = a->width * type_size(type), bytes = LANES * type_size(type);
    vf sums[8] = {0};
    for (i64 s = 0; s < length; s++, values += row_bytes)
        UNROLL for (int v = 0; v < V; v++) sums[v] += load_floats(values + v * bytes, type) * weights[s];
    UNROLL for (int v = 0; v < V; v++) store_floats(out + v * bytes, type, LANES, sums[v] * factor);
}

INLINE void attend_as(const hfq_attention *a, i64 type, i64 item, float *query) {
    const i64 size = type_size(type), batch = item / a->heads, shared = item % a->heads / (a->heads / a->cache_heads);
    const uint8_t *keys = a->keys.data + (batch * a->key_strides[0] + shared * a->key_strides[1]) * size;
    const uint8_t *values = a->values.data + (batch * a->value_strides[0] + shared * a->value_strides[1]) * size;
    uint8_t *out = a->out + item * a->width * size;
    float *scores = query + a->width;
    convert_floats(&a->queries, item * a->width, a->width, query);
    score_keys(a, type, query, keys, values, scores);
    float factor = soften(a, a->mask.data ? a->mask.data + batch * a->length : NULL, scores);
    i64 k = 0;
    for (; k + 8 * LANES <= a->width; k += 8 * LANES)
        mix_values(a, type, 8, values + k * size, scores, factor, out + k * size);
    for (; k < a->width; k += LANES) mix_values(a, type, 1, values + k * size, scores, factor, out + k * size);
}

static void run_attention(hfq_work *work, void *scratch) {
    const hfq_attention *a = work->job;
    for (i64 item, end; hfq_claim(work, &item, &end);)
        for (; item < end; item++)
            if (a->queries.type == BF16) attend_as(a, BF16, item, scratch);
            else if (a->queries.type == F16) attend_as(a, F16, item, scratch);
            else attend_as(a, F32, item, scratch);
}

static bool attend(const hfq_attention *a) {
    const i64 count = a->batch * a->heads;
    hfq_work work = {run_attention, a, count, ceil_div(8192, a->length * a->width), count, .threads = a->threads};
    return run_with_scratch(&work, (a->width + round_up(a->length, LANES)) * 4);
}
