/* The second half of a decoder block: gated MLPs, and the routing of a mixture of experts. */
#pragma once

#include "arena.h"
#include "attention.h"
#include "linear.h"
#include "numbers.h"
#include "vector.h"

INLINE vf sigmoid(vf x) {
    vf small = exp_negative((vf)((vu)x | 0x80000000));
    return (vf)choose(x < 0, (vi)small, (vi)splat(1)) / (1 + small);
}

INLINE vf activate(i64 activation, vf x) {
    return x * sigmoid(activation == SILU ? x : x * (1.59576912f + 0.0713548163f * x * x));
}

INLINE hfq_call call_of(const hfq_projection *p, i64 type, i64 tokens, const uint8_t *x, uint8_t *out, i64 threads) {
    return (hfq_call){&p->layer, {x, tokens * p->layer.columns * type_size(type), type}, p->bias, out, tokens, threads};
}

/* One call of an MLP: out[tokens, hidden] = mlp(x[tokens, hidden]). `out` may be `x`. */
typedef struct {
    const hfq_mlp *mlp;
    const uint8_t *x;
    uint8_t *out;
    i64 tokens;
} mlp_call;

/* The gating of an MLP: hidden[tokens, columns] = activate(gates) * ups. The rows of `gates` and of `ups` lie
 * `stride` apart. */
typedef struct {
    hfq_buffer gates, ups;
    uint8_t *hidden;
    i64 columns, stride, activation;
} gating_job;

static void run_gating(hfq_work *work, void *scratch) {
    const gating_job job = *(const gating_job *)work->job;
    const i64 type = job.gates.type, size = type_size(type);
    for (i64 token, end; hfq_claim(work, &token, &end);)
        for (; token < end; token++)
            for (i64 k = 0, at = token * job.stride; k < job.columns; k += LANES) {
                vf gated = activate(job.activation, floats_at(&job.gates, at + k)) * floats_at(&job.ups, at + k);
                store_floats(job.hidden + (token * job.columns + k) * size, type, job.columns - k, gated);
            }
}

/* Runs several MLPs, whose projections share the threads. */
static bool run_mlps(const mlp_call *calls, i64 count, i64 activation, i64 type, i64 threads) {
    const i64 size = type_size(type);
    arena memory = {0};
    hfq_call *firsts, *downs;
    gating_job *gatings;
    i64 first_count = 0;
    do {
        firsts = take(&memory, 2 * count * sizeof *firsts);
        downs = take(&memory, count * sizeof *downs);
        gatings = take(&memory, count * sizeof *gatings);
        for (i64 i = 0; i < count; i++) {
            const hfq_mlp *mlp = calls[i].mlp;
            const i64 tokens = calls[i].tokens, columns = mlp->down.layer.columns, bytes = tokens * columns * size;
            const bool joined = !is_present(&mlp->up);
            uint8_t *gates = take(&memory, 2 * bytes), *apart = take(&memory, joined ? bytes : 0);
            if (!memory.block) continue;
            uint8_t *ups = gates + (joined ? columns * size : bytes), *hidden = joined ? apart : gates;
            firsts[first_count++] = call_of(&mlp->gate, type, tokens, calls[i].x, gates, threads);
            if (!joined) firsts[first_count++] = call_of(&mlp->up, type, tokens, calls[i].x, ups, threads);
            gatings[i] = (gating_job){{gates, joined ? 2 * bytes : bytes, type}, {ups, gates + 2 * bytes - ups, type},
                                      hidden, columns, mlp->gate.layer.rows, activation};
            downs[i] = call_of(&mlp->down, type, tokens, hidden, calls[i].out, threads);
        }
    } while (next_pass(&memory));
    if (!memory.block) return false;
    bool done = linears(firsts, first_count);
    for (i64 i = 0; done && i < count; i++)
        run_without_scratch(run_gating, gatings + i, calls[i].tokens, ceil_div(8192, gatings[i].columns), threads);
    done = done && linears(downs, count);
    hfq_release(memory.block);
    return done;
}

/* One of the experts that a token has chosen. The pairs of token and expert are sorted by expert, and `row` is where
 * this pair's input and output lie. */
typedef struct {
    i64 expert, row;
    float weight;
} choice;

/* Picks a token's experts by their `scores`, which it overwrites. */
static void route(const hfq_block *b, float *scores, choice *chosen) {
    float top = 0, total = 0;
    for (i64 c = 0; c < b->top_k; c++) {
        i64 best = 0;
        for (i64 e = 1; e < b->expert_count; e++) best = scores[e] > scores[best] ? e : best;
        const float score = scores[best];
        if (c == 0 || b->routing == ROUTE_SPARSE) top = score, total = 0;
        chosen[c] = (choice){best, .weight = expf(score - top)};
        total += chosen[c].weight;
        scores[best] = -INFINITY;
        if (b->routing != ROUTE_SPARSE) continue;
        for (i64 e = 0; e < b->expert_count; e++)
            if (!((top - scores[e]) / fmaxf(fabsf(scores[e]), top) > 2 * b->jitter)) total += expf(scores[e] - top);
        chosen[c].weight /= total;
    }
    for (i64 e = 0; b->routing == ROUTE_ALL && e < b->expert_count; e++) total += expf(scores[e] - top);
    for (i64 c = 0; b->routing != ROUTE_SPARSE && c < b->top_k; c++) chosen[c].weight /= total;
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
    const i64 count = m->block->expert_count;
    for (i64 token, end; hfq_claim(work, &token, &end);)
        for (; token < end; token++) {
            read_floats(m->logits + token * count * type_size(m->type), m->type, count, scratch);
            route(m->block, scratch, m->choices + token * m->block->top_k);
        }
}

static void run_whole_experts(hfq_work *work, void *scratch) {
    mixture *m = (mixture *)work->job;
    for (i64 i, end; hfq_claim(work, &i, &end);)
        if (!run_mlps(m->calls + i, end - i, m->block->activation, m->type, 1)) m->failed = true;
}

/* A thread's share of the tokens, each of which gets the weighted sum of its experts and the shared MLP. */
static void run_mixing(hfq_work *work, void *scratch) {
    const mixture *m = work->job;
    const hfq_block *b = m->block;
    const i64 tokens = work->count, hidden = b->hidden, size = type_size(m->type), pairs = tokens * b->top_k;
    const hfq_buffer rows = {m->rows, (pairs + tokens * is_present(&b->mlp.down)) * hidden * size, m->type};
    for (i64 token, end; hfq_claim(work, &token, &end);)
        for (; token < end; token++) {
            const choice *chosen = m->choices + token * b->top_k;
            const hfq_buffer gate = {m->shared_gate + token * size, size, m->type};
            const float share = is_present(&b->shared_gate) ? sigmoid(floats_at(&gate, 0))[0] : 1;
            for (i64 k = 0; k < hidden; k += LANES) {
                vf sum = is_present(&b->mlp.down) ? share * floats_at(&rows, (pairs + token) * hidden + k) : splat(0);
                for (i64 c = 0; c < b->top_k; c++)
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
    for (i64 e = 0, row = 0; e < b->expert_count; row += counts[e++]) {
        uint8_t *rows = m->rows + row * bytes;
        /* Calls on the very same input also share its preparation. */
        const uint8_t *x = tokens == 1 && counts[e] == 1 ? m->x : rows;
        if (counts[e]) m->calls[calls++] = (mlp_call){b->experts + e, x, rows, counts[e]};
        next[e] = row;
    }
    for (i64 pair = 0; pair < tokens * b->top_k; pair++) {
        m->choices[pair].row = next[m->choices[pair].expert]++;
        memcpy(m->rows + m->choices[pair].row * bytes, m->x + pair / b->top_k * bytes, bytes);
    }
    return calls;
}

/* Replaces x[tokens, hidden] by the output of the mixture. */
static hfq_status mix_experts(const hfq_block_call *call, i64 tokens, uint8_t *x) {
    const hfq_block *b = call->block;
    const i64 type = call->x.type, size = type_size(type), threads = call->threads, pairs = tokens * b->top_k;
    mixture m = {b, type, x};
    arena memory = {0};
    i64 *counts;
    do {
        m.rows = take(&memory, (pairs + tokens) * b->hidden * size);
        m.logits = take(&memory, tokens * b->expert_count * size);
        m.shared_gate = take(&memory, tokens * size);
        m.choices = take(&memory, pairs * sizeof *m.choices);
        m.calls = take(&memory, b->expert_count * sizeof *m.calls);
        counts = take(&memory, 2 * b->expert_count * sizeof *counts);
    } while (next_pass(&memory));
    if (!memory.block) return HFQ_NO_MEMORY;
    hfq_status status = HFQ_NO_MEMORY;
    const hfq_call gates[] = {call_of(&b->router, type, tokens, x, m.logits, threads),
                              call_of(&b->shared_gate, type, tokens, x, m.shared_gate, threads)};
    hfq_work routing = {run_routing, &m, tokens, 16, tokens, .threads = threads};
    if (!linears(gates, 1 + is_present(&b->shared_gate))) goto finish;
    if (!run_with_scratch(&routing, round_up(b->expert_count, LANES) * 4)) goto finish;
    memset(counts, 0, b->expert_count * sizeof *counts);
    for (i64 pair = 0; pair < pairs; pair++) counts[m.choices[pair].expert]++;
    if (call->confirm && !call->confirm(call->context, counts, b->expert_count)) {
        status = HFQ_REFUSED;
        goto finish;
    }
    const i64 active = sort_tokens(&m, tokens, counts, counts + b->expert_count);
    /* With enough experts to go round, a thread takes each from start to end, and waits for no other. */
    if (active >= 4 * threads) run_without_scratch(run_whole_experts, &m, active, 1, threads);
    else m.failed = !run_mlps(m.calls, active, b->activation, type, threads);
    const mlp_call shared = {&b->mlp, x, m.rows + pairs * b->hidden * size, tokens};
    if (m.failed || (is_present(&b->mlp.down) && !run_mlps(&shared, 1, b->activation, type, threads))) goto finish;
    run_without_scratch(run_mixing, &m, tokens, 4, threads);
    status = HFQ_DONE;
finish:
    hfq_release(memory.block);
    return status;
}
