/* The checks of norms, attention, blocks and decoders. Each size is compared with the bytes behind it before a kernel
 * reads any. */
#include "checks.h"

static bool holds_gain(const hfq_gain *gain, i64 columns) {
    return holds_floats(gain->weight, columns) && absent_or(gain->bias, holds_floats(gain->bias, columns));
}

static bool lacks_or_holds_gain(const hfq_gain *gain, i64 columns) {
    return absent_or(gain->weight, holds_gain(gain, columns));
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
    const bool fits = a->mask_gap >= 0 && a->mask_gap <= MAX_SIDE &&
                      absent_or(a->mask, a->mask.size == a->batch * a->length + (a->batch - 1) * a->mask_gap);
    return fits ? NULL : "the mask does not match the keys";
}

const char *hfq_check_attention(hfq_attention *a) {
    const char *problem = check_heads(a->heads, a->kv_heads, a->head_dim);
    if (problem || (problem = check_cache(a))) return problem;
    if (a->is_prompt && (a->mask.data || a->sinks.data || a->batch * a->length >> 30)) return "unsupported prompt";
    if (!absent_or(a->sinks, holds_floats(a->sinks, a->heads))) return "the sinks do not match the heads";
    if (!a->out || !holds_floats(a->queries, a->batch * (a->is_prompt ? a->length : 1) * a->heads * a->head_dim))
        return "the queries do not match their shape";
    a->threads = usable_threads(a->threads);
    return NULL;
}

/* Whether a projection is a valid layer of this shape, with a bias and adapters that fit. */
static bool projects(hfq_projection *p, i64 rows, i64 columns) {
    if (hfq_check_layer(&p->layer) || p->layer.rows != rows || p->layer.columns != columns) return false;
    for (const hfq_adapter *a = p->adapters; a < p->adapters + MAX_ADAPTERS; a++)
        if (a->rank &&
            !(is_side(a->rank) && holds_floats(a->down, a->rank * columns) && holds_floats(a->up, rows * a->rank)))
            return false;
    return absent_or(p->bias, holds_floats(p->bias, rows));
}

static bool is_mlp(hfq_mlp *mlp, i64 hidden) {
    const i64 inner = mlp->down.layer.columns;
    if (!projects(&mlp->down, hidden, inner)) return false;
    if (!is_present(&mlp->up)) return projects(&mlp->gate, 2 * inner, hidden);
    return projects(&mlp->gate, inner, hidden) && projects(&mlp->up, inner, hidden);
}

static const char *check_self_attention(hfq_block *b) {
    hfq_self_attention *a = &b->attention;
    const char *problem = check_heads(a->heads, a->kv_heads, a->head_dim);
    if (problem) return problem;
    const i64 queries = a->heads * a->head_dim, keys = a->kv_heads * a->head_dim;
    bool fits = is_constant(a->form, QKV_FORM_COUNT) && is_constant(a->is_gated, a->form == QKV_JOINED ? 1 : 2) &&
                projects(&b->output, b->hidden, queries) &&
                projects(&a->qkv[0], a->form == QKV_JOINED ? queries + 2 * keys : queries << a->is_gated, b->hidden);
    for (int i = 1; fits && i < qkv_count(a); i++) fits = projects(&a->qkv[i], keys, b->hidden);
    if (!fits) return "the attention's projections do not fit together";
    for (int i = 0; i < 3; i++)
        if (!lacks_or_holds_gain(&a->head_norms[i], a->head_dim)) return "a norm has another width";
    return absent_or(a->sinks, holds_floats(a->sinks, a->heads)) ? NULL : "the sinks do not match the heads";
}

static const char *check_delta(hfq_block *b) {
    hfq_delta *d = &b->delta;
    const char *problem = check_heads(d->value_heads, d->key_heads, d->key_dim);
    if (problem || (problem = check_heads(d->value_heads, d->key_heads, d->value_dim))) return problem;
    const i64 values = d->value_heads * d->value_dim, channels = 2 * d->key_heads * d->key_dim + values;
    const i64 rows[] = {channels, values, d->value_heads, d->value_heads};
    bool fits = projects(&b->output, b->hidden, values);
    for (int i = 0; fits && i < 4; i++) fits = projects(&d->inputs[i], rows[i], b->hidden);
    if (!fits) return "the delta rule's projections do not fit together";
    if (!holds_floats(d->taps, channels * CONV_TAPS)) return "the convolution has another size";
    if (!holds_floats(d->log_rates, d->value_heads) || !holds_floats(d->step_biases, d->value_heads))
        return "the decays do not match the heads";
    return holds_gain(&d->norm, d->value_dim) ? NULL : "a norm has another width";
}

static bool has_experts(hfq_block *b) {
    hfq_mixture *m = &b->mixture;
    if (m->top_k < 1 || m->top_k > min(m->expert_count, 256) || !is_constant(m->routing, ROUTING_COUNT)) return false;
    for (i64 e = 0; e < m->expert_count; e++)
        if (!is_mlp(&b->experts[e], b->hidden)) return false;
    for (int i = 0; m->norms[0].weight.data && i < 4; i++)
        if (!holds_gain(&m->norms[i], b->hidden) || !is_present(&b->mlp.down)) return false;
    return projects(&m->router, m->expert_count, b->hidden) &&
           absent_or(m->expert_scales, holds_floats(m->expert_scales, m->expert_count)) &&
           (!is_present(&m->shared_gate) || projects(&m->shared_gate, 1, b->hidden));
}

static bool is_layer_input(hfq_layer_input *own, i64 hidden) {
    const i64 width = own->gate.layer.rows;
    return projects(&own->gate, width, hidden) && projects(&own->output, hidden, width) &&
           holds_gain(&own->norm, hidden);
}

const char *hfq_check_block(hfq_block *b, i64 size) {
    if (size < (i64)sizeof *b) return "the block is cut short";
    const i64 experts = b->mixture.expert_count;
    if (experts < 0 || experts > MAX_SIDE || size != (i64)(sizeof *b + experts * sizeof(hfq_mlp)))
        return "expert_count does not match the experts";
    const char *problem = has_delta(b) ? check_delta(b) : check_self_attention(b);
    if (problem) return problem;
    for (int i = 0; i < 2; i++)
        if (!holds_gain(&b->before[i], b->hidden) || !lacks_or_holds_gain(&b->after[i], b->hidden))
            return "a norm has another width";
    if (!is_constant(b->activation.kind, ACTIVATION_COUNT)) return "unknown activation function";
    if ((!experts || is_present(&b->mlp.down)) && !is_mlp(&b->mlp, b->hidden))
        return "the MLP's projections do not fit together";
    if (is_present(&b->layer_input.gate) && !is_layer_input(&b->layer_input, b->hidden))
        return "the projections of the block's own input do not fit together";
    if (!absent_or(b->output_scale, holds_floats(b->output_scale, 1))) return "the output's scale is not one float";
    return !experts || has_experts(b) ? NULL : "the experts and their router do not fit together";
}

static bool holds_like(hfq_buffer buffer, hfq_buffer other, i64 count) {
    return buffer.type == other.type && holds_floats(buffer, count);
}

static const char *check_delta_call(const hfq_block_call *c) {
    const hfq_delta *d = &c->block->delta;
    if (c->steps != STEP_ALL) return "a delta rule runs in one call";
    if (!holds_like(c->conv_state, c->x, c->batch * d->inputs[0].layer.rows * CONV_TAPS) ||
        c->delta_state.type != F32 ||
        !holds_floats(c->delta_state, c->batch * d->value_heads * d->key_dim * d->value_dim))
        return "the states do not match their shape";
    return absent_or(c->mask, c->mask.size == c->batch * c->tokens) ? NULL : "the mask does not match the input";
}

static const char *check_attention_call(const hfq_block_call *c) {
    const hfq_self_attention *a = &c->block->attention;
    const i64 tokens = c->batch * c->tokens, queries = tokens * a->heads * a->head_dim;
    if (c->steps == STEP_ALL && c->tokens != 1) return "unsupported shape";
    if (c->steps != STEP_ALL &&
        (!holds_like(c->queries, c->x, queries) || (a->is_gated && !holds_like(c->gates, c->x, queries))))
        return "the queries do not match their shape";
    if (c->steps == STEP_FINISH) return NULL;
    if (c->rotated < 2 || c->rotated > a->head_dim || c->rotated % 2) return "the angles do not match the heads";
    const i64 angles = (holds_floats(c->cosines, tokens * c->rotated) ? tokens : c->tokens) * c->rotated;
    if (!holds_like(c->cosines, c->x, angles) || !holds_like(c->sines, c->x, angles))
        return "the angles do not match the input";
    if (c->length < c->tokens || c->length > MAX_SIDE) return "the cache has no room for the new tokens";
    if (c->steps == STEP_PROJECT && a->form == QKV_QUERIES_ONLY) return NULL;
    return check_cache(&(hfq_attention){c->x, c->keys, c->values, c->mask, c->batch, a->heads, a->kv_heads, c->length,
                                        a->head_dim, .mask_gap = c->mask_gap});
}

const char *hfq_check_block_call(hfq_block_call *c) {
    const hfq_block *b = c->block;
    if (!is_constant(c->steps, STEP_COUNT) || !is_side(c->batch) || !is_side(c->tokens) ||
        c->batch * c->tokens > INT32_MAX)
        return "unsupported shape";
    const i64 tokens = c->batch * c->tokens, own_width = b->layer_input.gate.layer.rows;
    if (!holds_floats(c->x, tokens * b->hidden)) return "the input does not match the block";
    if (c->steps != STEP_PROJECT && !holds_like(c->out, c->x, tokens * b->hidden))
        return "the output does not match the block";
    if (c->steps != STEP_PROJECT && own_width && !holds_like(c->layer_input, c->x, tokens * own_width))
        return "the block's own input does not match the block";
    c->threads = usable_threads(c->threads);
    return has_delta(b) ? check_delta_call(c) : check_attention_call(c);
}

const char *hfq_check_decoder(hfq_decoder *d) {
    if (!is_side(d->batch) || !is_side(d->steps) || !is_side(d->hidden)) return "unsupported shape";
    if (d->embedding.rows && (hfq_check_layer(&d->embedding) || d->embedding.columns != d->hidden))
        return "the embedding does not match the decoder";
    if (!lacks_or_holds_gain(&d->norm, d->hidden)) return "a norm has another width";
    if (is_present(&d->head) && !projects(&d->head, d->head.layer.rows, d->hidden))
        return "the head does not match the decoder";
    if (!absent_or(d->mask, d->mask.size % d->batch == 0 && is_side(d->mask.size / d->batch)))
        return "the mask does not match the batch";
    for (const hfq_block_memory *m = d->blocks; m < d->blocks + d->block_count; m++)
        if (!is_constant(m->cached, MAX_SIDE) || !is_constant(m->window, MAX_SIDE))
            return "the cache has an unsupported length";
    return NULL;
}

/* decoder.c checks each block's share of the step, by hfq_check_block_call. */
const char *hfq_check_decoder_call(hfq_decoder_call *c) {
    const hfq_decoder *d = c->decoder;
    if (!is_constant(c->step, d->steps)) return "the decoder was not planned for this step";
    if (!holds_floats(c->out, d->batch * (is_present(&d->head) ? d->head.layer.rows : d->hidden)))
        return "the output does not match the decoder";
    c->threads = usable_threads(c->threads);
    if (c->x.data)
        return holds_like(c->x, c->out, d->batch * d->hidden) ? NULL : "the input does not match the decoder";
    if (!c->ids.data || c->ids.size != d->batch * (i64)sizeof(i64)) return "the ids do not match the batch";
    for (i64 row = 0, id; row < d->batch; row++) {
        memcpy(&id, c->ids.data + row * sizeof id, sizeof id);
        if (!is_constant(id, d->embedding.rows)) return "an id lies outside the embedding table";
    }
    return NULL;
}
