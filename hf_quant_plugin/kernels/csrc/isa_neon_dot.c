#if defined(__aarch64__)
#define ISA neon_dot
#if defined(__clang__) && !defined(__ARM_FEATURE_DOTPROD)
#define TARGET "dotprod"
#elif !defined(__ARM_FEATURE_DOTPROD)
#define TARGET "arch=armv8.2-a+dotprod"
#endif
#define DOT8_OFFSET 0
#include "neon.h"

/* Assembly, because older compilers hide the intrinsic unless the whole build targets it. */
INLINE vi add_dot8(vi sum, vi w, vi x) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x));
    return sum;
}

#include "kernels.h"
#endif
