/* What all AVX-512 variants share. */
#pragma once

#include <immintrin.h>

#define VECTOR_BYTES 64
#define REGISTERS 32
#define FAST_DOT16 true
#include "vector.h"

INLINE vi dot16(vi a, vi b) { return (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

INLINE vi lookup(const void *table, vi at) {
    return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), (__m512i)at);
}

INLINE vi shuffle_bytes(vi v, vi at) { return (vi)_mm512_shuffle_epi8((__m512i)v, (__m512i)at); }

INLINE vi load_blocks(const uint8_t *from, int first, int step) {
    const vi lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    __m512i at = (__m512i)(lane / 4 * step + lane % 4 + first), low = (__m512i)load_once(from);
    if (__builtin_constant_p(step) && step == 3) return (vi)_mm512_permutexvar_epi32(at, low);
    return (vi)_mm512_permutex2var_epi32(low, at, (__m512i)load_once(from + VECTOR_BYTES));
}

INLINE vf spread(const float *from, vi at) {
    return _mm512_permutexvar_ps((__m512i)at, _mm512_castps256_ps512(_mm256_loadu_ps(from)));
}

INLINE vf gather(const float *from, vi at) { return _mm512_i32gather_ps((__m512i)at, from, 4); }
INLINE vi widen_u8(const uint8_t *from) { return (vi)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from)); }
INLINE vi widen_u16(const uint8_t *from) { return (vi)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)); }
INLINE vi16 widen_i8(const uint8_t *from) { return (vi16)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)from)); }
INLINE vf from_half(vhalf h) { return _mm512_cvtph_ps((__m256i)h); }
INLINE vhalf to_half(vf v) { return (vhalf)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE float sum_lanes(vf v) { return _mm512_reduce_add_ps(v); }
