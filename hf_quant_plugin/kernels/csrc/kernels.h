/* All kernels, compiled once for each instruction set. Its file defines the functions of vector.h and:
 *   ISA         its name
 *   REGISTERS   how many vector registers it has
 *   FAST_DOT16  whether add_dot16 is faster than two float multiply-adds */

// clang-format off
#include "shuffles.h"
#include "bytes.h"
#include "numbers.h"
#include "activations.h"
#include "weights.h"
#include "fields.h"
#include "gemv.h"
#include "gemv_work.h"
#include "gemv_call.h"
#include "gemv_g_idx.h"
#include "gemm.h"
#include "gemm_call.h"
#include "norm.h"
#include "rotary.h"
#include "attention.h"
#include "column_loop.h"
// clang-format on

/* GEMV has no cost up front, and GEMM costs less for each token. The limits were measured with AVX2. */
static bool linear(const hfq_call *call) {
    const hfq_layer *l = call->layer;
    if (is_packed(l, 4) && l->g_idx.data) return call->tokens <= 24 ? gemv_g_idx_linear(call) : gemm_linear(call);
    gemv_kind kind = choose_gemv(l);
    i64 limit = kind == GEMV_EXPANDED ? 2 : kind >= GEMV_F32 || is_exact(kind) || has_fp4(kind) ? 20 : 13;
    return call->tokens <= limit ? gemv_linear(call) : gemm_linear(call);
}

/* The benchmark's bandwidth limit: the access pattern of gemv.h with twice the bands, and no work. */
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
    uint8_t no_scratch;
    /* An odd number of lines keeps the bands out of each other's cache sets. */
    i64 lines = max(0, (size / (2 * BANDS * 64) - 17) | 17);
    hfq_run(&(hfq_work){run_read, &job, lines, 256, size, &no_scratch, 0, threads});
    return job.sum;
}

#define DEFINE_ISA(name) \
    const hfq_isa hfq_##name = {#name, linear, normalize, rotate, attend, quantize_columns, read_lines};
#define EXPAND_AND_DEFINE_ISA(name) DEFINE_ISA(name)
EXPAND_AND_DEFINE_ISA(ISA)

#if defined(__clang__) && defined(TARGET)
#pragma clang attribute pop
#endif
