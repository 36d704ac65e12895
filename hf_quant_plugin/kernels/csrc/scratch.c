/* Scratch memory. malloc returns large blocks to the system, and faulting them in again for each decoder block can
 * take a fifth of a prompt's time. So the last few are kept. */
#include "hfq.h"

#define SLOTS 6
#define LEAST_KEPT (512 << 10)
#define MOST_KEPT (32 << 20)

/* A block's first word is its size. Whoever takes one out of a slot owns it. */
static i64 *_Atomic slots[SLOTS];
static _Atomic unsigned turn;

static bool is_kept(i64 size) { return size >= LEAST_KEPT && size <= MOST_KEPT; }

void *hfq_borrow(i64 size) {
    for (int i = 0; i < SLOTS && is_kept(size); i++) {
        i64 *block = atomic_exchange(&slots[i], NULL);
        if (block && *block >= size && *block <= 2 * size) return block + 1;
        free(atomic_exchange(&slots[i], block));
    }
    i64 *block = malloc(size + sizeof *block);
    if (!block) return NULL;
    *block = size;
    return block + 1;
}

void hfq_release(void *memory) {
    i64 *block = memory ? (i64 *)memory - 1 : NULL;
    if (block && is_kept(*block)) {
        for (int i = 0; i < SLOTS; i++)
            if (atomic_compare_exchange_strong(&slots[i], &(i64 *){NULL}, block)) return;
        block = atomic_exchange(&slots[turn++ % SLOTS], block);
    }
    free(block);
}
