/* The kernels at AVX-512's vector width, on any CPU, since QEMU does not emulate AVX-512. This file takes the place of
 * cpu.c and of the isa_*.c files. Each function does in plain C what its instruction does, and reads as many bytes.
 * With NEWEST it has the instructions of avx512_bf16, and otherwise those of avx512. */
#include "hfq.h"

#undef __x86_64__ /* The assembly of in_register cannot take vectors that this CPU lacks. */
#define VECTOR_BYTES 64
#define REGISTERS 32
#define FAST_DOT16 true
#ifdef NEWEST
#define DOT8_OFFSET 128
#define HAS_PICK_BITS true
#define HAS_DOT_BF16 true
#endif
#define ISA emulated
#include "vector.h"

typedef int8_t vi8 __attribute__((vector_size(VECTOR_BYTES)));

/* Defines one of the functions of vector.h by the formula for element i of its result. It is called and not inlined,
 * which keeps the compile short. */
#define BY_ELEMENT(result, elements, name, parameters, arguments, formula) \
    static __attribute__((noinline)) result emulate_##name parameters {    \
        elements out;                                                      \
        for (int i = 0; i < sizeof out / sizeof out[0]; i++) out[i] = formula; \
        return (result)out;                                                \
    }                                                                      \
    INLINE result name parameters { return emulate_##name arguments; }

#define READ(type, from, count) (*(const struct __attribute__((packed)) { type at[count]; } *)(from)).at

static int saturated(int sum) { return max(-32768, min(sum, 32767)); }
static float from_brain(uint16_t bits) { return ((union { uint32_t bits; float value; }){(uint32_t)bits << 16}).value; }

typedef union {
    uint16_t bits;
    _Float16 value;
} half;

// clang-format off
BY_ELEMENT(vi, vu, dot16, (vi a, vi b), (a, b),
           (uint32_t)(((vi16)a)[2 * i] * ((vi16)b)[2 * i]) + ((vi16)a)[2 * i + 1] * ((vi16)b)[2 * i + 1])
BY_ELEMENT(vi, vu8, shuffle_bytes, (vi v, vi at), (v, at),
           ((vi8)at)[i] < 0 ? 0 : ((vu8)v)[i / 16 * 16 + ((vu8)at)[i] % 16])
BY_ELEMENT(vi, vi, repeat_block, (const void *from), (from), READ(int32_t, from, 4)[i % 4])
BY_ELEMENT(vi, vi, load_blocks, (const uint8_t *from, int first, int step), (from, first, step),
           READ(int32_t, from, 2 * LANES)[(i / 4 * step + i % 4 + first) % (2 * LANES)])
BY_ELEMENT(vf, vf, spread, (const float *from, vi at), (from, at), at[i] < LANES / 2 ? from[at[i]] : NAN)
BY_ELEMENT(vf, vf, gather, (const float *from, vi at), (from, at), from[at[i]])
BY_ELEMENT(vi, vi, widen_u8, (const uint8_t *from), (from), from[i])
BY_ELEMENT(vi, vi, widen_u16, (const uint8_t *from), (from), READ(uint16_t, from, LANES)[i])
BY_ELEMENT(vi16, vi16, widen_i8, (const uint8_t *from), (from), (int8_t)from[i])
BY_ELEMENT(vf, vf, from_half, (vhalf h), (h), (half){h[i]}.value)
BY_ELEMENT(vhalf, vhalf, to_half, (vf v), (v), (half){.value = v[i]}.bits)
#ifdef NEWEST
BY_ELEMENT(vi, vu, add_dot8, (vi sum, vi w, vi x), (sum, w, x),
           (uint32_t)sum[i] + ((vu8)w)[4 * i] * ((vi8)x)[4 * i] + ((vu8)w)[4 * i + 1] * ((vi8)x)[4 * i + 1] +
               ((vu8)w)[4 * i + 2] * ((vi8)x)[4 * i + 2] + ((vu8)w)[4 * i + 3] * ((vi8)x)[4 * i + 3])
BY_ELEMENT(vf, vf, add_dot_bf16, (vf sum, vi a, vi b), (sum, a, b),
           sum[i] + from_brain(a[i] >> 16) * from_brain(b[i] >> 16) + from_brain(a[i]) * from_brain(b[i]))
BY_ELEMENT(vi, vu8, pick_bytes, (vi low, vi high, vi at), (low, high, at),
           ((vu8)(((vu8)at)[i] & 64 ? high : low))[((vu8)at)[i] % 64])

static uint8_t rotated(vi v, int word, int start) {
    const uint64_t bits = READ(uint64_t, &v, LANES / 2)[word];
    return bits >> start % 64 | bits << (64 - start % 64) % 64;
}

BY_ELEMENT(vi, vu8, pick_starts, (vi v, vi starts), (v, starts), rotated(v, i / 8, ((vu8)starts)[i]))
INLINE vi pick_bits(vi low, vi high, vi bytes, vi starts) { return pick_starts(pick_bytes(low, high, bytes), starts); }
#else
BY_ELEMENT(vi16, vi16, dot8_pairs, (vi w, vi x), (w, x),
           saturated(((vu8)w)[2 * i] * ((vi8)x)[2 * i] + ((vu8)w)[2 * i + 1] * ((vi8)x)[2 * i + 1]))
#endif
// clang-format on

INLINE vi add_dot16(vi sum, vi a, vi b) { return (vi)((vu)sum + (vu)dot16(a, b)); }
INLINE vi lookup(const void *table, vi at) { return shuffle_bytes(repeat_block(table), at); }

INLINE float sum_lanes(vf v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

#include "kernels.h"

const hfq_isa *hfq_supported_isa(int index) { return index ? NULL : &hfq_emulated; }
