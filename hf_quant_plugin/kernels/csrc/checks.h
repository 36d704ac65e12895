/* What checks.c and block_checks.c share. */
#pragma once

#include "hfq.h"

#define MAX_SIDE (1 << 24)

static inline bool is_side(i64 size) { return size >= 1 && size <= MAX_SIDE; }
/* Whether `value` is a constant of an enumeration that has `count` of them. */
static inline bool is_constant(i64 value, i64 count) { return value >= 0 && value < count; }
static inline i64 usable_threads(i64 threads) { return max(1, min(threads, 1024)); }

static inline bool holds_floats(hfq_buffer buffer, i64 count) {
    return buffer.data && is_constant(buffer.type, TYPE_COUNT) && TYPE_TRAITS[buffer.type].is_float &&
           buffer.size == count * type_size(buffer.type);
}

/* Whether an optional tensor is absent, or else is `valid`. */
static inline bool absent_or(hfq_buffer buffer, bool valid) { return buffer.data ? valid : buffer.size == 0; }
