/* Few tokens: choosing the kernel, laying the input out for it, and writing its sums. */

/* Beyond this many columns, a sum of byte products may not fit in int32. */
#define EXACT_COLUMNS 65536

static stream_kind choose_stream(const hfq_layer *l) {
    if (l->weight.type <= F16) return STREAM_F32 + l->weight.type;
    if (l->weight.type == FP8) return groups_align(l, 2 * LANES) ? STREAM_FP8 : STREAM_EXPANDED;
    if (is_packed(l, 4) && l->g_idx.data) return STREAM_SCATTERED;
    if (!groups_align(l, 16)) return STREAM_EXPANDED;
    if (l->weight.type == FP4) return STREAM_FP4;
    if (is_packed(l, 4)) return groups_align(l, 8 * LANES) ? STREAM_INT4_WHOLE : STREAM_INT4;
    if (!has_byte_codes(l)) return STREAM_EXPANDED;
    if (!has_integer_inputs(l) || l->groups > 1 || l->zero.data || l->columns > EXACT_COLUMNS) return STREAM_INT8;
    return HAS_DOT8 && l->input_symmetric ? STREAM_EXACT8 : STREAM_EXACT16;
}

static void map_steps(const stream_job *job, int lane_columns) {
    const hfq_layer *l = job->call->layer;
    int32_t group = 0;
    for (i64 s = 0, column = 0, boundary = l->group; s < job->steps; s++) {
        for (int lane = 0; lane < LANES; lane++, column += lane_columns) {
            if (column >= boundary && group + 1 < l->groups) group++, boundary += l->group;
            if (lane == 0) job->step_group[s] = group;
            job->lane_group[s * LANES + lane] = group - job->step_group[s];
        }
    }
}

/* Lays out one token for split_planes, whose lanes hold `n` columns. `x` is overwritten. */
INLINE void arrange_token(const stream_job *job, int n, i64 token, float *x) {
    const hfq_layer *l = job->call->layer;
    vi *out = (vi *)(job->inputs + token * job->token_bytes);
    for (i64 s = 0; s < job->steps; s++) {
        vf v[8], absmax = {0}, step = splat(1), inverse = step;
        UNROLL for (int i = 0; i < n; i++) v[i] = (vf)load(x + (s * n + i) * LANES);
        deinterleave(v, n);
        if (!has_integer_inputs(l)) {
            UNROLL for (int i = 0; i < n; i++) absmax = raise_absmax(absmax, v[i]);
            step = int16_step(absmax, &inverse);
        }
        vi total = {0}, planes[4];
        UNROLL for (int p = 0; p < n / 2; p++) {
            planes[p] = pair16(v[p] * inverse, v[p + n / 2] * inverse);
            total = add_dot16(total, planes[p], splat_int(0x10001));
        }
        if (job->kind == STREAM_EXACT8) {
            *out++ = (vi)(((vu)planes[0] & 0x00FF00FF) | ((vu)planes[1] & 0x00FF00FF) << 8);
        } else {
            UNROLL for (int p = 0; p < n / 2; p++) *out++ = planes[p];
            if (!is_exact(job->kind)) *out++ = (vi)step;
        }
        store(x + s * LANES, (vi)(to_float(total) * step));
    }
    if (job->kind == STREAM_FP4) return;
    /* These sums cancel most of the kernel's, so their rounding errors would be magnified. */
    i64 lanes = job->steps * LANES, per_group = l->groups > 1 ? l->group / n : lanes;
    for (i64 g = 0; g < l->groups; g++) {
        double total = 0;
        for (i64 i = g * per_group; i < min((g + 1) * per_group, lanes); i++) total += x[i];
        job->group_sums[token * scale_stride(l) + g] = total;
    }
}

static void prepare_stream(const stream_job *job, int lane_columns, float *x) {
    const hfq_call *call = job->call;
    const hfq_layer *l = call->layer;
    bool integer = job->kind < STREAM_F32;
    memset(job->group_sums, 0, call->tokens * scale_stride(l) * sizeof(float));
    if (integer) map_steps(job, lane_columns);
    else if (job->kind >= STREAM_EXPANDED && !groups_align(l, LANES)) column_groups(l, job->width, job->lane_group);
    for (i64 t = 0; t < call->tokens; t++) {
        float *to = integer ? x : (float *)job->inputs + t * job->width;
        job->token_step[t] = load_token(call, t, integer && has_integer_inputs(l), to);
        if (integer) lane_columns == 8 ? arrange_token(job, 8, t, x) : arrange_token(job, 4, t, x);
        if (job->kind == STREAM_SCATTERED) scatter_inputs(job, t);
    }
}

static bool stream_linear(const hfq_call *call) {
    static void (*const workers[])(hfq_work *, void *) = {
        run_INT4, run_INT4_WHOLE, run_FP4, run_INT8, run_EXACT16,  HAS_DOT8 ? run_EXACT8 : NULL,
        run_F32,  run_BF16,       run_F16, run_FP8,  run_EXPANDED, run_SCATTERED,
    };
    const hfq_layer *l = call->layer;
    const i64 tokens = call->tokens, stride = scale_stride(l);
    stream_job job = {call, choose_stream(l), .width = padded_columns(l)};
    bool scattered = job.kind == STREAM_SCATTERED;
    int lane_columns = job.kind <= STREAM_FP4 || scattered ? 8 : 4;
    job.steps = ceil_div(l->columns, lane_columns * LANES);
    job.token_bytes = job.kind < STREAM_F32 ? job.steps * (planes_of(job.kind) + 1) * VECTOR_BYTES : job.width * 4;

    /* A claim is at least 32 KB of weights; smaller layers are done before another thread would have started. */
    i64 unit = ceil_div(32768, l->row_bytes * (scattered ? LANES : STREAMS));
    hfq_work work = {workers[job.kind], &job, .threads = call->threads, .most = l->rows};
    work.count = scattered ? l->rows : ceil_div(l->rows, STREAMS);
    work.unit = scattered ? unit * LANES : unit;
    work.scratch_size = round_up(4 * (scattered ? stride * (2 + tokens * LANES) : STREAMS * (2 * stride + job.width)), 64);

    arena memory = {0};
    void *block = NULL;
    float *x;
    for (int pass = 0; pass < 2; pass++) {
        if (pass && !(block = allocate(&memory))) return false;
        x = take(&memory, job.width * 4);
        job.inputs = take(&memory, tokens * job.token_bytes);
        job.token_step = take(&memory, tokens * 4);
        job.group_sums = take(&memory, tokens * stride * 4);
        job.step_group = take(&memory, job.steps * 4);
        job.lane_group = take(&memory, job.width * 4);
        job.sums = take(&memory, (tokens * l->rows + LANES) * 4);
        work.scratch = take(&memory, work.threads * work.scratch_size);
    }
    prepare_stream(&job, lane_columns, x);
    store(job.sums + tokens * l->rows, (vi){0});
    hfq_run(&work);

    float factor = layer_factor(l) * (job.kind == STREAM_FP4 ? 1.0f / 256 : job.kind == STREAM_FP8 ? FP8_FACTOR : 1);
    for (i64 t = 0; t < tokens; t++)
        for (i64 row = 0; row < l->rows; row += LANES)
            write_output(call, t, row, (vf)load(job.sums + t * l->rows + row) * (factor * job.token_step[t]));
    free(block);
    return true;
}
