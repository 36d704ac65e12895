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
#include "stream.h"
#include "stream_work.h"
#include "stream_call.h"
#include "sorted.h"
#include "panel.h"
#include "panel_call.h"
#include "norm.h"
#include "rotary.h"
#include "attention.h"
#include "turns.h"
// clang-format on

/* Streaming has no cost up front, and panels cost less for each token. The limits were measured with AVX2. */
static bool linear(const hfq_call *call) {
    const hfq_layer *l = call->layer;
    if (is_packed(l, 4) && l->g_idx.data) return call->tokens <= 24 ? sorted_linear(call) : panel_linear(call);
    stream_kind kind = choose_stream(l);
    i64 limit = kind == STREAM_EXPANDED ? 2 : kind >= STREAM_F32 || is_exact(kind) || has_fp4(kind) ? 20 : 13;
    return call->tokens <= limit ? stream_linear(call) : panel_linear(call);
}

/* The benchmark's bandwidth limit: the access pattern of stream.h with twice the streams, and no work. */
typedef struct {
    const uint8_t *data;
    _Atomic uint32_t sum;
} read_job;

static void run_read(hfq_work *work, void *scratch) {
    read_job *job = (read_job *)work->job;
    vu sum = {0};
    for (i64 line, end; hfq_claim(work, &line, &end);)
        for (; line < end; line++)
            UNROLL for (int band = 0; band < 2 * STREAMS; band++) {
                const uint8_t *from = job->data + (band * work->count + line) * 64;
                prefetch(from, PREFETCH_BYTES);
                UNROLL for (int at = 0; at < 64; at += VECTOR_BYTES) sum += (vu)load(from + at);
            }
    for (int i = 0; i < LANES; i++) job->sum += sum[i];
}

static uint32_t read_lines(const uint8_t *data, i64 size, i64 threads) {
    read_job job = {data};
    uint8_t no_scratch;
    /* An odd number of lines keeps the bands out of each other's cache sets. */
    i64 lines = max(0, (size / (2 * STREAMS * 64) - 17) | 17);
    hfq_run(&(hfq_work){run_read, &job, lines, 256, size, &no_scratch, 0, threads});
    return job.sum;
}

#define DEFINE_ISA(name) const hfq_isa hfq_##name = {#name, linear, normalize, rotate, attend, quantize_columns, read_lines};
#define EXPAND_AND_DEFINE_ISA(name) DEFINE_ISA(name)
EXPAND_AND_DEFINE_ISA(ISA)

#if defined(__clang__) && defined(TARGET)
#pragma clang attribute pop
#endif
