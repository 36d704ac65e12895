/* Reading the stored layout: a row's scales and zero points, and its codes as integers or floats. */

/* The FP4 grid times two, which makes it whole numbers. */
static const int8_t FP4_DOUBLED[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

INLINE bool is_packed(const hfq_layer *l, int bits) { return l->weight.type == PACKED && l->bits == bits; }
INLINE bool has_byte_codes(const hfq_layer *l) { return l->weight.type == INT8 || is_packed(l, 8); }
INLINE const uint8_t *weight_row(const hfq_layer *l, i64 row) { return l->weight.data + row * l->row_bytes; }
INLINE const uint8_t *weight_end(const hfq_layer *l) { return l->weight.data + l->weight.size; }

/* Whether every aligned run of `width` columns has one scale. */
INLINE bool groups_align(const hfq_layer *l, i64 width) {
    return !l->g_idx.data && (l->groups == 1 || l->group % width == 0);
}

/* Floats to set aside for a row's scales; `spread` reads a vector from any of them. */
INLINE i64 scale_stride(const hfq_layer *l) { return round_up(l->groups, LANES) + LANES; }

/* What multiplies every sum: it undoes the global scale, and the doubling of FP4. */
INLINE float layer_factor(const hfq_layer *l) {
    float factor = l->weight.type == FP4 ? 0.5f : 1;
    return l->global_scale.data ? factor / floats_at(&l->global_scale, 0)[0] : factor;
}

INLINE i64 first_tile(const hfq_layer *l, i64 row) { return (l->height == 1 ? row : row / l->height) * l->groups; }

INLINE void load_scales(const hfq_layer *l, i64 row, float *out) {
    if (!l->scale.data) return store(out, (vi)splat(1));
    i64 tile = first_tile(l, row), size = type_size(l->scale.type);
    for (i64 at = 0; at < l->groups * size; at += 64) prefetch(l->scale.data, (tile + 2 * l->groups) * size + at + 128);
    convert_floats(&l->scale, tile, l->groups, out);
}

INLINE i64 field_start(i64 index, i64 bits, i64 per_word) {
    if ((bits & (bits - 1)) == 0 || !per_word) return index * bits;
    return index / per_word * 32 + index % per_word * bits;
}

/* The signed zero points of LANES groups. Packed ones run down the rows. */
INLINE vf zeros_at(const hfq_layer *l, i64 row, i64 group) {
    const uint8_t *end = l->zero.data + l->zero.size;
    vi spare;
    if (l->zero.type == INT8) {
        vi bytes = widen_u8(padded(l->zero.data + first_tile(l, row) + group, VECTOR_BYTES, end, &spare));
        return to_float((bytes ^ 128) - 128);
    }
    i64 start = field_start(row, l->bits, l->zero_fields);
    int shift = start & 31;
    const uint8_t *words = l->zero.data + 4 * ((start >> 5) * l->groups + group);
    vu fields = (vu)load(padded(words, VECTOR_BYTES, end, &spare)) >> shift;
    if (shift + l->bits > 32) fields |= (vu)load(padded(words + 4 * l->groups, VECTOR_BYTES, end, &spare)) << (32 - shift);
    return to_float(((vi)fields & ((1 << l->bits) - 1)) - (1 << (l->bits - 1)));
}

INLINE void load_zeros(const hfq_layer *l, i64 row, float *out) {
    if (l->zero.data)
        for (i64 g = 0; g < l->groups; g += LANES) store(out + g, (vi)zeros_at(l, row, g));
}

/* The group of each of `count` columns. The clamp keeps a damaged g_idx inside the scales. */
static void column_groups(const hfq_layer *l, i64 count, int32_t *out) {
    for (i64 k = 0; k < count; k++) {
        int32_t group = 0;
        if (k < l->columns && l->g_idx.data) memcpy(&group, l->g_idx.data + 4 * k, 4);
        else if (k < l->columns) group = (int32_t)k / (int32_t)l->group;
        out[k] = max(0, min(group, l->groups - 1));
    }
}

/* 2 * LANES nibbles, in order, as int16. */
INLINE vi16 widen_nibbles(const uint8_t *from) {
    vi bytes = widen_u8(from);
    return (vi16)((bytes | bytes << 12) & 0x000F000F);
}

INLINE vi16 widen_fp4(const uint8_t *from) { return (vi16)lookup(FP4_DOUBLED, (vi)((vu16)widen_nibbles(from) << 8)) >> 8; }

/* Where LANES consecutive fields lie: the two bytes that hold each, and the shift within them. */
typedef struct {
    vi bytes, shifts;
} field_map;

INLINE field_map map_fields(int bits) {
    vi start = IOTA * bits;
    return (field_map){(start >> 3) * 0x101 + 0x100, start & 7};
}

/* The signed codes of LANES columns from `column` on. Past the row's end they are finite and meaningless. */
INLINE vf codes_at(const hfq_layer *l, i64 type, const uint8_t *row, i64 column, field_map map) {
    const uint8_t *end = type <= FP8 ? row + l->row_bytes : weight_end(l);
    vi spare;
    if (type <= FP8) return load_floats(padded(row + column * type_size(type), VECTOR_BYTES, end, &spare), type);
    if (type == INT8 || (type == PACKED && l->bits == 8)) {
        vi bytes = widen_u8(padded(row + column, VECTOR_BYTES, end, &spare));
        return to_float((type == INT8 ? bytes ^ 128 : bytes) - 128);
    }
    int bits = type == FP4 ? 4 : l->bits;
    vi fields;
    if (type == PACKED && l->weight_fields && (bits & (bits - 1))) {
        for (int i = 0; i < LANES; i++) {
            i64 start = field_start(min(column + i, l->columns - 1), bits, l->weight_fields);
            uint32_t word;
            memcpy(&word, row + start / 32 * 4, 4);
            fields[i] = word >> start % 32;
        }
    } else {
        /* Only four lanes can start inside a byte, and then at bit 4. */
        i64 start = column * bits;
        if (LANES == 4 && start % 8) map = (field_map){((IOTA * bits + 4) >> 3) * 0x101 + 0x100, (IOTA * bits + 4) & 7};
        fields = lookup(padded(row + start / 8, 16, end, &spare), map.bytes) >> map.shifts;
    }
    fields &= (1 << bits) - 1;
    if (type == FP4) return to_float(lookup(FP4_DOUBLED, fields << 24) >> 24);
    return to_float(fields - (1 << (bits - 1)));
}

/* One row's scales and zero points. `column_group` is NULL where a vector never spans two groups. */
typedef struct {
    const float *scales, *zeros;
    const int32_t *column_group;
} row_grid;

INLINE void expand_as(const hfq_layer *layer, i64 type, i64 row, i64 begin, i64 end, row_grid grid, float *out) {
    const hfq_layer copy = *layer, *l = &copy; /* so that the stores below cannot alias it */
    const uint8_t *codes = weight_row(l, row);
    field_map map = map_fields(type == FP4 ? 4 : l->bits);
    if (grid.column_group) {
        for (i64 k = begin; k < end; k += LANES) {
            vi at = load(grid.column_group + k);
            vf v = codes_at(l, type, codes, k, map);
            if (l->zero.data) v -= gather(grid.zeros, at);
            store(out + k - begin, (vi)(v * gather(grid.scales, at)));
        }
        return;
    }
    for (i64 k = begin, g = begin / l->group; k < end; g++) {
        float scale = grid.scales[g], zero = l->zero.data ? grid.zeros[g] : 0;
        for (i64 stop = min(end, (g + 1) * l->group); k < stop; k += LANES)
            store(out + k - begin, (vi)((codes_at(l, type, codes, k, map) - zero) * scale));
    }
}

/* Columns [begin, end) of a row in any format as floats, but for layer_factor. It writes whole vectors. */
static void expand_floats(const hfq_layer *l, i64 row, i64 begin, i64 end, row_grid grid, float *out) {
    switch (l->weight.type) {
    case BF16: return expand_as(l, BF16, row, begin, end, grid, out);
    case FP8: return expand_as(l, FP8, row, begin, end, grid, out);
    case PACKED: return expand_as(l, PACKED, row, begin, end, grid, out);
    default: return expand_as(l, l->weight.type, row, begin, end, grid, out);
    }
}
