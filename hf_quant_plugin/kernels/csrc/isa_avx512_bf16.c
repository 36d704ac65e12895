#if defined(__x86_64__)
#define ISA avx512_bf16
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512bf16"
#define HAS_PICK_BITS true
#define HAS_DOT_BF16 true
#include "vnni.h"

INLINE vi pick_bits(vi low, vi high, vi bytes, vi starts) {
    __m512i picked = _mm512_permutex2var_epi8((__m512i)low, (__m512i)bytes, (__m512i)high);
    return (vi)_mm512_multishift_epi64_epi8((__m512i)starts, picked);
}

INLINE vf add_dot_bf16(vf sum, vi a, vi b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#include "kernels.h"
#endif
