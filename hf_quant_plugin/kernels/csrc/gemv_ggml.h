/* GEMV for a few tokens on llama.cpp's grids, which is what decoding them takes.
 *
 * Their groups are so small that tables of float scales would cost up to as much as the products. So the chunks of a
 * block of BLOCK_COLUMNS are unrolled, and the scales and offsets are unpacked in registers beside them. The codes and
 * the input are read as in gemv.h, except that the input has one scale for each group. */
#pragma once

#include "fields.h"
#include "gemv.h"
#include "shuffles.h"
#include "vector.h"
#include "weights.h"

/* Up to this many tokens go through a loop one by one. For more, the tiles of gemv.h make up for their tables. */
#define GGML_TOKENS 3

/* The constants of one grid's loop. Its scales are float16 if `scale_bits` is 0. Integer ones are signed if the grid
 * has no offsets. */
typedef struct {
    gemv_kind kind;
    int bits, group, scale_bits;
    bool has_offsets;
} ggml_grid;

#define PICKED_OR(kind) (HAS_PICK_BITS ? GEMV_PICKED : kind)
#define GEMV_INT4_BY_32 (LANES == 4 ? GEMV_INT4_SINGLE : GEMV_INT4)
// clang-format off
#define GGML_GRIDS(X)                                      \
    X(Q2_K,   GEMV_INT2_LANES,           2, 16, 4, true)   \
    X(Q3_K,   GEMV_INT3,                 3, 16, 6, false)  \
    X(IQ4_XS, GEMV_LEVELS,               4, 32, 6, false)  \
    X(IQ4_NL, GEMV_LEVELS,               4, 32, 0, false)  \
    X(Q4_0,   GEMV_INT4_BY_32,           4, 32, 0, false)  \
    X(Q4_1,   GEMV_INT4_BY_32,           4, 32, 0, true)   \
    X(Q4_K,   GEMV_INT4_BY_32,           4, 32, 6, true)   \
    X(Q5_K,   PICKED_OR(GEMV_INT5),      5, 32, 6, true)   \
    X(Q6_K,   PICKED_OR(GEMV_INT6_HALF), 6, 16, 8, false)
// clang-format on

/* Consecutive rows of such a layer. 16 bytes can be read past each row's scales and offsets. */
typedef struct {
    const uint8_t *codes, *scales, *offsets;
    const float *block_scales, *block_offsets;
    i64 count;
} ggml_rows;

/* What the input adds to one vector of a block's groups. A block with fewer groups than lanes has zeros in the rest. */
typedef struct group_terms {
    vf factor, middle; /* a masked scale times the first, less the second, is the scale times the input's scale */
    vf sums;           /* the input's sums over groups, in units that suit the masked offsets or else those products */
} group_terms;

/* Returns the number of group_terms that one token has. */
INLINE i64 count_terms(const hfq_layer *l) { return l->blocks * ceil_div(BLOCK_COLUMNS / l->group, LANES); }

INLINE int block_groups(ggml_grid grid) { return BLOCK_COLUMNS / grid.group; }

/* Returns the number of lanes that a group takes in a chunk. A vector of scales serves that many chunks. */
INLINE int group_lanes(ggml_grid grid) { return grid.group * LANES / chunk_columns(grid.kind); }

/* Returns the group that each lane of a vector of scales holds. The lanes of a group hold one scale for each chunk, so
 * that a chunk finds its own with a shuffle inside blocks of four lanes. */
INLINE vi group_of_lane(ggml_grid grid, vi lane) {
    const int shared = group_lanes(grid);
    return lane % shared * (LANES / shared) + lane / shared;
}

INLINE vi scale_order(ggml_grid grid) { return group_of_lane(grid, IOTA); }

/* Returns the bits by which masked_fields leaves each lane of a block's `vector` shifted. */
INLINE vi masked_shifts(ggml_grid grid, int vector) {
    return (scale_order(grid) * grid.scale_bits & 7) + (grid.scale_bits == 4 ? vector % 2 * 8 : 0);
}

/* Returns one `vector` of a block's scales or offsets, in scale_order. Integers are masked where they lie. */
INLINE vf masked_fields(ggml_grid grid, const uint8_t *block, int vector) {
    const int bits = grid.scale_bits, size = LANES * bits / 8;
    if (!bits) {
        /* Each lane fetches the float16 for two lanes of the result. */
        const vi low = group_of_lane(grid, 2 * IOTA), high = group_of_lane(grid, 2 * IOTA + 1);
        const vi halves = lookup(block + vector * LANES * 2, ((low | high << 16) * 0x202 + 0x01000100) & 0x0F0F0F0F);
        return load_floats((const uint8_t *)&halves, F16);
    }
    /* A field of 4 bits lies in one byte, so a lane's second byte can serve the next vector, which saves a shuffle. */
    const int first = bits == 4 ? vector / 2 * 2 : vector, second = bits == 4 ? size : 1;
    const vi bytes = (scale_order(grid) * bits >> 3) * 0x101 + second * 0x100;
    const vi mask = splat_int((1 << bits) - 1) << masked_shifts(grid, vector);
    return to_float(lookup(block + first * size, bytes & 0x0F0F) & mask);
}

/* Returns `sum` plus the products of the first `chunks` chunks of a row's block, whose inputs are `x` and `terms`. */
INLINE vf add_block(ggml_grid grid, const unpacker *constants, const ggml_rows *row, i64 block, int chunks,
                    const vi *x, const group_terms *terms, vf sum) {
    const gemv_kind kind = grid.kind;
    const int columns = chunk_columns(kind), step = columns * grid.bits / 8, shared = group_lanes(grid);
    const i64 fields_at = block * (block_groups(grid) * (grid.scale_bits ? grid.scale_bits : 16) / 8);
    const uint8_t *codes = row->codes + block * (BLOCK_COLUMNS * grid.bits / 8);
    /* Adding to minus zero changes nothing, so the compiler leaves the first additions out. */
    vf scales = {0}, products = splat(-0.0f), offsets = splat(-0.0f);
    UNROLL for (int at = 0; at < BLOCK_COLUMNS * grid.bits / 8; at += 64) prefetch_stream(codes, at);
    vi planes[2][4];
    /* Unpacking one chunk ahead spreads out the instructions that wait for each other. At 2 bits it would spill. */
    const int ahead = !has_two_bits(kind);
    if (ahead) split_chunk(kind, constants, codes, step, planes[0]);
    UNROLL for (int c = 0; c < BLOCK_COLUMNS / columns; c++, x += chunk_inputs(kind)) {
        if (c >= chunks) break;
        if (c + ahead < chunks) split_chunk(kind, constants, codes + (c + ahead) * step, step, planes[(c + ahead) % 2]);
        if (c % shared == 0) {
            const group_terms *each = terms + c / shared;
            scales = masked_fields(grid, row->scales + fields_at, c / shared) * each->factor;
            if (grid.has_offsets) offsets += masked_fields(grid, row->offsets + fields_at, c / shared) * each->sums;
            if (!grid.has_offsets && grid.scale_bits) scales -= each->middle;
            if (!grid.has_offsets) products -= scales * each->sums;
        }
        const vi dot = chunk_dot(kind, planes[c % 2], x);
        const vi lanes = (IOTA % 4 / shared * shared + c % shared) * 0x04040404 + 0x03020100;
        products += to_float(dot) * (shared == 1 ? scales : (vf)shuffle_bytes((vi)scales, lanes));
    }
    if (!grid.scale_bits) return sum + (grid.has_offsets ? products - offsets : products);
    if (grid.has_offsets) sum -= offsets * row->block_offsets[block];
    return sum + products * row->block_scales[block];
}

/* Writes the products of some rows and one token. The lanes of each are still to be added up. */
INLINE void multiply_rows(const gemv_job *job, ggml_grid grid, const ggml_rows *rows, i64 token, vf *out) {
    const hfq_layer *l = job->call->layer;
    const unpacker constants = make_unpacker(job, grid.kind);
    const int each = BLOCK_COLUMNS / chunk_columns(grid.kind), rest = job->chunks % each;
    const i64 whole = job->chunks / each, blocks = l->blocks;
    const i64 row_bytes = l->row_bytes, field_bytes = l->scale_row_bytes;
    const group_terms *first_terms = job->terms + token * count_terms(l);
    const vi *inputs = (const vi *)(job->inputs + token * job->token_bytes);
    for (ggml_rows row = *rows; row.count > 0; row.count--) {
        const group_terms *terms = first_terms;
        const vi *x = inputs;
        vf sum = {0};
        for (i64 at = 0; at < field_bytes; at += 64) {
            prefetch(row.scales, at + STREAM_BYTES / 4);
            if (grid.has_offsets) prefetch(row.offsets, at + STREAM_BYTES / 4);
        }
        for (i64 block = 0; block < whole; block++) {
            sum = add_block(grid, &constants, &row, block, each, x, terms, sum);
            x += each * chunk_inputs(grid.kind), terms += ceil_div(block_groups(grid), LANES);
        }
        if (rest) sum = add_block(grid, &constants, &row, whole, rest, x, terms, sum);
        *out++ = sum * (1 / lane_places(grid.kind));
        row.codes += row_bytes, row.scales += field_bytes, row.block_scales += blocks;
        if (grid.has_offsets) row.offsets += field_bytes, row.block_offsets += blocks;
    }
}

#define ROWS_FUNCTION(name, ...)                                                                  \
    static void multiply_##name(const gemv_job *job, const ggml_rows *rows, i64 token, vf *out) { \
        multiply_rows(job, (ggml_grid){__VA_ARGS__}, rows, token, out);                           \
    }
GGML_GRIDS(ROWS_FUNCTION)

typedef struct ggml_loop {
    ggml_grid grid;
    void (*multiply)(const gemv_job *, const ggml_rows *, i64 token, vf *out);
} ggml_loop;

/* Returns the loop for a call of this kind, or NULL if the call is for the tiles of gemv.h. */
static const ggml_loop *choose_ggml_loop(const hfq_call *call, gemv_kind kind) {
#define GRID_AND_FUNCTION(name, ...) {{__VA_ARGS__}, multiply_##name},
    static const ggml_loop loops[] = {GGML_GRIDS(GRID_AND_FUNCTION)};
    const hfq_layer *l = call->layer;
    const bool has_halves = l->scale.type == F16 && (!l->offset.data || l->offset.type == F16);
    if (call->tokens > GGML_TOKENS || l->zero_point.data || l->height != 1 || !(l->scale_bits || has_halves))
        return NULL;
    for (size_t i = 0; i < sizeof loops / sizeof *loops; i++) {
        const ggml_grid grid = loops[i].grid;
        if (kind == grid.kind && l->bits == grid.bits && l->group == grid.group && l->scale_bits == grid.scale_bits &&
            !l->offset.data != grid.has_offsets && (!grid.scale_bits || l->signed_scales != grid.has_offsets))
            return loops + i;
    }
    return NULL;
}

/* Fills in one token's `terms`, from its laid-out input and its group_sums. */
static void prepare_terms(const gemv_job *job, i64 token) {
    const hfq_layer *l = job->call->layer;
    const ggml_grid grid = job->loop->grid;
    const int shared = group_lanes(grid), inputs = chunk_inputs(grid.kind), groups = min(block_groups(grid), LANES);
    const vi order = scale_order(grid);
    const vf places = lane_places(grid.kind);
    /* The input's scale for a lane of a vector of scales is in the same lane of one of the chunks that it serves. */
    const vi scale_at = (IOTA % shared * inputs + inputs - 1) * LANES + IOTA;
    const float *x = (const float *)(job->inputs + token * job->token_bytes);
    const float *group_sums = job->group_sums + token * scale_stride(l);
    group_terms *out = job->terms + token * count_terms(l);
    for (i64 i = 0; i < count_terms(l); i++) {
        const vi exists = (order < groups) & (order < (int32_t)(l->groups - i * groups));
        const int32_t first = i * groups * shared * inputs;
        const vf scales = (vf)choose(exists, (vi)(gather(x, (scale_at + first) & exists) * places), (vi)splat(1));
        const vf sums = (vf)((vi)gather(group_sums, (order + (int32_t)(i * groups)) & exists) & exists) * places;
        const vf shifted = to_float(1 << masked_shifts(grid, i % 2 * (LANES < block_groups(grid))));
        const vf unit = grid.has_offsets ? shifted : scales;
        out[i] = (group_terms){scales / shifted, scales * (float)scale_middle(l), sums / unit};
    }
}
