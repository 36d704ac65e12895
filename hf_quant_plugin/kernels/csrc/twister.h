/* Skipping through the Mersenne Twister MT19937 (Matsumoto and Nishimura, 1998), which is torch's generator on a CPU.
 * To sample one token, torch draws a number for every token of the vocabulary, of which only a few can matter. */
#pragma once

#include "hfq.h"

enum { TWISTER_WORDS = 624, TWISTER_LAG = 397 };

typedef uint32_t four_words __attribute__((vector_size(16), aligned(4)));

/* The recurrence, for one word or for a vector of them. */
#define TWISTED(word, next, lagged) \
    ((lagged) ^ (((word) & 0x80000000) | ((next) & 0x7FFFFFFF)) >> 1 ^ (-((next) & 1) & 0x9908B0DF))

/* Renews words [begin, end), whose lagged words lie `lag` further on. */
static inline void twist_range(uint32_t *words, int begin, int end, int lag) {
    int i = begin;
    for (; i + 4 <= end; i += 4)
        *(four_words *)(words + i) =
            TWISTED(*(four_words *)(words + i), *(four_words *)(words + i + 1), *(four_words *)(words + i + lag));
    for (; i < end; i++) words[i] = TWISTED(words[i], words[i + 1], words[i + lag]);
}

static void twist(uint32_t *words) {
    const int last = TWISTER_WORDS - 1;
    twist_range(words, 0, TWISTER_WORDS - TWISTER_LAG, TWISTER_LAG);
    twist_range(words, TWISTER_WORDS - TWISTER_LAG, last, TWISTER_LAG - TWISTER_WORDS);
    words[last] = TWISTED(words[last], words[0], words[TWISTER_LAG - 1]);
}

/* Moves on by `count` outputs from the word at `next`. Returns the index of the last output's word. */
static i64 skip_outputs(uint32_t *words, i64 next, i64 count) {
    for (next += count - 1; next >= TWISTER_WORDS; next -= TWISTER_WORDS) twist(words);
    return next;
}

static uint32_t tempered(uint32_t word) {
    word ^= word >> 11;
    word ^= word << 7 & 0x9D2C5680;
    word ^= word << 15 & 0xEFC60000;
    return word ^ word >> 18;
}

/* Replaces each of `count` places in the stream by the output there, and returns the index of the word after the last.
 * The stream starts at word `next`. Returns -1 unless the places rise. */
static i64 pick_outputs(uint32_t *words, i64 next, uint8_t *places, i64 count) {
    if (next < 0 || next > TWISTER_WORDS) return -1;
    for (i64 i = 0, previous = -1, place; i < count; i++, previous = place) {
        memcpy(&place, places + i * sizeof place, sizeof place);
        if (place <= previous || place >> 40) return -1;
        next = skip_outputs(words, next, place - previous);
        memcpy(places + i * sizeof place, &(i64){tempered(words[next++])}, sizeof place);
    }
    return next;
}
