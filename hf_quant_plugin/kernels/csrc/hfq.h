/* What the binding, the checks and the instruction sets share. Nothing here knows Python or torch. */
#pragma once

#include <math.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the stored layouts are read as little-endian"
#endif

_Static_assert(sizeof(void *) == 8, "addresses arrive as 64-bit integers");

typedef int64_t i64;

/* layout.py repeats these enumerations, and the order of the fields of hfq_layer. */
enum { F32, BF16, F16, FP8, E8M0, INT8, FP4, PACKED };
/* INPUT_ROUNDABLE is unquantized too, but lets GEMM round it to int8 in blocks. */
enum { INPUT_NONE, INPUT_INT, INPUT_FP8, INPUT_NVFP4, INPUT_MXFP4, INPUT_MXFP8, INPUT_ROUNDABLE };

/* A tensor's bytes, at any alignment. An absent tensor is all zeros. */
typedef struct {
    const uint8_t *data;
    i64 size, type;
} hfq_buffer;

/* One Linear in its stored layout. A dense one has no `scale`. */
typedef struct {
    i64 rows, columns;
    i64 bits;          /* of a PACKED field */
    i64 height, group; /* the tile that shares a scale */
    i64 input_format, input_bits, input_symmetric;
    i64 input_group; /* 0 is the whole token */
    hfq_buffer weight, scale, zero_point, g_idx, global_scale;
    hfq_buffer channel_scale, input_scale, input_zero_point, input_global_scale;

    /* Derived by hfq_check_layer. */
    i64 groups, row_bytes;
    i64 weight_fields, zero_point_fields; /* whole fields in a word, or 0 where fields straddle words */
} hfq_layer;

/* out[tokens, rows] = x[tokens, columns] @ weight.T + bias; `out` has the type of `x`. */
typedef struct {
    const hfq_layer *layer;
    hfq_buffer x, bias;
    uint8_t *out;
    i64 tokens, threads;
} hfq_call;

/* A norm: x / sqrt(mean(x * x) + epsilon) * (weight + offset) + bias. A LayerNorm centers x first. */
typedef struct {
    hfq_buffer weight, bias;
    double epsilon, offset;
    i64 centers;
} hfq_gain;

/* That norm of each token of x[tokens, columns]. `out` may be `x`. */
typedef struct {
    hfq_buffer x;
    hfq_gain gain;
    uint8_t *out;
    i64 threads;
    i64 tokens, columns; /* derived by hfq_check_norm */
} hfq_norm;

/* Keys or values: [batch, cache_heads, length, width], with two strides in front of a contiguous matrix. */
typedef struct {
    hfq_buffer buffer;
    i64 strides[2];
} hfq_states;

/* out[batch, heads, width] = softmax(queries @ keys.T * scale) @ values, with one query for each head.
 * `out` may be `queries`. */
typedef struct {
    hfq_buffer queries;
    hfq_states keys, values;
    hfq_buffer mask; /* [batch, length] bytes: whether a key may be seen */
    i64 batch, heads, cache_heads, length, width;
    uint8_t *out;
    i64 threads;
    float scale;
    i64 is_prompt; /* Then queries and results are [batch, length, heads, width], and each sees the keys up to its own. */
} hfq_attention;

/* block.py repeats these enumerations, and the order of the fields from here to hfq_block_call. */
enum { SILU, GELU_TANH };
/* The experts' weights are a softmax over all of them, or over those chosen, or PhiMoE's sparse mixer. */
enum { ROUTE_ALL, ROUTE_CHOSEN, ROUTE_SPARSE };
/* Up to the attention, from there on, or everything for one new token in each row. */
enum { STEP_PROJECT, STEP_FINISH, STEP_ALL };

/* An absent part of a block is all zeros. */
typedef struct {
    hfq_layer layer;
    hfq_buffer bias;
} hfq_projection;

/* down(activate(gate(x)) * up(x)). Without `up`, that is the second half of the rows of `gate`. */
typedef struct {
    hfq_projection gate, up, down;
} hfq_mlp;

/* A decoder block. Each half adds after(branch(before(x))) * residual_factor to x. */
typedef struct {
    i64 hidden, heads, cache_heads, width, activation, expert_count, top_k, routing;
    double scale, residual_factor, jitter;
    hfq_gain before[2], after[2];
    hfq_gain head_norms[2]; /* of the queries and keys */
    hfq_projection qkv[3];  /* or the first alone, with the rows of all three */
    hfq_projection output, router, shared_gate;
    hfq_mlp mlp; /* beside experts, the one that all tokens share */
    hfq_mlp experts[];
} hfq_block;

/* x and out are [batch, tokens, hidden]. The new keys and values are written to the last `tokens` of `length`. */
typedef struct {
    i64 steps, batch, tokens, length, rotated, threads;
    hfq_buffer x, out;
    hfq_buffer cosines, sines; /* [batch or 1, tokens, rotated] */
    hfq_buffer queries;        /* [batch, tokens, heads, width]: STEP_PROJECT's result, or the attention's */
    hfq_buffer mask;
    hfq_states keys, values;

    const hfq_block *block;
    /* If set, it is given each expert's number of tokens before their weights are read, and may end the call. */
    bool (*confirm)(void *context, const i64 *counts, i64 experts);
    void *context;
} hfq_block_call;

typedef enum { HFQ_DONE, HFQ_REFUSED, HFQ_NO_MEMORY } hfq_status;

/* The tensors of column_loop.quantize_columns: float32 [columns, rows], but feedback [columns, columns]. */
typedef struct {
    hfq_buffer wanted, reference, feedback, scale, zero_point, codes, errors;
    i64 columns, rows, threads;
    float bottom, top, first_power, magic;
} hfq_column_loop;

/* The first four return false when out of memory. */
typedef struct {
    const char *name;
    bool (*linear)(const hfq_call *);
    bool (*normalize)(const hfq_norm *);
    bool (*attend)(const hfq_attention *);
    bool (*quantize_columns)(const hfq_column_loop *);
    hfq_status (*run_block)(const hfq_block_call *);
    uint32_t (*read)(const uint8_t *data, i64 size, i64 threads);
} hfq_isa;

/* checks.c: these return NULL, or what is wrong. The kernels rely on these checks alone. */
const char *hfq_check_layer(hfq_layer *layer);
const char *hfq_check_call(hfq_call *call);
const char *hfq_check_norm(hfq_norm *norm);
const char *hfq_check_attention(hfq_attention *attention);
const char *hfq_check_block(hfq_block *block, i64 size);
const char *hfq_check_block_call(hfq_block_call *call);
const char *hfq_check_column_loop(hfq_column_loop *loop);

/* cpu.c: the index-th instruction set that this CPU runs, fastest first, or NULL. */
const hfq_isa *hfq_supported_isa(int index);
bool hfq_cpu_multiplies_bfloat16(void);

/* threads.c: a range of items that threads share out as they go. */
typedef struct hfq_work {
    void (*run)(struct hfq_work *, void *scratch);
    const void *job;
    i64 count, unit, most; /* a claim is a multiple of `unit`, and at most `most` */
    uint8_t *scratch;      /* `scratch_size` bytes for each thread */
    i64 scratch_size, threads;
    _Atomic i64 next, joined;
} hfq_work;

typedef void (*hfq_gomp_parallel)(void (*)(void *), void *, unsigned, unsigned);
void hfq_use_openmp(hfq_gomp_parallel entry);
void hfq_run(hfq_work *work);
bool hfq_claim(hfq_work *work, i64 *begin, i64 *end);

/* scratch.c: like malloc and free. */
void *hfq_borrow(i64 size);
void hfq_release(void *memory);

static inline bool is_present(const hfq_projection *p) { return p->layer.rows; }
static inline i64 min(i64 a, i64 b) { return a < b ? a : b; }
static inline i64 max(i64 a, i64 b) { return a > b ? a : b; }
static inline i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
static inline i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }
static inline i64 type_size(i64 type) { return type == F32 ? 4 : type == BF16 || type == F16 ? 2 : 1; }
