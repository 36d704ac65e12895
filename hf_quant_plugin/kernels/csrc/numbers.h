/* Converting between the stored float types and vectors of float32. */
#pragma once

#include "vector.h"

#define FP8_FACTOR 256.0f

/* Loads 2 * LANES E4M3 values, divided by FP8_FACTOR. They are moved into float16, where even subnormal ones are
 * exact. */
INLINE void load_fp8(const uint8_t *from, vf *out) {
    union {
        vu16 whole;
        vhalf half[2];
    } bits = {(vu16)widen_i8(from) << 7 & 0xBF80};
    out[0] = from_half(bits.half[0]);
    out[1] = from_half(bits.half[1]);
}

/* Loads LANES floats of any type, and reads at most VECTOR_BYTES. */
INLINE vf load_floats(const uint8_t *from, i64 type) {
    if (type == BF16) return (vf)((vu)widen_u16(from) << 16);
    if (type == F32) return (vf)load(from);
    if (type == F16) {
        vhalf h;
        memcpy(&h, from, sizeof h);
        return from_half(h);
    }
    if (type == FP8) {
        vf both[2];
        load_fp8(from, both);
        return both[0] * FP8_FACTOR;
    }
    vi exponent = widen_u8(from);
    return (vf)(exponent << 23 | ((exponent == 0) & 0x400000));
}

/* Loads 2 * LANES floats of any type. FP8 values come divided by FP8_FACTOR. */
INLINE void load_float_pair(i64 type, const uint8_t *from, vf *out) {
    if (type == FP8) return load_fp8(from, out);
    out[0] = load_floats(from, type), out[1] = load_floats(from + LANES * type_size(type), type);
}

/* Returns the buffer's LANES floats from `index` on, with zeros past its end. */
INLINE vf floats_at(const hfq_buffer *b, i64 index) {
    vi spare;
    return load_floats(padded(b->data + index * type_size(b->type), VECTOR_BYTES, b->data + b->size, &spare), b->type);
}

/* Converts pairs of vectors for as long as they lie inside `count` floats. Returns how many that were. */
INLINE i64 convert_pairs(const uint8_t *from, i64 type, i64 count, float *out) {
    i64 i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        vf pair[2];
        load_float_pair(type, from + i * type_size(type), pair);
        UNROLL for (int p = 0; p < 2; p++)
            store(out + i + p * LANES, (vi)(type == FP8 ? pair[p] * FP8_FACTOR : pair[p]));
    }
    return i;
}

/* Converts `count` floats, rounded up to whole vectors. */
static void convert_floats(const hfq_buffer *b, i64 index, i64 count, float *out) {
    const uint8_t *from = b->data + index * type_size(b->type);
    i64 i = b->type == BF16  ? convert_pairs(from, BF16, count, out)
            : b->type == F16 ? convert_pairs(from, F16, count, out)
            : b->type == FP8 ? convert_pairs(from, FP8, count, out)
                             : convert_pairs(from, b->type, count, out);
    for (; i < count; i += LANES) store(out + i, (vi)floats_at(b, index + i));
}

/* Writes `count` floats, or LANES if that is fewer, rounded to `type`. */
INLINE void store_floats(uint8_t *to, i64 type, i64 count, vf v) {
    if (type == F32) {
        vf copy = v;
        count >= LANES ? store(to, (vi)v) : (void)memcpy(to, &copy, count * 4);
        return;
    }
    vu bits = (vu)v;
    vi brain = choose(v == v, (vi)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16), splat_int(0x7FC0));
    vhalf h = type == F16 ? to_half(v) : __builtin_convertvector(brain, vhalf);
    count >= LANES ? memcpy(to, &h, sizeof h) : memcpy(to, &h, count * 2);
}

/* Converts `count` stored floats to float32, padded with zeros to whole vectors. */
static void read_floats(const uint8_t *from, i64 type, i64 count, float *out) {
    convert_floats(&(hfq_buffer){from, count * type_size(type), type}, 0, count, out);
}

/* Writes exactly `count` floats, rounded to `type`. */
static void write_floats(uint8_t *to, i64 type, i64 count, const float *x) {
    for (i64 k = 0; k < count; k += LANES) store_floats(to + k * type_size(type), type, count - k, (vf)load(x + k));
}

/* Adds the bias to up to LANES sums, and writes them in the output's type. */
INLINE void write_output(const hfq_call *call, i64 token, i64 row, vf sums) {
    const i64 type = call->x.type, rows = call->layer->rows;
    if (call->bias.data) sums += floats_at(&call->bias, row);
    store_floats(call->out + (token * rows + row) * type_size(type), type, rows - row, sums);
}
