/* All kernels, compiled once for each instruction set. An isa_*.c file includes this last, after it has defined the
 * functions that vector.h lists and these macros:
 *   ISA           the instruction set's name
 *   VECTOR_BYTES  the size of a vector
 *   REGISTERS     the number of vector registers
 *   FAST_DOT16    whether add_dot16 is faster than two float multiply-adds
 * Every other header includes the headers that it uses, so their order does not matter. */
#pragma once

#include "arena.h"
#include "block.h"
#include "column_loop.h"
#include "embedding.h"
#include "gemv.h"
#include "linear.h"
#include "norm.h"
#include "projections.h"
#include "prompt_attention.h"
#include "vector.h"

/* The job that measures memory bandwidth for the benchmarks. It has the access pattern of gemv.h with twice the
 * bands, and does no arithmetic. */
typedef struct {
    const uint8_t *data;
    _Atomic uint32_t sum;
} read_job;

static void run_read(hfq_work *work, void *scratch) {
    read_job *job = (read_job *)work->job;
    vu sum = {0};
    for (i64 line, end; hfq_claim(work, &line, &end);)
        for (; line < end; line++)
            UNROLL for (int band = 0; band < 2 * BANDS; band++) {
                const uint8_t *from = job->data + (band * work->count + line) * 64;
                prefetch_stream(from, 0);
                UNROLL for (int at = 0; at < 64; at += VECTOR_BYTES) sum += (vu)load(from + at);
            }
    for (int i = 0; i < LANES; i++) job->sum += sum[i];
}

static uint32_t read_lines(const uint8_t *data, i64 size, i64 threads) {
    read_job job = {data};
    /* An odd number of lines keeps the bands out of each other's cache sets. */
    i64 lines = max(0, (size / (2 * BANDS * 64) - 17) | 17);
    run_without_scratch(run_read, &job, lines, 256, threads);
    return job.sum;
}

#define DEFINE_ISA(name)                                                              \
    const hfq_isa hfq_##name = {#name, linear, normalize, attend, quantize_columns, \
                                embed, project_one, run_block, read_lines};
#define EXPAND_AND_DEFINE_ISA(name) DEFINE_ISA(name)
EXPAND_AND_DEFINE_ISA(ISA)

#if defined(__clang__) && defined(TARGET)
#pragma clang attribute pop
#endif
