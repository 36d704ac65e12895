/* A mixture of experts: routing the tokens, running each expert on its own, and mixing the results. */
#pragma once

#include "arena.h"
#include "mlp.h"
#include "numbers.h"
#include "projections.h"
#include "vector.h"

/* The indexes of hfq_mixture's `norms`. */
enum { ROUTER_INPUT, EXPERTS_INPUT, EXPERTS_OUTPUT, SHARED_OUTPUT };

INLINE bool has_own_norms(const hfq_block *b) { return b->mixture.expert_count && b->mixture.norms[0].weight.data; }
/* Whether mix_experts also runs the MLP that all tokens share. */
INLINE bool mixes_shared_mlp(const hfq_block *b) { return is_present(&b->mlp.down) && !has_own_norms(b); }

/* One of the experts that a token has chosen. The pairs of token and expert are sorted by expert, and `row` is where
 * this pair's input and output lie. */
typedef struct {
    i64 expert, row;
    float weight;
} choice;

/* Picks a token's experts by their `scores`, which it overwrites. */
static void route(const hfq_mixture *m, float *scores, choice *chosen) {
    float top = 0, total = 0;
    for (i64 c = 0; c < m->top_k; c++) {
        i64 best = 0;
        for (i64 e = 1; e < m->expert_count; e++) best = scores[e] > scores[best] ? e : best;
        const float score = scores[best];
        if (c == 0 || m->routing == ROUTE_SPARSE) top = score, total = 0;
        chosen[c] = (choice){best, .weight = expf(score - top)};
        total += chosen[c].weight;
        scores[best] = -INFINITY;
        if (m->routing != ROUTE_SPARSE) continue;
        for (i64 e = 0; e < m->expert_count; e++)
            if (!((top - scores[e]) / fmaxf(fabsf(scores[e]), top) > 2 * m->jitter)) total += expf(scores[e] - top);
        chosen[c].weight /= total;
    }
    for (i64 e = 0; m->routing == ROUTE_ALL && e < m->expert_count; e++) total += expf(scores[e] - top);
    for (i64 c = 0; m->routing != ROUTE_SPARSE && c < m->top_k; c++) chosen[c].weight /= total;
    for (i64 c = 0; m->expert_scales.data && c < m->top_k; c++)
        chosen[c].weight *= floats_at(&m->expert_scales, chosen[c].expert)[0];
}

/* One call of a mixture of experts. */
typedef struct {
    const hfq_block *block;
    i64 type;
    uint8_t *x;           /* [tokens][hidden]: the input, and then the result */
    uint8_t *rows;        /* [tokens * top_k + tokens][hidden]: each expert's tokens, and then the shared MLP's */
    uint8_t *logits;      /* [tokens][expert_count] */
    uint8_t *shared_gate; /* [tokens] */
    choice *choices;      /* [tokens][top_k] */
    mlp_call *calls;
    _Atomic bool failed;
} mixture;

static void run_routing(hfq_work *work, void *scratch) {
    const mixture *m = work->job;
    const i64 count = m->block->mixture.expert_count;
    for (i64 token, end; hfq_claim(work, &token, &end);)
        for (; token < end; token++) {
            read_floats(m->logits + token * count * type_size(m->type), m->type, count, scratch);
            route(&m->block->mixture, scratch, m->choices + token * m->block->mixture.top_k);
        }
}

static void run_whole_experts(hfq_work *work, void *scratch) {
    mixture *m = (mixture *)work->job;
    for (i64 i, end; hfq_claim(work, &i, &end);)
        if (!run_mlps(m->calls + i, end - i, &m->block->activation, m->type, 1)) m->failed = true;
}

/* A thread's share of the tokens, each of which gets the weighted sum of its experts and the shared MLP. */
static void run_mixing(hfq_work *work, void *scratch) {
    const mixture *m = work->job;
    const hfq_block *b = m->block;
    const i64 tokens = work->count, hidden = b->hidden, size = type_size(m->type);
    const i64 pairs = tokens * b->mixture.top_k;
    const hfq_buffer rows = {m->rows, (pairs + tokens * mixes_shared_mlp(b)) * hidden * size, m->type};
    for (i64 token, end; hfq_claim(work, &token, &end);)
        for (; token < end; token++) {
            const choice *chosen = m->choices + token * b->mixture.top_k;
            const hfq_buffer gate = {m->shared_gate + token * size, size, m->type};
            const float share = is_present(&b->mixture.shared_gate) ? sigmoid(floats_at(&gate, 0))[0] : 1;
            for (i64 k = 0; k < hidden; k += LANES) {
                vf sum = mixes_shared_mlp(b) ? share * floats_at(&rows, (pairs + token) * hidden + k) : splat(0);
                for (i64 c = 0; c < b->mixture.top_k; c++)
                    sum += chosen[c].weight * floats_at(&rows, chosen[c].row * hidden + k);
                store_floats(m->x + (token * hidden + k) * size, m->type, hidden - k, sum);
            }
        }
}

/* Lays the tokens out by expert, and fills in the calls. Returns their number. `counts` is each expert's tokens. */
static i64 sort_tokens(const mixture *m, i64 tokens, const i64 *counts, i64 *next) {
    const hfq_block *b = m->block;
    const i64 bytes = b->hidden * type_size(m->type);
    i64 calls = 0;
    for (i64 e = 0, row = 0; e < b->mixture.expert_count; row += counts[e++]) {
        uint8_t *rows = m->rows + row * bytes;
        /* Calls on the very same input also share its preparation. */
        const uint8_t *x = tokens == 1 && counts[e] == 1 ? m->x : rows;
        if (counts[e]) m->calls[calls++] = (mlp_call){b->experts + e, x, rows, counts[e]};
        next[e] = row;
    }
    for (i64 pair = 0; pair < tokens * b->mixture.top_k; pair++) {
        m->choices[pair].row = next[m->choices[pair].expert]++;
        memcpy(m->rows + m->choices[pair].row * bytes, m->x + pair / b->mixture.top_k * bytes, bytes);
    }
    return calls;
}

/* Replaces x[tokens, hidden] by the output of the mixture. The router reads `routed`, which may be `x`. */
static hfq_status mix_experts(const hfq_block_call *call, i64 tokens, const uint8_t *routed, uint8_t *x) {
    const hfq_block *b = call->block;
    const i64 type = call->x.type, size = type_size(type), threads = call->threads;
    const i64 pairs = tokens * b->mixture.top_k;
    mixture m = {b, type, x};
    arena memory = {0};
    i64 *counts;
    do {
        m.rows = take(&memory, (pairs + tokens) * b->hidden * size);
        m.logits = take(&memory, tokens * b->mixture.expert_count * size);
        m.shared_gate = take(&memory, tokens * size);
        m.choices = take(&memory, pairs * sizeof *m.choices);
        m.calls = take(&memory, b->mixture.expert_count * sizeof *m.calls);
        counts = take(&memory, 2 * b->mixture.expert_count * sizeof *counts);
    } while (next_pass(&memory));
    if (!memory.block) return HFQ_NO_MEMORY;
    hfq_status status = HFQ_NO_MEMORY;
    const hfq_call gates[] = {call_of(&b->mixture.router, type, tokens, routed, m.logits, threads),
                              call_of(&b->mixture.shared_gate, type, tokens, x, m.shared_gate, threads)};
    hfq_work routing = {run_routing, &m, tokens, 16, tokens, .threads = threads};
    if (!project(gates, 1 + is_present(&b->mixture.shared_gate))) goto finish;
    if (!run_with_scratch(&routing, round_up(b->mixture.expert_count, LANES) * 4)) goto finish;
    memset(counts, 0, b->mixture.expert_count * sizeof *counts);
    for (i64 pair = 0; pair < pairs; pair++) counts[m.choices[pair].expert]++;
    if (call->confirm && !call->confirm(call->context, call->index, counts, b->mixture.expert_count)) {
        status = HFQ_REFUSED;
        goto finish;
    }
    const i64 active = sort_tokens(&m, tokens, counts, counts + b->mixture.expert_count);
    /* With enough experts to go round, a thread takes each from start to end, and waits for no other. */
    if (active >= 4 * threads) run_without_scratch(run_whole_experts, &m, active, 1, threads);
    else m.failed = !run_mlps(m.calls, active, &b->activation, type, threads);
    const mlp_call shared = {&b->mlp, x, m.rows + pairs * b->hidden * size, tokens};
    if (m.failed || (mixes_shared_mlp(b) && !run_mlps(&shared, 1, &b->activation, type, threads))) goto finish;
    run_without_scratch(run_mixing, &m, tokens, 4, threads);
    status = HFQ_DONE;
finish:
    hfq_release(memory.block);
    return status;
}
