/* The checks of norms, attention and decoder blocks. Each size is compared with the bytes behind it before a kernel
 * reads any. */
#include "checks.h"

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
