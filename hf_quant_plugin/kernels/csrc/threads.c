/* Sharing out work among threads. It runs on torch's own OpenMP team, since a second pool would compete with that
 * one, whose idle threads spin. */
#include <pthread.h>

#include "hfq.h"

static _Atomic hfq_gomp_parallel gomp_parallel;

void hfq_use_openmp(hfq_gomp_parallel entry) { gomp_parallel = entry; }

/* Claims the next range of items for this thread, and returns false if none are left. Claims shrink toward the end:
 * long ones keep the prefetchers going, and short ones let threads finish together. */
bool hfq_claim(hfq_work *work, i64 *begin, i64 *end) {
    i64 next = atomic_load_explicit(&work->next, memory_order_relaxed);
    do {
        if (next >= work->count) return false;
        i64 share = round_up(ceil_div(work->count - next, 2 * work->threads - 1), work->unit);
        *end = min(next + min(share, work->most), work->count);
    } while (!atomic_compare_exchange_weak(&work->next, &next, *end));
    *begin = next;
    return true;
}

static void join(void *argument) {
    hfq_work *work = argument;
    i64 index = work->joined++;
    if (index < work->threads) work->run(work, work->scratch + index * work->scratch_size);
}

static void *join_thread(void *work) {
    join(work);
    return NULL;
}

void hfq_run(hfq_work *work) {
    hfq_gomp_parallel parallel = gomp_parallel;
    if (work->threads == 1 || work->count <= work->unit) {
        join(work);
    } else if (parallel) {
        /* Always the whole team: libgomp ends and restarts threads whenever its size changes. */
        parallel(join, work, (unsigned)work->threads, 0);
    } else {
        /* Without OpenMP, threads live for one call. One that cannot start leaves its share to the others. */
        pthread_t helpers[16];
        i64 started = 0, wanted = min(min(work->threads, ceil_div(work->count, work->unit)) - 1, 16);
        while (started < wanted && pthread_create(&helpers[started], NULL, join_thread, work) == 0) started++;
        join(work);
        while (started--) pthread_join(helpers[started], NULL);
    }
}
