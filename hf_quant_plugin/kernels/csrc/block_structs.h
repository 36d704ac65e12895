/* The enumerations and structs of a decoder, which Python fills in. structs.h explains how they are written. */
#pragma once

#include "structs.h"

/* The most adapters that can be active on one Linear. */
#define MAX_ADAPTERS 2
/* The number of tokens that the convolution of a gated delta rule sees. */
#define CONV_TAPS 4

// clang-format off

/* The ways in which a gated MLP combines gate and up. The first two give function(gate) * up. CLAMPED_SWIGLU, of
 * gpt-oss, clamps both at `limit`, and gives gate * sigmoid(alpha * gate) * (up + 1). */
#define HFQ_ACTIVATIONS(X) X(SILU) X(GELU_TANH) X(CLAMPED_SWIGLU)
enum { HFQ_ACTIVATIONS(DECLARE_CONSTANT) ACTIVATION_COUNT };

/* The weights of the chosen experts: a softmax over all experts or over the chosen ones, or PhiMoE's sparse mixer. */
#define HFQ_ROUTINGS(X) X(ROUTE_ALL) X(ROUTE_CHOSEN) X(ROUTE_SPARSE)
enum { HFQ_ROUTINGS(DECLARE_CONSTANT) ROUTING_COUNT };

/* The projections that an attention has: one each for queries, keys and values; one for all three; one for queries
 * and one for both keys and values; or one for queries, with another block's keys and values. */
#define HFQ_QKV_FORMS(X) X(QKV_SEPARATE) X(QKV_JOINED) X(QKV_KEYS_AS_VALUES) X(QKV_QUERIES_ONLY)
enum { HFQ_QKV_FORMS(DECLARE_CONSTANT) QKV_FORM_COUNT };

/* The parts of a block that one call can run: what precedes the attention, what follows it, or the whole block. A
 * whole block takes one new token in each row if it has an attention, and any number if it has a delta rule. */
#define HFQ_STEPS(X) X(STEP_PROJECT) X(STEP_FINISH) X(STEP_ALL)
enum { HFQ_STEPS(DECLARE_CONSTANT) STEP_COUNT };

#define HFQ_BLOCK_CONSTANTS(X) \
    HFQ_ACTIVATIONS(X) HFQ_ROUTINGS(X) HFQ_QKV_FORMS(X) HFQ_STEPS(X) X(MAX_ADAPTERS) X(CONV_TAPS)

/* The parameters of a norm: x / sqrt(mean(x * x) + epsilon) * (weight + offset) + bias. */
#define HFQ_GAIN(X, S)                                                                 \
    X(S, hfq_buffer, weight)                                                           \
    X(S, hfq_buffer, bias)                                                             \
    X(S, double, epsilon)                                                              \
    X(S, double, offset)                                                               \
    X(S, i64, centers) /* whether the mean is subtracted first, as in a LayerNorm */   \
    X(S, i64, sums)    /* whether the sum of the squares stands in place of their mean */
typedef struct { HFQ_GAIN(DECLARE_FIELD, hfq_gain) } hfq_gain;

/* Keys or values of [batch, kv_heads, length, head_dim]. The first two axes have strides; the rest is contiguous. */
#define HFQ_STATES(X, S)     \
    X(S, hfq_buffer, buffer) \
    X(S, i64, strides, [2])
typedef struct { HFQ_STATES(DECLARE_FIELD, hfq_states) } hfq_states;

/* A LoRA adapter of a Linear, which adds scale * up @ down @ x to its output. */
#define HFQ_ADAPTER(X, S)                        \
    X(S, i64, rank)                              \
    X(S, double, scale)                          \
    X(S, hfq_buffer, down) /* [rank, columns] */ \
    X(S, hfq_buffer, up)   /* [rows, rank] */
typedef struct { HFQ_ADAPTER(DECLARE_FIELD, hfq_adapter) } hfq_adapter;

/* A Linear of a decoder, with its bias and its adapters. */
#define HFQ_PROJECTION(X, S) \
    X(S, hfq_layer, layer)   \
    X(S, hfq_buffer, bias)   \
    X(S, hfq_adapter, adapters, [MAX_ADAPTERS])
typedef struct { HFQ_PROJECTION(DECLARE_FIELD, hfq_projection) } hfq_projection;

/* One of HFQ_ACTIVATIONS, with the parameters of CLAMPED_SWIGLU. */
#define HFQ_ACTIVATION(X, S) \
    X(S, i64, kind)          \
    X(S, double, alpha)      \
    X(S, double, limit)
typedef struct { HFQ_ACTIVATION(DECLARE_FIELD, hfq_activation) } hfq_activation;

/* A gated MLP: down(activate(gate(x), up(x))). If `up` is absent, it is the second half of the rows of `gate`. */
#define HFQ_MLP(X, S)          \
    X(S, hfq_projection, gate) \
    X(S, hfq_projection, up)   \
    X(S, hfq_projection, down)
typedef struct { HFQ_MLP(DECLARE_FIELD, hfq_mlp) } hfq_mlp;

/* A block's attention, up to its output projection. */
#define HFQ_SELF_ATTENTION(X, S)                                                                                     \
    X(S, i64, heads)                                                                                                 \
    X(S, i64, kv_heads)                                                                                              \
    X(S, i64, head_dim)                                                                                              \
    X(S, i64, form)                 /* one of HFQ_QKV_FORMS */                                                       \
    X(S, i64, is_gated)             /* whether each query is followed by a gate, whose sigmoid scales its result */ \
    X(S, double, scale)                                                                                              \
    X(S, hfq_projection, qkv, [3])                                                                                   \
    X(S, hfq_gain, head_norms, [3]) /* the norms of the queries, the keys and the values */                          \
    X(S, hfq_buffer, sinks)         /* [heads]: a further score in each softmax, which has no value */
typedef struct { HFQ_SELF_ATTENTION(DECLARE_FIELD, hfq_self_attention) } hfq_self_attention;

/* A block's gated delta rule, up to its output projection. delta.h has the formulas. */
#define HFQ_DELTA(X, S)                                                                         \
    X(S, i64, key_heads)                                                                        \
    X(S, i64, value_heads)                                                                      \
    X(S, i64, key_dim)                                                                          \
    X(S, i64, value_dim)                                                                        \
    X(S, hfq_projection, inputs, [4]) /* queries, keys and values together; then z, b and a */ \
    X(S, hfq_buffer, taps)            /* [rows of inputs[0], CONV_TAPS] */                      \
    X(S, hfq_buffer, log_rates)       /* [value_heads] */                                       \
    X(S, hfq_buffer, step_biases)     /* [value_heads] */                                       \
    X(S, hfq_gain, norm)
typedef struct { HFQ_DELTA(DECLARE_FIELD, hfq_delta) } hfq_delta;

/* The routing of a mixture of experts. Gemma 4 has the four norms: the router and the experts then read the residual
 * stream through the first two, and the results of the experts and of the shared MLP go through the other two. */
#define HFQ_MIXTURE(X, S)                                                                  \
    X(S, i64, expert_count)                                                                \
    X(S, i64, top_k)                                                                       \
    X(S, i64, routing)                                                                     \
    X(S, double, jitter)                                                                   \
    X(S, hfq_projection, router)                                                           \
    X(S, hfq_projection, shared_gate)                                                      \
    X(S, hfq_buffer, expert_scales)   /* [expert_count]: factors of the experts' weights */ \
    X(S, hfq_gain, norms, [4])
typedef struct { HFQ_MIXTURE(DECLARE_FIELD, hfq_mixture) } hfq_mixture;

/* The third branch of a Gemma 4 block, which adds norm(output(activate(gate(x), the block's own input))) to x. */
#define HFQ_LAYER_INPUT(X, S)    \
    X(S, hfq_projection, gate)   \
    X(S, hfq_projection, output) \
    X(S, hfq_gain, norm)
typedef struct { HFQ_LAYER_INPUT(DECLARE_FIELD, hfq_layer_input) } hfq_layer_input;

/* A decoder block. Each half, attention or delta rule and then MLP, adds after(branch(before(x))) * residual_factor
 * to x. An absent part is all zeros. */
#define HFQ_BLOCK(X, S)                                                                      \
    X(S, i64, hidden)                                                                        \
    X(S, double, residual_factor)                                                            \
    X(S, hfq_activation, activation)                                                         \
    X(S, hfq_gain, before, [2])                                                              \
    X(S, hfq_gain, after, [2])                                                               \
    X(S, hfq_self_attention, attention)                                                      \
    X(S, hfq_delta, delta)                                                                   \
    X(S, hfq_projection, output)                                                             \
    X(S, hfq_mlp, mlp)             /* in a mixture of experts, the MLP that all tokens share */ \
    X(S, hfq_mixture, mixture)                                                               \
    X(S, hfq_layer_input, layer_input)                                                       \
    X(S, hfq_buffer, output_scale) /* one float, which multiplies the block's result */
typedef struct {
    HFQ_BLOCK(DECLARE_FIELD, hfq_block)
    hfq_mlp experts[];
} hfq_block;

/* One call of a decoder block. The new keys and values are written to the last `tokens` of the cache's `length`. The
 * mask has a byte for each key of an attention, or for each token of a delta rule, which says whether it counts. */
#define HFQ_BLOCK_CALL(X, S)                                                                                         \
    X(S, i64, steps)                                                                                                 \
    X(S, i64, batch)                                                                                                 \
    X(S, i64, tokens)                                                                                                \
    X(S, i64, length)                                                                                                \
    X(S, i64, rotated)            /* the columns of a head that the rotary embedding turns */                        \
    X(S, i64, mask_gap)           /* the unused bytes between two rows of the mask */                                \
    X(S, i64, threads)                                                                                               \
    X(S, hfq_buffer, x)           /* [batch, tokens, hidden] */                                                      \
    X(S, hfq_buffer, out)         /* [batch, tokens, hidden], which may be `x` */                                    \
    X(S, hfq_buffer, cosines)     /* [batch or 1, tokens, rotated] */                                                \
    X(S, hfq_buffer, sines)       /* [batch or 1, tokens, rotated] */                                                \
    X(S, hfq_buffer, queries)     /* [batch, tokens, heads, head_dim]: the result of STEP_PROJECT or of attention */ \
    X(S, hfq_buffer, gates)       /* the same shape, from STEP_PROJECT for STEP_FINISH */                            \
    X(S, hfq_buffer, layer_input) /* [batch, tokens, rows of its gate] */                                            \
    X(S, hfq_buffer, mask)                                                                                           \
    X(S, hfq_states, keys)                                                                                           \
    X(S, hfq_states, values)                                                                                         \
    X(S, hfq_buffer, conv_state)  /* [batch, channels, CONV_TAPS], updated in place */                               \
    X(S, hfq_buffer, delta_state) /* float32 [batch, value_heads, key_dim, value_dim], updated in place */
typedef struct {
    HFQ_BLOCK_CALL(DECLARE_FIELD, hfq_block_call)

    const hfq_block *block;
    /* An optional callback. It gets the call's `index` and each expert's number of tokens before the experts' weights
     * are read, and may end the call by returning false. */
    bool (*confirm)(void *context, i64 index, const i64 *counts, i64 experts);
    void *context;
    i64 index;
} hfq_block_call;

/* What one block reads and writes during the `steps` of a decoder. */
#define HFQ_BLOCK_MEMORY(X, S)                                                                     \
    X(S, i64, cached)         /* the tokens in `keys` before the first step */                     \
    X(S, i64, window)         /* the most keys that a query sees, or 0 for all */                  \
    X(S, i64, rotated)                                                                             \
    X(S, hfq_buffer, cosines) /* [steps, batch or 1, rotated] */                                   \
    X(S, hfq_buffer, sines)                                                                        \
    X(S, hfq_states, keys)                                                                         \
    X(S, hfq_states, values)                                                                       \
    X(S, hfq_buffer, conv_state)                                                                   \
    X(S, hfq_buffer, delta_state)
typedef struct {
    HFQ_BLOCK_MEMORY(DECLARE_FIELD, hfq_block_memory)

    const hfq_block *block;
} hfq_block_memory;

/* A whole decoder, planned for `steps` new tokens in each row. Its embedding, norm and head may be absent. */
#define HFQ_DECODER(X, S)                                                                                 \
    X(S, i64, batch)                                                                                      \
    X(S, i64, steps)                                                                                      \
    X(S, i64, hidden)                                                                                     \
    X(S, double, embedding_scale)                                                                         \
    X(S, hfq_layer, embedding)                                                                            \
    X(S, hfq_gain, norm)                                                                                  \
    X(S, hfq_projection, head)                                                                            \
    X(S, hfq_buffer, mask) /* [batch, tokens] bytes, whose last column belongs to the last step's token */
typedef struct {
    HFQ_DECODER(DECLARE_FIELD, hfq_decoder)

    i64 block_count;
    hfq_block_memory blocks[];
} hfq_decoder;

/* One step of a decoder. Its input is either `ids` or `x`. */
#define HFQ_DECODER_CALL(X, S)                                                       \
    X(S, i64, step)                                                                  \
    X(S, i64, threads)                                                               \
    X(S, hfq_buffer, ids)          /* int64 [batch] */                               \
    X(S, hfq_buffer, x)            /* [batch, hidden] */                             \
    X(S, hfq_buffer, out)          /* [batch, rows of the head, or else hidden] */
typedef struct {
    HFQ_DECODER_CALL(DECLARE_FIELD, hfq_decoder_call)

    const hfq_decoder *decoder;
    bool (*confirm)(void *context, i64 index, const i64 *counts, i64 experts);
    void *context;
} hfq_decoder_call;

/* Every struct above, with its list of fields. A struct comes after those that it contains. */
#define HFQ_BLOCK_STRUCTS(X)                                                                        \
    X(hfq_gain, HFQ_GAIN) X(hfq_states, HFQ_STATES) X(hfq_adapter, HFQ_ADAPTER)                     \
    X(hfq_projection, HFQ_PROJECTION) X(hfq_activation, HFQ_ACTIVATION) X(hfq_mlp, HFQ_MLP)         \
    X(hfq_self_attention, HFQ_SELF_ATTENTION) X(hfq_delta, HFQ_DELTA) X(hfq_mixture, HFQ_MIXTURE)   \
    X(hfq_layer_input, HFQ_LAYER_INPUT) X(hfq_block, HFQ_BLOCK) X(hfq_block_call, HFQ_BLOCK_CALL)   \
    X(hfq_block_memory, HFQ_BLOCK_MEMORY) X(hfq_decoder, HFQ_DECODER) X(hfq_decoder_call, HFQ_DECODER_CALL)

// clang-format on

static inline bool is_present(const hfq_projection *p) { return p->layer.rows; }
static inline bool has_delta(const hfq_block *b) { return b->delta.value_heads; }
/* Returns the number of an attention's projections, which are the first of its `qkv`. */
static inline i64 qkv_count(const hfq_self_attention *a) {
    return a->form == QKV_SEPARATE ? 3 : a->form == QKV_KEYS_AS_VALUES ? 2 : 1;
}
