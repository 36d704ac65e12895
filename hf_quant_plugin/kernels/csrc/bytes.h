/* Products of bytes, with or without an instruction for four at a time.
 *
 * A small sum adds up products of weights in [0, 32] with signed bytes. Four vectors of them fit, even where it is
 * held as two int16 in a lane. widen_small makes it one int32, times 2 ** shift. */
#pragma once

#include "vector.h"

#ifdef DOT8_OFFSET
#define HAS_DOT8 true
INLINE vi dot_small(vi w, vi x) { return add_dot8((vi){0}, w, x); }
INLINE vi add_small(vi sum, vi w, vi x) { return add_dot8(sum, w, x); }
INLINE vi widen_small(vi sum, int shift) { return (vi)((vu)sum << shift); }
#else
#define DOT8_OFFSET 0
#define HAS_DOT8 false
INLINE vi add_dot8(vi sum, vi w, vi x) { __builtin_unreachable(); }
INLINE vi dot_small(vi w, vi x) { return (vi)dot8_pairs(w, x); }
INLINE vi add_small(vi sum, vi w, vi x) { return in_register((vi)((vu16)sum + (vu16)dot8_pairs(w, x))); }
INLINE vi widen_small(vi sum, int shift) { return dot16(sum, splat_int(0x10001 << shift)); }
#endif

/* Returns four bytes in each lane: the low bytes of the two int16 of `a` and of `b`, alternating. */
INLINE vi low_bytes(vu16 a, vu16 b) { return (vi)((a & 0xFF) | b << 8); }
