/* Rounding columns in turn, each after the errors of those before it. See turns.py. */

#define TURN_VECTORS 4
#define TURN_ROWS (TURN_VECTORS * LANES)

static void run_turns(hfq_work *work, void *scratch) {
    const hfq_turns *t = work->job;
    const grid g = {.bottom = t->bottom, .top = t->top, .first_power = t->first_power, .magic = t->magic};
    float *errors = scratch; /* [columns, TURN_ROWS] */
    for (i64 tile, end; hfq_claim(work, &tile, &end);)
        for (; tile < end; tile++)
            for (i64 i = t->columns - 1; i >= 0; i--) {
                vf sums[TURN_VECTORS] = {0};
                for (i64 j = t->columns - 1; j > i; j--) {
                    float share;
                    memcpy(&share, t->feedback.data + 4 * (i * t->columns + j), 4);
                    UNROLL for (int v = 0; v < TURN_VECTORS; v++)
                        sums[v] += (vf)load(errors + j * TURN_ROWS + v * LANES) * share;
                }
                UNROLL for (int v = 0; v < TURN_VECTORS; v++) {
                    const i64 row = tile * TURN_ROWS + v * LANES, at = i * t->rows + row;
                    vf error = {0};
                    if (row < t->rows) {
                        vf step = floats_at(&t->step, at), zero = t->zero.data ? floats_at(&t->zero, at) : splat(0);
                        vf code = round_to_grid((floats_at(&t->wanted, at) + sums[v]) / step + zero, g);
                        error = floats_at(&t->reference, at) - (code - zero) * step;
                        store_floats((uint8_t *)t->codes.data + 4 * at, F32, t->rows - row, code);
                        store_floats((uint8_t *)t->errors.data + 4 * at, F32, t->rows - row, error);
                    }
                    store(errors + i * TURN_ROWS + v * LANES, (vi)error);
                }
            }
}

static bool quantize_columns(const hfq_turns *t) {
    i64 tiles = ceil_div(t->rows, TURN_ROWS);
    hfq_work work = {run_turns, t, tiles, 2, tiles, .threads = t->threads};
    return run_with_scratch(&work, t->columns * TURN_ROWS * 4);
}
