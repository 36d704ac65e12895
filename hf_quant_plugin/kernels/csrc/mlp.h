/* Gated MLPs, and their activation functions. */
#pragma once

#include "arena.h"
#include "attention.h"
#include "numbers.h"
#include "projections.h"
#include "vector.h"

INLINE vf sigmoid(vf x) {
    vf small = exp_negative((vf)((vu)x | 0x80000000));
    return (vf)choose(x < 0, (vi)small, (vi)splat(1)) / (1 + small);
}

INLINE vf activate(const hfq_activation *how, vf gate, vf up) {
    if (how->kind == SILU) return gate * sigmoid(gate) * up;
    if (how->kind == GELU_TANH) return gate * sigmoid(gate * (1.59576912f + 0.0713548163f * gate * gate)) * up;
    const vf limit = splat(how->limit);
    gate = at_most(gate, limit);
    return gate * sigmoid(gate * (float)how->alpha) * (at_least(at_most(up, limit), -limit) + 1);
}

/* One call of an MLP: out[tokens, hidden] = mlp(x[tokens, hidden]). `out` may be `x`. */
typedef struct {
    const hfq_mlp *mlp;
    const uint8_t *x;
    uint8_t *out;
    i64 tokens;
} mlp_call;

/* The gating of an MLP: hidden[tokens, columns] = activate(gates, ups). The rows of `gates` and of `ups` lie
 * `stride` apart. */
typedef struct {
    hfq_buffer gates, ups;
    uint8_t *hidden;
    i64 columns, stride;
    hfq_activation activation;
} gating_job;

static void run_gating(hfq_work *work, void *scratch) {
    const gating_job job = *(const gating_job *)work->job;
    const i64 type = job.gates.type, size = type_size(type);
    for (i64 token, end; hfq_claim(work, &token, &end);)
        for (; token < end; token++)
            for (i64 k = 0, at = token * job.stride; k < job.columns; k += LANES) {
                vf gated = activate(&job.activation, floats_at(&job.gates, at + k), floats_at(&job.ups, at + k));
                store_floats(job.hidden + (token * job.columns + k) * size, type, job.columns - k, gated);
            }
}

static void gate(const gating_job *job, i64 tokens, i64 threads) {
    run_without_scratch(run_gating, job, tokens, ceil_div(8192, job->columns), threads);
}

/* Runs several MLPs, whose projections share the threads. */
static bool run_mlps(const mlp_call *calls, i64 count, const hfq_activation *activation, i64 type, i64 threads) {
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
                                      hidden, columns, mlp->gate.layer.rows, *activation};
            downs[i] = call_of(&mlp->down, type, tokens, hidden, calls[i].out, threads);
        }
    } while (next_pass(&memory));
    if (!memory.block) return false;
    bool done = project(firsts, first_count);
    for (i64 i = 0; done && i < count; i++) gate(gatings + i, calls[i].tokens, threads);
    done = done && project(downs, count);
    hfq_release(memory.block);
    return done;
}
