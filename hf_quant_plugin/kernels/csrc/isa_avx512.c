#if defined(__x86_64__)
#define ISA avx512
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#include "avx512.h"

INLINE vi add_dot16(vi sum, vi a, vi b) { return in_register((vi)((vu)sum + (vu)dot16(a, b))); }
INLINE vi16 dot8_pairs(vi w, vi x) { return (vi16)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }

#include "kernels.h"
#endif
