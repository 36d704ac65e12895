/* Reading the stored layout: a row's scales, its zero points or offsets, and its codes as integers or floats. */
#pragma once

#include "numbers.h"
#include "shuffles.h"
#include "vector.h"

/* The FP4 grid times two, which makes it whole numbers. */
static const int8_t FP4_DOUBLED[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

INLINE bool is_packed(const hfq_layer *l, int bits) { return l->weight.type == PACKED && l->bits == bits; }
INLINE bool has_byte_codes(const hfq_layer *l) { return l->weight.type == INT8 || is_packed(l, 8); }
INLINE const uint8_t *weight_row(const hfq_layer *l, i64 row) { return l->weight.data + row * l->row_bytes; }
INLINE const uint8_t *weight_end(const hfq_layer *l) { return l->weight.data + l->weight.size; }

/* Returns the 16 levels that the layer's codes stand for, or NULL if the codes are plain integers. */
INLINE const void *level_table(const hfq_layer *l) {
    return l->weight.type == FP4 ? (const void *)FP4_DOUBLED : l->levels.data;
}

/* Returns a table of 16 bytes in each block, as shuffle_bytes takes it. */
INLINE vi table_in_blocks(const void *table) { return lookup(table, IOTA % 4 * 0x04040404 + 0x03020100); }

/* Returns the constant by which a PACKED field exceeds the integer that it stands for. */
INLINE int code_middle(const hfq_layer *l) { return l->offset.data ? 0 : 1 << (l->bits - 1); }

/* Returns the same for a PACKED scale. */
INLINE int scale_middle(const hfq_layer *l) { return l->signed_scales ? 1 << (l->scale_bits - 1) : 0; }

/* Whether each group has something subtracted: a zero point from its codes, or an offset from its weights. */
INLINE bool has_shifts(const hfq_layer *l) { return l->zero_point.data || l->offset.data; }

/* Whether every aligned run of `width` columns has one scale. */
INLINE bool groups_align(const hfq_layer *l, i64 width) {
    return !l->g_idx.data && (l->groups == 1 || l->group % width == 0);
}

/* Returns the number of floats to set aside for one value per group. */
INLINE i64 scale_stride(const hfq_layer *l) { return round_up(l->groups, LANES); }

/* Returns the factor for every sum of the layer, which undoes the global scale and the doubling of FP4. */
INLINE float layer_factor(const hfq_layer *l) {
    float factor = l->weight.type == FP4 ? 0.5f : 1;
    return l->global_scale.data ? factor / floats_at(&l->global_scale, 0)[0] : factor;
}

/* Returns the index of a row's first scale. */
INLINE i64 first_tile(const hfq_layer *l, i64 row) { return (l->height == 1 ? row : row / l->height) * l->groups; }

/* Returns the first bit of field `index`. `per_word` is 0 where fields straddle words. */
INLINE i64 field_start(i64 index, i64 bits, i64 per_word) {
    if ((bits & (bits - 1)) == 0 || !per_word) return index * bits;
    return index / per_word * 32 + index % per_word * bits;
}

/* Loads the signed zero points of one row, in whole vectors. Packed zero points run down the rows. */
INLINE void load_zero_points(const hfq_layer *l, i64 row, float *out) {
    const uint8_t *end = l->zero_point.data + l->zero_point.size;
    const i64 groups = l->groups;
    vi spare;
    if (l->zero_point.type == INT8) {
        const uint8_t *bytes = l->zero_point.data + first_tile(l, row);
        for (i64 g = 0; g < groups; g += LANES)
            store(out + g, (vi)to_float((widen_u8(padded(bytes + g, VECTOR_BYTES, end, &spare)) ^ 128) - 128));
        return;
    }
    const i64 start = field_start(row, l->bits, l->zero_point_fields);
    const int bits = l->bits, shift = start & 31;
    const uint8_t *words = l->zero_point.data + 4 * (start >> 5) * groups;
    for (i64 g = 0; g < groups; g += LANES, words += VECTOR_BYTES) {
        if (shift == 0) prefetch(words, 2 * 4 * groups);
        vu fields = (vu)load(padded(words, VECTOR_BYTES, end, &spare)) >> shift;
        if (__builtin_expect(shift + bits > 32, 0))
            fields |= (vu)load(padded(words + 4 * groups, VECTOR_BYTES, end, &spare)) << (32 - shift);
        store(out + g, (vi)to_float(((vi)fields & ((1 << bits) - 1)) - (1 << (bits - 1))));
    }
}

/* Where LANES consecutive fields lie: the two bytes that hold each, and the shift within them. */
typedef struct {
    vi bytes, shifts;
} field_map;

INLINE field_map map_fields(int bits) {
    vi start = IOTA * bits;
    return (field_map){(start >> 3) * 0x101 + 0x100, start & 7};
}

/* Prefetches `count` rows of a tensor, unless it is absent. */
INLINE void prefetch_rows(const hfq_buffer *tensor, i64 row_bytes, i64 first, i64 count) {
    if (!tensor->data) return;
    for (i64 at = 0; at < count * row_bytes; at += 64) prefetch_far(tensor->data, first * row_bytes + at);
}

/* Returns LANES fields of a row of two-level scales or offsets, from group `g` on. `g` is a multiple of LANES. */
INLINE vi scale_fields(const uint8_t *row, const uint8_t *end, i64 g, int bits, field_map map) {
    uint8_t spare[16];
    return lookup(padded(row + (g * bits >> 3), sizeof spare, end, spare), map.bytes) >> map.shifts & ((1 << bits) - 1);
}

/* Loads the two-level scales or offsets of `count` rows, as the products of their `fields` and their `blocks`. */
static void load_two_levels(const hfq_layer *l, hfq_buffer fields, hfq_buffer blocks, int middle, i64 first, i64 count,
                            float *out) {
    const i64 groups = l->groups, row_blocks = l->blocks, row_bytes = l->scale_row_bytes;
    const int bits = l->scale_bits, shift = l->group == 16 ? 4 : 3; /* from groups to blocks */
    const field_map map = map_fields(bits);
    float factors[2 * LANES] = {0};
    for (i64 row = first; row < first + count; row++, out += groups) {
        const uint8_t *from = fields.data + row * row_bytes;
        prefetch_rows(&fields, row_bytes, row + 2 * count, 1);
        prefetch_rows(&blocks, row_blocks * type_size(blocks.type), row + 2 * count, 1);
        for (i64 block = 0; block < row_blocks; block += LANES) {
            store(factors, (vi)floats_at(&blocks, row * row_blocks + block));
            for (i64 g = block << shift, stop = min(groups, (block + LANES) << shift); g < stop; g += LANES) {
                const float *factor = factors + (g >> shift) - block;
                vf integers = to_float(scale_fields(from, fields.data + fields.size, g, bits, map) - middle);
                store(out + g, (vi)(integers * (LANES > 8 ? spread(factor, IOTA >> shift) : splat(*factor))));
            }
        }
    }
}

/* Loads `count` rows of floats that have one value for each group. */
static void load_one_level(const hfq_layer *l, const hfq_buffer *values, i64 first, i64 count, float *out) {
    prefetch_rows(values, l->groups * type_size(values->type), first + 2 * count, count);
    convert_floats(values, first * l->groups, count * l->groups, out);
}

/* Loads the offsets of `count` rows, and writes up to a vector past them. */
static void load_offsets(const hfq_layer *l, i64 first, i64 count, float *out) {
    if (l->block_offset.data) load_two_levels(l, l->offset, l->block_offset, 0, first, count, out);
    else load_one_level(l, &l->offset, first, count, out);
}

/* Returns the number of floats in a table of `count` rows of `groups`. It is padded so that a vector can be read
 * from any entry. */
INLINE i64 table_size(const hfq_layer *l, i64 count) { return round_up(count * l->groups, LANES) + LANES; }

/* Loads the scales of `count` rows, and their zero points or offsets. Past the last row, the tables hold zeros or other
 * finite values. */
static void load_tables(const hfq_layer *l, i64 first, i64 count, float *scales, float *shifts) {
    const i64 rows = min(count, l->rows - first), groups = l->groups, size = table_size(l, count);
    for (i64 i = rows * groups / LANES * LANES; i < size; i += LANES) {
        store(scales + i, (vi){0});
        if (has_shifts(l)) store(shifts + i, (vi){0});
    }
    if (!l->scale.data) {
        for (i64 r = 0; r < rows; r++) scales[r] = 1;
    } else if (l->block_scale.data) {
        load_two_levels(l, l->scale, l->block_scale, scale_middle(l), first, rows, scales);
    } else if (l->height == 1) {
        load_one_level(l, &l->scale, first, rows, scales);
    } else {
        for (i64 r = 0; r < rows; r++) convert_floats(&l->scale, first_tile(l, first + r), groups, scales + r * groups);
    }
    if (l->offset.data) load_offsets(l, first, rows, shifts);
    if (l->zero_point.data)
        for (i64 r = 0; r < rows; r++) load_zero_points(l, first + r, shifts + r * groups);
}

/* Writes the group of each of `count` columns. The clamp keeps a damaged g_idx inside the scales. */
static void column_groups(const hfq_layer *l, i64 count, int32_t *out) {
    for (i64 k = 0; k < count; k++) {
        int32_t group = 0;
        if (k < l->columns && l->g_idx.data) memcpy(&group, l->g_idx.data + 4 * k, 4);
        else if (k < l->columns) group = (int32_t)k / (int32_t)l->group;
        out[k] = max(0, min(group, l->groups - 1));
    }
}

/* Returns 2 * LANES nibbles, in order, as int16. */
INLINE vi16 widen_nibbles(const uint8_t *from) {
    vi bytes = widen_u8(from);
    return (vi16)((bytes | bytes << 12) & 0x000F000F);
}

INLINE vi16 widen_fp4(const uint8_t *from) {
    return (vi16)lookup(FP4_DOUBLED, (vi)((vu16)widen_nibbles(from) << 8)) >> 8;
}

/* The ways to read codes. READ_FIELDS is for the usual packing, in which fields straddle words, and READ_WORDS is
 * for the older one. */
typedef enum { READ_BYTES, READ_FIELDS, READ_LEVELS, READ_WORDS } code_reader;

/* Returns the signed codes of LANES columns from `column` on, and reads at most VECTOR_BYTES from where they start.
 * Past the row's end, the codes are finite and meaningless. */
INLINE vf codes_at(const hfq_layer *l, code_reader how, const uint8_t *row, i64 column, field_map map) {
    if (how == READ_BYTES) return to_float((widen_u8(row + column) ^ (l->weight.type == INT8 ? 128 : 0)) - 128);
    int bits = how == READ_LEVELS ? 4 : l->bits;
    vi fields;
    if (how == READ_WORDS) {
        for (int i = 0; i < LANES; i++) {
            i64 start = field_start(min(column + i, l->columns - 1), bits, l->weight_fields);
            uint32_t word;
            memcpy(&word, row + start / 32 * 4, 4);
            fields[i] = word >> start % 32;
        }
    } else {
        /* Only four lanes can start inside a byte, and then at bit 4. */
        uint64_t start = column * bits;
        if (LANES == 4 && start % 8) map = (field_map){((IOTA * bits + 4) >> 3) * 0x101 + 0x100, (IOTA * bits + 4) & 7};
        fields = lookup(row + start / 8, map.bytes) >> map.shifts;
    }
    fields &= (1 << bits) - 1;
    if (how == READ_LEVELS) return to_float(lookup(level_table(l), (vi)((vu)fields << 24)) >> 24);
    return to_float(fields - code_middle(l));
}

/* One row's scales, and its zero points or offsets. `column_group` is NULL where a vector never spans two groups. */
typedef struct {
    const float *scales, *shifts;
    const int32_t *column_group;
} row_grid;

/* Writes the signed codes of columns [begin, end) of a row as floats. */
INLINE void expand_codes(const hfq_layer *layer, code_reader how, i64 row, i64 begin, i64 end, float *out) {
    const hfq_layer copy = *layer, *l = &copy; /* so that the stores below cannot alias it */
    const int bits = how == READ_BYTES ? 8 : how == READ_LEVELS ? 4 : l->bits;
    const uint8_t *codes = weight_row(l, row);
    const field_map map = map_fields(bits);
    /* Up to here whole vectors can be read. The tensor's last columns are copied, from a whole byte on. */
    i64 k = begin, safe = how == READ_WORDS ? end : min(end, (weight_end(l) - codes - VECTOR_BYTES) * 8 / bits & -16);
    _Pragma("GCC unroll 2") for (; k < safe; k += LANES) store(out + k - begin, (vi)codes_at(l, how, codes, k, map));
    for (uint8_t spare[2 * VECTOR_BYTES]; k < end; k += LANES) {
        const uint8_t *from = padded(codes + k / 8 * bits, sizeof spare, weight_end(l), spare);
        store(out + k - begin, (vi)codes_at(l, how, from, k % 8, map));
    }
}

/* Subtracts the zero points from the codes in `out`, multiplies by the scales, and subtracts the offsets. */
static void scale_codes(const hfq_layer *l, i64 begin, i64 end, row_grid grid, float *out) {
    const bool has_zero_points = l->zero_point.data;
    if (grid.column_group) {
        for (i64 k = begin; k < end; k += LANES, out += LANES) {
            vi at = load(grid.column_group + k);
            vf v = has_zero_points ? (vf)load(out) - gather(grid.shifts, at) : (vf)load(out);
            store(out, (vi)(v * gather(grid.scales, at)));
        }
        return;
    }
    for (i64 k = begin, width = l->group, g = (uint32_t)begin / (uint32_t)width; k < end; g++) {
        float scale = grid.scales[g], zero_point = has_zero_points ? grid.shifts[g] : 0;
        float offset = l->offset.data ? grid.shifts[g] : 0;
        _Pragma("GCC unroll 4") for (i64 stop = min(end, (g + 1) * width); k < stop; k += LANES, out += LANES)
            store(out, (vi)(((vf)load(out) - zero_point) * scale - offset));
    }
}

/* Writes columns [begin, end) of a row in any format as floats, in whole vectors. layer_factor is not applied. */
static void expand_floats(const hfq_layer *l, i64 row, i64 begin, i64 end, row_grid grid, float *out) {
    if (TYPE_TRAITS[l->weight.type].is_float_code)
        convert_floats(&(hfq_buffer){weight_row(l, row), l->row_bytes, l->weight.type}, begin, end - begin, out);
    else if (has_byte_codes(l)) expand_codes(l, READ_BYTES, row, begin, end, out);
    else if (level_table(l)) expand_codes(l, READ_LEVELS, row, begin, end, out);
    else if (l->weight_fields && (l->bits & (l->bits - 1))) expand_codes(l, READ_WORDS, row, begin, end, out);
    else expand_codes(l, READ_FIELDS, row, begin, end, out);
    if (l->scale.data) scale_codes(l, begin, end, grid, out);
}
