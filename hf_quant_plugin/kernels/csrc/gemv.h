/* GEMV for decode. Packed weights are unpacked in registers, with no dense copy.
 *
 * A vector of stored codes has 16, 8 or 4 neighbouring columns in each lane. It is split into planes, and the input is
 * laid out to match, as 16-bit integers with a scale for each lane. Codes of up to 4 bits stay bytes, and meet the
 * input's high and low byte in turn: that takes fewer instructions than widening them.
 * A core reads BANDS distant rows at once, because one sequential stream does not fill its memory queues. */

#define BANDS 4
#define TILE_TOKENS 4

typedef enum {
    GEMV_INT2,
    GEMV_INT3,
    GEMV_INT3_DOUBLE,
    GEMV_PICKED,      /* 5 to 7 bits, by pick_bits */
    GEMV_INT4,        /* several groups in a vector */
    GEMV_INT4_SINGLE, /* one */
    GEMV_INT4_DOUBLE, /* one in two vectors */
    GEMV_FP4,
    GEMV_FP4_BYTES, /* the input is FP4 too, and fits in one byte */
    GEMV_FIELDS,    /* 5 to 7 bits, without pick_bits */
    GEMV_INT8,
    GEMV_INT8_DOUBLE,
    GEMV_EXACT16, /* integer inputs and one scale per row: the whole sum stays in int32 */
    GEMV_EXACT8,
    GEMV_F32,
    GEMV_BF16,
    GEMV_F16,
    GEMV_FP8,
    GEMV_EXPANDED, /* anything else, through expand_floats */
} gemv_kind;

typedef struct {
    const hfq_call *call;
    gemv_kind kind;
    i64 first_item, items; /* its part of the work */
    i64 chunks, width; /* a chunk is the one or two vectors that are scaled together; `width` is padded_columns */
    uint8_t *inputs;   /* [tokens][token_bytes]: for each chunk its planes and then their scale, or plain floats */
    i64 token_bytes;
    float *token_scale;   /* [tokens] */
    float *group_sums;    /* [tokens][scale_stride]: the input summed over each group, for the zero points */
    int32_t *chunk_group; /* [chunks]: the group of a chunk's first column */
    int32_t *lane_group;  /* [chunks][LANES]: that of each lane, less the chunk's. Or the group of each column. */
    field_shuffles shuffles;
} gemv_job;

/* The rows of a tile. Their tables lie `stride` apart; `shifts` are what the zero points take from each weight. */
typedef struct {
    const uint8_t *codes[BANDS];
    const float *scales, *shifts;
    i64 stride;
} gemv_rows;

INLINE bool has_byte_planes(gemv_kind kind) { return kind <= GEMV_FP4_BYTES; }
INLINE bool has_triplets(gemv_kind kind) { return kind == GEMV_INT3 || kind == GEMV_INT3_DOUBLE; }
INLINE bool has_fp4(gemv_kind kind) { return kind == GEMV_FP4 || kind == GEMV_FP4_BYTES; }
INLINE bool is_exact(gemv_kind kind) { return kind == GEMV_EXACT16 || kind == GEMV_EXACT8; }
INLINE int lane_columns(gemv_kind kind) { return kind == GEMV_INT2 ? 16 : has_byte_planes(kind) ? 8 : 4; }

INLINE int chunk_vectors(gemv_kind kind) {
    const bool is_double = kind == GEMV_INT3_DOUBLE || kind == GEMV_INT4_DOUBLE || kind == GEMV_INT8_DOUBLE;
    return is_double || kind == GEMV_FIELDS ? 2 : 1;
}

/* The stored bytes of a chunk. */
INLINE i64 chunk_bytes(const hfq_layer *l, gemv_kind kind) {
    if (kind == GEMV_FIELDS || kind == GEMV_PICKED) return l->bits * LANES;
    return chunk_vectors(kind) * (has_triplets(kind) ? 3 * LANES : VECTOR_BYTES);
}

/* Masking a code where it lies saves a shift, but leaves it times 4. The input of such a column is divided by 4. */
INLINE int place_value(gemv_kind kind, int column) {
    return (kind == GEMV_INT2 && column % 2) || (has_triplets(kind) && !HAS_PICK_BITS && column % 4 < 2) ? 4 : 1;
}

/* Vectors of input that meet one vector of codes. */
INLINE int input_planes(gemv_kind kind) {
    return lane_columns(kind) / (kind == GEMV_EXACT8 || kind == GEMV_FP4_BYTES ? 4 : 2);
}

INLINE int chunk_inputs(gemv_kind kind) { return chunk_vectors(kind) * input_planes(kind) + !is_exact(kind); }

/* What the planes hold more than the weight's code. */
INLINE int code_offset(const hfq_layer *l, gemv_kind kind) {
    return has_fp4(kind) ? 12 : kind <= GEMV_FIELDS ? 1 << (l->bits - 1) : kind == GEMV_EXACT8 ? DOT8_OFFSET : 0;
}

/* `flip` is XORed into bytes to give them the signedness that the multiplier wants. */
INLINE void split_planes(gemv_kind kind, const uint8_t *from, vi flip, vi *planes) {
    static const uint8_t fp4_raised[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    if (has_triplets(kind)) return split_triplets(from, planes);
    vu16 w = (vu16)load_once(from);
    if (kind == GEMV_INT2) {
        planes[0] = (vi)(w & 0x0303), planes[1] = (vi)(w & 0x0C0C);
        planes[2] = (vi)(w >> 4 & 0x0303), planes[3] = (vi)(w >> 4 & 0x0C0C);
    } else if (has_byte_planes(kind)) {
        planes[0] = (vi)(w & 0x0F0F), planes[1] = (vi)(w >> 4 & 0x0F0F);
        if (has_fp4(kind)) planes[0] = lookup(fp4_raised, planes[0]), planes[1] = lookup(fp4_raised, planes[1]);
    } else if (kind == GEMV_EXACT8) {
        planes[0] = (vi)w ^ flip;
    } else {
        w ^= (vu16)flip;
        planes[0] = (vi)((vi16)(w << 8) >> 8), planes[1] = (vi)((vi16)w >> 8);
    }
}

/* The integer sums of one chunk. `planes` has two for each vector of codes, or four at 2 bits. */
INLINE vi chunk_dot(gemv_kind kind, const vi *planes, const vi *x) {
    const int count = kind == GEMV_INT2 ? 4 : 2 * chunk_vectors(kind);
    if (!has_byte_planes(kind)) {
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

/* Rows [first, first + R) by `T` tokens of integer or FP4 codes. The lanes of each sum are still to be added up. */
INLINE void integer_tile(const gemv_job *job, gemv_kind kind, int first, int R, int T, const gemv_rows *rows,
                         i64 token, vf sums[BANDS][TILE_TOKENS]) {
    const hfq_layer *l = job->call->layer;
    const int U = chunk_vectors(kind), offset = code_offset(l, kind);
    const bool one_scale = (U == 2 && kind != GEMV_FIELDS) || kind == GEMV_INT4_SINGLE;
    const i64 token_bytes = job->token_bytes, chunks = job->chunks, step = chunk_bytes(l, kind);
    const field_shuffles shuffles = job->shuffles;
    const vi flip = splat_int((l->weight.type == PACKED) != (offset == 128) ? 0x80808080 : 0);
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
            if (kind == GEMV_FIELDS) split_fields(codes, &shuffles, planes);
            else if (kind == GEMV_PICKED) pick_fields(codes, &shuffles, planes);
            else UNROLL for (int u = 0; u < U; u++) split_planes(kind, codes + u * step / U, flip, planes + 2 * u);
            vf scale = is_exact(kind) ? splat(1)
                       : one_scale    ? splat(scales[r * rows->stride])
                                      : spread(scales + r * rows->stride, load(job->lane_group + s * LANES));
            UNROLL for (int t = 0; t < T; t++) {
                const vi *x = (const vi *)(inputs + t * token_bytes);
                if (kind == GEMV_EXACT8) exact[r][t] = add_dot8(exact[r][t], planes[0], x[0]);
                else if (is_exact(kind))
                    exact[r][t] = add_dot16(add_dot16(exact[r][t], planes[0], x[0]), planes[1], x[1]);
                else sums[r][t] += to_float(chunk_dot(kind, planes, x)) * (scale * (vf)x[chunk_inputs(kind) - 1]);
            }
        }
    }
    if (!is_exact(kind) && (offset || l->zero_point.data)) {
        const i64 stride = scale_stride(l);
        for (i64 g = 0; g < l->groups; g += LANES)
            UNROLL for (int r = first; r < first + R; r++) UNROLL for (int t = 0; t < T; t++)
                sums[r][t] -= (vf)load(rows->shifts + r * rows->stride + g) *
                              (vf)load(job->group_sums + (token + t) * stride + g);
    }
    if (is_exact(kind))
        UNROLL for (int r = first; r < first + R; r++) UNROLL for (int t = 0; t < T; t++) sums[r][t] = (vf)exact[r][t];
}

INLINE i64 float_type(gemv_kind kind) { return kind == GEMV_EXPANDED ? F32 : F32 + (kind - GEMV_F32); }

/* The same for floats. */
INLINE void float_tile(const gemv_job *job, gemv_kind kind, int first, int R, int T, const gemv_rows *rows,
                       i64 token, vf sums[BANDS][TILE_TOKENS]) {
    const hfq_layer *l = job->call->layer;
    const i64 type = float_type(kind), size = type_size(type);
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
