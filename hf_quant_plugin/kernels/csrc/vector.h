/* Vector types of VECTOR_BYTES bytes, and what an instruction set must define on them.
 * Plain arithmetic comes from the vector extensions of GCC and Clang. */
#pragma once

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
INLINE vi shuffle_bytes(vi v, vi at);       /* the same, where each block of 16 bytes has its own table */
INLINE vf spread(const float *from, vi at); /* from[at], where at < LANES / 2 and LANES floats can be read */
INLINE vf gather(const float *from, vi at); /* from[at] */
INLINE vi widen_u8(const uint8_t *from);    /* LANES bytes to int32 */
INLINE vi widen_u16(const uint8_t *from);   /* LANES 16-bit words to int32 */
INLINE vi16 widen_i8(const uint8_t *from);  /* 2 * LANES signed bytes to int16 */
INLINE vf from_half(vhalf h);
INLINE vhalf to_half(vf v);
INLINE float sum_lanes(vf v);
/* Block k is the 16 bytes from word `first + k * step` on. It reads at most 2 * VECTOR_BYTES. */
INLINE vi load_blocks(const uint8_t *from, int first, int step);
/* An instruction set also defines one of these two, where the bytes of x are signed:
 *   DOT8_OFFSET, with add_dot8(sum, w, x)   adds four products to each lane; w holds weights plus DOT8_OFFSET
 *   dot8_pairs(w, x)                        the sum of two products in each int16; w is in [0, 32]
 * It may also define HAS_PICK_BITS, with pick_bits(low, high, bytes, starts). That gathers `bytes` from two vectors,
 * and then fills each byte with the bits from its start on, within its 64-bit word. Likewise HAS_DOT_BF16, with
 * add_dot_bf16(sum, a, b), which adds two products of bfloat16 to each lane. */
#ifndef HAS_DOT_BF16
#define HAS_DOT_BF16 false
INLINE vf add_dot_bf16(vf sum, vi a, vi b) { __builtin_unreachable(); }
#endif
#ifndef HAS_PICK_BITS
#define HAS_PICK_BITS false
INLINE vi pick_bits(vi low, vi high, vi bytes, vi starts) { __builtin_unreachable(); }
#endif

INLINE vi load(const void *from) {
    vi v;
    memcpy(&v, from, sizeof v);
    return v;
}

/* Returns `v`, held in a register. On x86, GCC would otherwise read memory again for each use, or regroup sums and
 * run out of registers. */
INLINE vi in_register(vi v) {
#if defined(__x86_64__)
    __asm__("" : "+v"(v));
#endif
    return v;
}

INLINE vi load_once(const void *from) { return in_register(load(from)); }
INLINE void store(void *to, vi v) { memcpy(to, &v, sizeof v); }
INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vi splat_int(int32_t x) { return x + (vi){0}; }
INLINE vf to_float(vi v) { return __builtin_convertvector(v, vf); }
INLINE vi choose(vi mask, vi yes, vi no) { return (mask & yes) | (~mask & no); }

/* These two clamp `v`, and keep a NaN in it. */
INLINE vf at_most(vf v, vf top) { return (vf)choose(v > top, (vi)top, (vi)v); }
INLINE vf at_least(vf v, vf bottom) { return (vf)choose(v < bottom, (vi)bottom, (vi)v); }

/* Returns max(top, |v|). The two are compared as integers, so that a NaN wins and reaches the output. */
INLINE vf raise_absmax(vf top, vf v) {
    vi a = (vi)top, b = (vi)v & 0x7FFFFFFF, larger;
    for (int i = 0; i < LANES; i++) larger[i] = a[i] > b[i] ? a[i] : b[i];
    return (vf)larger;
}

/* Returns the nearest integer, in the low 16 bits of each lane. Unlike a cast, this is defined for NaN. */
INLINE vu round_low16(vf v) { return (vu)(v + 0x1.8p23f); }
INLINE vi pair16(vf low, vf high) { return (vi)((round_low16(low) & 0xFFFF) | round_low16(high) << 16); }

/* Returns `from` if `size` bytes can be read there, and otherwise a copy in `spare` that ends in zeros. */
INLINE const uint8_t *padded(const uint8_t *from, i64 size, const uint8_t *end, void *spare) {
    if (__builtin_expect(end - from >= size, 1)) return from;
    memset(spare, 0, size);
    return memcpy(spare, from, end - from);
}

/* These two prefetch into the first-level and the second-level cache. The address may lie past the tensor, since a
 * prefetch never faults. */
INLINE void prefetch(const void *base, i64 ahead) { __builtin_prefetch((const void *)((uintptr_t)base + ahead)); }
INLINE void prefetch_far(const void *base, i64 ahead) {
    __builtin_prefetch((const void *)((uintptr_t)base + ahead), 0, 2);
}

/* A sequential read is fetched in two steps: into the second-level cache, and later into the first. */
#define STREAM_BYTES 2048
INLINE void prefetch_stream(const void *base, i64 at) {
    prefetch_far(base, at + STREAM_BYTES);
    prefetch(base, at + STREAM_BYTES / 4);
}
