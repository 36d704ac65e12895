/* The rotary embedding: x * cosines + [-second half of x, first half of x] * sines, on a head's first columns. The
 * caller pads all three arrays, so that a vector can be read from any float of each, and written to any of `x`. */
#pragma once

#include "shuffles.h"
#include "vector.h"

static void rotate_head(i64 columns, const float *cosines, const float *sines, float *x) {
    const i64 half = columns / 2;
    for (i64 k = 0; k < half; k += LANES) {
        const vi inside = IOTA < (int32_t)(half - k);
        vf low = (vf)load(x + k), high = (vf)load(x + half + k);
        vf new_low = low * (vf)load(cosines + k) - high * (vf)load(sines + k);
        vf new_high = high * (vf)load(cosines + half + k) + low * (vf)load(sines + half + k);
        store(x + k, choose(inside, (vi)new_low, (vi)low));
        store(x + half + k, choose(inside, (vi)new_high, (vi)high));
    }
}
