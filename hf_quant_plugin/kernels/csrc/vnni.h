/* What the two AVX-512 variants with VNNI share. */
#pragma once

#define DOT8_OFFSET 128
#include "avx512.h"

/* Assembly, because GCC 12 copies the sum to another register and back around each of these intrinsics. */
INLINE vi add_dot16(vi sum, vi a, vi b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE vi add_dot8(vi sum, vi w, vi x) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}
