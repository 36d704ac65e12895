/* GEMM for int4 with g_idx. Sorting the columns by group, in a copy that lasts for the call, makes it a plain layer. */
#pragma once

#include "activations.h"
#include "arena.h"
#include "gemm_call.h"
#include "gemv_g_idx.h"
#include "shuffles.h"
#include "vector.h"
#include "weights.h"

typedef struct {
    const hfq_call *call;
    const int32_t *order; /* [padded_columns]: the stored column at each sorted place */
    uint8_t *weight, *x;  /* the sorted copies. The weight's rows are padded, and come in whole blocks. */
} sorting_job;

/* Writes the order that sorts the columns by group. Returns false unless each group has its full number of columns.
 * `groups` and `counts` are scratch. */
static bool order_columns(const hfq_layer *l, int32_t *groups, int32_t *counts, int32_t *order) {
    column_groups(l, l->columns, groups);
    memset(counts, 0, l->groups * sizeof *counts);
    memset(order, 0, padded_columns(l) * sizeof *order);
    for (i64 k = 0; k < l->columns; k++) {
        const i64 place = groups[k] * l->group + counts[groups[k]]++;
        if (counts[groups[k]] > l->group || place >= l->columns) return false;
        order[place] = k;
    }
    return true;
}

static void run_weight_sorting(hfq_work *work, void *scratch) {
    const sorting_job *job = work->job;
    const hfq_layer *l = job->call->layer;
    const i64 row_bytes = padded_columns(l) / 2;
    const vu *words = scratch;
    for (i64 first, end; hfq_claim(work, &first, &end);) {
        transpose_block(l, first, scratch);
        for (int v = 0; v < SORTED_VECTORS; v++)
            for (i64 word = 0; 4 * word < row_bytes; word += LANES) {
                vf block[LANES];
                for (int i = 0; i < LANES; i++) {
                    vu sorted = {0};
                    UNROLL for (int nibble = 0; nibble < 8; nibble++) {
                        const uint32_t k = job->order[8 * (word + i) + nibble];
                        sorted |= ((words[k / 8 * SORTED_VECTORS + v] ^ 0x80000000) >> k % 8 * 4 & 15) << 4 * nibble;
                    }
                    block[i] = (vf)sorted;
                }
                transpose(block);
                for (int r = 0; r < LANES; r++)
                    store(job->weight + (first + v * LANES + r) * row_bytes + 4 * word, (vi)block[r]);
            }
    }
}

static void run_input_sorting(hfq_work *work, void *scratch) {
    const sorting_job job = *(const sorting_job *)work->job;
    const i64 columns = job.call->layer->columns, size = type_size(job.call->x.type);
    for (i64 token, end; hfq_claim(work, &token, &end);)
        for (; token < end; token++) {
            const uint8_t *from = job.call->x.data + token * columns * size;
            uint8_t *to = job.x + token * columns * size;
            for (i64 k = 0; k < columns; k++)
                if (size == 2) memcpy(to + 2 * k, from + 2 * job.order[k], 2);
                else memcpy(to + 4 * k, from + 4 * job.order[k], 4);
        }
}

static bool gemm_g_idx_linear(const hfq_call *call) {
    hfq_layer layer = *call->layer, *l = &layer;
    /* Scales and groups of the input would have to be sorted too. */
    if (l->channel_scale.data || l->input_group) return gemm_linears(call, 1);
    const i64 row_bytes = padded_columns(l) / 2, weight_bytes = round_up(l->rows, SORTED_ROWS) * row_bytes;
    sorting_job job = {call};
    arena memory = {0};
    int32_t *order;
    do {
        job.order = order = take(&memory, (2 * padded_columns(l) + l->groups) * 4);
        job.weight = take(&memory, weight_bytes);
        job.x = take(&memory, call->x.size);
    } while (next_pass(&memory));
    if (!memory.block) return false;
    hfq_call sorted = *call;
    bool done = true;
    if (order_columns(l, order + padded_columns(l), order + 2 * padded_columns(l), order)) {
        hfq_work work = {run_weight_sorting, &job, l->rows, SORTED_ROWS, SORTED_ROWS, .threads = call->threads};
        done = run_with_scratch(&work, SORTED_ROWS * row_bytes);
        run_without_scratch(run_input_sorting, &job, call->tokens, 8, call->threads);
        l->weight = (hfq_buffer){job.weight, weight_bytes, PACKED};
        l->row_bytes = row_bytes, l->g_idx = (hfq_buffer){0};
        sorted.layer = l, sorted.x.data = job.x;
    }
    done = done && gemm_linears(&sorted, 1);
    hfq_release(memory.block);
    return done;
}
