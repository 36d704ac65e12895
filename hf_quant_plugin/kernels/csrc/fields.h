/* Unpacking a stream of 2- to 7-bit fields in registers, with no change to the stored layout.
 *
 * 32 fields fill `bits` words, and go to one 16-byte block of a vector. A byte shuffle brings each field into a
 * 16-bit lane, a multiplication moves it to the top, and a shift brings it down. */
#pragma once

#include "shuffles.h"
#include "vector.h"

/* Whether the weight is such a stream. The older packing of 3, 5, 6 and 7 bits leaves gaps in it. */
INLINE bool has_narrow_fields(const hfq_layer *l) {
    return l->weight.type == PACKED && l->bits < 8 && (!l->weight_fields || 32 % l->bits == 0);
}

/* The constants that unpack fields of one width. */
typedef struct {
    vi bytes[2][2]; /* for each half of the 32 fields, and its even and odd ones: the two bytes that hold each */
    vu16 factors[2];
    vi picked_bytes[2], picked_starts[2], mask; /* for pick_fields */
    vi ordered_bytes;                           /* this and the next are for raise_fields */
    vu16 ordered_factors;
    int bits;
} field_shuffles;

static field_shuffles make_field_shuffles(int bits) {
    field_shuffles s = {.bits = bits};
    for (int odd = 0; odd < 2; odd++) {
        const vu start = (vu)((IOTA % 4 * 4 + odd) * bits), next = start + 2 * bits;
        const vu first_bytes = start >> 3 | next >> 3 << 16, one = (vu)splat_int(1);
        s.bytes[0][odd] = (vi)(first_bytes * 0x101 + 0x01000100);
        /* At an odd width the second half starts in the middle of a word. */
        s.bytes[1][odd] = s.bytes[0][odd] + bits % 2 * 0x02020202;
        s.factors[odd] = (vu16)(one << (16 - bits - (start & 7)) | one << (32 - bits - (next & 7)));
    }
    for (int half = 0; half < 2; half++) {
        const vi start = (IOTA * 8 + 4 * half) * bits;
        s.picked_bytes[half] = (start >> 3) * 0x01010101 + 0x03020100;
        s.picked_starts[half] = (IOTA % 2 * 32 + (start & 7)) * 0x01010101 + bits * 0x03020100;
    }
    const vu start = (vu)(IOTA % 8 * 2 * bits), next = start + bits, one = (vu)splat_int(1);
    s.ordered_bytes = (vi)((start >> 3 | next >> 3 << 16) * 0x101 + 0x01000100);
    s.ordered_factors = (vu16)(one << (16 - bits - (start & 7)) | one << (32 - bits - (next & 7)));
    s.mask = splat_int(((1 << bits) - 1) * 0x01010101);
    return s;
}

/* Unpacks 8 * LANES fields to unsigned 16-bit numbers, and reads at most 2 * VECTOR_BYTES. Block k of planes[2 *
 * half + odd] holds the even or odd ones of the 16 fields from 32 * k + 16 * half on. */
INLINE void split_fields(const uint8_t *from, const field_shuffles *s, vi planes[4]) {
    UNROLL for (int half = 0; half < 2; half++) {
        vi blocks = load_blocks(from, half * (s->bits / 2), s->bits);
        UNROLL for (int odd = 0; odd < 2; odd++) {
            vu16 raised = (vu16)shuffle_bytes(blocks, s->bytes[half][odd]) * s->factors[odd];
            planes[2 * half + odd] = (vi)(raised >> (uint16_t)(16 - s->bits));
        }
    }
}

/* Unpacks 8 * LANES fields to bytes, in fewer instructions than split_fields. A lane has 8 fields, and the first
 * four go to planes[0]. */
INLINE void pick_fields(const uint8_t *from, const field_shuffles *s, vi planes[2]) {
    const vi low = load_once(from), high = load_once(from + VECTOR_BYTES);
    UNROLL for (int p = 0; p < 2; p++)
        planes[p] = pick_bits(low, high, s->picked_bytes[p], s->picked_starts[p]) & s->mask;
}

/* Unpacks 8 * LANES fields of 3 bits to bytes. A lane has 8 fields, and the even ones go to planes[0]. Without
 * pick_bits, the even bytes are left times 4. */
INLINE void split_triplets(const uint8_t *from, vi planes[2]) {
    if (HAS_PICK_BITS) {
        const vi bytes = IOTA * 0x03030303 + 0x02020100, even = IOTA % 2 * 0x20202020 + 0x120C0600;
        const vi stored = load_once(from);
        UNROLL for (int p = 0; p < 2; p++)
            planes[p] = pick_bits(stored, stored, bytes, even + p * 0x03030303) & 0x07070707;
        return;
    }
    /* Four fields in the top 12 bits of each 16-bit lane. */
    const vi bytes = IOTA % 4 * 0x03030303 + 0x02010100;
    vu16 raised = (vu16)shuffle_bytes(load_blocks(from, 0, 3), bytes) * (vu16)splat_int(0x00010010);
    planes[0] = (vi)(raised >> 2 & 0x071C), planes[1] = (vi)(raised >> 5 & 0x071C);
}

/* Returns which of 16 fields each lane of a block has in its low half, in one of the two planes of mask_fields. The
 * high half has the field 8 further on, which starts at the same bit of a byte. At 6 bits both planes of a lane start
 * at the same bit. At an odd width the second starts one bit higher. */
INLINE vi masked_order(int bits, int plane) {
    return bits % 2 ? (IOTA % 4 * 2 + plane * bits) % 8 : IOTA % 4 + 4 * plane;
}

INLINE vi masked_starts(int bits, int plane) { return masked_order(bits, plane) * bits & 7; }

/* Unpacks 16 fields of 5 to 7 bits to each block, as 16-bit numbers that are masked where they lie. That is cheaper
 * than split_fields. A block stands for `halves` times 16 fields, which must fill whole words, and gets one `half`. */
INLINE void mask_fields(const uint8_t *from, int bits, int halves, int half, vi planes[2]) {
    const vi blocks = load_blocks(from, half * (bits / 2), halves * bits / 2);
    const int skew = half * (bits % 2) * 2; /* at an odd width the second half starts in the middle of a word */
    UNROLL for (int p = 0; p < 2; p++) {
        const vi bytes = ((masked_order(bits, p) * bits >> 3) + skew) * 0x01010101 + bits * 0x01010000 + 0x01000100;
        const vi mask = splat_int(((1 << bits) - 1) * 0x10001) << masked_starts(bits, p);
        planes[p] = shuffle_bytes(blocks, bytes & 0x0F0F0F0F) & mask;
    }
}

/* Returns 2 * LANES fields in order, each at the top of 16 bits and above meaningless ones. It reads up to 32 bytes. */
INLINE vu16 raise_fields(const uint8_t *from, const field_shuffles *s) {
    vi pairs = lookup(from, s->ordered_bytes);
    if (LANES > 8) pairs = choose(IOTA < 8, pairs, lookup(from + 2 * s->bits, s->ordered_bytes));
    return (vu16)pairs * s->ordered_factors;
}

/* Unpacks `count` fields in order, one to each byte. It reads and writes in whole steps, as split_fields does. */
INLINE void fields_to_bytes(const uint8_t *from, const field_shuffles *s, i64 count, uint8_t *out) {
    if (s->bits == 4) {
        for (i64 k = 0; k < count; k += VECTOR_BYTES) {
            vu16 pairs = (vu16)widen_i8(from + k / 2);
            store(out + k, (vi)((pairs & 0xF) | (pairs & 0xF0) << 4));
        }
        return;
    }
    for (i64 k = 0; k < count; k += 2 * VECTOR_BYTES, from += s->bits * LANES) {
        vi planes[4];
        split_fields(from, s, planes);
        vi first = planes[0] | planes[1] << 8, second = planes[2] | planes[3] << 8;
        store(out + k, SHUFFLE(first, second, LANE_OF_ZIPPED_BLOCKS, 0));
        store(out + k + VECTOR_BYTES, SHUFFLE(first, second, LANE_OF_ZIPPED_BLOCKS, LANES));
    }
}
