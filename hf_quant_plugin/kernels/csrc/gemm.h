/* GEMM for prefill, which is compute-bound. Lanes hold tokens, and each weight is broadcast, so weights are
 * never transposed: a thread unpacks a panel of rows by PANEL_WORDS into its cache, and uses it for every token.
 *
 * A word is 32 bits of neighbouring columns: one float, two int16 or four bytes. Integer sums are scaled
 * and added to float sums after each run, a stretch of columns that lies inside one group. */

#define PANEL_WORDS 128
#define PANEL_ROWS 96
#define STRIP 12 /* rows unpacked at a time */
#define TILE_VECTORS (REGISTERS / 8)

typedef enum { FLOATS = 1, SHORTS = 2, BYTES = 4 } arithmetic; /* the value is the columns in a word */

typedef struct {
    const hfq_call *call;
    arithmetic kind;
    i64 first_token, tokens, vectors; /* this block of the input; a vector is LANES tokens */
    i64 words, run_words, runs;
    i64 input_stride;
    vi *inputs;     /* [vectors][input_stride] words */
    vf *run_scales;  /* [vectors][runs] */
    vi *run_starts; /* [vectors][runs]: what cancels DOT8_OFFSET */
    int32_t *run_group, *column_group;
    field_shuffles shuffles;
} gemm_job;

typedef struct {
    int32_t weights[PANEL_ROWS][PANEL_WORDS];
    float tables[]; /* scales and zero points, each a table of PANEL_ROWS; then sums, [vectors][PANEL_ROWS] vectors */
} panel;

/* `R` rows by `V` vectors of tokens, over the panel that starts at `first_word`. */
INLINE void gemm_tile(const gemm_job *job, arithmetic kind, int R, int V, const int32_t *weights, const float *scales,
                       i64 first_word, i64 vector, vf *sums) {
    const i64 end = min(PANEL_WORDS, job->words - first_word), stride = job->call->layer->groups;
    const i64 input_stride = job->input_stride, run_words = job->run_words, runs = job->runs;
    const vi *inputs = job->inputs + vector * input_stride + first_word;
    for (i64 w = 0, run = first_word / run_words; w < end; run++) {
        /* One array for each type: GCC spills sums that are cast back and forth. */
        vi parts[STRIP][TILE_VECTORS];
        vf floats[STRIP][TILE_VECTORS];
        UNROLL for (int v = 0; v < V; v++) {
            vi start = kind == BYTES ? job->run_starts[(vector + v) * runs + run] : (vi){0};
            UNROLL for (int r = 0; r < R; r++) parts[r][v] = start, floats[r][v] = splat(0);
        }
        i64 stop = min(w + run_words, end);
        _Pragma("GCC unroll 2") do {
            vi x[TILE_VECTORS];
            UNROLL for (int v = 0; v < V; v++) x[v] = inputs[v * input_stride + w];
            UNROLL for (int r = 0; r < R; r++) {
                const int32_t *word = weights + r * PANEL_WORDS + w;
                UNROLL for (int v = 0; v < V; v++) {
                    if (kind == FLOATS) floats[r][v] += *(const float *)word * (vf)x[v];
                    else if (kind == SHORTS) parts[r][v] = add_dot16(parts[r][v], splat_int(*word), x[v]);
                    else parts[r][v] = add_dot8(parts[r][v], splat_int(*word), x[v]);
                }
            }
        } while (++w < stop);
        const float *scale = scales + job->run_group[run];
        UNROLL for (int v = 0; v < V; v++) {
            vf input_scale = job->run_scales[(vector + v) * runs + run];
            UNROLL for (int r = 0; r < R; r++)
                sums[v * PANEL_ROWS + r] +=
                    kind == FLOATS ? floats[r][v] : to_float(parts[r][v]) * input_scale * scale[r * stride];
        }
    }
}

/* STRIP rows by `count` vectors. Narrow tiles are taller, to keep enough sums in flight. */
INLINE void strip_as(const gemm_job *job, arithmetic kind, const int32_t *weights, const float *scales, i64 first_word,
                     i64 vector, i64 count, vf *sums) {
    UNROLL for (int V = 1; V <= TILE_VECTORS; V++) {
        const int R = 2 * V <= TILE_VECTORS ? STRIP : STRIP / 2;
        if (count != V) continue;
        _Pragma("GCC unroll 1") for (int r = 0; r < STRIP; r += R)
            gemm_tile(job, kind, R, V, weights + r * PANEL_WORDS, scales + r * job->call->layer->groups, first_word,
                       vector, sums + r);
    }
}

static __attribute__((noinline)) void multiply_strip(const gemm_job *job, const int32_t *weights, const float *scales,
                                                     i64 first_word, i64 vector, i64 count, vf *sums) {
    if (HAS_DOT8 && job->kind == BYTES) strip_as(job, BYTES, weights, scales, first_word, vector, count, sums);
    else if (job->kind == SHORTS) strip_as(job, SHORTS, weights, scales, first_word, vector, count, sums);
    else strip_as(job, FLOATS, weights, scales, first_word, vector, count, sums);
}

/* One row of the panel. Integer codes lose their zero point and stay unscaled, so they are exact. */
INLINE void unpack_row(const gemm_job *job, i64 row, i64 first_word, row_grid grid, int32_t *out) {
    const hfq_layer *l = job->call->layer;
    const i64 words = min(PANEL_WORDS, job->words - first_word), begin = first_word * job->kind;
    const int bits = l->weight.type == FP4 ? 4 : l->weight.type == PACKED ? l->bits : 8 * type_size(l->weight.type);
    const i64 size = PANEL_WORDS * job->kind * bits / 8, offset = begin * bits / 8;
    const uint8_t *codes = weight_row(l, row) + offset;
    /* The next panel lies to the right, or else at the start of the rows below. */
    i64 ahead = first_word + words < job->words ? size : PANEL_ROWS * l->row_bytes - offset;
    for (i64 at = 0; at < size; at += 64) prefetch_far(codes, ahead + at);
    if (job->kind == FLOATS) return expand_floats(l, row, begin, begin + words, grid, (float *)out);

    uint8_t spare[4 * PANEL_WORDS + 2 * VECTOR_BYTES], bytes[4 * PANEL_WORDS];
    codes = padded(codes, size + 2 * VECTOR_BYTES, weight_end(l), spare);
    if (job->kind == BYTES) {
        vi flip = splat_int((l->weight.type == PACKED) != (DOT8_OFFSET == 128) ? 0x80808080 : 0);
        for (i64 w = 0; w < words; w += LANES) store(out + w, load(codes + 4 * w) ^ flip);
    } else if (l->weight.type == FP4) {
        for (i64 w = 0; w < words; w += LANES) store(out + w, (vi)widen_fp4(codes + w));
    } else if (bits == 4) {
        for (i64 w = 0; w < words; w += LANES) store(out + w, (vi)(widen_nibbles(codes + w) - 8));
    } else if (bits < 8) {
        const int16_t middle = 1 << (bits - 1);
        fields_to_bytes(codes, &job->shuffles, 2 * words, bytes);
        for (i64 w = 0; w < words; w += LANES) store(out + w, (vi)(widen_i8(bytes + 2 * w) - middle));
    } else {
        int16_t flip = l->weight.type == PACKED ? -128 : 0;
        for (i64 w = 0; w < words; w += LANES) store(out + w, (vi)(widen_i8(codes + 2 * w) ^ flip));
    }
    if (!l->zero_point.data) return;
    for (i64 w = 0, run = first_word / job->run_words; w < words; run++) {
        int16_t zero_point = grid.zero_points[job->run_group[run]];
        for (i64 stop = min(w + job->run_words, words); w < stop; w += LANES)
            store(out + w, (vi)((vi16)load(out + w) - zero_point));
    }
}

static void write_panel(const gemm_job *job, i64 first, i64 count, const vf *sums) {
    float factor = layer_factor(job->call->layer);
    for (i64 vector = 0; vector < job->vectors; vector++)
        for (i64 r = 0; r < count; r += LANES) {
            vf block[LANES];
            UNROLL for (int i = 0; i < LANES; i++) block[i] = sums[vector * PANEL_ROWS + r + i] * factor;
            transpose(block);
            for (i64 i = 0; i < min(LANES, job->tokens - vector * LANES); i++)
                write_output(job->call, job->first_token + vector * LANES + i, first + r, block[i]);
        }
}

static void run_gemm(hfq_work *work, void *scratch) {
    const gemm_job *job = work->job;
    const hfq_layer *l = job->call->layer;
    const i64 stride = l->groups, size = table_size(l, PANEL_ROWS);
    panel *p = scratch;
    float *scales = p->tables, *zero_points = scales + size;
    vf *sums = (vf *)(zero_points + size);
    for (i64 first, end; hfq_claim(work, &first, &end);) {
        const i64 count = round_up(end - first, STRIP); /* the last row is repeated to fill its strip */
        load_tables(l, first, count, scales, zero_points);
        memset(sums, 0, job->vectors * PANEL_ROWS * sizeof *sums);
        for (i64 word = 0; word < job->words; word += PANEL_WORDS)
            for (i64 vector = 0; vector < job->vectors; vector += TILE_VECTORS)
                for (i64 r = 0; r < count; r += STRIP) {
                    /* Unpacking a strip just before its first use spreads the memory traffic between the products. */
                    for (i64 i = r; vector == 0 && i < r + STRIP; i++) {
                        row_grid grid = {scales + i * stride, zero_points + i * stride, job->column_group};
                        unpack_row(job, min(first + i, end - 1), word, grid, p->weights[i]);
                    }
                    multiply_strip(job, p->weights[r], scales + r * stride, word, vector,
                                   min(TILE_VECTORS, job->vectors - vector), sums + vector * PANEL_ROWS + r);
                }
        write_panel(job, first, end - first, sums);
    }
}
