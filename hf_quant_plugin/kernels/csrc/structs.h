/* The enumerations and structs of a Linear, which Python fills in. block_structs.h has those of a decoder.
 *
 * Each is written once, as a macro that lists its members. This file declares them from those lists, and
 * python_structs.h reports the same lists to Python, which fills in fields by name. To add a field or a constant, add
 * it to its list. A field that Python does not give is zero. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef int64_t i64;
typedef const uint8_t *hfq_address;

#define DECLARE_CONSTANT(name) name,
/* A list of fields applies X to the struct S, and to each field's type and name. A further argument, such as [2],
 * makes the field an array. */
#define DECLARE_FIELD(owner, type, name, ...) type name __VA_ARGS__;

// clang-format off

/* The types of a tensor's elements. PACKED is int32 words that hold fields of a few bits. */
#define HFQ_TYPES(X) X(F32) X(BF16) X(F16) X(FP8) X(E8M0) X(INT8) X(FP4) X(PACKED)
enum { HFQ_TYPES(DECLARE_CONSTANT) TYPE_COUNT };

/* The formats that a layer quantizes its input to. INPUT_ROUNDABLE is unquantized like INPUT_NONE, but lets GEMM
 * round the input to int8 in blocks. */
#define HFQ_INPUT_FORMATS(X) \
    X(INPUT_NONE) X(INPUT_INT) X(INPUT_FP8) X(INPUT_NVFP4) X(INPUT_MXFP4) X(INPUT_MXFP8) X(INPUT_ROUNDABLE)
enum { HFQ_INPUT_FORMATS(DECLARE_CONSTANT) INPUT_FORMAT_COUNT };

#define HFQ_CONSTANTS(X) HFQ_TYPES(X) HFQ_INPUT_FORMATS(X)

/* A tensor's bytes, at any alignment. An absent tensor is all zeros. Python passes every tensor as a plain tuple of
 * these three, so this is the one list that cannot grow. */
#define HFQ_BUFFER(X, S)    \
    X(S, hfq_address, data) \
    X(S, i64, size)         \
    X(S, i64, type)
typedef struct { HFQ_BUFFER(DECLARE_FIELD, hfq_buffer) } hfq_buffer;

/* One Linear in its stored layout. A dense layer has no `scale`.
 *
 * llama.cpp's grids have weights of `scale * level - offset`. A code's level is its entry in `levels`, or else the code
 * itself, which is unsigned if there is an `offset`. With a `block_scale`, the scales and offsets have two levels:
 * PACKED fields along each row, times a float for every BLOCK_COLUMNS columns. */
#define BLOCK_COLUMNS 256
#define HFQ_LAYER(X, S)                                                                                \
    X(S, i64, rows)                                                                                    \
    X(S, i64, columns)                                                                                 \
    X(S, i64, bits)                      /* the width of a PACKED field */                             \
    X(S, i64, height)                    /* the rows that share a scale */                             \
    X(S, i64, group)                     /* the columns that share a scale */                          \
    X(S, i64, scale_bits)                /* the width of a PACKED scale or offset */                   \
    X(S, i64, signed_scales)             /* PACKED scales are stored plus 2 ** (scale_bits - 1) */     \
    X(S, i64, input_format)                                                                            \
    X(S, i64, input_bits)                                                                              \
    X(S, i64, input_symmetric)                                                                         \
    X(S, i64, input_group)               /* the columns that share an input scale, or 0 for a token */ \
    X(S, hfq_buffer, weight)                                                                           \
    X(S, hfq_buffer, scale)                                                                            \
    X(S, hfq_buffer, zero_point)                                                                       \
    X(S, hfq_buffer, offset)                                                                           \
    X(S, hfq_buffer, block_scale)                                                                      \
    X(S, hfq_buffer, block_offset)                                                                     \
    X(S, hfq_buffer, levels)             /* 16 INT8 */                                                 \
    X(S, hfq_buffer, g_idx)                                                                            \
    X(S, hfq_buffer, global_scale)                                                                     \
    X(S, hfq_buffer, channel_scale)                                                                    \
    X(S, hfq_buffer, input_scale)                                                                      \
    X(S, hfq_buffer, input_zero_point)                                                                 \
    X(S, hfq_buffer, input_global_scale)
typedef struct {
    HFQ_LAYER(DECLARE_FIELD, hfq_layer)

    /* hfq_check_layer derives the remaining fields. */
    i64 groups, blocks, row_bytes, scale_row_bytes;
    i64 weight_fields, zero_point_fields; /* the whole fields in a word, or 0 where fields straddle words */
} hfq_layer;

/* Every struct above, with its list of fields. A struct comes after those that it contains. */
#define HFQ_STRUCTS(X) X(hfq_buffer, HFQ_BUFFER) X(hfq_layer, HFQ_LAYER)

// clang-format on

/* What a tensor of each type can hold. checks.c makes sure that a type is in this table before the table is read. */
static const struct {
    bool is_float;      /* a model's dtype: inputs, biases, norms and dense weights have one of these */
    bool is_float_code; /* a weight of this type has one float in each element */
    bool holds_weights;
    bool holds_scales;
} TYPE_TRAITS[TYPE_COUNT] = {
    [F32] = {.is_float = true, .is_float_code = true, .holds_weights = true, .holds_scales = true},
    [BF16] = {.is_float = true, .is_float_code = true, .holds_weights = true, .holds_scales = true},
    [F16] = {.is_float = true, .is_float_code = true, .holds_weights = true, .holds_scales = true},
    [FP8] = {.is_float_code = true, .holds_weights = true, .holds_scales = true},
    [E8M0] = {.holds_scales = true},
    [INT8] = {.holds_weights = true},
    [FP4] = {.holds_weights = true},
    [PACKED] = {.holds_weights = true},
};
