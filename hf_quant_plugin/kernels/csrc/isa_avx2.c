#if defined(__x86_64__)
#include <immintrin.h>

#define ISA avx2
#define TARGET "avx2,fma,f16c"
#define VECTOR_BYTES 32
#define REGISTERS 16
#define FAST_DOT16 true
#include "vector.h"

INLINE vi dot16(vi a, vi b) { return (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

INLINE vi add_dot16(vi sum, vi a, vi b) { return in_register((vi)((vu)sum + (vu)dot16(a, b))); }
INLINE vi16 dot8_pairs(vi w, vi x) { return (vi16)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }

INLINE vi lookup(const void *table, vi at) {
    return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)at);
}

INLINE vi shuffle_bytes(vi v, vi at) { return (vi)_mm256_shuffle_epi8((__m256i)v, (__m256i)at); }

INLINE vi load_blocks(const uint8_t *from, int first, int step) {
    __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const void *)(from + 4 * first)));
    return (vi)_mm256_inserti128_si256(low, _mm_loadu_si128((const void *)(from + 4 * (first + step))), 1);
}

INLINE vf spread(const float *from, vi at) {
    return _mm256_permutevar_ps(_mm256_broadcast_ps((const __m128 *)(const void *)from), (__m256i)at);
}

INLINE vf gather(const float *from, vi at) { return _mm256_i32gather_ps(from, (__m256i)at, 4); }
INLINE vi widen_u8(const uint8_t *from) { return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from)); }
INLINE vi widen_u16(const uint8_t *from) { return (vi)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)); }
INLINE vi16 widen_i8(const uint8_t *from) { return (vi16)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)from)); }
INLINE vf from_half(vhalf h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE vhalf to_half(vf v) { return (vhalf)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

INLINE float sum_lanes(vf v) {
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

#include "kernels.h"
#endif
