/* The checks of every call. Each size is compared with the bytes behind it before a kernel reads any. */
#include "hfq.h"

#define MAX_SIDE (1 << 24)

static bool is_side(i64 size) { return size >= 1 && size <= MAX_SIDE; }
/* Whether `value` is a constant of an enumeration that has `count` of them. */
static bool is_constant(i64 value, i64 count) { return value >= 0 && value < count; }
static i64 usable_threads(i64 threads) { return max(1, min(threads, 1024)); }

static bool holds_floats(hfq_buffer buffer, i64 count) {
    return buffer.data && is_constant(buffer.type, TYPE_COUNT) && TYPE_TRAITS[buffer.type].is_float &&
           buffer.size == count * type_size(buffer.type);
}

/* Whether an optional tensor is absent, or else is `valid`. */
static bool absent_or(hfq_buffer buffer, bool valid) { return buffer.data ? valid : buffer.size == 0; }

/* Tells the packing of `lines` lines of `count` fields from their `size` in bytes. Returns the whole fields in a
 * word, 0 if fields straddle words, or -1 if the size fits neither packing. */
static i64 fields_per_word(i64 size, i64 lines, i64 count, i64 bits) {
    if (size == lines * 4 * ceil_div(count * bits, 32)) return 32 % bits ? 0 : 32 / bits;
    return size == lines * 4 * ceil_div(count, 32 / bits) ? 32 / bits : -1;
}

static const char *check_weight(hfq_layer *l) {
    i64 type = l->weight.type;
    if (!l->weight.data || !is_constant(type, TYPE_COUNT) || !TYPE_TRAITS[type].holds_weights)
        return "unknown weight type";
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
    if (TYPE_TRAITS[l->weight.type].is_float)
        return l->scale.data || l->zero_point.data || l->g_idx.data || l->g_idx.size || l->groups > 1
                   ? "a dense weight has no scales"
                   : NULL;
    if (!l->scale.data || !is_constant(l->scale.type, TYPE_COUNT) || !TYPE_TRAITS[l->scale.type].holds_scales ||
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
    if (!is_constant(l->input_format, INPUT_FORMAT_COUNT) || l->input_bits < 2 || l->input_bits > 8 ||
        l->input_group < 0 || l->input_group > MAX_SIDE || l->input_group % 16)
        return "unknown activation format";
    if (!absent_or(l->channel_scale, holds_floats(l->channel_scale, l->columns)))
        return "input_channel_scale does not match the layer's shape";
    if (!absent_or(l->input_scale, holds_floats(l->input_scale, 1))) return "input_scale is not one float";
    if (!absent_or(l->input_zero_point, l->input_zero_point.type == INT8 && l->input_zero_point.size == 1))
        return "input_zero_point is not one int8";
    if ((l->input_format == INPUT_NVFP4 || l->input_global_scale.size) && !holds_floats(l->input_global_scale, 1))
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

static bool holds_gain(const hfq_gain *gain, i64 columns) {
    return holds_floats(gain->weight, columns) && absent_or(gain->bias, holds_floats(gain->bias, columns));
}

const char *hfq_check_norm(hfq_norm *n) {
    n->columns = n->gain.weight.size / type_size(n->gain.weight.type);
    if (!is_side(n->columns) || !holds_gain(&n->gain, n->columns)) return "the norm's weight is not a vector of floats";
    n->tokens = n->x.size / (n->columns * type_size(n->x.type));
    if (n->tokens < 1 || !n->out || !holds_floats(n->x, n->tokens * n->columns))
        return "the input does not match the norm";
    n->threads = usable_threads(n->threads);
    return NULL;
}

static bool holds_states(const hfq_attention *a, const hfq_states *states) {
    const i64 *strides = states->strides, type = states->buffer.type;
    if (!states->buffer.data || type != a->queries.type || strides[0] < 0 || strides[1] < 0) return false;
    if (strides[0] >> 36 || strides[1] >> 36) return false;
    i64 last = (a->batch - 1) * strides[0] + (a->kv_heads - 1) * strides[1] + a->length * a->head_dim;
    return last <= states->buffer.size / type_size(type);
}

static const char *check_heads(i64 heads, i64 kv_heads, i64 head_dim) {
    if (!is_side(heads) || !is_side(kv_heads) || heads % kv_heads) return "unsupported number of heads";
    if (head_dim < 16 || head_dim > 1024 || head_dim % 16) return "head_dim must be a multiple of 16, up to 1024";
    return NULL;
}

static const char *check_cache(const hfq_attention *a) {
    if (!is_side(a->batch) || !is_side(a->length)) return "unsupported shape";
    if (!holds_states(a, &a->keys) || !holds_states(a, &a->values))
        return "the keys or values do not match their shape";
    return absent_or(a->mask, a->mask.size == a->batch * a->length) ? NULL : "the mask does not match the keys";
}

const char *hfq_check_attention(hfq_attention *a) {
    const char *problem = check_heads(a->heads, a->kv_heads, a->head_dim);
    if (problem || (problem = check_cache(a))) return problem;
    if (a->is_prompt && (a->mask.data || a->batch * a->length >> 30)) return "unsupported prompt";
    if (!a->out || !holds_floats(a->queries, a->batch * (a->is_prompt ? a->length : 1) * a->heads * a->head_dim))
        return "the queries do not match their shape";
    a->threads = usable_threads(a->threads);
    return NULL;
}

/* Whether a projection is a valid layer of this shape, with a bias that fits. */
static bool projects(hfq_projection *p, i64 rows, i64 columns) {
    return !hfq_check_layer(&p->layer) && p->layer.rows == rows && p->layer.columns == columns &&
           absent_or(p->bias, holds_floats(p->bias, rows));
}

static bool is_mlp(hfq_mlp *mlp, i64 hidden) {
    const i64 inner = mlp->down.layer.columns;
    if (!projects(&mlp->down, hidden, inner)) return false;
    if (!is_present(&mlp->up)) return projects(&mlp->gate, 2 * inner, hidden);
    return projects(&mlp->gate, inner, hidden) && projects(&mlp->up, inner, hidden);
}

static bool has_attention(hfq_block *b) {
    const i64 queries = b->heads * b->head_dim, keys = b->kv_heads * b->head_dim;
    if (!projects(&b->output, b->hidden, queries)) return false;
    if (!is_present(&b->qkv[1])) return projects(&b->qkv[0], queries + 2 * keys, b->hidden);
    return projects(&b->qkv[0], queries, b->hidden) && projects(&b->qkv[1], keys, b->hidden) &&
           projects(&b->qkv[2], keys, b->hidden);
}

static bool has_experts(hfq_block *b) {
    if (b->top_k < 1 || b->top_k > min(b->expert_count, 256) || !is_constant(b->routing, ROUTING_COUNT))
        return false;
    for (i64 e = 0; e < b->expert_count; e++)
        if (!is_mlp(&b->experts[e], b->hidden)) return false;
    return projects(&b->router, b->expert_count, b->hidden) &&
           (!is_present(&b->shared_gate) || projects(&b->shared_gate, 1, b->hidden));
}

const char *hfq_check_block(hfq_block *b, i64 size) {
    if (size < (i64)sizeof *b || b->expert_count < 0 || b->expert_count > MAX_SIDE ||
        size != (i64)(sizeof *b + b->expert_count * sizeof(hfq_mlp)))
        return "expert_count does not match the experts";
    const char *problem = check_heads(b->heads, b->kv_heads, b->head_dim);
    if (problem) return problem;
    if (!has_attention(b)) return "the attention's projections do not fit together";
    for (int i = 0; i < 2; i++)
        if (!holds_gain(&b->before[i], b->hidden) ||
            (b->after[i].weight.data && !holds_gain(&b->after[i], b->hidden)) ||
            (b->head_norms[i].weight.data && !holds_gain(&b->head_norms[i], b->head_dim)))
            return "a norm has another width";
    if (!is_constant(b->activation, ACTIVATION_COUNT)) return "unknown activation function";
    if ((!b->expert_count || is_present(&b->mlp.down)) && !is_mlp(&b->mlp, b->hidden))
        return "the MLP's projections do not fit together";
    return !b->expert_count || has_experts(b) ? NULL : "the experts and their router do not fit together";
}

static bool holds_like(hfq_buffer buffer, hfq_buffer other, i64 count) {
    return buffer.type == other.type && holds_floats(buffer, count);
}

const char *hfq_check_block_call(hfq_block_call *c) {
    const hfq_block *b = c->block;
    if (!is_constant(c->steps, STEP_COUNT) || !is_side(c->batch) || !is_side(c->tokens) ||
        c->batch * c->tokens > INT32_MAX || (c->steps == STEP_ALL && c->tokens != 1))
        return "unsupported shape";
    const i64 tokens = c->batch * c->tokens;
    if (!holds_floats(c->x, tokens * b->hidden) ||
        (c->steps != STEP_PROJECT && !holds_like(c->out, c->x, tokens * b->hidden)))
        return "the input does not match the block";
    if (c->steps != STEP_ALL && !holds_like(c->queries, c->x, tokens * b->heads * b->head_dim))
        return "the queries do not match their shape";
    c->threads = usable_threads(c->threads);
    if (c->steps == STEP_FINISH) return NULL;
    if (c->rotated < 2 || c->rotated > b->head_dim || c->rotated % 2) return "the angles do not match the heads";
    const i64 angles = (holds_floats(c->cosines, tokens * c->rotated) ? tokens : c->tokens) * c->rotated;
    if (!holds_like(c->cosines, c->x, angles) || !holds_like(c->sines, c->x, angles))
        return "the angles do not match the input";
    if (c->length < c->tokens) return "the cache has no room for the new tokens";
    return check_cache(
        &(hfq_attention){c->x, c->keys, c->values, c->mask, c->batch, b->heads, b->kv_heads, c->length, b->head_dim});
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
