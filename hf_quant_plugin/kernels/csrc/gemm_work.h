/* GEMM: a thread's walk through the matrix. It unpacks a panel, multiplies by it, and writes the sums out. */
#pragma once

#include "bytes.h"
#include "fields.h"
#include "gemm.h"
#include "numbers.h"
#include "shuffles.h"
#include "vector.h"
#include "weights.h"

/* Unpacks part of a weight row into words of two bfloat16. */
INLINE void unpack_bfloats(const hfq_layer *l, i64 row, i64 begin, i64 words, row_grid grid, int32_t *out) {
    float floats[2 * PANEL_WORDS];
    const i64 end = min(begin + 2 * words, l->columns);
    for (i64 k = (end - begin) / LANES * LANES; k < round_up(2 * words, 2 * LANES); k += LANES)
        store(floats + k, (vi){0});
    if (folds_scales(l)) expand_floats(l, row, begin, end, grid, floats);
    else read_floats(weight_row(l, row) + begin * type_size(l->weight.type), l->weight.type, end - begin, floats);
    for (i64 w = 0; w < words; w += LANES) {
        vf pair[2] = {(vf)load(floats + 2 * w), (vf)load(floats + 2 * w + LANES)};
        deal(OF_LANES, pair, 2, 1);
        store(out + w, (vi)((vu)pair[0] >> 16 | (vu)pair[1]));
    }
}

/* Unpacks part of a weight row into words of four bytes, each a code less its zero point plus BYTE_OFFSET. */
INLINE void unpack_bytes(const gemm_job *job, const uint8_t *codes, i64 first_word, i64 words, row_grid grid,
                         int32_t *out) {
    const hfq_layer *l = job->call->layer;
    if (has_byte_codes(l)) {
        vi flip = splat_int((l->weight.type == PACKED) != (DOT8_OFFSET == 128) ? 0x80808080 : 0);
        for (i64 w = 0; w < words; w += LANES) store(out + w, load(codes + 4 * w) ^ flip);
        return;
    }
    fields_to_bytes(codes, &job->shuffles, 4 * words, (uint8_t *)out);
    const void *table = level_table(l);
    const bool has_zero_points = l->zero_point.data;
    const uint8_t offset = BYTE_OFFSET - (table ? 0 : code_middle(l));
    for (i64 w = 0; w < words; w += LANES) {
        vu8 bytes = (vu8)(table ? lookup(table, load(out + w)) : load(out + w)) + offset;
        if (has_zero_points) {
            /* The 4 * LANES columns lie in one group, or half of them do. */
            const i64 last = job->runs - 1, word = first_word + w;
            const int32_t low = grid.shifts[job->run_group[word >> job->run_shift]];
            const int32_t high = grid.shifts[job->run_group[min((word + LANES / 2) >> job->run_shift, last)]];
            bytes -= (vu8)choose(IOTA < LANES / 2, (vi)((vu8){0} + (uint8_t)low), (vi)((vu8){0} + (uint8_t)high));
        }
        store(out + w, (vi)bytes);
    }
}

/* Writes the integer scales of a row's block, which starts at column `begin`. Each is written twice, as int16. */
INLINE void load_integer_scales(const gemm_job *job, i64 row, i64 begin, i64 words, float *out) {
    const hfq_layer *l = job->call->layer;
    const int bits = l->scale_bits, shift = l->group == 16 ? 4 : 5; /* from columns to groups */
    const uint8_t *fields = l->scale.data + row * l->scale_row_bytes + ((begin >> shift) * bits >> 3);
    const uint8_t *end = l->scale.data + l->scale.size;
    prefetch_far(fields, PANEL_ROWS * l->scale_row_bytes);
    for (i64 g = 0; g < 2 * words >> shift; g += LANES) {
        const vu scales = (vu)(scale_fields(fields, end, g, bits, job->scale_map) - scale_middle(l));
        store(out + g, (vi)((scales & 0xFFFF) | scales << 16));
    }
}

/* Unpacks fields of 2 to 7 bits into words of two int16. Each is its code or else its level in `table`, and is
 * multiplied by the integer `scales` unless those are NULL. */
INLINE void unpack_shorts(const gemm_job *job, const uint8_t *codes, i64 words, const void *table, const float *scales,
                          int32_t *out) {
    const field_shuffles shuffles = job->shuffles;
    const vi levels = table ? table_in_blocks(table) : (vi){0};
    const int16_t middle = code_middle(job->call->layer);
    const int shift = job->call->layer->group == 16 ? 3 : 4; /* from words to groups */
    _Pragma("GCC unroll 4") for (i64 w = 0; w < words; w += LANES, codes += shuffles.bits * LANES / 4) {
        const vu16 raised = raise_fields(codes, &shuffles);
        vi16 values = table ? (vi16)shuffle_bytes(levels, (vi)(raised >> 4)) >> 8
                            : (vi16)(raised >> (uint16_t)(16 - shuffles.bits)) - middle;
        if (scales) {
            const float *pair = scales + (w >> shift);
            values *= (vi16)(LANES > 8 ? (vi)spread(pair, IOTA >> shift) : splat_int(*(const int32_t *)pair));
        }
        store(out + w, (vi)values);
    }
}

/* Unpacks one row of the panel. Integer codes lose their zero point and meet no float scale, so they are exact. */
INLINE void unpack_row(const gemm_job *job, i64 row, i64 first_word, row_grid grid, int32_t *out) {
    const hfq_layer *l = job->call->layer;
    const i64 words = min(PANEL_WORDS, job->words - first_word), begin = first_word * word_columns(job->kind);
    const int bits = l->weight.type == FP4 ? 4 : l->weight.type == PACKED ? l->bits : 8 * type_size(l->weight.type);
    const i64 size = PANEL_WORDS * word_columns(job->kind) * bits / 8, offset = begin * bits / 8;
    const uint8_t *codes = weight_row(l, row) + offset;
    /* The next panel lies to the right, or else at the start of the rows below. It may begin inside a line,
     * and shuffles load more than they use. */
    i64 ahead = first_word + words < job->words ? size : PANEL_ROWS * l->row_bytes - offset;
    for (i64 at = 0; at < size + (bits % 4 ? 128 : 64); at += 64) prefetch_far(codes, ahead + at);
    if (job->kind == FLOATS) return expand_floats(l, row, begin, begin + words, grid, (float *)out);
    const bool as_bfloats = HAS_DOT_BF16 && job->kind == BFLOATS;
    if (as_bfloats && l->weight.type != FP4) return unpack_bfloats(l, row, begin, words, grid, out);

    uint8_t spare[4 * PANEL_WORDS + 2 * VECTOR_BYTES];
    codes = padded(codes, size + 2 * VECTOR_BYTES, weight_end(l), spare);
    if (job->kind == BYTES) return unpack_bytes(job, codes, first_word, words, grid, out);
    const void *table = level_table(l);
    if (as_bfloats) {
        const int shift = l->group == 16 ? 3 : 4; /* from words to groups */
        for (i64 w = 0; w < words; w += LANES) {
            vi pairs = (vi)widen_fp4(codes + w);
            vf scale = spread(grid.scales + ((first_word + w) >> shift), IOTA >> shift);
            vf low = to_float((vi)((vu)pairs << 16) >> 16) * scale, high = to_float(pairs >> 16) * scale;
            store(out + w, (vi)((vu)low >> 16 | (vu)high));
        }
    } else if (job->folds_integers) {
        float scales[16 + LANES];
        load_integer_scales(job, row, begin, words, scales);
        if (table) unpack_shorts(job, codes, words, table, scales, out);
        else unpack_shorts(job, codes, words, NULL, scales, out);
    } else if (table) {
        unpack_shorts(job, codes, words, table, NULL, out);
    } else if (bits < 8) {
        unpack_shorts(job, codes, words, NULL, NULL, out);
    } else {
        int16_t flip = l->weight.type == PACKED ? -128 : 0;
        for (i64 w = 0; w < words; w += LANES) store(out + w, (vi)(widen_i8(codes + 2 * w) ^ flip));
    }
    if (!l->zero_point.data) return;
    for (i64 w = 0, run = first_word >> job->run_shift; w < words; run++) {
        int16_t zero_point = grid.shifts[job->run_group[run]];
        for (i64 stop = min(w + job->run_words, words); w < stop; w += LANES)
            store(out + w, (vi)((vi16)load(out + w) - zero_point));
    }
}

/* Starts the sums of `R` rows and `V` vectors of tokens at minus their offsets times the input's sums over groups. */
INLINE void offset_tile(const gemm_job *job, int R, int V, const float *offsets, i64 vector, vf *sums) {
    const i64 groups = job->call->layer->groups;
    const vf *inputs = job->group_sums + vector * groups;
    vf totals[STRIP][2];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) totals[r][v] = splat(0);
    for (i64 g = 0; g < groups; g++)
        UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
            totals[r][v] -= offsets[r * groups + g] * inputs[v * groups + g];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) sums[v * PANEL_ROWS + r] = totals[r][v];
}

/* Starts the sums of rows [first, end), in whole strips, at what their offsets add. `offsets` is scratch. */
static void start_at_offsets(const gemm_job *job, i64 first, i64 end, float *offsets, vf *sums) {
    const hfq_layer *l = job->call->layer;
    for (i64 row = first; row < end; row += STRIP, sums += STRIP) {
        if (end - row < STRIP) memset(offsets, 0, STRIP * l->groups * sizeof *offsets);
        load_offsets(l, row, min(STRIP, end - row), offsets);
        i64 vector = 0;
        for (; vector + 2 <= job->vectors; vector += 2)
            for (int r = 0; r < STRIP; r += STRIP / 2)
                offset_tile(job, STRIP / 2, 2, offsets + r * l->groups, vector, sums + vector * PANEL_ROWS + r);
        if (vector < job->vectors) offset_tile(job, STRIP, 1, offsets, vector, sums + vector * PANEL_ROWS);
    }
}

/* Transposes the sums of `count` rows from `first` on, and writes them to the output. */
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

/* A thread's share of the weight's rows, each multiplied by the job's whole block of tokens. */
static void run_gemm(hfq_work *work, void *scratch) {
    const gemm_job *job = work->job;
    const hfq_layer *l = job->call->layer;
    const i64 stride = job->row_scales, size = table_size(l, PANEL_ROWS);
    const bool has_short_runs = HAS_FAST_BYTES && job->kind == BYTES && job->run_words <= 8;
    const __auto_type multiply = has_short_runs ? multiply_short_runs : multiply_strip;
    panel *p = scratch;
    float *scales = p->tables, *shifts = scales + size, *run_scales = scales;
    vf *sums = (vf *)(shifts + size);
    if (job->kind == BFLOATS && folds_scales(l)) {
        run_scales = shifts;
        for (i64 i = 0; i < size; i++) run_scales[i] = 1;
    }
    for (i64 first, end; hfq_claim(work, &first, &end);) {
        const i64 count = round_up(end - first, STRIP); /* the last row is repeated to fill its strip */
        memset(sums, 0, job->vectors * PANEL_ROWS * sizeof *sums);
        if (job->group_sums) start_at_offsets(job, first, end, shifts, sums);
        if (job->folds_integers) {
            memset(scales, 0, count * stride * sizeof *scales);
            convert_floats(&l->block_scale, first * stride, (end - first) * stride, scales);
        } else {
            load_tables(l, first, count, scales, shifts);
        }
        for (i64 word = 0; word < job->words; word += PANEL_WORDS)
            for (i64 vector = 0; vector < job->vectors; vector += TILE_VECTORS)
                for (i64 r = 0; r < count; r += STRIP) {
                    /* Unpacking a strip just before its first use spreads the memory traffic between the products. */
                    for (i64 i = r; vector == 0 && i < r + STRIP; i++) {
                        row_grid grid = {scales + i * stride, shifts + i * stride, job->column_group};
                        unpack_row(job, min(first + i, end - 1), word, grid, p->weights[i]);
                    }
                    multiply(job, p->weights[r], run_scales + r * stride, word, vector,
                             min(TILE_VECTORS, job->vectors - vector), sums + vector * PANEL_ROWS + r);
                }
        write_panel(job, first, end - first, sums);
    }
}
