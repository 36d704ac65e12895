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
enum { INPUT_NONE, INPUT_INT, INPUT_FP8, INPUT_NVFP4, INPUT_MXFP4, INPUT_MXFP8 };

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

/* out = x / sqrt(mean(x * x) + epsilon) * (weight + offset), for each token of x[tokens, columns]. */
typedef struct {
    hfq_buffer x, weight;
    uint8_t *out;
    i64 threads;
    float epsilon, offset;
    i64 tokens, columns; /* derived by hfq_check_norm */
} hfq_norm;

/* out[batch, heads, width] = softmax(queries @ keys.T * scale) @ values, with one query for each head.
 * Keys and values are [batch, cache_heads, length, width], with these strides in front of a contiguous matrix. */
typedef struct {
    hfq_buffer queries, keys, values;
    hfq_buffer mask; /* [batch, length] bytes: whether a key may be seen */
    i64 batch, heads, cache_heads, length, width, key_strides[2], value_strides[2];
    uint8_t *out;
    i64 threads;
    float scale;
} hfq_attention;

/* out = x * cosines + [-second half of x, first half of x] * sines, for queries and keys of [tokens, heads, width].
 * Cosines and sines are [positions, width], and repeat along the tokens. */
typedef struct {
    hfq_buffer states[2], cosines, sines;
    uint8_t *out[2];
    i64 tokens, width, threads;
} hfq_rotary;

/* The tensors of column_loop.quantize_columns: float32 [columns, rows], but feedback [columns, columns]. */
typedef struct {
    hfq_buffer wanted, reference, feedback, scale, zero_point, codes, errors;
    i64 columns, rows, threads;
    float bottom, top, first_power, magic;
} hfq_column_loop;

/* The first five return false when out of memory. */
typedef struct {
    const char *name;
    bool (*linear)(const hfq_call *);
    bool (*normalize)(const hfq_norm *);
    bool (*rotate)(const hfq_rotary *);
    bool (*attend)(const hfq_attention *);
    bool (*quantize_columns)(const hfq_column_loop *);
    uint32_t (*read)(const uint8_t *data, i64 size, i64 threads);
} hfq_isa;

/* checks.c: these return NULL, or what is wrong. The kernels rely on these checks alone. */
const char *hfq_check_layer(hfq_layer *layer);
const char *hfq_check_call(hfq_call *call);
const char *hfq_check_norm(hfq_norm *norm);
const char *hfq_check_rotary(hfq_rotary *rotary);
const char *hfq_check_attention(hfq_attention *attention);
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

static inline i64 min(i64 a, i64 b) { return a < b ? a : b; }
static inline i64 max(i64 a, i64 b) { return a > b ? a : b; }
static inline i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
static inline i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }
static inline i64 type_size(i64 type) { return type == F32 ? 4 : type == BF16 || type == F16 ? 2 : 1; }
