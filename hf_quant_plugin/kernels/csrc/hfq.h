/* What the binding, the checks and the instruction sets share. Nothing here knows Python or torch. */
#pragma once

#include <math.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "block_structs.h"
#include "structs.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the stored layouts are read as little-endian"
#endif

_Static_assert(sizeof(void *) == 8, "addresses arrive as 64-bit integers");

/* One call of a Linear: out[tokens, rows] = x[tokens, columns] @ weight.T + bias. `out` has the type of `x`. */
typedef struct {
    const hfq_layer *layer;
    hfq_buffer x, bias;
    uint8_t *out;
    i64 tokens, threads;
} hfq_call;

/* One call of a norm, on each token of x[tokens, columns]. `out` may be `x`. */
typedef struct {
    hfq_buffer x;
    hfq_gain gain;
    uint8_t *out;
    i64 threads;
    i64 tokens, columns; /* derived by hfq_check_norm */
} hfq_norm;

/* One call of attention: out[batch, heads, head_dim] = softmax(queries @ keys.T * scale) @ values, with one query for
 * each head. `out` may be `queries`. */
typedef struct {
    hfq_buffer queries;
    hfq_states keys, values;
    hfq_buffer mask; /* [batch, length] bytes: whether a key may be seen */
    i64 batch, heads, kv_heads, length, head_dim;
    uint8_t *out;
    i64 threads;
    float scale;
    /* For a prompt, queries and results are [batch, length, heads, head_dim], and each sees the keys up to its own. */
    i64 is_prompt;
    i64 mask_gap;     /* the unused bytes between two rows of the mask */
    hfq_buffer sinks; /* [heads]: a further score in each softmax, which has no value */
} hfq_attention;

/* The outcome of a block's call. HFQ_REFUSED means that its `confirm` callback has ended it. */
typedef enum { HFQ_DONE, HFQ_REFUSED, HFQ_NO_MEMORY } hfq_status;

/* One call of the GPTQ column loop; see quantize_columns in column_loop.py. The tensors are float32 [columns, rows],
 * except for `feedback`, which is [columns, columns] or absent. With trials, it is a call of score_scales: `scale` and
 * `zero_point` are [trials, rows], `errors` gets the losses in that shape, and `costs` takes the place of `codes`. */
typedef struct {
    hfq_buffer wanted, reference, feedback, scale, zero_point, codes, errors, costs;
    i64 columns, rows, trials, threads;
    float bottom, top, first_power, magic;
    int8_t levels[16]; /* the rising codes of a table, or zeros */
} hfq_column_loop;

/* The kernels of one instruction set. Those that return a bool return false when there is no memory. */
typedef struct {
    const char *name;
    bool (*linear)(const hfq_call *);
    bool (*normalize)(const hfq_norm *);
    bool (*attend)(const hfq_attention *);
    bool (*quantize_columns)(const hfq_column_loop *);
    bool (*embed)(const hfq_layer *table, i64 row, float scale, i64 type, uint8_t *out);
    bool (*project_one)(const hfq_projection *, i64 type, i64 tokens, const uint8_t *x, uint8_t *out, i64 threads);
    hfq_status (*run_block)(const hfq_block_call *);
    uint32_t (*read)(const uint8_t *data, i64 size, i64 threads);
} hfq_isa;

/* checks.c and block_checks.c: each function returns NULL if its argument is valid, or else a message. The kernels
 * rely on these checks alone. */
const char *hfq_check_layer(hfq_layer *layer);
const char *hfq_check_call(hfq_call *call);
const char *hfq_check_norm(hfq_norm *norm);
const char *hfq_check_attention(hfq_attention *attention);
const char *hfq_check_block(hfq_block *block, i64 size);
const char *hfq_check_block_call(hfq_block_call *call);
const char *hfq_check_decoder(hfq_decoder *decoder);
const char *hfq_check_decoder_call(hfq_decoder_call *call);
const char *hfq_check_column_loop(hfq_column_loop *loop);

/* decoder.c: these check a call of a checked block or decoder, and run it unless that sets `problem`. */
hfq_status hfq_run_block(const hfq_isa *isa, hfq_block_call *call, const char **problem);
hfq_status hfq_run_decoder(const hfq_isa *isa, hfq_decoder_call *step, const char **problem);

/* cpu.c: returns the index-th instruction set that this CPU runs, fastest first, or NULL. */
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
/* Calls `lead` on this thread, while other threads stay awake to share in each hfq_run that it makes. */
void hfq_lead_team(void (*lead)(void *), void *argument, i64 threads);

/* scratch.c: these two work like malloc and free, but keep large blocks for later calls. */
void *hfq_borrow(i64 size);
void hfq_release(void *memory);

static inline i64 min(i64 a, i64 b) { return a < b ? a : b; }
static inline i64 max(i64 a, i64 b) { return a > b ? a : b; }
static inline i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
static inline i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }
static inline i64 type_size(i64 type) { return type == F32 ? 4 : type == BF16 || type == F16 ? 2 : 1; }
