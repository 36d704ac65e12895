/* GEMV for decode. Packed weights are unpacked in registers, with no dense copy.
 *
 * A vector of stored codes has 16, 8 or 4 neighbouring columns in each lane. It is split into planes, and the input is
 * laid out to match, as 16-bit integers with a scale for each lane. Codes of up to 4 bits stay bytes, and meet the
 * input's high and low byte in turn: that takes fewer instructions than widening them.
 * A core reads BANDS distant rows at once, because one sequential stream does not fill its memory queues. */
#pragma once

#include "bytes.h"
#include "fields.h"
#include "numbers.h"
#include "vector.h"
#include "weights.h"

#define BANDS 4
#define TILE_TOKENS 4
#define LEVEL_OFFSET (HAS_DOT8 ? DOT8_OFFSET : 128)

/* The inner loops of GEMV. choose_gemv picks one for a layer. */
typedef enum {
    GEMV_INT2,
    GEMV_INT2_LANES, /* each lane is a group */
    GEMV_INT3,
    GEMV_INT3_DOUBLE, /* two vectors lie in one group */
    GEMV_PICKED,      /* 5 to 7 bits, unpacked by pick_bits */
    GEMV_INT4,        /* a vector may span several groups */
    GEMV_INT4_SINGLE, /* a vector lies in one group */
    GEMV_INT4_DOUBLE, /* two vectors lie in one group */
    GEMV_FP4,
    GEMV_FP4_BYTES, /* the input is FP4 too, and fits in one byte */
    GEMV_LEVELS,    /* any table of 16 bytes */
    GEMV_INT5,      /* this and the next three are unpacked without pick_bits */
    GEMV_INT6,
    GEMV_INT6_HALF, /* a group has only 16 columns, so a chunk is one vector */
    GEMV_INT7,
    GEMV_INT8,
    GEMV_INT8_DOUBLE, /* two vectors lie in one group */
    GEMV_EXACT16,     /* integer inputs and one scale per row: the whole sum stays in int32 */
    GEMV_EXACT8,      /* like GEMV_EXACT16, but the inputs are bytes */
    GEMV_F32,
    GEMV_BF16,
    GEMV_F16,
    GEMV_FP8,
    GEMV_EXPANDED, /* any other layer, whose rows expand_floats converts first */
} gemv_kind;

/* The traits of a kind. In the inner loops the kind is a constant, so the table is read at compile time. */
typedef struct {
    int lane_columns;  /* the neighbouring columns in each lane of a vector of codes */
    int chunk_vectors; /* the vectors of codes that are scaled together */
    enum {
        SIGNED_BYTES,    /* the planes hold the codes themselves */
        UNSIGNED_FIELDS, /* the planes hold each code plus code_middle */
        RAISED_FP4,      /* the planes hold twice each FP4 value, plus 12 */
        RAISED_LEVELS,   /* the planes hold each code's level, plus LEVEL_OFFSET */
        FLOAT_WEIGHTS,   /* there are no planes: float_tile reads floats of `float_type` */
    } codes;
    bool byte_planes;    /* the planes hold bytes, not int16 */
    bool triplets;       /* the codes have 3 bits */
    bool shuffled;       /* unpacking needs the job's field_shuffles */
    bool codes_in_place; /* some codes may be masked where they lie; see place_value */
    bool one_scale;      /* a whole chunk lies in one group */
    bool lane_scales;    /* each lane is a group */
    bool byte_inputs;    /* the input is held in one byte, not two */
    bool exact;          /* the sum of a whole row stays in int32 */
    int masked_bits;     /* the width of the codes, if mask_fields unpacks them */
    int float_type;
} gemv_traits;

// clang-format off
static const gemv_traits GEMV[] = {
    [GEMV_INT2]        = {16, 1, UNSIGNED_FIELDS, .byte_planes = true, .codes_in_place = true},
    [GEMV_INT2_LANES]  = {16, 1, UNSIGNED_FIELDS, .byte_planes = true, .codes_in_place = true, .lane_scales = true},
    [GEMV_INT3]        = {8, 1, UNSIGNED_FIELDS, .byte_planes = true, .codes_in_place = true, .triplets = true},
    [GEMV_INT3_DOUBLE] = {8, 2, UNSIGNED_FIELDS, .byte_planes = true, .codes_in_place = true, .triplets = true,
                          .one_scale = true},
    [GEMV_PICKED]      = {8, 1, UNSIGNED_FIELDS, .byte_planes = true, .shuffled = true},
    [GEMV_INT4]        = {8, 1, UNSIGNED_FIELDS, .byte_planes = true},
    [GEMV_INT4_SINGLE] = {8, 1, UNSIGNED_FIELDS, .byte_planes = true, .one_scale = true},
    [GEMV_INT4_DOUBLE] = {8, 2, UNSIGNED_FIELDS, .byte_planes = true, .one_scale = true},
    [GEMV_FP4]         = {8, 1, RAISED_FP4, .byte_planes = true},
    [GEMV_FP4_BYTES]   = {8, 1, RAISED_FP4, .byte_planes = true, .byte_inputs = true},
    [GEMV_LEVELS]      = {8, 1, RAISED_LEVELS, .byte_planes = HAS_DOT8},
    [GEMV_INT5]        = {4, 2, UNSIGNED_FIELDS, .codes_in_place = true, .masked_bits = 5},
    [GEMV_INT6]        = {4, 2, UNSIGNED_FIELDS, .masked_bits = 6},
    [GEMV_INT6_HALF]   = {4, 1, UNSIGNED_FIELDS, .masked_bits = 6},
    [GEMV_INT7]        = {4, 2, UNSIGNED_FIELDS, .codes_in_place = true, .masked_bits = 7},
    [GEMV_INT8]        = {4, 1, SIGNED_BYTES},
    [GEMV_INT8_DOUBLE] = {4, 2, SIGNED_BYTES, .one_scale = true},
    [GEMV_EXACT16]     = {4, 1, SIGNED_BYTES, .exact = true},
    [GEMV_EXACT8]      = {4, 1, SIGNED_BYTES, .exact = true, .byte_inputs = true},
    [GEMV_F32]         = {4, 1, FLOAT_WEIGHTS, .float_type = F32},
    [GEMV_BF16]        = {4, 1, FLOAT_WEIGHTS, .float_type = BF16},
    [GEMV_F16]         = {4, 1, FLOAT_WEIGHTS, .float_type = F16},
    [GEMV_FP8]         = {4, 1, FLOAT_WEIGHTS, .float_type = FP8},
    [GEMV_EXPANDED]    = {4, 1, FLOAT_WEIGHTS, .float_type = F32},
};
// clang-format on

/* One call of GEMV, with its input laid out for the kind. */
typedef struct {
    const hfq_call *call;
    gemv_kind kind;
    i64 first_item, items; /* the items of the shared work that belong to this call */
    i64 chunks, width; /* a chunk is the one or two vectors that are scaled together; `width` is padded_columns */
    uint8_t *inputs;   /* [tokens][token_bytes]: for each chunk its planes and then their scale, or plain floats */
    i64 token_bytes;
    float *token_scale;   /* [tokens] */
    float *group_sums;    /* [tokens][scale_stride]: the input summed over each group, for the zero points */
    int32_t *chunk_group; /* [chunks]: the group of a chunk's first column */
    int32_t *lane_group;  /* [chunks][LANES]: each lane's group less the chunk's; GEMV_EXPANDED: each column's group */
    field_shuffles shuffles;
    /* These two are for gemv_ggml.h. Without the first, the job is for the tiles of this file. */
    const struct ggml_loop *loop;
    struct group_terms *terms;
} gemv_job;

/* The weight rows of one tile. Their tables lie `stride` apart. `shifts` are what the zero points or offsets
 * subtract from each weight. */
typedef struct {
    const uint8_t *codes[BANDS];
    const float *scales, *shifts;
    i64 stride;
} gemv_rows;

INLINE bool has_two_bits(gemv_kind kind) { return GEMV[kind].lane_columns == 16; }
INLINE bool has_fp4(gemv_kind kind) { return GEMV[kind].codes == RAISED_FP4; }
INLINE bool has_floats(gemv_kind kind) { return GEMV[kind].codes == FLOAT_WEIGHTS; }

INLINE int chunk_columns(gemv_kind kind) { return GEMV[kind].lane_columns * GEMV[kind].chunk_vectors * LANES; }

/* Returns the number of stored bytes in a chunk. */
INLINE i64 chunk_bytes(const hfq_layer *l, gemv_kind kind) {
    if (GEMV[kind].shuffled) return l->bits * LANES;
    if (GEMV[kind].masked_bits) return chunk_columns(kind) * GEMV[kind].masked_bits / 8;
    return GEMV[kind].chunk_vectors * (GEMV[kind].triplets ? 3 * LANES : VECTOR_BYTES);
}

/* Returns the factor by which the planes overstate the code of a lane's `column`. Masking a code where it lies saves
 * a shift, but leaves it times 2 or 4. The input of such a column is divided by as much. */
INLINE int place_value(gemv_kind kind, int column) {
    if (GEMV[kind].masked_bits) return GEMV[kind].masked_bits % 2 && column % 2 ? 2 : 1;
    return (has_two_bits(kind) && column % 2) || (GEMV[kind].triplets && !HAS_PICK_BITS && column % 4 < 2) ? 4 : 1;
}

/* Returns the factor by which the planes overstate all codes of each lane. */
INLINE vf lane_places(gemv_kind kind) { return to_float(1 << masked_starts(GEMV[kind].masked_bits, 0)); }

/* Returns the number of input vectors that meet one vector of codes. */
INLINE int input_planes(gemv_kind kind) {
    return GEMV[kind].lane_columns / (GEMV[kind].byte_inputs ? 4 : 2);
}

/* Returns the number of input vectors in a chunk: its planes, and its scale unless the sums are exact. */
INLINE int chunk_inputs(gemv_kind kind) { return GEMV[kind].chunk_vectors * input_planes(kind) + !GEMV[kind].exact; }

/* Returns the constant by which the planes exceed the weight's codes. */
INLINE int code_offset(const hfq_layer *l, gemv_kind kind) {
    if (has_fp4(kind)) return 12;
    if (GEMV[kind].codes == UNSIGNED_FIELDS) return code_middle(l);
    if (GEMV[kind].codes == RAISED_LEVELS) return LEVEL_OFFSET;
    return kind == GEMV_EXACT8 ? DOT8_OFFSET : 0;
}

/* The constants that unpack a layer's codes, which the inner loops keep in registers. */
typedef struct {
    vi flip;   /* XORed into bytes, to give them the signedness that the multiplier wants */
    vi levels; /* the table of levels plus LEVEL_OFFSET, in each block */
    field_shuffles shuffles;
} unpacker;

INLINE unpacker make_unpacker(const gemv_job *job, gemv_kind kind) {
    const hfq_layer *l = job->call->layer;
    const vi flip = splat_int((l->weight.type == PACKED) != (code_offset(l, kind) == 128) ? 0x80808080 : 0);
    const vi levels = kind == GEMV_LEVELS ? table_in_blocks(l->levels.data) : (vi){0};
    return (unpacker){flip, (vi)((vu8)levels + (uint8_t)LEVEL_OFFSET), job->shuffles};
}

/* Unpacks one vector of stored codes into planes. */
INLINE void split_planes(gemv_kind kind, const unpacker *codes, const uint8_t *from, vi *planes) {
    const vi flip = codes->flip, levels = codes->levels;
    static const uint8_t fp4_raised[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    if (GEMV[kind].triplets) return split_triplets(from, planes);
    vu16 w = (vu16)load_once(from);
    if (has_two_bits(kind)) {
        planes[0] = (vi)(w & 0x0303), planes[1] = (vi)(w & 0x0C0C);
        planes[2] = (vi)(w >> 4 & 0x0303), planes[3] = (vi)(w >> 4 & 0x0C0C);
    } else if (kind == GEMV_LEVELS) {
        planes[0] = shuffle_bytes(levels, (vi)(w & 0x0F0F)), planes[1] = shuffle_bytes(levels, (vi)(w >> 4 & 0x0F0F));
        /* Without add_dot8, a sum of two products of such bytes could saturate, so they are widened. */
        if (!HAS_DOT8) UNROLL for (int p = 0; p < 2; p++)
            planes[p + 2] = (vi)((vu16)planes[p] >> 8), planes[p] &= 0x00FF00FF;
    } else if (GEMV[kind].byte_planes) {
        planes[0] = (vi)(w & 0x0F0F), planes[1] = (vi)(w >> 4 & 0x0F0F);
        if (has_fp4(kind)) planes[0] = lookup(fp4_raised, planes[0]), planes[1] = lookup(fp4_raised, planes[1]);
    } else if (kind == GEMV_EXACT8) {
        planes[0] = (vi)w ^ flip;
    } else {
        w ^= (vu16)flip;
        planes[0] = (vi)((vi16)(w << 8) >> 8), planes[1] = (vi)((vi16)w >> 8);
    }
}

/* Unpacks the `size` stored bytes of a chunk into planes. */
INLINE void split_chunk(gemv_kind kind, const unpacker *codes, const uint8_t *from, i64 size, vi planes[4]) {
    const int U = GEMV[kind].chunk_vectors, bits = GEMV[kind].masked_bits;
    if (bits) UNROLL for (int u = 0; u < U; u++) mask_fields(from, bits, U, u, planes + 2 * u);
    else if (kind == GEMV_PICKED) pick_fields(from, &codes->shuffles, planes);
    else UNROLL for (int u = 0; u < U; u++) split_planes(kind, codes, from + u * size / U, planes + 2 * u);
}

/* Returns the integer sums of one chunk. */
INLINE vi chunk_dot(gemv_kind kind, const vi *planes, const vi *x) {
    const int count = GEMV[kind].chunk_vectors * GEMV[kind].lane_columns / (GEMV[kind].byte_planes ? 4 : 2);
    if (!GEMV[kind].byte_planes) {
        vi dot = dot16(planes[0], x[0]);
        UNROLL for (int p = 1; p < count; p++) dot = add_dot16(dot, planes[p], x[p]);
        return dot;
    }
    if (kind == GEMV_FP4_BYTES) return widen_small(add_small(dot_small(planes[0], x[0]), planes[1], x[1]), 0);
    vi low = dot_small(planes[0], x[0]), high = dot_small(planes[0], x[1]);
    UNROLL for (int p = 1; p < count; p++) {
        low = add_small(low, planes[p], x[2 * p]);
        high = add_small(high, planes[p], x[2 * p + 1]);
    }
    return widen_small(low, 0) + widen_small(high, 8);
}

/* Multiplies rows [first, first + R) of integer or FP4 codes by `T` tokens. The lanes of each sum are still to be
 * added up. */
INLINE void integer_tile(const gemv_job *job, gemv_kind kind, int first, int R, int T, const gemv_rows *rows,
                         i64 token, vf sums[BANDS][TILE_TOKENS]) {
    const hfq_layer *l = job->call->layer;
    const int U = GEMV[kind].chunk_vectors, offset = code_offset(l, kind);
    const bool one_scale = GEMV[kind].one_scale;
    const i64 token_bytes = job->token_bytes, chunks = job->chunks, step = chunk_bytes(l, kind);
    const unpacker constants = make_unpacker(job, kind);
    const uint8_t *inputs = job->inputs + token * token_bytes;
    vi exact[BANDS][TILE_TOKENS];
    UNROLL for (int r = first; r < first + R; r++) UNROLL for (int t = 0; t < T; t++)
        sums[r][t] = splat(0), exact[r][t] = splat_int(0);

    for (i64 s = 0; s < chunks; s++, inputs += chunk_inputs(kind) * VECTOR_BYTES) {
        const float *scales = rows->scales + job->chunk_group[s];
        UNROLL for (int r = first; r < first + R; r++) {
            const uint8_t *codes = rows->codes[r] + s * step;
            vi planes[4];
            prefetch_stream(codes, 0);
            if (VECTOR_BYTES == 64 && (U == 2 || kind == GEMV_PICKED)) prefetch_stream(codes, step / 2);
            split_chunk(kind, &constants, codes, step, planes);
            vf scale = GEMV[kind].exact         ? splat(1)
                       : one_scale              ? splat(scales[r * rows->stride])
                       : GEMV[kind].lane_scales ? (vf)load(scales + r * rows->stride)
                                                : spread(scales + r * rows->stride, load(job->lane_group + s * LANES));
            UNROLL for (int t = 0; t < T; t++) {
                const vi *x = (const vi *)(inputs + t * token_bytes);
                if (kind == GEMV_EXACT8) exact[r][t] = add_dot8(exact[r][t], planes[0], x[0]);
                else if (GEMV[kind].exact)
                    exact[r][t] = add_dot16(add_dot16(exact[r][t], planes[0], x[0]), planes[1], x[1]);
                else sums[r][t] += to_float(chunk_dot(kind, planes, x)) * (scale * (vf)x[chunk_inputs(kind) - 1]);
            }
        }
    }
    if (!GEMV[kind].exact && (offset || has_shifts(l))) {
        const i64 stride = scale_stride(l);
        for (i64 g = 0; g < l->groups; g += LANES)
            UNROLL for (int r = first; r < first + R; r++) UNROLL for (int t = 0; t < T; t++)
                sums[r][t] -= (vf)load(rows->shifts + r * rows->stride + g) *
                              (vf)load(job->group_sums + (token + t) * stride + g);
    }
    if (GEMV[kind].exact)
        UNROLL for (int r = first; r < first + R; r++) UNROLL for (int t = 0; t < T; t++) sums[r][t] = (vf)exact[r][t];
}

/* Multiplies rows [first, first + R) of floats by `T` tokens. The lanes of each sum are still to be added up. */
INLINE void float_tile(const gemv_job *job, gemv_kind kind, int first, int R, int T, const gemv_rows *rows,
                       i64 token, vf sums[BANDS][TILE_TOKENS]) {
    const hfq_layer *l = job->call->layer;
    const i64 type = GEMV[kind].float_type, size = type_size(type);
    const i64 width = job->width, columns = round_up(l->columns, 2 * LANES);
    const float *inputs = (const float *)job->inputs + token * width;
    vf parts[BANDS][TILE_TOKENS];
    UNROLL for (int r = first; r < first + R; r++) UNROLL for (int t = 0; t < T; t++) sums[r][t] = splat(0);
    for (i64 k = 0, g = 0; k < columns; g++) {
        UNROLL for (int r = first; r < first + R; r++) UNROLL for (int t = 0; t < T; t++) parts[r][t] = splat(0);
        for (i64 stop = kind == GEMV_FP8 && g + 1 < l->groups ? k + l->group : columns; k < stop; k += 2 * LANES)
            UNROLL for (int r = first; r < first + R; r++) {
                vf w[2];
                if (kind != GEMV_EXPANDED)
                    UNROLL for (int at = 0; at < 2 * LANES * size; at += 64)
                        prefetch_stream(rows->codes[r], k * size + at);
                load_float_pair(type, rows->codes[r] + k * size, w);
                UNROLL for (int t = 0; t < T; t++) {
                    parts[r][t] += w[0] * (vf)load(inputs + t * width + k);
                    parts[r][t] += w[1] * (vf)load(inputs + t * width + k + LANES);
                }
            }
        UNROLL for (int r = first; r < first + R; r++) UNROLL for (int t = 0; t < T; t++)
            sums[r][t] += kind == GEMV_FP8 ? parts[r][t] * rows->scales[r * rows->stride + g] : parts[r][t];
    }
}
