/* Few tokens: memory is the limit, so weights go from the stored layout straight into the multiplier.
 *
 * A step is one vector of stored codes, and a lane of it holds 8 or 4 neighbouring columns. Shifts split the
 * vector into planes of int16, and the input is laid out to match, with an int16 scale for each lane.
 * A core reads several distant rows at once, because one sequential stream does not fill its memory queues. */

#define STREAMS 4
#define PREFETCH_BYTES 1024

typedef enum {
    STREAM_INT4,       /* several groups in a step */
    STREAM_INT4_WHOLE, /* at most one */
    STREAM_FP4,
    STREAM_INT8,
    STREAM_EXACT16, /* integer inputs and one scale per row: the whole sum stays in int32 */
    STREAM_EXACT8,
    STREAM_F32,
    STREAM_BF16,
    STREAM_F16,
    STREAM_FP8,
    STREAM_EXPANDED,  /* anything else, through expand_floats */
    STREAM_SCATTERED, /* int4 with g_idx: scattered.h */
} stream_kind;

typedef struct {
    const hfq_call *call;
    stream_kind kind;
    i64 steps, width;  /* `width` is padded_columns */
    uint8_t *inputs;   /* [tokens][token_bytes]: for each step its planes and then their scale, or plain floats */
    i64 token_bytes;
    float *token_step;   /* [tokens] */
    float *group_sums;   /* [tokens][scale_stride]: the input summed over each group, for the zero points */
    int32_t *step_group; /* [steps]: the group of a step's first column */
    int32_t *lane_group; /* [steps][LANES]: that of each lane, less the step's. Or the group of each column. */
    float *sums;         /* [tokens][rows] */
} stream_job;

INLINE int planes_of(stream_kind kind) { return kind <= STREAM_FP4 ? 4 : kind == STREAM_EXACT8 ? 1 : 2; }
INLINE bool is_exact(stream_kind kind) { return kind == STREAM_EXACT16 || kind == STREAM_EXACT8; }

#ifndef DOT8_OFFSET
#define DOT8_OFFSET 0
#define HAS_DOT8 false
INLINE vi add_dot8(vi sum, vi w, vi x) { __builtin_unreachable(); }
#else
#define HAS_DOT8 true
#endif

/* `flip` is XORed into bytes to give them the signedness that the multiplier wants. */
INLINE void split_planes(stream_kind kind, vi codes, vi flip, vi *planes) {
    vu16 w = (vu16)codes;
    if (kind == STREAM_FP4) {
        /* Each value lands in a high byte, so it is 256 times too large. */
        vu16 even = (vu16)lookup(FP4_DOUBLED, (vi)(w & 0x0F0F)), odd = (vu16)lookup(FP4_DOUBLED, (vi)(w >> 4 & 0x0F0F));
        planes[0] = (vi)(even << 8), planes[1] = (vi)(odd << 8);
        planes[2] = (vi)(even & 0xFF00), planes[3] = (vi)(odd & 0xFF00);
    } else if (kind <= STREAM_INT4_WHOLE) {
        planes[0] = (vi)(w & 15), planes[1] = (vi)(w >> 4 & 15), planes[2] = (vi)(w >> 8 & 15), planes[3] = (vi)(w >> 12);
    } else if (kind == STREAM_EXACT8) {
        planes[0] = codes ^ flip;
    } else {
        w ^= (vu16)flip;
        planes[0] = (vi)((vi16)(w << 8) >> 8), planes[1] = (vi)((vi16)w >> 8);
    }
}

/* `R` rows by `T` tokens of integer or FP4 codes. */
INLINE void integer_tile(const stream_job *job, stream_kind kind, int R, int T, const i64 *rows, i64 token, float *scales) {
    const hfq_layer *l = job->call->layer;
    const int P = planes_of(kind), offset = kind <= STREAM_INT4_WHOLE ? 8 : kind == STREAM_EXACT8 ? DOT8_OFFSET : 0;
    const i64 stride = scale_stride(l), token_bytes = job->token_bytes;
    const vi flip = splat_int((l->weight.type == PACKED) != (offset == 128) ? 0x80808080 : 0);
    const uint8_t *codes[STREAMS], *inputs = job->inputs + token * token_bytes;
    vf sums[STREAMS][4];
    UNROLL for (int r = 0; r < R; r++) {
        codes[r] = weight_row(l, rows[r]);
        load_scales(l, rows[r], scales + r * stride);
        UNROLL for (int t = 0; t < T; t++) sums[r][t] = splat(0);
    }
    /* The last step may run into the next row, where the input is zero. Only the tensor's last rows need a copy. */
    uint8_t *spare = (uint8_t *)(scales + 2 * STREAMS * stride);
    UNROLL for (int r = 0; r < R; r++)
        codes[r] = padded(codes[r], job->steps * VECTOR_BYTES, weight_end(l), spare + r * job->steps * VECTOR_BYTES);

    for (i64 s = 0; s < job->steps; s++, inputs += (P + !is_exact(kind)) * VECTOR_BYTES) {
        const float *step_scales = scales + job->step_group[s];
        UNROLL for (int r = 0; r < R; r++) {
            vi planes[4];
            prefetch(codes[r], s * VECTOR_BYTES + PREFETCH_BYTES);
            split_planes(kind, load(codes[r] + s * VECTOR_BYTES), flip, planes);
            vf scale = kind == STREAM_INT4_WHOLE || is_exact(kind)
                           ? splat(step_scales[r * stride])
                           : spread(step_scales + r * stride, load(job->lane_group + s * LANES));
            UNROLL for (int t = 0; t < T; t++) {
                const vi *x = (const vi *)(inputs + t * token_bytes);
                if (kind == STREAM_EXACT8) {
                    sums[r][t] = (vf)add_dot8((vi)sums[r][t], planes[0], x[0]);
                    continue;
                }
                vi dot = is_exact(kind) ? add_dot16((vi)sums[r][t], planes[0], x[0]) : dot16(planes[0], x[0]);
                UNROLL for (int p = 1; p < P; p++) dot = add_dot16(dot, planes[p], x[p]);
                sums[r][t] = is_exact(kind) ? (vf)dot : sums[r][t] + to_float(dot) * (vf)x[P] * scale;
            }
        }
    }

    const float *group_sums = job->group_sums + token * stride;
    UNROLL for (int r = 0; r < R; r++) {
        if (!is_exact(kind) && kind != STREAM_FP4 && (offset || l->zero.data))
            for (i64 g = 0; g < l->groups; g += LANES) {
                vf zeros = l->zero.data ? zeros_at(l, rows[r], g) + (float)offset : splat(offset);
                vf shift = zeros * (vf)load(scales + r * stride + g);
                UNROLL for (int t = 0; t < T; t++) sums[r][t] -= shift * (vf)load(group_sums + t * stride + g);
            }
        UNROLL for (int t = 0; t < T; t++) {
            float *sum = job->sums + (token + t) * l->rows + rows[r];
            if (!is_exact(kind)) {
                *sum = sum_lanes(sums[r][t]);
                continue;
            }
            /* The offset may wrap the sum around; the true value fits. */
            uint32_t total = -(uint32_t)offset * (uint32_t)(int32_t)group_sums[t * stride];
            for (int i = 0; i < LANES; i++) total += ((vu)sums[r][t])[i];
            *sum = (int32_t)total * scales[r * stride];
        }
    }
}

INLINE void load_float_pair(i64 type, const uint8_t *from, vf *out) {
    if (type == FP8) return load_fp8(from, out);
    out[0] = load_floats(from, type), out[1] = load_floats(from + LANES * type_size(type), type);
}

/* `R` rows by `T` tokens of floats. */
INLINE void float_tile(const stream_job *job, stream_kind kind, int R, int T, const i64 *rows, i64 token, float *scales) {
    const hfq_layer *l = job->call->layer;
    const i64 type = kind == STREAM_EXPANDED ? F32 : F32 + (kind - STREAM_F32), size = type_size(type);
    const i64 stride = scale_stride(l), width = job->width, columns = round_up(l->columns, 2 * LANES);
    const float *inputs = (const float *)job->inputs + token * width;
    const uint8_t *weights[STREAMS];
    vf sums[STREAMS][4], parts[STREAMS][4];
    UNROLL for (int r = 0; r < R; r++) {
        float *zeros = scales + STREAMS * stride, *spare = scales + 2 * STREAMS * stride + r * width;
        const uint8_t *row = weight_row(l, rows[r]);
        if (kind >= STREAM_FP8) load_scales(l, rows[r], scales + r * stride);
        if (kind == STREAM_EXPANDED) {
            for (i64 at = 0; at < l->row_bytes; at += 64) prefetch_far(row, l->row_bytes + at);
            load_zeros(l, rows[r], zeros);
            store(spare + columns - LANES, (vi){0});
            row_grid grid = {scales + r * stride, zeros, groups_align(l, LANES) ? NULL : job->lane_group};
            expand_floats(l, rows[r], 0, l->columns, grid, spare);
            weights[r] = (const uint8_t *)spare;
        } else {
            weights[r] = padded(row, columns * size, row + l->row_bytes, spare);
        }
        UNROLL for (int t = 0; t < T; t++) sums[r][t] = splat(0);
    }
    for (i64 k = 0, g = 0; k < columns; g++) {
        UNROLL for (int r = 0; r < R; r++) UNROLL for (int t = 0; t < T; t++) parts[r][t] = splat(0);
        for (i64 stop = kind == STREAM_FP8 && g + 1 < l->groups ? k + l->group : columns; k < stop; k += 2 * LANES)
            UNROLL for (int r = 0; r < R; r++) {
                vf w[2];
                if (kind != STREAM_EXPANDED)
                    UNROLL for (int at = 0; at < 2 * LANES * size; at += 64) prefetch(weights[r], k * size + at + PREFETCH_BYTES);
                load_float_pair(type, weights[r] + k * size, w);
                UNROLL for (int t = 0; t < T; t++) {
                    parts[r][t] += w[0] * (vf)load(inputs + t * width + k);
                    parts[r][t] += w[1] * (vf)load(inputs + t * width + k + LANES);
                }
            }
        UNROLL for (int r = 0; r < R; r++) UNROLL for (int t = 0; t < T; t++)
            sums[r][t] += kind == STREAM_FP8 ? parts[r][t] * scales[r * stride + g] : parts[r][t];
    }
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int t = 0; t < T; t++)
        job->sums[(token + t) * l->rows + rows[r]] = sum_lanes(sums[r][t]);
}

INLINE void stream_tile(const stream_job *job, stream_kind kind, int T, const i64 *rows, i64 token, float *scratch) {
    const int R = T == 4 && REGISTERS < 32 ? STREAMS / 2 : STREAMS;
    for (int r = 0; r < STREAMS; r += R)
        if (kind < STREAM_F32) integer_tile(job, kind, R, T, rows + r, token, scratch);
        else float_tile(job, kind, R, T, rows + r, token, scratch);
}

/* Item i of the work is row i of each of STREAMS bands of the matrix. A short last band repeats the item's first row. */
INLINE void stream_as(hfq_work *work, stream_kind kind, float *scratch) {
    const stream_job *job = work->job;
    const i64 tokens = job->call->tokens, count = job->call->layer->rows;
    for (i64 item, end; hfq_claim(work, &item, &end);)
        for (; item < end; item++) {
            i64 rows[STREAMS], token = 0;
            for (int r = 0; r < STREAMS; r++) rows[r] = item + r * work->count < count ? item + r * work->count : item;
            for (; token + 4 <= tokens; token += 4) stream_tile(job, kind, 4, rows, token, scratch);
            if (tokens & 2) stream_tile(job, kind, 2, rows, token, scratch);
            if (tokens & 1) stream_tile(job, kind, 1, rows, tokens - 1, scratch);
        }
}

#define STREAM_WORKER(kind) \
    static void run_##kind(hfq_work *work, void *scratch) { stream_as(work, STREAM_##kind, scratch); }
STREAM_WORKER(INT4)
STREAM_WORKER(INT4_WHOLE)
STREAM_WORKER(FP4)
STREAM_WORKER(INT8)
STREAM_WORKER(EXACT16)
STREAM_WORKER(EXACT8)
STREAM_WORKER(F32)
STREAM_WORKER(BF16)
STREAM_WORKER(F16)
STREAM_WORKER(FP8)
STREAM_WORKER(EXPANDED)
