/* The scratch memory of one call, and running work that needs no other. */
#pragma once

#include "vector.h"

/* An arena hands out aligned parts of one allocation. The caller takes its parts in a loop that runs twice, first to
 * measure them and then to get their addresses:
 *
 *     arena memory = {0};
 *     do {
 *         part = take(&memory, size);
 *     } while (next_pass(&memory));
 *     if (!memory.block) return false;
 *     ...
 *     hfq_release(memory.block); */
typedef struct {
    void *block; /* NULL during the first pass, and if there is no memory */
    uintptr_t base;
    i64 size;
} arena;

/* Ends a pass over the arena. After the first pass, it allocates what was measured and returns true if that worked. */
INLINE bool next_pass(arena *a) {
    if (a->block) return false;
    a->block = hfq_borrow(a->size + 63);
    a->base = ((uintptr_t)a->block + 63) & ~(uintptr_t)63;
    a->size = 0;
    return a->block;
}

/* Returns the next `size` bytes of the arena. The address means nothing during the first pass. */
INLINE void *take(arena *a, i64 size) {
    void *part = (void *)(a->base + a->size);
    a->size += round_up(size, 64);
    return part;
}

/* Runs work that needs no memory but `size` bytes for each thread. Returns false if there is no memory. */
static bool run_with_scratch(hfq_work *work, i64 size) {
    work->scratch_size = round_up(size, 64);
    arena memory = {0};
    do {
        work->scratch = take(&memory, work->threads * work->scratch_size);
    } while (next_pass(&memory));
    if (!memory.block) return false;
    hfq_run(work);
    hfq_release(memory.block);
    return true;
}

/* Runs work that needs no scratch memory. */
static void run_without_scratch(void (*run)(hfq_work *, void *), const void *job, i64 count, i64 unit, i64 threads) {
    uint8_t nothing;
    hfq_run(&(hfq_work){run, job, count, unit, count, &nothing, 0, threads});
}
