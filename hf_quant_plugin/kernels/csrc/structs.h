/* The enumerations and structs that Python fills in.
 *
 * Each is written once, as a macro that lists its members. This file declares them from those lists, and
 * python_structs.h reports the same lists to Python, which fills in fields by name. To add a field or a constant, add
 * it to its list. A field that Python does not give is zero. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef int64_t i64;
typedef const uint8_t *hfq_address;

#define DECLARE_CONSTANT(name) name,
/* A list of fields applies X to the struct S, and to each field's type and name. A further argument, such as [2],
 * makes the field an array. */
#define DECLARE_FIELD(owner, type, name, ...) type name __VA_ARGS__;

// clang-format off

/* The types of a tensor's elements. PACKED is int32 words that hold fields of a few bits. */
#define HFQ_TYPES(X) X(F32) X(BF16) X(F16) X(FP8) X(E8M0) X(INT8) X(FP4) X(PACKED)
enum { HFQ_TYPES(DECLARE_CONSTANT) TYPE_COUNT };

/* The formats that a layer quantizes its input to. INPUT_ROUNDABLE is unquantized like INPUT_NONE, but lets GEMM
 * round the input to int8 in blocks. */
#define HFQ_INPUT_FORMATS(X) \
    X(INPUT_NONE) X(INPUT_INT) X(INPUT_FP8) X(INPUT_NVFP4) X(INPUT_MXFP4) X(INPUT_MXFP8) X(INPUT_ROUNDABLE)
enum { HFQ_INPUT_FORMATS(DECLARE_CONSTANT) INPUT_FORMAT_COUNT };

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

#define HFQ_CONSTANTS(X) HFQ_TYPES(X) HFQ_INPUT_FORMATS(X) HFQ_ACTIVATIONS(X) HFQ_ROUTINGS(X) HFQ_STEPS(X)

/* A tensor's bytes, at any alignment. An absent tensor is all zeros. Python passes every tensor as a plain tuple of
 * these three, so this is the one list that cannot grow. */
#define HFQ_BUFFER(X, S)    \
    X(S, hfq_address, data) \
    X(S, i64, size)         \
    X(S, i64, type)
typedef struct { HFQ_BUFFER(DECLARE_FIELD, hfq_buffer) } hfq_buffer;

/* One Linear in its stored layout. A dense layer has no `scale`. */
#define HFQ_LAYER(X, S)                                                                                \
    X(S, i64, rows)                                                                                    \
    X(S, i64, columns)                                                                                 \
    X(S, i64, bits)                      /* the width of a PACKED field */                             \
    X(S, i64, height)                    /* the rows that share a scale */                             \
    X(S, i64, group)                     /* the columns that share a scale */                          \
    X(S, i64, input_format)                                                                            \
    X(S, i64, input_bits)                                                                              \
    X(S, i64, input_symmetric)                                                                         \
    X(S, i64, input_group)               /* the columns that share an input scale, or 0 for a token */ \
    X(S, hfq_buffer, weight)                                                                           \
    X(S, hfq_buffer, scale)                                                                            \
    X(S, hfq_buffer, zero_point)                                                                       \
    X(S, hfq_buffer, g_idx)                                                                            \
    X(S, hfq_buffer, global_scale)                                                                     \
    X(S, hfq_buffer, channel_scale)                                                                    \
    X(S, hfq_buffer, input_scale)                                                                      \
    X(S, hfq_buffer, input_zero_point)                                                                 \
    X(S, hfq_buffer, input_global_scale)
typedef struct {
    HFQ_LAYER(DECLARE_FIELD, hfq_layer)

    /* hfq_check_layer derives the remaining fields. */
    i64 groups, row_bytes;
    i64 weight_fields, zero_point_fields; /* the whole fields in a word, or 0 where fields straddle words */
} hfq_layer;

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
#define HFQ_STRUCTS(X)                                                                    \
    X(hfq_buffer, HFQ_BUFFER) X(hfq_layer, HFQ_LAYER) X(hfq_gain, HFQ_GAIN)               \
    X(hfq_states, HFQ_STATES) X(hfq_projection, HFQ_PROJECTION) X(hfq_mlp, HFQ_MLP)       \
    X(hfq_block, HFQ_BLOCK) X(hfq_block_call, HFQ_BLOCK_CALL)

// clang-format on
