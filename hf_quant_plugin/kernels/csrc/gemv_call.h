/* GEMV: choosing the kernel, and laying the input out for it. */
#pragma once

#include "activations.h"
#include "arena.h"
#include "bytes.h"
#include "fields.h"
#include "gemv.h"
#include "gemv_ggml.h"
#include "gemv_work.h"
#include "shuffles.h"
#include "vector.h"
#include "weights.h"

/* Beyond this many columns, a sum of byte products may not fit in int32. */
#define EXACT_COLUMNS 65536

/* Returns the fastest kind of GEMV that can read the layer. */
static gemv_kind choose_gemv(const hfq_layer *l) {
    if (l->weight.type == F32) return GEMV_F32;
    if (l->weight.type == BF16) return GEMV_BF16;
    if (l->weight.type == F16) return GEMV_F16;
    if (l->weight.type == FP8) return groups_align(l, 2 * LANES) ? GEMV_FP8 : GEMV_EXPANDED;
    if (!groups_align(l, 16)) return GEMV_EXPANDED;
    if (l->weight.type == FP4) return has_fp4_inputs(l) ? GEMV_FP4_BYTES : GEMV_FP4;
    if (l->levels.data) return GEMV_LEVELS;
    if (is_packed(l, 4))
        return groups_align(l, 16 * LANES)  ? GEMV_INT4_DOUBLE
               : groups_align(l, 8 * LANES) ? GEMV_INT4_SINGLE
                                            : GEMV_INT4;
    if (has_narrow_fields(l)) {
        if (l->bits == 2) return groups_align(l, 32) ? GEMV_INT2 : l->group == 16 ? GEMV_INT2_LANES : GEMV_EXPANDED;
        if (l->bits == 3) return groups_align(l, 16 * LANES) ? GEMV_INT3_DOUBLE : GEMV_INT3;
        if (HAS_PICK_BITS) return GEMV_PICKED;
        if (!groups_align(l, 32)) return l->bits == 6 ? GEMV_INT6_HALF : GEMV_EXPANDED;
        return l->bits == 5 ? GEMV_INT5 : l->bits == 6 ? GEMV_INT6 : GEMV_INT7;
    }
    if (!has_byte_codes(l)) return GEMV_EXPANDED;
    if (has_integer_inputs(l) && l->groups == 1 && !l->zero_point.data && l->columns <= EXACT_COLUMNS)
        return HAS_DOT8 && l->input_symmetric ? GEMV_EXACT8 : GEMV_EXACT16;
    return groups_align(l, 8 * LANES) ? GEMV_INT8_DOUBLE : GEMV_INT8;
}

/* Fills in the job's chunk_group and lane_group. */
static void map_chunks(const gemv_job *job) {
    const hfq_layer *l = job->call->layer;
    const i64 columns = GEMV[job->kind].lane_columns * GEMV[job->kind].chunk_vectors;
    const int lanes = groups_align(l, columns * LANES) ? 1 : LANES;
    int32_t group = 0;
    for (i64 s = 0, boundary = l->group; s < job->chunks; s++) {
        store(job->lane_group + s * LANES, (vi){0});
        for (int lane = 0; lane < lanes; lane++) {
            if ((s * LANES + lane) * columns >= boundary && group + 1 < l->groups) group++, boundary += l->group;
            if (lane == 0) job->chunk_group[s] = group;
            job->lane_group[s * LANES + lane] = group - job->chunk_group[s];
        }
    }
}

/* Writes the input planes that meet one vector of codes, from its `n` columns. Returns the sum in each lane. */
INLINE vi write_planes(gemv_kind kind, int n, const vf *columns, vf inverse, vi *out) {
    vi total = {0};
    vu16 pairs[8];
    UNROLL for (int p = 0; p < n / 2; p++) {
        const int place = place_value(kind, p);
        const vf factor = place == 1 ? inverse : inverse / (float)place;
        vf first = columns[p], second = columns[p + n / 2];
        if (HAS_PICK_BITS && n == 8 && kind == GEMV_PICKED)
            first = columns[p % 2 * 4 + p / 2], second = columns[p % 2 * 4 + p / 2 + 2];
        pairs[p] = (vu16)pair16(first * factor, second * factor);
        total = add_dot16(total, (vi)pairs[p], splat_int(0x10001 * place));
    }
    if (kind == GEMV_EXACT8) out[0] = low_bytes(pairs[0], pairs[1]);
    else if (n == 4 || !GEMV[kind].byte_planes) UNROLL for (int p = 0; p < n / 2; p++) out[p] = (vi)pairs[p];
    else UNROLL for (int p = 0; p < n / 4; p++) {
        if (kind == GEMV_FP4_BYTES) {
            out[p] = low_bytes(pairs[p], pairs[p + 2]);
        } else {
            /* The low byte is signed too, so the high one rounds to nearest. */
            out[2 * p] = low_bytes(pairs[p], pairs[p + n / 4]);
            out[2 * p + 1] = low_bytes((pairs[p] + 128) >> 8, (pairs[p + n / 4] + 128) >> 8);
        }
    }
    return total;
}

/* Reorders two vectors' inputs, which have 16 columns in each block, as mask_fields has the two halves' codes. */
INLINE void order_halves(int bits, vf v[2][16]) {
    UNROLL for (int i = 0; i < 4; i++) deal(OF_BLOCKS, (vf *)v + i, 2, 16);
    if (bits % 2 == 0) return;
    UNROLL for (int u = 0; u < 2; u++) UNROLL for (int i = 0; i < 4; i += 2) {
        deal(IN_BLOCKS, v[u] + i, 2, 1);
        v[u][i + 1] = (vf)shuffle_bytes((vi)v[u][i + 1], masked_order(bits, 1) / 2 * 0x04040404 + 0x03020100);
    }
}

/* Lays out one token for split_planes, whose lanes hold `n` columns. Leaves the sum of each lane in `x`. */
INLINE void arrange_token(const gemv_job *job, int n, i64 token, float *x) {
    const gemv_kind kind = job->kind;
    const bool quantizes = !has_integer_inputs(job->call->layer);
    const int vectors = GEMV[kind].chunk_vectors;
    /* Any FP4 value divides 120, so that a lane of them is held exactly. */
    const float top = kind == GEMV_FP4_BYTES ? 120 : 127 * 256;
    const vf unplace = 1 / lane_places(kind);
    const int shared = job->loop ? group_lanes(job->loop->grid) : 1; /* the lanes that share a scale */
    vi *out = (vi *)(job->inputs + token * job->token_bytes);
    for (i64 s = 0; s < job->chunks; s++) {
        vf v[2][16], absmax = {0}, inverse = splat(GEMV[kind].codes_in_place ? 4 : 1), scale = 1 / inverse;
        vi total = {0};
        for (int u = 0; u < vectors; u++) {
            UNROLL for (int i = 0; i < n; i++) v[u][i] = (vf)load(x + ((s * vectors + u) * n + i) * LANES);
            if (n == 4 && GEMV[kind].masked_bits) deal(OF_BLOCKS, v[u], 4, 1);
            else deinterleave(v[u], n);
        }
        if (n == 4 && GEMV[kind].masked_bits && vectors == 2) order_halves(GEMV[kind].masked_bits, v);
        for (int u = 0; quantizes && u < vectors; u++)
            UNROLL for (int i = 0; i < n; i++) absmax = raise_absmax(absmax, v[u][i]);
        for (int apart = 1; apart < shared; apart *= 2)
            absmax = raise_absmax(absmax, (vf)shuffle_bytes((vi)absmax, (IOTA % 4 ^ apart) * 0x04040404 + 0x03020100));
        if (quantizes) scale = integer_scale(absmax, top, &inverse);
        for (int u = 0; u < vectors; u++, out += input_planes(kind)) total += write_planes(kind, n, v[u], inverse, out);
        if (!GEMV[kind].exact) *out++ = (vi)(scale * unplace);
        store(x + s * LANES, (vi)(to_float(total) * scale));
    }
}

/* Sums one token's input over each group, which is what the shifts and the codes' offset multiply. */
static void sum_groups(const gemv_job *job, const float *lane_sums, float *out) {
    const hfq_layer *l = job->call->layer;
    const i64 lanes = job->chunks * LANES, factor = has_shifts(l) ? 1 : code_offset(l, job->kind);
    const i64 lane_columns = GEMV[job->kind].lane_columns * GEMV[job->kind].chunk_vectors;
    const i64 per_group = l->groups > 1 ? l->group / lane_columns : lanes;
    memset(out, 0, scale_stride(l) * sizeof *out);
    if (factor == 0) return;
    for (i64 g = 0; g < l->groups; g++) {
        /* These sums cancel most of the kernel's, so their rounding errors would be magnified. */
        double total = 0;
        for (i64 i = g * per_group; i < min((g + 1) * per_group, lanes); i++) total += lane_sums[i];
        /* An exact sum is cast to an integer later, which a NaN must not be. The token's scale carries that. */
        out[g] = GEMV[job->kind].exact && !(total > -0x1p24 && total < 0x1p24) ? 0 : total * factor;
    }
}

/* Lays out every token of the input as the job's kind reads it. `x` is scratch for one token. */
static void prepare_gemv(const gemv_job *job, float *x) {
    const hfq_call *call = job->call;
    const hfq_layer *l = call->layer;
    bool integer = !has_floats(job->kind);
    if (integer) map_chunks(job);
    else if (job->kind == GEMV_EXPANDED && !groups_align(l, LANES)) column_groups(l, job->width, job->lane_group);
    for (i64 t = 0; t < call->tokens; t++) {
        float *to = integer ? x : (float *)job->inputs + t * job->width;
        job->token_scale[t] = load_token(call, t, integer && has_integer_inputs(l), to);
        if (!integer) continue;
        if (has_two_bits(job->kind)) arrange_token(job, 16, t, x);
        else if (GEMV[job->kind].lane_columns == 8) arrange_token(job, 8, t, x);
        else arrange_token(job, 4, t, x);
        sum_groups(job, x, job->group_sums + t * scale_stride(l));
        if (job->loop) prepare_terms(job, t);
    }
}

/* Returns the job for a call, with its buffers taken from the arena but not yet filled. */
static gemv_job plan_gemv(const hfq_call *call, arena *memory) {
    const hfq_layer *l = call->layer;
    gemv_job job = {call, choose_gemv(l), .width = padded_columns(l)};
    job.chunks = ceil_div(l->columns, chunk_columns(job.kind));
    job.token_bytes = has_floats(job.kind) ? job.width * 4 : job.chunks * chunk_inputs(job.kind) * VECTOR_BYTES;
    job.inputs = take(memory, call->tokens * job.token_bytes);
    job.token_scale = take(memory, call->tokens * 4);
    job.group_sums = take(memory, call->tokens * scale_stride(l) * 4);
    job.loop = choose_ggml_loop(call, job.kind);
    if (job.loop) job.terms = take(memory, call->tokens * count_terms(l) * sizeof *job.terms);
    job.chunk_group = take(memory, job.chunks * 4);
    job.lane_group = take(memory, job.width * 4);
    if (GEMV[job.kind].shuffled) job.shuffles = make_field_shuffles(l->bits);
    return job;
}

/* Runs several calls by GEMV. They are one piece of work, so that the threads meet only once. */
static bool gemv_linears(const hfq_call *calls, i64 count) {
    hfq_work work = {run_gemv, .most = INT32_MAX, .threads = calls->threads};
    /* A claim is at least 16 KB of weights; smaller layers are done before another thread would have started. */
    work.unit = ceil_div(16384, calls->layer->row_bytes * BANDS * LANES * calls->tokens);
    i64 width = 0;
    for (i64 i = 0; i < count; i++) {
        work.scratch_size = max(work.scratch_size, gemv_scratch_size(calls + i));
        width = max(width, padded_columns(calls[i].layer));
    }
    arena memory = {0};
    do {
        float *x = take(&memory, width * 4);
        gemv_job *jobs = take(&memory, count * sizeof *jobs), job;
        work.job = jobs, work.scratch = take(&memory, work.threads * work.scratch_size), work.count = 0;
        for (i64 i = 0; i < count; i++, work.count += job.items) {
            if (i == 0 || !share_input(calls + i - 1, calls + i)) {
                job = plan_gemv(calls + i, &memory);
                if (memory.block) prepare_gemv(&job, x);
            }
            job.call = calls + i, job.first_item = work.count;
            job.items = ceil_div(calls[i].layer->rows, BANDS * LANES);
            if (memory.block) jobs[i] = job;
        }
    } while (next_pass(&memory));
    if (!memory.block) return false;
    hfq_run(&work);
    hfq_release(memory.block);
    return true;
}
