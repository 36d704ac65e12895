/* The gated delta rule of Qwen3.5 (Gated DeltaNet, arXiv 2412.06464), with its convolution and its gated norm.
 *
 * Each channel of the queries, keys and values is convolved over its last CONV_TAPS tokens, and goes through SiLU.
 * Queries and keys get unit length. Each value head then updates its state S[key_dim, value_dim], token by token:
 *
 *     S *= exp(-exp(log_rate) * softplus(a + step_bias))
 *     S += outer(key, (value - key @ S) * sigmoid(b))
 *     result = norm(query @ S / sqrt(key_dim)) * silu(z) */
#pragma once

#include "arena.h"
#include "mlp.h"
#include "norm.h"
#include "numbers.h"
#include "shuffles.h"
#include "vector.h"

/* The tokens for which a strip of a state stays in the first-level cache. */
#define DELTA_TOKENS 32
/* The vectors across a strip. */
#define STRIP_VECTORS 4

/* The indexes of hfq_delta's `inputs`. */
enum { DELTA_QKV, DELTA_Z, DELTA_B, DELTA_A };

/* Consecutive tokens of one row of the batch, with that row's states. */
typedef struct {
    const hfq_delta *delta;
    i64 type, tokens;
    uint8_t *inputs[4]; /* [tokens][rows of each projection] */
    uint8_t *conv_state, *state;
    uint8_t *out; /* [tokens][value_heads][value_dim] */
} delta_job;

/* Loads [LANES][CONV_TAPS] floats as one vector for each tap. */
INLINE void load_taps(const uint8_t *from, i64 type, vf *taps) {
    UNROLL for (int i = 0; i < CONV_TAPS; i++) taps[i] = load_floats(from + i * LANES * type_size(type), type);
    deinterleave(taps, CONV_TAPS);
}

/* Undoes load_taps. That dealt the elements out twice, and dealing them log2(4 * LANES) times restores their order. */
INLINE void store_taps(uint8_t *to, i64 type, vf *taps) {
    UNROLL for (int stage = 0; stage < __builtin_ctz(LANES); stage++) {
        const vf a = taps[0], b = taps[1], c = taps[2], d = taps[3];
        taps[0] = ALTERNATE(OF_LANES, a, b, 0), taps[1] = ALTERNATE(OF_LANES, c, d, 0);
        taps[2] = ALTERNATE(OF_LANES, a, b, 1), taps[3] = ALTERNATE(OF_LANES, c, d, 1);
    }
    UNROLL for (int i = 0; i < CONV_TAPS; i++) store_floats(to + i * LANES * type_size(type), type, LANES, taps[i]);
}

/* Convolves a thread's channels in place, and leaves their last inputs in the state. */
static void run_convolution(hfq_work *work, void *scratch) {
    const delta_job job = *(const delta_job *)work->job;
    const hfq_buffer weights = job.delta->taps;
    const i64 size = type_size(job.type), channels = work->count;
    for (i64 c, end; hfq_claim(work, &c, &end);)
        for (; c < end; c += LANES) {
            uint8_t *state = job.conv_state + c * CONV_TAPS * size, *x = job.inputs[DELTA_QKV] + c * size;
            vf taps[CONV_TAPS], seen[CONV_TAPS];
            const uint8_t *own = weights.data + c * CONV_TAPS * type_size(weights.type);
            prefetch_stream(own, 0), prefetch_stream(state, 0);
            load_taps(own, weights.type, taps);
            load_taps(state, job.type, seen);
            for (i64 t = 0; t < job.tokens; t++, x += channels * size) {
                vf sum = {0};
                UNROLL for (int i = 0; i < CONV_TAPS; i++) {
                    seen[i] = i + 1 < CONV_TAPS ? seen[i + 1] : load_floats(x, job.type);
                    sum += seen[i] * taps[i];
                }
                store_floats(x, job.type, LANES, sum * sigmoid(sum));
            }
            store_taps(state, job.type, seen);
        }
}

/* One head's inputs for up to DELTA_TOKENS tokens, in float32. */
typedef struct {
    i64 tokens, key_dim, value_dim;
    float *queries, *keys; /* [tokens][key_dim] */
    float *values;         /* [tokens][value_dim], which the results replace */
    float decays[DELTA_TOKENS], betas[DELTA_TOKENS], overlaps[DELTA_TOKENS];
} delta_tile;

/* Runs the rule on `V` vectors of the state's columns, from `column` on. The rows of `state` are `stride` bytes apart.
 * The query meets the old state, and `overlaps`, which is query @ key, adds what the update would have given. */
INLINE void update_strip(const delta_tile *tile, int V, i64 column, uint8_t *state, i64 stride) {
    const i64 key_dim = tile->key_dim;
    for (i64 t = 0; t < tile->tokens; t++) {
        const float *query = tile->queries + t * key_dim, *key = tile->keys + t * key_dim, decay = tile->decays[t];
        float *value = tile->values + t * tile->value_dim + column;
        vf recalled[STRIP_VECTORS], read[STRIP_VECTORS], change[STRIP_VECTORS];
        UNROLL for (int v = 0; v < V; v++) recalled[v] = read[v] = splat(0);
        for (i64 k = 0; k < key_dim; k++)
            UNROLL for (int v = 0; v < V; v++) {
                const vf old = (vf)load_once(state + k * stride + v * VECTOR_BYTES);
                recalled[v] += old * key[k], read[v] += old * query[k];
            }
        UNROLL for (int v = 0; v < V; v++) {
            change[v] = ((vf)load(value + v * LANES) - recalled[v] * decay) * tile->betas[t];
            store(value + v * LANES, (vi)(read[v] * decay + change[v] * tile->overlaps[t]));
        }
        for (i64 k = 0; k < key_dim; k++) {
            const vf factor = splat(key[k]);
            UNROLL for (int v = 0; v < V; v++) {
                uint8_t *at = state + k * stride + v * VECTOR_BYTES;
                store(at, (vi)((vf)load(at) * decay + change[v] * factor));
            }
        }
    }
}

/* Runs the rule on a head's whole state. For several tokens, each strip is first copied to `spare`, since its rows
 * would compete for a few sets of the cache. */
static void update_state(const delta_tile *tile, uint8_t *state, uint8_t *spare) {
    const i64 stride = tile->value_dim * 4, wide = STRIP_VECTORS * VECTOR_BYTES;
    const bool copies = tile->tokens > 2;
    i64 at = 0;
    for (; at + wide <= stride; at += wide) {
        for (i64 k = 0; copies && k < tile->key_dim; k++) memcpy(spare + k * wide, state + k * stride + at, wide);
        update_strip(tile, STRIP_VECTORS, at / 4, copies ? spare : state + at, copies ? wide : stride);
        for (i64 k = 0; copies && k < tile->key_dim; k++) memcpy(state + k * stride + at, spare + k * wide, wide);
    }
    for (; at < stride; at += VECTOR_BYTES) update_strip(tile, 1, at / 4, state + at, stride);
}

static float dot_floats(const float *a, const float *b, i64 count) {
    vf sums = {0};
    for (i64 k = 0; k < count; k += LANES) sums += (vf)load(a + k) * (vf)load(b + k);
    return sum_lanes(sums);
}

/* Reads a query or a key, and gives it this length. */
static void read_direction(const uint8_t *from, i64 type, i64 count, float length, float *out) {
    read_floats(from, type, count, out);
    const float factor = length / sqrtf(dot_floats(out, out, count) + 1e-6f);
    for (i64 k = 0; k < count; k += LANES) store(out + k, (vi)((vf)load(out + k) * factor));
}

static float float_at(const uint8_t *data, i64 type, i64 index) {
    return floats_at(&(hfq_buffer){data + index * type_size(type), type_size(type), type}, 0)[0];
}

/* Fills in a tile with one head's inputs from token `first` on. */
static void read_tile(const delta_job *job, i64 head, i64 first, delta_tile *tile) {
    const hfq_delta *d = job->delta;
    const i64 type = job->type, size = type_size(type), key_dim = d->key_dim, value_dim = d->value_dim;
    const i64 key_columns = d->key_heads * key_dim, shared = head / (d->value_heads / d->key_heads);
    const float rate = expf(float_at(d->log_rates.data, d->log_rates.type, head));
    const float bias = float_at(d->step_biases.data, d->step_biases.type, head);
    for (i64 t = 0; t < tile->tokens; t++) {
        const uint8_t *mixed = job->inputs[DELTA_QKV] + (first + t) * d->inputs[DELTA_QKV].layer.rows * size;
        float *query = tile->queries + t * key_dim, *key = tile->keys + t * key_dim;
        read_direction(mixed + shared * key_dim * size, type, key_dim, 1 / sqrtf(key_dim), query);
        read_direction(mixed + (key_columns + shared * key_dim) * size, type, key_dim, 1, key);
        read_floats(mixed + (2 * key_columns + head * value_dim) * size, type, value_dim, tile->values + t * value_dim);
        const i64 at = (first + t) * d->value_heads + head;
        const float step = float_at(job->inputs[DELTA_A], type, at) + bias;
        tile->decays[t] = exp_negative(splat(-rate * (step > 20 ? step : log1pf(expf(step)))))[0];
        tile->betas[t] = sigmoid(splat(float_at(job->inputs[DELTA_B], type, at)))[0];
        tile->overlaps[t] = dot_floats(query, key, key_dim);
    }
}

static void run_delta_heads(hfq_work *work, void *scratch) {
    const delta_job *job = work->job;
    const hfq_delta *d = job->delta;
    const i64 size = type_size(job->type), value_dim = d->value_dim, state_bytes = d->key_dim * value_dim * 4;
    delta_tile tile = {.key_dim = d->key_dim, .value_dim = value_dim, .queries = scratch};
    tile.keys = tile.queries + DELTA_TOKENS * d->key_dim;
    tile.values = tile.keys + DELTA_TOKENS * d->key_dim;
    for (i64 head, end; hfq_claim(work, &head, &end);)
        for (; head < end; head++) {
            uint8_t *state = job->state + head * state_bytes;
            /* The strips cross the state in an order that the hardware would not fetch ahead. */
            for (i64 at = 0; at < state_bytes; at += 64) prefetch_far(state, at);
            for (i64 first = 0; first < job->tokens; first += DELTA_TOKENS) {
                tile.tokens = min(DELTA_TOKENS, job->tokens - first);
                read_tile(job, head, first, &tile);
                update_state(&tile, state, (uint8_t *)(tile.values + DELTA_TOKENS * value_dim));
                for (i64 t = 0; t < tile.tokens; t++) {
                    float *result = tile.values + t * value_dim;
                    const i64 at = ((first + t) * d->value_heads + head) * value_dim * size;
                    normalize_floats(&d->norm, value_dim, result);
                    for (i64 k = 0; k < value_dim; k += LANES) {
                        const vf z = load_floats(job->inputs[DELTA_Z] + at + k * size, job->type);
                        store_floats(job->out + at + k * size, job->type, LANES, (vf)load(result + k) * z * sigmoid(z));
                    }
                }
            }
        }
}

/* Runs the convolution, the rule and the norm, and updates the row's states. */
static bool run_delta(const delta_job *job, i64 threads) {
    const hfq_delta *d = job->delta;
    run_without_scratch(run_convolution, job, d->inputs[DELTA_QKV].layer.rows, 256, threads);
    hfq_work heads = {run_delta_heads, job, d->value_heads, 1, d->value_heads, .threads = threads};
    const i64 floats = DELTA_TOKENS * (2 * d->key_dim + d->value_dim) + d->key_dim * STRIP_VECTORS * LANES;
    return run_with_scratch(&heads, floats * 4);
}
