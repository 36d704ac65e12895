/* The enumerations and structs of a decoder, which Python fills in. structs.h explains how they are written. */
#pragma once

#include "structs.h"

// clang-format off

/* The activation functions of a gated MLP. */
#define HFQ_ACTIVATIONS(X) X(SILU) X(GELU_TANH)
enum { HFQ_ACTIVATIONS(DECLARE_CONSTANT) ACTIVATION_COUNT };

/* The weights of the chosen experts: a softmax over all experts or over the chosen ones, or PhiMoE's sparse mixer. */
#define HFQ_ROUTINGS(X) X(ROUTE_ALL) X(ROUTE_CHOSEN) X(ROUTE_SPARSE)
enum { HFQ_ROUTINGS(DECLARE_CONSTANT) ROUTING_COUNT };

/* The parts of a block that one call can run: what precedes the attention, what follows it, or the whole block for
 * one new token in each row. */
#define HFQ_STEPS(X) X(STEP_PROJECT) X(STEP_FINISH) X(STEP_ALL)
enum { HFQ_STEPS(DECLARE_CONSTANT) STEP_COUNT };

#define HFQ_BLOCK_CONSTANTS(X) HFQ_ACTIVATIONS(X) HFQ_ROUTINGS(X) HFQ_STEPS(X)

/* The parameters of a norm: x / sqrt(mean(x * x) + epsilon) * (weight + offset) + bias. A LayerNorm centers x first. */
#define HFQ_GAIN(X, S)       \
    X(S, hfq_buffer, weight) \
    X(S, hfq_buffer, bias)   \
    X(S, double, epsilon)    \
    X(S, double, offset)     \
    X(S, i64, centers)
typedef struct { HFQ_GAIN(DECLARE_FIELD, hfq_gain) } hfq_gain;

/* Keys or values of [batch, kv_heads, length, head_dim]. The first two axes have strides; the rest is contiguous. */
#define HFQ_STATES(X, S)     \
    X(S, hfq_buffer, buffer) \
    X(S, i64, strides, [2])
typedef struct { HFQ_STATES(DECLARE_FIELD, hfq_states) } hfq_states;

/* A Linear of a decoder block, with its bias. */
#define HFQ_PROJECTION(X, S) \
    X(S, hfq_layer, layer)   \
    X(S, hfq_buffer, bias)
typedef struct { HFQ_PROJECTION(DECLARE_FIELD, hfq_projection) } hfq_projection;

/* A gated MLP: down(activate(gate(x)) * up(x)). If `up` is absent, it is the second half of the rows of `gate`. */
#define HFQ_MLP(X, S)          \
    X(S, hfq_projection, gate) \
    X(S, hfq_projection, up)   \
    X(S, hfq_projection, down)
typedef struct { HFQ_MLP(DECLARE_FIELD, hfq_mlp) } hfq_mlp;

/* A decoder block. Each half, attention and then MLP, adds after(branch(before(x))) * residual_factor to x.
 * An absent part is all zeros. */
#define HFQ_BLOCK(X, S)                                                                                 \
    X(S, i64, hidden)                                                                                   \
    X(S, i64, heads)                                                                                    \
    X(S, i64, kv_heads)                                                                                 \
    X(S, i64, head_dim)                                                                                 \
    X(S, i64, activation)                                                                               \
    X(S, i64, expert_count)                                                                             \
    X(S, i64, top_k)                                                                                    \
    X(S, i64, routing)                                                                                  \
    X(S, double, scale)                                                                                 \
    X(S, double, residual_factor)                                                                       \
    X(S, double, jitter)                                                                                \
    X(S, hfq_gain, before, [2])                                                                         \
    X(S, hfq_gain, after, [2])                                                                          \
    X(S, hfq_gain, head_norms, [2])   /* the norms of the queries and of the keys */                    \
    X(S, hfq_projection, qkv, [3])    /* a joined projection is the first, and the others are absent */ \
    X(S, hfq_projection, output)                                                                        \
    X(S, hfq_projection, router)                                                                        \
    X(S, hfq_projection, shared_gate)                                                                   \
    X(S, hfq_mlp, mlp)                /* in a mixture of experts, the MLP that all tokens share */
typedef struct {
    HFQ_BLOCK(DECLARE_FIELD, hfq_block)
    hfq_mlp experts[];
} hfq_block;

/* One call of a decoder block. The new keys and values are written to the last `tokens` of the cache's `length`. */
#define HFQ_BLOCK_CALL(X, S)                                                                                     \
    X(S, i64, steps)                                                                                             \
    X(S, i64, batch)                                                                                             \
    X(S, i64, tokens)                                                                                            \
    X(S, i64, length)                                                                                            \
    X(S, i64, rotated)        /* the columns of a head that the rotary embedding turns */                        \
    X(S, i64, threads)                                                                                           \
    X(S, hfq_buffer, x)       /* [batch, tokens, hidden] */                                                      \
    X(S, hfq_buffer, out)     /* [batch, tokens, hidden] */                                                      \
    X(S, hfq_buffer, cosines) /* [batch or 1, tokens, rotated] */                                                \
    X(S, hfq_buffer, sines)   /* [batch or 1, tokens, rotated] */                                                \
    X(S, hfq_buffer, queries) /* [batch, tokens, heads, head_dim]: the result of STEP_PROJECT or of attention */ \
    X(S, hfq_buffer, mask)    /* [batch, length] bytes: whether a key may be seen */                             \
    X(S, hfq_states, keys)                                                                                       \
    X(S, hfq_states, values)
typedef struct {
    HFQ_BLOCK_CALL(DECLARE_FIELD, hfq_block_call)

    const hfq_block *block;
    /* An optional callback. It gets each expert's number of tokens before the experts' weights are read, and may end
     * the call by returning false. */
    bool (*confirm)(void *context, const i64 *counts, i64 experts);
    void *context;
} hfq_block_call;

/* Every struct above, with its list of fields. A struct comes after those that it contains. */
#define HFQ_BLOCK_STRUCTS(X)                                                            \
    X(hfq_gain, HFQ_GAIN) X(hfq_states, HFQ_STATES) X(hfq_projection, HFQ_PROJECTION)   \
    X(hfq_mlp, HFQ_MLP) X(hfq_block, HFQ_BLOCK) X(hfq_block_call, HFQ_BLOCK_CALL)

// clang-format on
