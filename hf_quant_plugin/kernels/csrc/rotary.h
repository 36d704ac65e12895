/* The rotary embedding, which costs torch sixteen operators for each layer. */

static void rotate_heads(const hfq_rotary *r, int which, i64 token, const float *cosines, const float *sines,
                         float *x) {
    const hfq_buffer *states = &r->states[which];
    const i64 width = r->width, half = width / 2, size = type_size(states->type);
    const i64 heads = states->size / (r->tokens * width * size);
    for (i64 first = token * heads * width; first < (token + 1) * heads * width; first += width) {
        convert_floats(states, first, width, x);
        for (i64 k = 0; k < half; k += LANES) {
            vf low = (vf)load(x + k), high = (vf)load(x + half + k);
            vf new_low = low * (vf)load(cosines + k) - high * (vf)load(sines + k);
            vf new_high = high * (vf)load(cosines + half + k) + low * (vf)load(sines + half + k);
            store_floats(r->out[which] + (first + k) * size, states->type, half - k, new_low);
            store_floats(r->out[which] + (first + half + k) * size, states->type, half - k, new_high);
        }
    }
}

static void run_rotary(hfq_work *work, void *scratch) {
    const hfq_rotary *r = work->job;
    const i64 stride = r->width + LANES, positions = r->cosines.size / (r->width * type_size(r->cosines.type));
    float *cosines = memset(scratch, 0, 3 * stride * 4), *sines = cosines + stride;
    for (i64 token, end; hfq_claim(work, &token, &end);)
        for (; token < end; token++) {
            convert_floats(&r->cosines, token % positions * r->width, r->width, cosines);
            convert_floats(&r->sines, token % positions * r->width, r->width, sines);
            for (int which = 0; which < 2; which++) rotate_heads(r, which, token, cosines, sines, sines + stride);
        }
}

static bool rotate(const hfq_rotary *r) {
    hfq_work work = {run_rotary, r, r->tokens, 8, r->tokens, .threads = r->threads};
    return run_with_scratch(&work, 3 * (r->width + LANES) * 4);
}
