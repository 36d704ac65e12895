/* Moving lanes around. Shuffles inside blocks of four lanes are the cheap ones on x86. */
#pragma once

#include "vector.h"

#define FOUR(f, i, n) f(i, n), f((i + 1), n), f((i + 2), n), f((i + 3), n)
#if LANES == 4
#define EVERY(f, n) FOUR(f, 0, n)
#elif LANES == 8
#define EVERY(f, n) FOUR(f, 0, n), FOUR(f, 4, n)
#else
#define EVERY(f, n) FOUR(f, 0, n), FOUR(f, 4, n), FOUR(f, 8, n), FOUR(f, 12, n)
#endif
#define ITSELF(i, n) i
#define IOTA ((vi){EVERY(ITSELF, 0)})

#if defined(__clang__)
#define SHUFFLE(a, b, f, n) __builtin_shufflevector(a, b, EVERY(f, n))
#else
#define SHUFFLE(a, b, f, n) __builtin_shuffle(a, b, (vi){EVERY(f, n)})
#endif

typedef enum { OF_LANES, IN_BLOCKS, OF_BLOCKS } alternation;
#define LANE_OF_LANES(i, odd) (2 * i + odd)
#define LANE_IN_BLOCKS(i, odd) (i / 4 * 4 + i % 2 * 2 + odd + (i & 2 ? LANES : 0))
#define LANE_OF_BLOCKS(i, odd) ((i / 4 * 2 + odd) * 4 + i % 4)
#define LANE_OF_ZIPPED_BLOCKS(i, first) ((i + first) / 8 * 4 + i % 4 + ((i + first) & 4 ? LANES : 0))
#define ALTERNATE(how, a, b, odd)                             \
    (how == OF_LANES    ? (vf)SHUFFLE(a, b, LANE_OF_LANES, odd)  \
     : how == IN_BLOCKS ? (vf)SHUFFLE(a, b, LANE_IN_BLOCKS, odd) \
                        : (vf)SHUFFLE(a, b, LANE_OF_BLOCKS, odd))

/* Deals the elements of `count` vectors, which lie `stride` apart, out among them in turn. */
INLINE void deal(alternation how, vf *v, int count, int stride) {
    UNROLL for (int stage = 0; stage < __builtin_ctz(count); stage++) {
        vf next[16];
        UNROLL for (int i = 0; i < count / 2; i++) {
            next[i] = ALTERNATE(how, v[2 * i * stride], v[(2 * i + 1) * stride], 0);
            next[count / 2 + i] = ALTERNATE(how, v[2 * i * stride], v[(2 * i + 1) * stride], 1);
        }
        UNROLL for (int i = 0; i < count; i++) v[i * stride] = next[i];
    }
}

INLINE void transpose(vf v[LANES]) {
    UNROLL for (int i = 0; i < LANES; i += 4) deal(IN_BLOCKS, v + i, 4, 1);
    UNROLL for (int i = 0; i < 4; i++) deal(OF_BLOCKS, v + i, LANES / 4, 4);
}

/* Rearranges `count` vectors so that v[i][j] is what was element j * count + i. `count` is 4, 8 or 16. */
INLINE void deinterleave(vf *v, int count) { count == LANES ? transpose(v) : deal(OF_LANES, v, count, 1); }

/* Returns a vector whose lane i is the sum of the lanes of v[i], taken as floats or as integers. */
INLINE vf sum_each(const vf *v, bool integers) {
    vf level[LANES];
    UNROLL for (int i = 0; i < LANES; i++) level[i] = v[i];
    UNROLL for (int stage = 1; stage <= __builtin_ctz(LANES); stage++)
        UNROLL for (int i = 0; i < LANES >> stage; i++) {
            alternation how = stage <= 2 ? IN_BLOCKS : OF_BLOCKS;
            vf even = ALTERNATE(how, level[2 * i], level[2 * i + 1], 0);
            vf odd = ALTERNATE(how, level[2 * i], level[2 * i + 1], 1);
            level[i] = integers ? (vf)((vu)even + (vu)odd) : even + odd;
        }
    return level[0];
}
