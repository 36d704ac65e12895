/* RMSNorm. torch spends eight operators on it, and for one token their overhead is all of its cost. */

static void run_norm(hfq_work *work, void *scratch) {
    const hfq_norm *n = work->job;
    const i64 columns = n->columns, width = round_up(columns, LANES), size = type_size(n->x.type);
    float *weight = scratch, *x = weight + width;
    convert_floats(&n->weight, 0, columns, weight);
    for (i64 token, end; hfq_claim(work, &token, &end);)
        for (; token < end; token++) {
            convert_floats(&(hfq_buffer){n->x.data + token * columns * size, columns * size, n->x.type}, 0, columns, x);
            vf squares = {0};
            for (i64 k = 0; k < width; k += LANES) squares += (vf)load(x + k) * (vf)load(x + k);
            float factor = 1 / sqrtf(sum_lanes(squares) / columns + n->epsilon);
            for (i64 k = 0; k < width; k += LANES) {
                vf y = (vf)load(x + k) * factor * ((vf)load(weight + k) + n->offset);
                store_floats(n->out + (token * columns + k) * size, n->x.type, columns - k, y);
            }
        }
}

static bool normalize(const hfq_norm *n) {
    hfq_work work = {run_norm, n, n->tokens, ceil_div(32768, n->columns), n->tokens, .threads = n->threads};
    return run_with_scratch(&work, 2 * round_up(n->columns, LANES) * 4);
}
