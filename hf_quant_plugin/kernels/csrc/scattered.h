/* Few tokens, int4 with g_idx. Neighbouring columns have unrelated scales, and gathering them is slow.
 * So lanes hold rows here: each column is added to its group's sum, and the scales come last. */

INLINE void scatter_words(const stream_job *job, const vf *words, i64 column, i64 token, int T, vf *sums) {
    const float *x = (const float *)job->inputs + token * job->width + column;
    const int32_t *group = job->lane_group + column;
    const i64 width = job->width, tokens = job->call->tokens;
    for (int w = 0; w < LANES; w++, x += 8, group += 8) {
        vu word = (vu)words[w];
        UNROLL for (int j = 0; j < 8; j++) {
            /* Nibbles stay in place, and scatter_inputs has divided by their place values. */
            vf codes = to_float((vi)(j < 7 ? word & 15u << 4 * j : word >> 28));
            vf *sum = sums + group[j] * tokens + token;
            UNROLL for (int t = 0; t < T; t++) sum[t] += codes * x[t * width + j];
        }
    }
}

static void scatter_inputs(const stream_job *job, i64 token) {
    static const float place[8] = {1, 0x1p-4f, 0x1p-8f, 0x1p-12f, 0x1p-16f, 0x1p-20f, 0x1p-24f, 1};
    float *x = (float *)job->inputs + token * job->width, *sums = job->group_sums + token * scale_stride(job->call->layer);
    for (i64 k = 0; k < job->width; k++) {
        sums[job->lane_group[k]] += x[k];
        x[k] *= place[k & 7];
    }
}

static void run_SCATTERED(hfq_work *work, void *scratch) {
    const stream_job *job = work->job;
    const hfq_layer *l = job->call->layer;
    const i64 tokens = job->call->tokens, stride = scale_stride(l);
    float *scales = scratch, *zeros = scales + stride;
    vf *sums = (vf *)(zeros + stride); /* [groups][tokens] */
    for (i64 first, end; hfq_claim(work, &first, &end);)
        for (; first < end; first += LANES) {
            memset(sums, 0, l->groups * tokens * sizeof *sums);
            for (i64 s = 0; s < job->steps; s++) {
                vf words[LANES];
                UNROLL for (int r = 0; r < LANES; r++) {
                    const uint8_t *from = weight_row(l, min(first + r, end - 1)) + s * VECTOR_BYTES;
                    vi spare;
                    prefetch_far(from, LANES * l->row_bytes);
                    words[r] = (vf)load(padded(from, VECTOR_BYTES, weight_end(l), &spare));
                }
                deinterleave(words, LANES);
                i64 token = 0;
                for (; token + 4 <= tokens; token += 4) scatter_words(job, words, s * 8 * LANES, token, 4, sums);
                if (tokens & 2) scatter_words(job, words, s * 8 * LANES, token, 2, sums);
                if (tokens & 1) scatter_words(job, words, s * 8 * LANES, tokens - 1, 1, sums);
            }
            for (i64 row = first; row < min(first + LANES, end); row++) {
                load_scales(l, row, scales);
                load_zeros(l, row, zeros);
                for (i64 t = 0; t < tokens; t++) {
                    float total = 0;
                    for (i64 g = 0; g < l->groups; g++) {
                        float zero = 8 + (l->zero.data ? zeros[g] : 0);
                        total += scales[g] * (sums[g * tokens + t][row - first] - zero * job->group_sums[t * stride + g]);
                    }
                    job->sums[t * l->rows + row] = total;
                }
            }
        }
}
