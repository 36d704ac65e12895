/* A whole decoder block, as a sequence of the other kernels. Between them, values have the input's type. */
#pragma once

#include "arena.h"
#include "gemm_call.h"
#include "linear.h"
#include "mlp.h"
#include "norm.h"
#include "numbers.h"
#include "prompt_attention.h"
#include "rotary.h"
#include "vector.h"

/* A range of a call's tokens, counted through the whole batch, with its scratch memory. */
typedef struct {
    const hfq_block_call *call;
    i64 first, tokens;
    uint8_t *normed;    /* [tokens][hidden] */
    uint8_t *projected; /* the queries, keys and values before the rotation */
    uint8_t *queries;   /* of the whole call */
} block_part;

/* The three projections of the attention, as indexes of hfq_block's `qkv` and `head_norms`. */
enum { QUERIES, KEYS, VALUES };

static bool apply_norm(const block_part *part, const hfq_gain *gain, const uint8_t *x) {
    const hfq_block_call *call = part->call;
    const i64 columns = call->block->hidden;
    const hfq_buffer input = {x, part->tokens * columns * type_size(call->x.type), call->x.type};
    return normalize(&(hfq_norm){input, *gain, part->normed, call->threads, part->tokens, columns});
}

/* Returns where a token's queries, keys or values begin in `projected`, in elements. */
static i64 projected_at(const block_part *part, int which, i64 token) {
    const hfq_block *b = part->call->block;
    i64 before = 0;
    if (which == KEYS) before = b->heads * b->head_dim;
    if (which == VALUES) before = (b->heads + b->kv_heads) * b->head_dim;
    if (!is_present(&b->qkv[KEYS])) return token * b->qkv[QUERIES].layer.rows + before;
    return part->tokens * before + token * b->qkv[which].layer.rows;
}

/* Normalizes and rotates each head, and writes it among the queries or into the cache. */
static void run_heads(hfq_work *work, void *scratch) {
    const block_part *part = work->job;
    const hfq_block_call *call = part->call;
    const hfq_block *b = call->block;
    const i64 type = call->x.type, size = type_size(type), head_dim = b->head_dim, stride = head_dim + LANES;
    const i64 rotated = call->rotated, positions = call->cosines.size / (rotated * size);
    float *cosines = memset(scratch, 0, 3 * stride * 4), *sines = cosines + stride, *x = sines + stride;
    for (i64 i, end; hfq_claim(work, &i, &end);)
        for (; i < end; i++) {
            const i64 token = part->first + i, row = token / call->tokens;
            const i64 position = call->length - call->tokens + token % call->tokens;
            convert_floats(&call->cosines, token % positions * rotated, rotated, cosines);
            convert_floats(&call->sines, token % positions * rotated, rotated, sines);
            for (int which = 0; which < 3; which++) {
                const hfq_states *cache = which == KEYS ? &call->keys : &call->values;
                const uint8_t *from = part->projected + projected_at(part, which, i) * size;
                const i64 heads = which == QUERIES ? b->heads : b->kv_heads;
                for (i64 head = 0; head < heads; head++, from += head_dim * size) {
                    const i64 cached = row * cache->strides[0] + head * cache->strides[1] + position * head_dim;
                    uint8_t *to = which == QUERIES ? part->queries + (token * b->heads + head) * head_dim * size
                                                   : (uint8_t *)cache->buffer.data + cached * size;
                    read_floats(from, type, head_dim, x);
                    if (which != VALUES && b->head_norms[which].weight.data)
                        normalize_floats(&b->head_norms[which], head_dim, x);
                    if (which != VALUES) rotate_head(rotated, cosines, sines, x);
                    write_floats(to, type, head_dim, x);
                }
            }
        }
}

/* Runs the first half of the block up to the attention: the norm, the projections and the rotation. */
static bool project(const block_part *part) {
    const hfq_block_call *call = part->call;
    const hfq_block *b = call->block;
    const i64 type = call->x.type, size = type_size(type), count = is_present(&b->qkv[KEYS]) ? 3 : 1;
    hfq_call calls[3];
    for (int i = 0; i < count; i++) {
        uint8_t *out = part->projected + projected_at(part, i, 0) * size;
        calls[i] = call_of(&b->qkv[i], type, part->tokens, part->normed, out, call->threads);
    }
    hfq_work heads = {run_heads, part, part->tokens, 4, part->tokens, .threads = call->threads};
    return apply_norm(part, &b->before[0], call->x.data + part->first * b->hidden * size) && linears(calls, count) &&
           run_with_scratch(&heads, 3 * (b->head_dim + LANES) * 4);
}

/* The residual connection: out = residual + branch * factor, on flat arrays. */
typedef struct {
    hfq_buffer residual, branch;
    uint8_t *out;
    float factor;
} residual_job;

static void run_residual(hfq_work *work, void *scratch) {
    const residual_job job = *(const residual_job *)work->job;
    const i64 type = job.branch.type;
    for (i64 k, end; hfq_claim(work, &k, &end);)
        for (; k < end; k += LANES) {
            vf sum = floats_at(&job.residual, k) + floats_at(&job.branch, k) * job.factor;
            store_floats(job.out + k * type_size(type), type, end - k, sum);
        }
}

/* Adds the result of the attention (half 0) or of the MLP (half 1), which lies in `normed`, to `residual`. */
static bool add_branch(const block_part *part, int half, const uint8_t *residual, uint8_t *out) {
    const hfq_block *b = part->call->block;
    const i64 type = part->call->x.type, count = part->tokens * b->hidden, bytes = count * type_size(type);
    if (b->after[half].weight.data && !apply_norm(part, &b->after[half], part->normed)) return false;
    const residual_job job = {{residual, bytes, type}, {part->normed, bytes, type}, out, b->residual_factor};
    run_without_scratch(run_residual, &job, count, 32768, part->call->threads);
    return true;
}

/* Runs what follows the attention: its output projection, the MLP or the experts, and both residuals. */
static hfq_status finish_block(const block_part *part) {
    const hfq_block_call *call = part->call;
    const hfq_block *b = call->block;
    const i64 type = call->x.type, size = type_size(type), start = part->first * b->hidden * size;
    const uint8_t *attended = part->queries + part->first * b->heads * b->head_dim * size;
    const hfq_call output = call_of(&b->output, type, part->tokens, attended, part->normed, call->threads);
    const mlp_call mlp = {&b->mlp, part->normed, part->normed, part->tokens};
    uint8_t *out = (uint8_t *)call->out.data + start;
    if (!linear(&output) || !add_branch(part, 0, call->x.data + start, out) || !apply_norm(part, &b->before[1], out))
        return HFQ_NO_MEMORY;
    if (b->expert_count) {
        hfq_status status = mix_experts(call, part->tokens, part->normed);
        if (status != HFQ_DONE) return status;
    } else if (!run_mlps(&mlp, 1, b->activation, type, call->threads)) {
        return HFQ_NO_MEMORY;
    }
    return add_branch(part, 1, out, out) ? HFQ_DONE : HFQ_NO_MEMORY;
}

/* Runs the attention for one new token in each row. The result replaces the queries. */
static bool attend_in_place(const hfq_block_call *call, uint8_t *queries) {
    const hfq_block *b = call->block;
    const hfq_buffer input = {queries, call->batch * b->heads * b->head_dim * type_size(call->x.type), call->x.type};
    return attend(&(hfq_attention){input, call->keys, call->values, call->mask, call->batch, b->heads, b->kv_heads,
                                   call->length, b->head_dim, queries, call->threads, b->scale});
}

/* Runs the steps that the call asks for, on at most BLOCK_TOKENS tokens at a time. */
static hfq_status run_block(const hfq_block_call *call) {
    const hfq_block *b = call->block;
    const i64 total = call->batch * call->tokens, size = type_size(call->x.type);
    const i64 most = ceil_div(total, ceil_div(total, BLOCK_TOKENS));
    block_part part = {call};
    arena memory = {0};
    do {
        part.normed = take(&memory, most * b->hidden * size);
        part.projected = take(&memory, most * (b->heads + 2 * b->kv_heads) * b->head_dim * size);
        part.queries = call->steps == STEP_ALL ? take(&memory, total * b->heads * b->head_dim * size)
                                               : (uint8_t *)call->queries.data;
    } while (next_pass(&memory));
    if (!memory.block) return HFQ_NO_MEMORY;
    hfq_status status = HFQ_DONE;
    for (part.first = 0; call->steps != STEP_FINISH && status == HFQ_DONE && part.first < total; part.first += most) {
        part.tokens = min(most, total - part.first);
        if (!project(&part)) status = HFQ_NO_MEMORY;
    }
    if (call->steps == STEP_ALL && status == HFQ_DONE && !attend_in_place(call, part.queries)) status = HFQ_NO_MEMORY;
    for (part.first = 0; call->steps != STEP_PROJECT && status == HFQ_DONE && part.first < total; part.first += most) {
        part.tokens = min(most, total - part.first);
        status = finish_block(&part);
    }
    hfq_release(memory.block);
    return status;
}
