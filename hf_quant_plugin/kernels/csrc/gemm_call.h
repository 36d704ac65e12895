/* GEMM: choosing the arithmetic, and transposing the input for it. */

/* Tokens in a block. It bounds the scratch memory, and keeps a thread's sums in its cache. */
#define BLOCK_TOKENS 512

static arithmetic choose_arithmetic(const hfq_layer *l) {
    bool integer = has_byte_codes(l) || has_narrow_fields(l) || l->weight.type == FP4;
    if (!integer || !groups_align(l, l->zero_point.data ? 32 : 16)) return FLOATS;
    if (!has_integer_inputs(l)) return FAST_DOT16 ? SHORTS : FLOATS;
    return HAS_DOT8 && has_byte_codes(l) && l->input_symmetric && !l->zero_point.data ? BYTES : SHORTS;
}

static i64 choose_run_words(const hfq_layer *l, arithmetic kind) {
    if (kind == FLOATS) return PANEL_WORDS;
    /* 256 products of an int16 with a code of up to 255 just fit in int32. */
    i64 columns = has_integer_inputs(l) ? PANEL_WORDS * kind : 256;
    while (!groups_align(l, columns)) columns /= 2;
    return columns / kind;
}

/* Turns a run of `columns`, one token in each lane, into words. */
INLINE void pack_run(const gemm_job *job, i64 vector, i64 run, const vf *columns, i64 words, vf scale) {
    vi *out = job->inputs + vector * job->input_stride + run * job->run_words, total = {0};
    vf inverse = splat(1);
    if (job->kind == SHORTS && !has_integer_inputs(job->call->layer)) {
        vf absmax = {0};
        for (i64 k = 0; k < 2 * words; k++) absmax = raise_absmax(absmax, columns[k]);
        scale *= integer_scale(absmax, 32767, &inverse);
    }
    for (i64 w = 0; w < words; w++, columns += job->kind) {
        if (job->kind == FLOATS) {
            out[w] = (vi)columns[0];
        } else if (job->kind == SHORTS) {
            out[w] = pair16(columns[0] * inverse, columns[1] * inverse);
        } else if (HAS_DOT8) {
            vu even = (vu)pair16(columns[0], columns[2]), odd = (vu)pair16(columns[1], columns[3]);
            out[w] = (vi)((even & 0x00FF00FF) | (odd & 0x00FF00FF) << 8);
            total = add_dot8(total, splat_int(0x01010101), out[w]);
        }
    }
    job->run_scales[vector * job->runs + run] = scale;
    job->run_starts[vector * job->runs + run] = total * -DOT8_OFFSET;
}

/* The extra vector keeps the tokens of a transpose out of each other's cache sets. */
INLINE i64 token_stride(const hfq_layer *l) { return padded_columns(l) + 16; }

static void run_packing(hfq_work *work, void *scratch) {
    const gemm_job *job = work->job;
    const hfq_layer *l = job->call->layer;
    const i64 stride = token_stride(l), panel_columns = PANEL_WORDS * job->kind;
    vf *columns = scratch;
    float *x = (float *)(columns + panel_columns);
    for (i64 vector, end; hfq_claim(work, &vector, &end);) {
        vf scale = {0};
        for (i64 i = 0, token = vector * LANES; i < LANES; i++, token++) {
            bool as_codes = job->kind != FLOATS && has_integer_inputs(l);
            if (token < job->tokens)
                scale[i] = load_token(job->call, job->first_token + token, as_codes, x + i * stride);
            else memset(x + i * stride, 0, stride * sizeof *x);
        }
        for (i64 word = 0; word < job->words; word += PANEL_WORDS) {
            i64 words = min(PANEL_WORDS, job->words - word);
            for (i64 k = 0; k < words * job->kind; k += LANES) {
                vf block[LANES];
                UNROLL for (int i = 0; i < LANES; i++) block[i] = (vf)load(x + i * stride + word * job->kind + k);
                transpose(block);
                UNROLL for (int i = 0; i < LANES; i++) columns[k + i] = block[i];
            }
            for (i64 w = 0; w < words; w += job->run_words)
                pack_run(job, vector, (word + w) / job->run_words, columns + w * job->kind,
                         min(job->run_words, words - w), scale);
        }
    }
}

/* The calls share their input. */
static bool gemm_linears(const hfq_call *call, i64 count) {
    const hfq_layer *l = call->layer;
    gemm_job job = {call, choose_arithmetic(l)};
    if (has_narrow_fields(l)) job.shuffles = make_field_shuffles(l->bits);
    job.words = ceil_div(l->columns, job.kind);
    job.input_stride = job.words + 1;
    job.run_words = choose_run_words(l, job.kind);
    job.runs = ceil_div(job.words, job.run_words);
    const i64 vectors = ceil_div(ceil_div(call->tokens, ceil_div(call->tokens, BLOCK_TOKENS)), LANES);
    const i64 packing = 4 * PANEL_WORDS * VECTOR_BYTES + LANES * token_stride(l) * 4;
    const i64 multiplying = sizeof(panel) + 2 * table_size(l, PANEL_ROWS) * 4 + PANEL_ROWS * vectors * VECTOR_BYTES;
    const i64 scratch_size = round_up(max(packing, multiplying), 64);

    arena memory = {0};
    void *block = NULL;
    uint8_t *scratch;
    for (int pass = 0; pass < 2; pass++) {
        if (pass && !(block = allocate(&memory))) return false;
        job.inputs = take(&memory, vectors * job.input_stride * VECTOR_BYTES);
        job.run_scales = take(&memory, vectors * job.runs * VECTOR_BYTES);
        job.run_starts = take(&memory, vectors * job.runs * VECTOR_BYTES);
        job.run_group = take(&memory, job.runs * 4);
        job.column_group = take(&memory, padded_columns(l) * 4);
        scratch = take(&memory, call->threads * scratch_size);
    }
    for (i64 run = 0; run < job.runs; run++) job.run_group[run] = run * job.run_words * job.kind / l->group;
    if (groups_align(l, LANES)) job.column_group = NULL;
    else column_groups(l, padded_columns(l), job.column_group);

    for (; job.first_token < call->tokens; job.first_token += job.tokens) {
        job.tokens = min(vectors * LANES, call->tokens - job.first_token);
        job.vectors = ceil_div(job.tokens, LANES);
        hfq_run(&(hfq_work){run_packing, &job, job.vectors, 1, 1, scratch, scratch_size, call->threads});
        for (gemm_job each = job; each.call < call + count; each.call++) {
            /* 48 rows are whole strips and whole vectors. */
            const i64 rows = each.call->layer->rows;
            hfq_run(&(hfq_work){run_gemm, &each, rows, 48, PANEL_ROWS, scratch, scratch_size, call->threads});
        }
    }
    free(block);
    return true;
}
