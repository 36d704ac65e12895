/* All kernels, compiled once for each instruction set. Its file defines the functions of vector.h and:
 *   ISA         its name
 *   REGISTERS   how many vector registers it has
 *   FAST_DOT16  whether add_dot16 is faster than two float multiply-adds */

// clang-format off
#include "numbers.h"
#include "activations.h"
#include "weights.h"
#include "stream.h"
#include "scattered.h"
#include "stream_call.h"
#include "panel.h"
#include "panel_call.h"
// clang-format on

/* The most tokens for which streaming the weights beats unpacking them into panels. */
static i64 stream_tokens(const hfq_layer *l) {
    stream_kind kind = choose_stream(l);
    if (kind == STREAM_EXPANDED) return 4;
    return LANES == 16 ? 8 : 6;
}

static bool linear(const hfq_call *call) {
    return call->tokens <= stream_tokens(call->layer) ? stream_linear(call) : panel_linear(call);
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
    hfq_run(&(hfq_work){run_read, &job, size / (2 * STREAMS * 64), 256, size, &no_scratch, 0, threads});
    return job.sum;
}

#define DEFINE_ISA(name) const hfq_isa hfq_##name = {#name, linear, read_lines};
#define EXPAND_AND_DEFINE_ISA(name) DEFINE_ISA(name)
EXPAND_AND_DEFINE_ISA(ISA)

#if defined(__clang__) && defined(TARGET)
#pragma clang attribute pop
#endif
