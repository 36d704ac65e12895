/* What surrounds a block's attention: the norms and the rotation of its heads before it, and its gate after it. */
#pragma once

#include "arena.h"
#include "mlp.h"
#include "norm.h"
#include "numbers.h"
#include "rotary.h"
#include "vector.h"

/* The indexes of hfq_self_attention's `qkv` and `head_norms`. */
enum { QUERIES, KEYS, VALUES };

/* The projections of a range of a call's tokens, which are counted through the whole batch. */
typedef struct {
    const hfq_block_call *call;
    i64 first;
    uint8_t *const *projected; /* [tokens][rows] for each of the attention's projections */
    uint8_t *queries, *gates;  /* of the whole call */
} heads_job;

/* Returns a token's queries, keys or values as they were projected. */
static const uint8_t *projected_heads(const heads_job *job, int which, i64 token) {
    const hfq_self_attention *a = &job->call->block->attention;
    const i64 source = min(which, qkv_count(a) - 1);
    i64 at = token * a->qkv[source].layer.rows;
    if (a->form == QKV_JOINED && which != QUERIES) at += (a->heads + (which == VALUES) * a->kv_heads) * a->head_dim;
    return job->projected[source] + at * type_size(job->call->x.type);
}

/* Normalizes and rotates each head, and writes it among the queries or into the cache. */
static void run_heads(hfq_work *work, void *scratch) {
    const heads_job *job = work->job;
    const hfq_block_call *call = job->call;
    const hfq_self_attention *a = &call->block->attention;
    const i64 type = call->x.type, size = type_size(type), head_dim = a->head_dim, stride = head_dim + LANES;
    const i64 rotated = call->rotated, positions = call->cosines.size / (rotated * size), bytes = head_dim * size;
    float *cosines = memset(scratch, 0, 3 * stride * 4), *sines = cosines + stride, *x = sines + stride;
    for (i64 i, end; hfq_claim(work, &i, &end);)
        for (; i < end; i++) {
            const i64 token = job->first + i, row = token / call->tokens;
            const i64 position = call->length - call->tokens + token % call->tokens;
            convert_floats(&call->cosines, token % positions * rotated, rotated, cosines);
            convert_floats(&call->sines, token % positions * rotated, rotated, sines);
            for (int which = QUERIES; which <= (a->form == QKV_QUERIES_ONLY ? QUERIES : VALUES); which++) {
                const hfq_states *cache = which == KEYS ? &call->keys : &call->values;
                const uint8_t *from = projected_heads(job, which, i);
                for (i64 head = 0; head < (which == QUERIES ? a->heads : a->kv_heads); head++, from += bytes) {
                    const i64 own = (token * a->heads + head) * bytes;
                    uint8_t *to = job->queries + own;
                    if (which != QUERIES)
                        to = (uint8_t *)cache->buffer.data +
                             (row * cache->strides[0] + head * cache->strides[1]) * size + position * bytes;
                    read_floats(from, type, head_dim, x);
                    if (a->head_norms[which].weight.data) normalize_floats(&a->head_norms[which], head_dim, x);
                    if (which != VALUES) rotate_head(rotated, cosines, sines, x);
                    write_floats(to, type, head_dim, x);
                    if (which == QUERIES && a->is_gated) memcpy(job->gates + own, from += bytes, bytes);
                }
            }
        }
}

static bool place_heads(const heads_job *job, i64 tokens) {
    hfq_work work = {run_heads, job, tokens, 4, tokens, .threads = job->call->threads};
    return run_with_scratch(&work, 3 * (job->call->block->attention.head_dim + LANES) * 4);
}

/* The gating of the attention's results, which lie where the queries did: queries *= sigmoid(gates). */
static void run_attention_gate(hfq_work *work, void *scratch) {
    const heads_job job = *(const heads_job *)work->job;
    const i64 type = job.call->x.type, size = type_size(type);
    for (i64 k, end; hfq_claim(work, &k, &end);)
        for (; k < end; k += LANES) {
            const vf gate = sigmoid(load_floats(job.gates + k * size, type));
            store_floats(job.queries + k * size, type, LANES, load_floats(job.queries + k * size, type) * gate);
        }
}
