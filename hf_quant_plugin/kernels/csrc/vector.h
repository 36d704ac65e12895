/* Vector types of VECTOR_BYTES bytes, and what an instruction set must define on them.
 * Plain arithmetic comes from the vector extensions of GCC and Clang. */
#include "hfq.h"

/* TARGET lets one file use instructions that the rest of the extension must not. kernels.h ends its reach. */
#define PRAGMA(text) _Pragma(#text)
#if defined(TARGET) && defined(__clang__)
#define USE_TARGET(name) PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
USE_TARGET(TARGET)
#elif defined(TARGET)
#define USE_TARGET(name) PRAGMA(GCC target(name))
USE_TARGET(TARGET)
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define LANES (VECTOR_BYTES / 4)

typedef float vf __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t vi16 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vu16 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t vu8 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vhalf __attribute__((vector_size(VECTOR_BYTES / 2))); /* LANES 16-bit floats */

INLINE vi dot16(vi a, vi b);                /* in each lane, the sum of two int16 products */
INLINE vi add_dot16(vi sum, vi a, vi b);    /* sum + dot16(a, b) */
INLINE vi lookup(const void *table, vi at); /* each byte, 0 to 15, picks one of 16 bytes */
INLINE vf spread(const float *from, vi at); /* from[at], where at < LANES / 2 and LANES floats can be read */
INLINE vf gather(const float *from, vi at); /* from[at] */
INLINE vi widen_u8(const uint8_t *from);    /* LANES bytes to int32 */
INLINE vi widen_u16(const uint8_t *from);   /* LANES 16-bit words to int32 */
INLINE vi16 widen_i8(const uint8_t *from);  /* 2 * LANES signed bytes to int16 */
INLINE vf from_half(vhalf h);
INLINE vhalf to_half(vf v);
INLINE float sum_lanes(vf v);
/* Optional: DOT8_OFFSET, with add_dot8(sum, w, x) adding four products of bytes to each lane.
 * The bytes of x are signed, and those of w hold the weight plus DOT8_OFFSET. */

INLINE vi load(const void *from) {
    vi v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, vi v) { memcpy(to, &v, sizeof v); }
INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vi splat_int(int32_t x) { return x + (vi){0}; }
INLINE vf to_float(vi v) { return __builtin_convertvector(v, vf); }
INLINE vi choose(vi mask, vi yes, vi no) { return (mask & yes) | (~mask & no); }

/* These two keep a NaN in `v`. */
INLINE vf at_most(vf v, vf top) { return (vf)choose(v > top, (vi)top, (vi)v); }
INLINE vf at_least(vf v, vf bottom) { return (vf)choose(v < bottom, (vi)bottom, (vi)v); }

/* max(top, |v|), compared as integers so that a NaN wins and reaches the output. */
INLINE vf raise_absmax(vf top, vf v) {
    vi a = (vi)top, b = (vi)v & 0x7FFFFFFF, larger;
    for (int i = 0; i < LANES; i++) larger[i] = a[i] > b[i] ? a[i] : b[i];
    return (vf)larger;
}

/* The nearest integer, in the low 16 bits of each lane. Unlike a cast, this is defined for NaN. */
INLINE vu round_low16(vf v) { return (vu)(v + 0x1.8p23f); }
INLINE vi pair16(vf low, vf high) { return (vi)((round_low16(low) & 0xFFFF) | round_low16(high) << 16); }

#if LANES == 4
#define EVERY(step, i) i, step + i, 2 * step + i, 3 * step + i
#elif LANES == 8
#define EVERY(s, i) i, s + i, 2 * s + i, 3 * s + i, 4 * s + i, 5 * s + i, 6 * s + i, 7 * s + i
#else
#define EIGHT(s, i) i, s + i, 2 * s + i, 3 * s + i, 4 * s + i, 5 * s + i, 6 * s + i, 7 * s + i
#define EVERY(s, i) EIGHT(s, i), EIGHT(s, 8 * s + i)
#endif
#define IOTA ((vi){EVERY(1, 0)})
#if defined(__clang__)
#define ALTERNATE(a, b, first) __builtin_shufflevector(a, b, EVERY(2, first))
#else
#define ALTERNATE(a, b, first) __builtin_shuffle(a, b, (vi){EVERY(2, first)})
#endif

/* Afterward v[i][j] is what was element j * count + i. With count == LANES this is a transpose. */
INLINE void deinterleave(vf *v, int count) {
    UNROLL for (int stage = 0; stage < __builtin_ctz(count); stage++) {
        vf next[LANES > 8 ? LANES : 8];
        UNROLL for (int i = 0; i < count / 2; i++) {
            next[i] = ALTERNATE(v[2 * i], v[2 * i + 1], 0);
            next[count / 2 + i] = ALTERNATE(v[2 * i], v[2 * i + 1], 1);
        }
        UNROLL for (int i = 0; i < count; i++) v[i] = next[i];
    }
}

/* `from` if `size` bytes can be read there, and otherwise a copy in `spare` that ends in zeros. */
INLINE const uint8_t *padded(const uint8_t *from, i64 size, const uint8_t *end, void *spare) {
    if (__builtin_expect(end - from >= size, 1)) return from;
    memset(spare, 0, size);
    return memcpy(spare, from, end - from);
}

/* Hands out aligned parts of one allocation. A first pass from a null base measures it. */
typedef struct {
    uintptr_t base;
    i64 size;
} arena;

INLINE void *take(arena *a, i64 size) {
    void *part = (void *)(a->base + a->size);
    a->size += round_up(size, 64);
    return part;
}

/* Allocates what was measured and starts the second pass. Returns the block to free, or NULL. */
INLINE void *allocate(arena *a) {
    void *block = malloc(a->size + 63);
    *a = (arena){((uintptr_t)block + 63) & ~(uintptr_t)63, 0};
    return block;
}

/* The address may lie past the tensor: a prefetch never faults. */
INLINE void prefetch(const void *base, i64 ahead) { __builtin_prefetch((const void *)((uintptr_t)base + ahead)); }
INLINE void prefetch_far(const void *base, i64 ahead) {
    __builtin_prefetch((const void *)((uintptr_t)base + ahead), 0, 2);
}
