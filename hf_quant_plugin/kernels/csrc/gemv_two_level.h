/* GEMV for a few tokens on llama.cpp's grids with two levels of scales, which is what decoding them takes.
 *
 * Their groups are so small that tables of float scales would cost nearly as much as the products. So the chunks of a
 * block are unrolled, and the integer scales and offsets are unpacked in registers beside them. The codes and the input
 * are read as in gemv.h, except that the input has one scale for each group. */
#pragma once

#include "fields.h"
#include "gemv.h"
#include "shuffles.h"
#include "vector.h"
#include "weights.h"

/* Up to this many tokens go through a loop one by one. For more, the tiles of gemv.h make up for their tables. */
#define TWO_LEVEL_TOKENS 3

/* The constants of one grid's loop. Its scales are signed if it has no offsets. */
typedef struct {
    gemv_kind kind;
    int bits, group, scale_bits;
    bool has_offsets;
} two_level_grid;

#define PICKED_OR(kind) (HAS_PICK_BITS ? GEMV_PICKED : kind)
// clang-format off
#define TWO_LEVEL_GRIDS(X)                                                \
    X(Q2_K,   GEMV_INT2_LANES,                           2, 16, 4, true)  \
    X(Q3_K,   GEMV_INT3,                                 3, 16, 6, false) \
    X(Q4_K,   LANES == 4 ? GEMV_INT4_SINGLE : GEMV_INT4, 4, 32, 6, true)  \
    X(IQ4_XS, GEMV_LEVELS,                               4, 32, 6, false) \
    X(Q5_K,   PICKED_OR(GEMV_INT5),                      5, 32, 6, true)  \
    X(Q6_K,   PICKED_OR(GEMV_INT6_HALF),                 6, 16, 8, false)
// clang-format on

/* Consecutive rows of such a layer. 16 bytes can be read past each row's scales and offsets. */
typedef struct {
    const uint8_t *codes, *scales, *offsets;
    const float *block_scales, *block_offsets;
    i64 count;
} two_level_rows;

/* What the input adds to one vector of a block's groups. A block with fewer groups than lanes has zeros in the rest. */
typedef struct group_terms {
    vf factor, middle; /* a masked scale times the first, less the second, is the scale times the input's scale */
    vf sums;           /* the input's sums over groups, in units that suit the masked offsets or else those products */
} group_terms;

/* Returns the number of group_terms that one token has. */
INLINE i64 count_terms(const hfq_layer *l) { return l->blocks * ceil_div(BLOCK_COLUMNS / l->group, LANES); }

INLINE int block_groups(two_level_grid grid) { return BLOCK_COLUMNS / grid.group; }

/* Returns the number of lanes that a group takes in a chunk. A vector of scales serves that many chunks. */
INLINE int group_lanes(two_level_grid grid) { return grid.group * LANES / chunk_columns(grid.kind); }

/* Returns the group that each lane of a vector of scales holds. The lanes of a group hold one scale for each chunk, so
 * that a chunk finds its own with a shuffle inside blocks of four lanes. */
INLINE vi scale_order(two_level_grid grid) {
    const int shared = group_lanes(grid);
    return IOTA % shared * (LANES / shared) + IOTA / shared;
}

/* Whether a vector's scales lie in one word, so that they are shifted out of it and need no shuffle. */
INLINE bool fits_word(two_level_grid grid) { return LANES * grid.scale_bits <= 32; }

/* Returns the bits by which masked_fields leaves each lane shifted. */
INLINE vi masked_shifts(two_level_grid grid) {
    return fits_word(grid) ? splat_int(0) : scale_order(grid) * grid.scale_bits & 7;
}

/* Returns a vector of scales or offsets in scale_order, each masked where it lies. */
INLINE vf masked_fields(two_level_grid grid, const uint8_t *from) {
    const vi start = scale_order(grid) * grid.scale_bits;
    const vi mask = splat_int((1 << grid.scale_bits) - 1) << masked_shifts(grid);
    uint32_t word;
    memcpy(&word, from, sizeof word);
    const vi bytes = ((start >> 3) * 0x101 + 0x100) & 0x0F0F;
    return to_float((fits_word(grid) ? (vi)(word >> (vu)start) : lookup(from, bytes)) & mask);
}

/* Returns `sum` plus the products of the first `chunks` chunks of a row's block, whose inputs are `x` and `terms`. */
INLINE vf add_block(two_level_grid grid, const unpacker *constants, const two_level_rows *row, i64 block, int chunks,
                    const vi *x, const group_terms *terms, vf sum) {
    const gemv_kind kind = grid.kind;
    const int columns = chunk_columns(kind), step = columns * grid.bits / 8, shared = group_lanes(grid);
    const int field_bytes = block_groups(grid) * grid.scale_bits / 8;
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
            const i64 at = block * field_bytes + c / shared * LANES * grid.scale_bits / 8;
            const group_terms *each = terms + c / shared;
            scales = masked_fields(grid, row->scales + at) * each->factor;
            if (grid.has_offsets) offsets += masked_fields(grid, row->offsets + at) * each->sums;
            else scales -= each->middle, products -= scales * each->sums;
        }
        const vi dot = chunk_dot(kind, planes[c % 2], x);
        const vi lanes = (IOTA % 4 / shared * shared + c % shared) * 0x04040404 + 0x03020100;
        products += to_float(dot) * (shared == 1 ? scales : (vf)shuffle_bytes((vi)scales, lanes));
    }
    if (grid.has_offsets) sum -= offsets * row->block_offsets[block];
    return sum + products * row->block_scales[block];
}

/* Writes the products of some rows and one token. The lanes of each are still to be added up. */
INLINE void multiply_rows(const gemv_job *job, two_level_grid grid, const two_level_rows *rows, i64 token, vf *out) {
    const hfq_layer *l = job->call->layer;
    const unpacker constants = make_unpacker(job, grid.kind);
    const int each = BLOCK_COLUMNS / chunk_columns(grid.kind), rest = job->chunks % each;
    const i64 whole = job->chunks / each, blocks = l->blocks;
    const i64 row_bytes = l->row_bytes, field_bytes = l->scale_row_bytes;
    const group_terms *first_terms = job->terms + token * count_terms(l);
    const vi *inputs = (const vi *)(job->inputs + token * job->token_bytes);
    for (two_level_rows row = *rows; row.count > 0; row.count--) {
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

#define ROWS_FUNCTION(name, ...)                                                                       \
    static void multiply_##name(const gemv_job *job, const two_level_rows *rows, i64 token, vf *out) { \
        multiply_rows(job, (two_level_grid){__VA_ARGS__}, rows, token, out);                           \
    }
TWO_LEVEL_GRIDS(ROWS_FUNCTION)

typedef struct two_level_loop {
    two_level_grid grid;
    void (*multiply)(const gemv_job *, const two_level_rows *, i64 token, vf *out);
} two_level_loop;

/* Returns the loop for a call of this kind, or NULL if the call is for the tiles of gemv.h. */
static const two_level_loop *choose_two_level_loop(const hfq_call *call, gemv_kind kind) {
#define GRID_AND_FUNCTION(name, ...) {{__VA_ARGS__}, multiply_##name},
    static const two_level_loop loops[] = {TWO_LEVEL_GRIDS(GRID_AND_FUNCTION)};
    const hfq_layer *l = call->layer;
    for (size_t i = 0; i < sizeof loops / sizeof *loops && call->tokens <= TWO_LEVEL_TOKENS; i++) {
        const two_level_grid grid = loops[i].grid;
        if (kind == grid.kind && l->bits == grid.bits && l->group == grid.group && l->scale_bits == grid.scale_bits &&
            !l->offset.data != grid.has_offsets && l->signed_scales != grid.has_offsets)
            return loops + i;
    }
    return NULL;
}

/* Fills in one token's `terms`, from its laid-out input and its group_sums. */
static void prepare_terms(const gemv_job *job, i64 token) {
    const hfq_layer *l = job->call->layer;
    const two_level_grid grid = job->two_level->grid;
    const int shared = group_lanes(grid), inputs = chunk_inputs(grid.kind), groups = min(block_groups(grid), LANES);
    const vi order = scale_order(grid);
    const vf places = lane_places(grid.kind), shifted = to_float(1 << masked_shifts(grid));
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
        const vf unit = grid.has_offsets ? shifted : scales;
        out[i] = (group_terms){scales / shifted, scales * (float)scale_middle(l), sums / unit};
    }
}
