/* The Linears of a decoder, with their biases and their LoRA adapters. */
#pragma once

#include "arena.h"
#include "linear.h"
#include "numbers.h"
#include "shuffles.h"
#include "vector.h"

/* The tokens in one item of a thin product. */
#define THIN_TOKENS 32

/* Returns the call of a projection's layer. The functions below find the projection again by that layer's address. */
INLINE hfq_call call_of(const hfq_projection *p, i64 type, i64 tokens, const uint8_t *x, uint8_t *out, i64 threads) {
    return (hfq_call){&p->layer, {x, tokens * p->layer.columns * type_size(type), type}, p->bias, out, tokens, threads};
}

_Static_assert(offsetof(hfq_projection, layer) == 0, "a projection is found by its layer");
INLINE const hfq_adapter *adapter_of(const hfq_call *call, int index) {
    return ((const hfq_projection *)call->layer)->adapters + index;
}

/* One half of an adapter: out[tokens, rows] += scale * x[tokens, columns] @ matrix.T. The matrix has too few rows or
 * too few columns for GEMV and GEMM. An item is `item_rows` rows for THIN_TOKENS tokens. */
typedef struct {
    hfq_buffer matrix, x, out;
    i64 rows, columns, tokens;
    float scale;
    i64 item_rows, first_item, items;
} thin_product;

/* Returns the products of LANES rows with `x`, which is padded with zeros. The last row stands for any after it. */
INLINE vf multiply_thin_rows(const thin_product *p, i64 type, i64 first, const float *x) {
    const i64 columns = p->columns, size = type_size(type);
    const uint8_t *rows[LANES];
    vf sums[LANES];
    UNROLL for (int i = 0; i < LANES; i++)
        rows[i] = p->matrix.data + min(first + i, p->rows - 1) * columns * size, sums[i] = splat(0);
    i64 k = 0;
    for (; k + LANES <= columns; k += LANES) {
        prefetch_stream(rows[0], k * LANES * size);
        UNROLL for (int line = 64; line < LANES * LANES * size; line += 64)
            prefetch_stream(rows[0], k * LANES * size + line);
        UNROLL for (int i = 0; i < LANES; i++) sums[i] += load_floats(rows[i] + k * size, type) * (vf)load(x + k);
    }
    if (k < columns) UNROLL for (int i = 0; i < LANES; i++) {
        vi tail = (vi)floats_at(&p->matrix, (rows[i] - p->matrix.data) / size + k) & (IOTA < (int32_t)(columns - k));
        sums[i] += (vf)tail * (vf)load(x + k);
    }
    return sum_each(sums, false);
}

static void multiply_thin_item(const thin_product *p, i64 item, float *x) {
    const i64 row_items = ceil_div(p->rows, p->item_rows), size = type_size(p->out.type);
    const i64 first_row = item % row_items * p->item_rows, last_row = min(first_row + p->item_rows, p->rows);
    const i64 first_token = item / row_items * THIN_TOKENS;
    for (i64 token = first_token; token < min(first_token + THIN_TOKENS, p->tokens); token++) {
        read_floats(p->x.data + token * p->columns * type_size(p->x.type), p->x.type, p->columns, x);
        /* Other threads write what follows these rows, so it is not even read. */
        const hfq_buffer out = {p->out.data + token * p->rows * size, last_row * size, p->out.type};
        for (i64 row = first_row; row < last_row; row += LANES) {
            vf sums = p->matrix.type == F32 ? multiply_thin_rows(p, F32, row, x)
                                            : multiply_thin_rows(p, p->matrix.type == BF16 ? BF16 : F16, row, x);
            store_floats((uint8_t *)out.data + row * size, out.type, last_row - row,
                         floats_at(&out, row) + sums * p->scale);
        }
    }
}

static void run_thin_products(hfq_work *work, void *scratch) {
    const thin_product *p = work->job;
    for (i64 item, end; hfq_claim(work, &item, &end);)
        for (; item < end; item++) {
            while (item >= p->first_item + p->items) p++;
            multiply_thin_item(p, item - p->first_item, scratch);
        }
}

/* Runs several thin products as one piece of work. */
static bool thin_products(thin_product *products, i64 count, i64 threads) {
    i64 items = 0, width = 0;
    for (thin_product *p = products; p < products + count; items += p++->items) {
        p->item_rows = round_up(ceil_div(4096, p->columns), LANES);
        p->first_item = items;
        p->items = ceil_div(p->rows, p->item_rows) * ceil_div(p->tokens, THIN_TOKENS);
        width = max(width, p->columns);
    }
    hfq_work work = {run_thin_products, products, items, 1, items, .threads = threads};
    return run_with_scratch(&work, round_up(width, LANES) * 4);
}

/* Adds to each call's output what its adapter of this index computes. The values between its halves are float32. */
static bool add_adapters(const hfq_call *calls, i64 count, int index) {
    arena memory = {0};
    thin_product *downs, *ups;
    i64 adapted = 0;
    do {
        downs = take(&memory, count * sizeof *downs), ups = take(&memory, count * sizeof *ups);
        for (const hfq_call *c = calls; c < calls + count; c++) {
            const hfq_adapter *a = adapter_of(c, index);
            const i64 rows = c->layer->rows, bytes = c->tokens * a->rank * 4;
            const hfq_buffer between = {take(&memory, bytes), bytes, F32}, out = {c->out, 0, c->x.type};
            if (!memory.block || !a->rank) continue;
            memset((void *)between.data, 0, bytes);
            downs[adapted] = (thin_product){a->down, c->x, between, a->rank, c->layer->columns, c->tokens, 1};
            ups[adapted++] = (thin_product){a->up, between, out, rows, a->rank, c->tokens, a->scale};
        }
    } while (next_pass(&memory));
    if (!memory.block) return false;
    const bool done = thin_products(downs, adapted, calls->threads) && thin_products(ups, adapted, calls->threads);
    hfq_release(memory.block);
    return done;
}

/* Runs several independent calls that call_of has made, with their adapters. */
static bool project(const hfq_call *calls, i64 count) {
    if (!linears(calls, count)) return false;
    for (int index = 0; index < MAX_ADAPTERS; index++) {
        bool any = false;
        for (i64 i = 0; i < count; i++) any |= adapter_of(calls + i, index)->rank != 0;
        if (any && !add_adapters(calls, count, index)) return false;
    }
    return true;
}

/* Runs one projection: out[tokens, rows] from x[tokens, columns]. */
static bool project_one(const hfq_projection *p, i64 type, i64 tokens, const uint8_t *x, uint8_t *out, i64 threads) {
    const hfq_call call = call_of(p, type, tokens, x, out, threads);
    return project(&call, 1);
}
