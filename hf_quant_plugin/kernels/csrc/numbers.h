/* Stored floats in, results out. */

#define FP8_FACTOR 256.0f

/* 2 * LANES E4M3 values divided by FP8_FACTOR. Moved into a float16, even the subnormal ones are exact. */
INLINE void load_fp8(const uint8_t *from, vf *out) {
    union {
        vu16 whole;
        vhalf half[2];
    } bits = {(vu16)widen_i8(from) << 7 & 0xBF80};
    out[0] = from_half(bits.half[0]);
    out[1] = from_half(bits.half[1]);
}

/* LANES floats of any type. It reads at most VECTOR_BYTES. */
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

/* The floats from `index` on, and zeros past the buffer's end. */
INLINE vf floats_at(const hfq_buffer *b, i64 index) {
    vi spare;
    return load_floats(padded(b->data + index * type_size(b->type), VECTOR_BYTES, b->data + b->size, &spare), b->type);
}

/* Converts `count` floats, rounded up to whole vectors. */
INLINE void convert_floats(const hfq_buffer *b, i64 index, i64 count, float *out) {
    const hfq_buffer source = *b;
    for (i64 i = 0; i < count; i += LANES) store(out + i, (vi)floats_at(&source, index + i));
}

/* Adds the bias to up to LANES sums, and writes them in the output's type. */
INLINE void write_output(const hfq_call *call, i64 token, i64 row, vf sums) {
    i64 type = call->x.type, count = call->layer->rows - row;
    uint8_t *to = call->out + (token * call->layer->rows + row) * type_size(type);
    if (call->bias.data) sums += floats_at(&call->bias, row);
    if (type == F32) {
        vf copy = sums;
        count >= LANES ? store(to, (vi)sums) : (void)memcpy(to, &copy, count * 4);
        return;
    }
    vu bits = (vu)sums;
    vi brain = choose(sums == sums, (vi)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16), splat_int(0x7FC0));
    vhalf h = type == F16 ? to_half(sums) : __builtin_convertvector(brain, vhalf);
    count >= LANES ? memcpy(to, &h, sizeof h) : memcpy(to, &h, count * 2);
}
