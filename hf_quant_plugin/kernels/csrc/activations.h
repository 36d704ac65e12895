/* Loading one token's input as float32, quantized as the scheme says. The formulas are those of formats/grids/, to
 * the bit. */
#pragma once

#include <float.h>

#include "numbers.h"
#include "shuffles.h"
#include "vector.h"

/* Returns the layer's columns, rounded up to whole chunks of the widest kernel. Inputs are padded to this with
 * zeros. */
INLINE i64 padded_columns(const hfq_layer *l) { return round_up(l->columns, 16 * LANES); }

INLINE bool quantizes_inputs(const hfq_layer *l) {
    return l->input_format != INPUT_NONE && l->input_format != INPUT_ROUNDABLE;
}

/* Whether a token is integer codes under a single scale, so that products with integer weights can be exact. */
INLINE bool has_integer_inputs(const hfq_layer *l) { return l->input_format == INPUT_INT && !l->input_group; }

INLINE bool has_fp4_inputs(const hfq_layer *l) {
    return l->input_format == INPUT_NVFP4 || l->input_format == INPUT_MXFP4;
}

/* The values that a code can take, as round_to_grid needs them. */
typedef struct {
    float bottom, top;
    float first_power; /* below this power of two the spacing stays the same */
    float magic;       /* adding power * magic pushes out the bits that the grid lacks */
} grid;

static const grid FP8_GRID = {-448, 448, 0x1p-6f, 0x1.8p20f}, FP4_GRID = {-6, 6, 1, 0x1.8p22f};

INLINE grid input_grid(const hfq_layer *l) {
    float half = 1 << (l->input_bits - 1);
    if (l->input_format == INPUT_INT) return (grid){-half, half - 1, 256, 0x1.8p15f};
    return has_fp4_inputs(l) ? FP4_GRID : FP8_GRID;
}

INLINE vf round_to_grid(vf v, grid g) {
    v = at_most(at_least(v, splat(g.bottom)), splat(g.top));
    vf magic = at_least((vf)((vi)v & 0x7F800000), splat(g.first_power)) * g.magic;
    return (v + magic) - magic;
}

/* Returns the scales for LANES ranges of values, and writes their zero points. */
INLINE vf dynamic_scale(const hfq_layer *l, grid g, vf low, vf high, vf *zero_point) {
    vf absmax = raise_absmax(high, low);
    vf scale = l->input_symmetric ? absmax / ((g.top - g.bottom) / 2) : (high - low) / (g.top - g.bottom);
    *zero_point = splat(0);
    if (l->input_format == INPUT_MXFP4 || l->input_format == INPUT_MXFP8) {
        vi exponent = (vi)(((vu)absmax + 0x200000) >> 23) - (has_fp4_inputs(l) ? 2 : 8);
        return (vf)choose(exponent > 0, exponent << 23, splat_int(0x400000));
    }
    if (l->input_format == INPUT_NVFP4) {
        float global = floats_at(&l->input_global_scale, 0)[0];
        vf stored = round_to_grid(scale * global, FP8_GRID);
        return (vf)choose(stored == 0, (vi)splat(0.125f), (vi)stored) / global;
    }
    scale = (vf)choose(scale == 0, (vi)splat(FLT_EPSILON),
                       (vi)at_least(at_most(scale, splat(FLT_MAX)), splat(FLT_MIN)));
    if (!l->input_symmetric) *zero_point = round_to_grid(g.bottom - low / scale, g);
    return scale;
}

/* Returns the scales of up to LANES consecutive groups of `width` values, one group in each lane, and writes their
 * zero points. */
INLINE vf group_scales(const hfq_layer *l, grid g, const float *x, i64 count, i64 width, vf *zero_point) {
    vf lows[LANES], highs[LANES];
    for (int i = 0; i < LANES; i++) {
        vf low = {0}, high = {0};
        for (i64 k = i * width; k < min((i + 1) * width, count); k += LANES) {
            vf v = (vf)load(x + k);
            if (!l->input_symmetric) low = at_most(low, v), v = at_least(v, splat(0));
            high = raise_absmax(high, v);
        }
        lows[i] = low, highs[i] = high;
    }
    vf low = {0}, high = {0};
    transpose(highs);
    for (int i = 0; i < LANES; i++) high = raise_absmax(high, highs[i]);
    if (!l->input_symmetric) {
        transpose(lows);
        for (int i = 0; i < LANES; i++) low = at_most(low, lows[i]);
    }
    return dynamic_scale(l, g, low, high, zero_point);
}

/* Rounds a token in place. Returns its scale with `as_codes`, and otherwise 1. */
static float quantize_token(const hfq_layer *l, float *x, bool as_codes) {
    grid g = input_grid(l);
    i64 count = padded_columns(l), width = l->input_group ? l->input_group : count;
    vf scales = {0}, zero_points = {0};
    vi invalid = {0};
    for (i64 start = 0; start < count; start += LANES * width) {
        if (l->input_scale.data) {
            scales = splat(floats_at(&l->input_scale, 0)[0]);
            if (l->input_zero_point.data) zero_points = splat((int8_t)l->input_zero_point.data[0]);
        } else {
            scales = group_scales(l, g, x + start, count - start, width, &zero_points);
        }
        for (int i = 0; i < LANES; i++) {
            float scale = scales[i], zero_point = zero_points[i], factor = as_codes ? 1 : scale;
            for (i64 k = start + i * width; k < min(start + (i + 1) * width, count); k += LANES) {
                vf codes = round_to_grid((vf)load(x + k) / scale + zero_point, g) - zero_point;
                invalid |= codes != codes;
                store(x + k, (vi)(codes * factor));
            }
        }
    }
    /* An integer cannot hold a NaN, so the scale carries it. */
    return sum_lanes(to_float(invalid)) ? __builtin_nanf("") : as_codes ? scales[0] : 1;
}

/* Loads one token into x[padded_columns]. With `as_codes`, x holds `code - zero_point`, and the scale is returned. */
static float load_token(const hfq_call *call, i64 token, bool as_codes, float *x) {
    const hfq_layer *l = call->layer;
    convert_floats(&call->x, token * l->columns, l->columns, x);
    if (l->channel_scale.data)
        for (i64 k = 0; k < l->columns; k += LANES)
            store(x + k, (vi)((vf)load(x + k) * floats_at(&l->channel_scale, k)));
    memset(x + l->columns, 0, (padded_columns(l) - l->columns) * sizeof *x);
    return quantizes_inputs(l) ? quantize_token(l, x, as_codes) : 1;
}

/* Returns the scale that maps `absmax` to `top`, and writes its inverse. The floor keeps the inverse finite. */
INLINE vf integer_scale(vf absmax, float top, vf *inverse) {
    absmax = at_least(absmax, splat(0x1p-100f));
    *inverse = top / absmax;
    return absmax * (1 / top);
}

static bool have_same_bytes(hfq_buffer a, hfq_buffer b) {
    return a.size == b.size && a.type == b.type && (a.data == b.data || !memcmp(a.data, b.data, a.size));
}

/* Whether the input that was prepared for one call also serves the other. */
static bool share_input(const hfq_call *one, const hfq_call *other) {
    const hfq_layer *a = one->layer, *b = other->layer;
    return one->x.data == other->x.data && one->tokens == other->tokens && a->columns == b->columns &&
           a->weight.type == b->weight.type && a->bits == b->bits && a->weight_fields == b->weight_fields &&
           a->group == b->group && a->scale.type == b->scale.type && a->zero_point.type == b->zero_point.type &&
           !a->zero_point.data == !b->zero_point.data && have_same_bytes(a->g_idx, b->g_idx) &&
           !a->offset.data == !b->offset.data && have_same_bytes(a->levels, b->levels) &&
           a->offset.type == b->offset.type && (a->height == 1) == (b->height == 1) &&
           a->scale_bits == b->scale_bits && a->signed_scales == b->signed_scales &&
           a->input_format == b->input_format && a->input_bits == b->input_bits &&
           a->input_symmetric == b->input_symmetric && a->input_group == b->input_group &&
           have_same_bytes(a->channel_scale, b->channel_scale) && have_same_bytes(a->input_scale, b->input_scale) &&
           have_same_bytes(a->input_zero_point, b->input_zero_point) &&
           have_same_bytes(a->input_global_scale, b->input_global_scale);
}
