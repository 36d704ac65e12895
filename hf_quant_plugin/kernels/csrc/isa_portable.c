/* No intrinsics: the compiler lowers the vectors to whatever the CPU has. */
#define ISA portable
#define VECTOR_BYTES 16
#define REGISTERS 16
#define FAST_DOT16 false
#include "vector.h"

INLINE vi dot16(vi a, vi b) {
    vi low = ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16), high = (a >> 16) * (b >> 16);
    return (vi)((vu)low + (vu)high);
}

INLINE vi add_dot16(vi sum, vi a, vi b) { return (vi)((vu)sum + (vu)dot16(a, b)); }

INLINE vi16 dot8_pairs(vi w, vi x) {
    return ((vi16)w & 0xFF) * ((vi16)((vu16)x << 8) >> 8) + ((vi16)w >> 8) * ((vi16)x >> 8);
}

static vi lookup_bytes(const uint8_t *table, vu8 at) {
    for (int i = 0; i < VECTOR_BYTES; i++) at[i] = table[at[i] & 15];
    return (vi)at;
}

INLINE vi lookup(const void *table, vi at) { return lookup_bytes(table, (vu8)at); }
INLINE vi shuffle_bytes(vi v, vi at) { return lookup(&v, at); }
INLINE vi load_blocks(const uint8_t *from, int first, int step) { return load(from + 4 * first); }
INLINE vf gather(const float *from, vi at) { return (vf){from[at[0]], from[at[1]], from[at[2]], from[at[3]]}; }
INLINE vf spread(const float *from, vi at) { return gather(from, at); }
INLINE vi widen_u8(const uint8_t *from) { return (vi){from[0], from[1], from[2], from[3]}; }

INLINE vi widen_u16(const uint8_t *from) {
    vhalf words;
    memcpy(&words, from, sizeof words);
    return __builtin_convertvector(words, vi);
}

INLINE vi16 widen_i8(const uint8_t *from) {
    int8_t bytes __attribute__((vector_size(VECTOR_BYTES / 2)));
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, vi16);
}

INLINE vf from_half(vhalf h) {
    vi bits = __builtin_convertvector(h, vi), size = bits & 0x7FFF;
    vi normal = (size << 13) + choose(size >= 0x7C00, splat_int(224 << 23), splat_int(112 << 23));
    return (vf)(choose(size < 0x400, (vi)(to_float(size) * 0x1p-24f), normal) | (vi)((vu)(bits ^ size) << 16));
}

INLINE vhalf to_half(vf v) {
    vi size = (vi)v & 0x7FFFFFFF;
    vi normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    vi small = (vi)((vf)size + 0.5f) & 0x7FF; /* next to 0.5, floats are spaced like float16's subnormals */
    vi bits = choose(size < 113 << 23, small, choose(normal < 0x7C00, normal, splat_int(0x7C00)));
    return __builtin_convertvector(bits | ((size > 0x7F800000) & 0x200) | ((vi)v >> 16 & 0x8000), vhalf);
}

INLINE float sum_lanes(vf v) { return (v[0] + v[2]) + (v[1] + v[3]); }

#include "kernels.h"
