/* What the two NEON variants share. */
#pragma once

#include <arm_neon.h>

#define VECTOR_BYTES 16
#define REGISTERS 32
#define FAST_DOT16 false
#include "vector.h"

INLINE vi dot16(vi a, vi b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (vi)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

INLINE vi add_dot16(vi sum, vi a, vi b) { return (vi)((vu)sum + (vu)dot16(a, b)); }
INLINE vi lookup(const void *table, vi at) { return (vi)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)at); }
INLINE vi shuffle_bytes(vi v, vi at) { return (vi)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)at); }
INLINE vi load_blocks(const uint8_t *from, int first, int step) { return load(from + 4 * first); }
INLINE vf spread(const float *from, vi at) { return (vf)lookup(from, at * 0x04040404 + 0x03020100); }
INLINE vf gather(const float *from, vi at) { return (vf){from[at[0]], from[at[1]], from[at[2]], from[at[3]]}; }

INLINE vi widen_u8(const uint8_t *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (vi)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(word))));
}

INLINE vi widen_u16(const uint8_t *from) { return (vi)vmovl_u16((uint16x4_t)vld1_u8(from)); }
INLINE vi16 widen_i8(const uint8_t *from) { return (vi16)vmovl_s8((int8x8_t)vld1_u8(from)); }
INLINE vf from_half(vhalf h) { return (vf)vcvt_f32_f16((float16x4_t)h); }
INLINE vhalf to_half(vf v) { return (vhalf)vcvt_f16_f32((float32x4_t)v); }
INLINE float sum_lanes(vf v) { return vaddvq_f32((float32x4_t)v); }
