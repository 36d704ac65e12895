/* Every size is checked against the bytes behind it before a kernel reads any. */
#include "hfq.h"

#define MAX_SIDE (1 << 24)

static bool is_side(i64 size) { return size >= 1 && size <= MAX_SIDE; }
static i64 usable_threads(i64 threads) { return max(1, min(threads, 1024)); }

static bool holds_floats(hfq_buffer buffer, i64 count) {
    return buffer.data && buffer.type >= F32 && buffer.type <= F16 && buffer.size == count * type_size(buffer.type);
}

static bool absent_or(hfq_buffer buffer, bool valid) { return buffer.data ? valid : buffer.size == 0; }

/* Which packing of `count` fields takes `size` bytes in `lines` lines: see weight_fields. -1 for neither. */
static i64 fields_per_word(i64 size, i64 lines, i64 count, i64 bits) {
    if (size == lines * 4 * ceil_div(count * bits, 32)) return 32 % bits ? 0 : 32 / bits;
    return size == lines * 4 * ceil_div(count, 32 / bits) ? 32 / bits : -1;
}

static const char *check_weight(hfq_layer *l) {
    i64 type = l->weight.type;
    if (!l->weight.data || type < F32 || type > PACKED || type == E8M0) return "unknown weight type";
    l->row_bytes = l->weight.size / l->rows;
    if (type == PACKED) {
        l->weight_fields = fields_per_word(l->weight.size, l->rows, l->columns, l->bits);
        if (l->weight_fields >= 0) return NULL;
    } else if (type == FP4 ? l->columns % 2 == 0 && l->weight.size == l->rows * l->columns / 2
                           : l->weight.size == l->rows * l->columns * type_size(type)) {
        return NULL;
    }
    return "the weight's size does not match the layer's shape";
}

static const char *check_scales(hfq_layer *l) {
    i64 tiles = ceil_div(l->rows, l->height) * l->groups;
    if (l->weight.type <= F16)
        return l->scale.data || l->zero_point.data || l->g_idx.data || l->groups > 1
                   ? "a dense weight has no scales"
                   : NULL;
    if (!l->scale.data || l->scale.type < F32 || l->scale.type > E8M0 ||
        l->scale.size != tiles * type_size(l->scale.type))
        return "weight_scale does not match the layer's shape";
    if (l->zero_point.data) {
        bool packed = l->zero_point.type == PACKED && l->height == 1;
        if (packed) l->zero_point_fields = fields_per_word(l->zero_point.size, l->groups, l->rows, l->bits);
        if (l->weight.type != PACKED && l->weight.type != INT8) return "only integer weights have zero points";
        if (packed ? l->zero_point_fields < 0 : l->zero_point.type != INT8 || l->zero_point.size != tiles)
            return "weight_zero_point does not match the layer's shape";
    }
    if (!absent_or(l->g_idx, l->g_idx.size == 4 * l->columns)) return "weight_g_idx does not match the layer's shape";
    return absent_or(l->global_scale, holds_floats(l->global_scale, 1)) ? NULL : "weight_global_scale is not one float";
}

static const char *check_inputs(const hfq_layer *l) {
    if (l->input_format < INPUT_NONE || l->input_format > INPUT_MXFP8 || l->input_bits < 2 || l->input_bits > 8 ||
        l->input_group < 0 || l->input_group > MAX_SIDE || l->input_group % 16)
        return "unknown activation format";
    if (!absent_or(l->channel_scale, holds_floats(l->channel_scale, l->columns)))
        return "input_channel_scale does not match the layer's shape";
    if (!absent_or(l->input_scale, holds_floats(l->input_scale, 1))) return "input_scale is not one float";
    if (!absent_or(l->input_zero_point, l->input_zero_point.type == INT8 && l->input_zero_point.size == 1))
        return "input_zero_point is not one int8";
    if (l->input_format == INPUT_NVFP4 && !holds_floats(l->input_global_scale, 1))
        return "input_global_scale is not one float";
    return NULL;
}

const char *hfq_check_layer(hfq_layer *l) {
    if (!is_side(l->rows) || !is_side(l->columns)) return "unsupported shape";
    if (l->bits < 2 || l->bits > 8 || l->height < 1 || l->group < 1) return "unsupported bit width or group size";
    l->height = min(l->height, l->rows);
    l->group = min(l->group, l->columns);
    l->groups = ceil_div(l->columns, l->group);
    const char *problem = check_weight(l);
    if (!problem) problem = check_scales(l);
    return problem ? problem : check_inputs(l);
}

const char *hfq_check_call(hfq_call *call) {
    const hfq_layer *l = call->layer;
    if (call->tokens < 1 || call->tokens > INT32_MAX || !call->out || !holds_floats(call->x, call->tokens * l->columns))
        return "the input does not match the layer's shape";
    if (!absent_or(call->bias, holds_floats(call->bias, l->rows))) return "the bias does not match the layer's shape";
    call->threads = usable_threads(call->threads);
    return NULL;
}

const char *hfq_check_norm(hfq_norm *n) {
    n->columns = n->weight.size / type_size(n->weight.type);
    if (!is_side(n->columns) || !holds_floats(n->weight, n->columns))
        return "the norm's weight is not a vector of floats";
    n->tokens = n->x.size / (n->columns * type_size(n->x.type));
    if (n->tokens < 1 || !n->out || !holds_floats(n->x, n->tokens * n->columns))
        return "the input does not match the norm";
    n->threads = usable_threads(n->threads);
    return NULL;
}

static bool holds_rows(hfq_buffer buffer, i64 width) {
    i64 rows = buffer.size / (width * type_size(buffer.type));
    return rows > 0 && holds_floats(buffer, rows * width);
}

const char *hfq_check_rotary(hfq_rotary *r) {
    if (r->tokens < 1 || r->tokens > INT32_MAX || !is_side(r->width) || r->width % 2) return "unsupported shape";
    for (int i = 0; i < 2; i++)
        if (!r->out[i] || !holds_rows(r->states[i], r->tokens * r->width)) return "the states do not match their shape";
    if (!holds_rows(r->cosines, r->width) || !r->sines.data || r->sines.size != r->cosines.size ||
        r->sines.type != r->cosines.type)
        return "the angles do not match the states";
    r->threads = usable_threads(r->threads);
    return NULL;
}

static bool holds_cache(const hfq_attention *a, hfq_buffer cache, const i64 strides[2]) {
    if (!cache.data || cache.type != a->queries.type || strides[0] < 0 || strides[1] < 0) return false;
    if (strides[0] >> 36 || strides[1] >> 36) return false;
    i64 last = (a->batch - 1) * strides[0] + (a->cache_heads - 1) * strides[1] + a->length * a->width;
    return last <= cache.size / type_size(cache.type);
}

const char *hfq_check_attention(hfq_attention *a) {
    if (!is_side(a->batch) || !is_side(a->heads) || !is_side(a->cache_heads) || !is_side(a->length) ||
        a->heads % a->cache_heads || a->width < 16 || a->width > 1024 || a->width % 16)
        return "unsupported shape";
    if (!a->out || !holds_floats(a->queries, a->batch * a->heads * a->width))
        return "the queries do not match their shape";
    if (!holds_cache(a, a->keys, a->key_strides) || !holds_cache(a, a->values, a->value_strides))
        return "the keys or values do not match their shape";
    if (!absent_or(a->mask, a->mask.size == a->batch * a->length)) return "the mask does not match the keys";
    a->threads = usable_threads(a->threads);
    return NULL;
}

static bool holds_f32(hfq_buffer buffer, i64 count) { return buffer.type == F32 && holds_floats(buffer, count); }

const char *hfq_check_column_loop(hfq_column_loop *t) {
    if (!is_side(t->columns) || !is_side(t->rows)) return "unsupported shape";
    const hfq_buffer matrices[] = {t->wanted, t->reference, t->scale, t->codes, t->errors};
    bool valid = holds_f32(t->feedback, t->columns * t->columns);
    for (int i = 0; i < 5; i++) valid &= holds_f32(matrices[i], t->columns * t->rows);
    if (!valid || !absent_or(t->zero_point, holds_f32(t->zero_point, t->columns * t->rows)))
        return "the columns do not match their shape";
    t->threads = usable_threads(t->threads);
    return NULL;
}
