#if defined(__aarch64__)
#define ISA neon
#include "neon.h"

INLINE vi16 dot8_pairs(vi w, vi x) {
    int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
    return (vi16)vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
}

#include "kernels.h"
#endif
