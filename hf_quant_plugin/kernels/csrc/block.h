/* A whole decoder block, as a sequence of the other kernels. Between them, values have the input's type. */
#pragma once

#include "arena.h"
#include "delta.h"
#include "experts.h"
#include "gemm_call.h"
#include "mlp.h"
#include "norm.h"
#include "numbers.h"
#include "projections.h"
#include "prompt_attention.h"
#include "self_attention.h"
#include "vector.h"

/* A range of a call's tokens, counted through the whole batch, with its scratch memory. */
typedef struct {
    const hfq_block_call *call;
    i64 first, tokens;
    uint8_t *normed;       /* [tokens][hidden] */
    uint8_t *spare[2];     /* the same shape, for a mixture of experts that has its own norms */
    uint8_t *projected[4]; /* [tokens][rows] for each projection of the attention or of the delta rule */
    uint8_t *layer_gates;  /* [tokens][rows of the layer input's gate] */
    uint8_t *mixed;        /* the input of the output projection, for the whole call; before that, the queries */
    uint8_t *gates;        /* the attention's gates, for the whole call */
} block_part;

/* Returns where the part begins in a tensor of the whole call that has `columns` for each token. */
static uint8_t *part_of(const block_part *part, const uint8_t *whole, i64 columns) {
    return (uint8_t *)whole + part->first * columns * type_size(part->call->x.type);
}

static bool apply_norm(const block_part *part, const hfq_gain *gain, const uint8_t *x, uint8_t *out) {
    const hfq_block_call *call = part->call;
    const i64 columns = call->block->hidden;
    const hfq_buffer input = {x, part->tokens * columns * type_size(call->x.type), call->x.type};
    return normalize(&(hfq_norm){input, *gain, out, call->threads, part->tokens, columns});
}

static bool apply_projection(const block_part *part, const hfq_projection *p, const uint8_t *x, uint8_t *out) {
    return project_one(p, part->call->x.type, part->tokens, x, out, part->call->threads);
}

/* Returns the projections that read the block's normalized input, and sets their number. */
static const hfq_projection *input_projections(const hfq_block *b, i64 *count) {
    *count = has_delta(b) ? 4 : qkv_count(&b->attention);
    return has_delta(b) ? b->delta.inputs : b->attention.qkv;
}

/* Runs the delta rule on each row of the batch that has tokens in the part. */
static bool mix_by_delta(const block_part *part) {
    const hfq_block_call *call = part->call;
    const hfq_delta *d = &call->block->delta;
    const i64 size = type_size(call->x.type);
    for (i64 done = 0; done < part->tokens;) {
        const i64 token = part->first + done, row = token / call->tokens;
        delta_job job = {d, call->x.type, min(part->tokens - done, (row + 1) * call->tokens - token)};
        for (int i = 0; i < 4; i++) job.inputs[i] = part->projected[i] + done * d->inputs[i].layer.rows * size;
        job.conv_state = (uint8_t *)call->conv_state.data + row * (call->conv_state.size / call->batch);
        job.state = (uint8_t *)call->delta_state.data + row * (call->delta_state.size / call->batch);
        job.out = part->mixed + token * d->value_heads * d->value_dim * size;
        if (!run_delta(&job, call->threads)) return false;
        done += job.tokens;
    }
    return true;
}

/* Runs the first norm and the projections after it, and then the delta rule, or all that precedes the attention. */
static bool begin_block(const block_part *part) {
    const hfq_block_call *call = part->call;
    const hfq_block *b = call->block;
    const i64 bytes = b->hidden * type_size(call->x.type);
    if (!apply_norm(part, &b->before[0], part_of(part, call->x.data, b->hidden), part->normed)) return false;
    for (i64 t = 0; has_delta(b) && call->mask.data && t < part->tokens; t++)
        if (!call->mask.data[part->first + t]) memset(part->normed + t * bytes, 0, bytes);
    i64 count;
    const hfq_projection *inputs = input_projections(b, &count);
    hfq_call calls[4];
    for (int i = 0; i < count; i++)
        calls[i] = call_of(inputs + i, call->x.type, part->tokens, part->normed, part->projected[i], call->threads);
    if (!project(calls, count)) return false;
    if (has_delta(b)) return mix_by_delta(part);
    return place_heads(&(heads_job){call, part->first, part->projected, part->mixed, part->gates}, part->tokens);
}

/* The residual connection: out = (residual + branch * factor) * scale, on flat arrays. */
typedef struct {
    hfq_buffer residual, branch;
    uint8_t *out;
    float factor, scale;
} residual_job;

static void run_residual(hfq_work *work, void *scratch) {
    const residual_job job = *(const residual_job *)work->job;
    const i64 type = job.branch.type;
    for (i64 k, end; hfq_claim(work, &k, &end);)
        for (; k < end; k += LANES) {
            vf sum = floats_at(&job.residual, k) + floats_at(&job.branch, k) * job.factor;
            store_floats(job.out + k * type_size(type), type, end - k, sum * job.scale);
        }
}

/* Writes (residual + after(branch) * factor) * scale, where the branch's result lies in `normed`. */
static bool add_branch(const block_part *part, const hfq_gain *after, const uint8_t *residual, float factor,
                       float scale, uint8_t *out) {
    const i64 type = part->call->x.type, count = part->tokens * part->call->block->hidden;
    const i64 bytes = count * type_size(type);
    if (after->weight.data && !apply_norm(part, after, part->normed, part->normed)) return false;
    const residual_job job = {{residual, bytes, type}, {part->normed, bytes, type}, out, factor, scale};
    run_without_scratch(run_residual, &job, count, 32768, part->call->threads);
    return true;
}

/* Replaces `normed` by the result of the MLP or of the experts. `x` is the residual stream. */
static hfq_status feed_forward(const block_part *part, const uint8_t *x) {
    const hfq_block_call *call = part->call;
    const hfq_block *b = call->block;
    const hfq_gain *norms = b->mixture.norms;
    if (b->mixture.expert_count && !has_own_norms(b))
        return mix_experts(call, part->tokens, part->normed, part->normed);
    const mlp_call mlp = {&b->mlp, part->normed, part->normed, part->tokens};
    if (!run_mlps(&mlp, 1, &b->activation, call->x.type, call->threads)) return HFQ_NO_MEMORY;
    if (!b->mixture.expert_count) return HFQ_DONE;
    uint8_t *routed = part->spare[0], *experts = part->spare[1];
    if (!apply_norm(part, norms + ROUTER_INPUT, x, routed) || !apply_norm(part, norms + EXPERTS_INPUT, x, experts))
        return HFQ_NO_MEMORY;
    const hfq_status status = mix_experts(call, part->tokens, routed, experts);
    if (status != HFQ_DONE) return status;
    const bool done = apply_norm(part, norms + EXPERTS_OUTPUT, experts, experts) &&
                      add_branch(part, norms + SHARED_OUTPUT, experts, 1, 1, part->normed);
    return done ? HFQ_DONE : HFQ_NO_MEMORY;
}

/* Adds the branch of the block's own input to the residual stream `x`, and multiplies the sum by `scale`. */
static bool add_layer_input(const block_part *part, uint8_t *x, float scale) {
    const hfq_block_call *call = part->call;
    const hfq_layer_input *own = &call->block->layer_input;
    const i64 type = call->x.type, width = own->gate.layer.rows, bytes = part->tokens * width * type_size(type);
    const hfq_buffer gates = {part->layer_gates, bytes, type};
    const hfq_buffer inputs = {part_of(part, call->layer_input.data, width), bytes, type};
    if (!apply_projection(part, &own->gate, x, part->layer_gates)) return false;
    gate(&(gating_job){gates, inputs, part->layer_gates, width, width, call->block->activation}, part->tokens,
         call->threads);
    return apply_projection(part, &own->output, part->layer_gates, part->normed) &&
           add_branch(part, &own->norm, x, 1, scale, x);
}

/* Runs the rest of the block: the output projection, the MLP or the experts, and the residuals. */
static hfq_status finish_block(const block_part *part) {
    const hfq_block_call *call = part->call;
    const hfq_block *b = call->block;
    const i64 width = b->output.layer.columns;
    uint8_t *mixed = part_of(part, part->mixed, width), *out = part_of(part, call->out.data, b->hidden);
    if (!has_delta(b) && b->attention.is_gated) {
        const heads_job job = {call, .queries = mixed, .gates = part_of(part, part->gates, width)};
        run_without_scratch(run_attention_gate, &job, part->tokens * width, 8192, call->threads);
    }
    if (!apply_projection(part, &b->output, mixed, part->normed) ||
        !add_branch(part, &b->after[0], part_of(part, call->x.data, b->hidden), b->residual_factor, 1, out) ||
        !apply_norm(part, &b->before[1], out, part->normed))
        return HFQ_NO_MEMORY;
    const hfq_status status = feed_forward(part, out);
    if (status != HFQ_DONE) return status;
    const float scale = b->output_scale.data ? floats_at(&b->output_scale, 0)[0] : 1;
    const bool goes_on = is_present(&b->layer_input.gate);
    const bool done = add_branch(part, &b->after[1], out, b->residual_factor, goes_on ? 1 : scale, out) &&
                      (!goes_on || add_layer_input(part, out, scale));
    return done ? HFQ_DONE : HFQ_NO_MEMORY;
}

/* Runs the attention for one new token in each row. The result replaces the queries. */
static bool attend_in_place(const hfq_block_call *call, uint8_t *queries) {
    const hfq_self_attention *a = &call->block->attention;
    const hfq_buffer input = {queries, call->batch * a->heads * a->head_dim * type_size(call->x.type), call->x.type};
    return attend(&(hfq_attention){input, call->keys, call->values, call->mask, call->batch, a->heads, a->kv_heads,
                                   call->length, a->head_dim, queries, call->threads, a->scale,
                                   .mask_gap = call->mask_gap, .sinks = a->sinks});
}

/* Runs the steps that the call asks for, on at most BLOCK_TOKENS tokens at a time. */
static hfq_status run_block(const hfq_block_call *call) {
    const hfq_block *b = call->block;
    const i64 total = call->batch * call->tokens, size = type_size(call->x.type);
    const i64 most = ceil_div(total, ceil_div(total, BLOCK_TOKENS)), mixed = total * b->output.layer.columns * size;
    const bool is_whole = call->steps == STEP_ALL;
    i64 count;
    const hfq_projection *inputs = input_projections(b, &count);
    block_part part = {call};
    arena memory = {0};
    do {
        part.normed = take(&memory, most * b->hidden * size);
        for (int i = 0; i < 2 && has_own_norms(b); i++) part.spare[i] = take(&memory, most * b->hidden * size);
        for (int i = 0; i < count; i++) part.projected[i] = take(&memory, most * inputs[i].layer.rows * size);
        part.layer_gates = take(&memory, most * b->layer_input.gate.layer.rows * size);
        part.mixed = is_whole ? take(&memory, mixed) : (uint8_t *)call->queries.data;
        part.gates = is_whole ? take(&memory, b->attention.is_gated ? mixed : 0) : (uint8_t *)call->gates.data;
    } while (next_pass(&memory));
    if (!memory.block) return HFQ_NO_MEMORY;
    hfq_status status = HFQ_DONE;
    for (part.first = 0; call->steps != STEP_FINISH && status == HFQ_DONE && part.first < total; part.first += most) {
        part.tokens = min(most, total - part.first);
        if (!begin_block(&part)) status = HFQ_NO_MEMORY;
    }
    if (is_whole && !has_delta(b) && status == HFQ_DONE && !attend_in_place(call, part.mixed)) status = HFQ_NO_MEMORY;
    for (part.first = 0; call->steps != STEP_PROJECT && status == HFQ_DONE && part.first < total; part.first += most) {
        part.tokens = min(most, total - part.first);
        status = finish_block(&part);
    }
    hfq_release(memory.block);
    return status;
}
