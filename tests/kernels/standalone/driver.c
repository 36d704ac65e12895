/* Runs the cases that test_standalone.py wrote on every instruction set of this CPU, without Python.
 * Each tensor gets an allocation of its exact size at an odd address, so that a sanitizer sees any overrun. */
#include <stdio.h>

#include "hfq.h"

enum { END, LINEAR, NORM, ATTENTION, BLOCK, COLUMN_LOOP, DECODER, NUMBERS = 11, BUFFERS = 15 };

typedef struct {
    i64 kind, numbers[NUMBERS];
    double reals[2], tolerance;
    i64 out_type, row_length, count; /* `count` expected floats follow the buffers */
    i64 sizes[BUFFERS], types[BUFFERS];
} header;

static float float_at(const uint8_t *data, i64 type, i64 index) {
    uint32_t bits = 0;
    float value;
    memcpy(&bits, data + index * type_size(type), type_size(type));
    if (type == BF16) bits <<= 16;
    if (type == F16) bits = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
    memcpy(&value, &bits, 4);
    return type == F16 ? value * 0x1p112f : value;
}

static bool matches(const header *h, const uint8_t *out, const uint8_t *expected) {
    for (i64 row = 0; row < h->count; row += h->row_length) {
        float top = 0;
        for (i64 i = row; i < row + h->row_length; i++)
            if (__builtin_fabsf(float_at(expected, F32, i)) > top) top = __builtin_fabsf(float_at(expected, F32, i));
        for (i64 i = row; i < row + h->row_length; i++) {
            float want = float_at(expected, F32, i), got = float_at(out, h->out_type, i);
            if (want != want ? got == got : !(__builtin_fabsf(got - want) <= h->tolerance * top)) return false;
        }
    }
    return true;
}

static bool run_block(const hfq_isa *isa, hfq_block *block, i64 size, const i64 *fields, i64 threads) {
    hfq_block_call call;
    const char *problem;
    memcpy(&call, fields, sizeof call);
    call.block = block, call.threads = threads;
    return !hfq_check_block(block, size) && hfq_run_block(isa, &call, &problem) == HFQ_DONE;
}

/* `blocks` holds `count` blocks of one size. The call is followed by the decoder and its blocks' memories. */
static bool run_decoder(const hfq_isa *isa, uint8_t *blocks, i64 size, i64 count, hfq_decoder_call *call, i64 threads) {
    hfq_decoder *decoder = (hfq_decoder *)(call + 1);
    const char *problem;
    decoder->block_count = count, call->decoder = decoder, call->threads = threads;
    for (i64 i = 0; i < count; i++) {
        hfq_block *block = (hfq_block *)(blocks + i * (size / count));
        if (hfq_check_block(block, size / count)) return false;
        decoder->blocks[i].block = block;
    }
    return !hfq_check_decoder(decoder) && hfq_run_decoder(isa, call, &problem) == HFQ_DONE;
}

/* The buffers are blocks and a call as Python made them, the address and size of each tensor that those name, and the
 * tensors' bytes. The first number is the address that `out` replaces, and the second counts the blocks. */
static bool run_recorded(const hfq_isa *isa, const header *h, const hfq_buffer *b, uint8_t *out, i64 threads) {
    const i64 result = h->numbers[0];
    const i64 count = b[2].size / 16, fields = (b[0].size + b[1].size) / 8;
    i64 *words = malloc(8 * fields), *moved = malloc(8 * fields);
    uint8_t **tensors = malloc(count * sizeof *tensors);
    memcpy(words, b[0].data, b[0].size), memcpy(words + b[0].size / 8, b[1].data, b[1].size);
    memcpy(moved, words, 8 * fields);
    for (i64 i = 0, at = 0, place[2]; i < count; i++, at += place[1]) {
        memcpy(place, b[2].data + 16 * i, 16);
        memcpy((tensors[i] = malloc(place[1] + 1)) + 1, b[3].data + at, place[1]);
        for (i64 w = 0; w < fields; w++)
            if (words[w] == place[0]) moved[w] = (i64)(place[0] == result ? out : tensors[i] + 1);
    }
    i64 *call = moved + b[0].size / 8;
    bool done = h->kind == BLOCK
                    ? run_block(isa, (hfq_block *)moved, b[0].size, call, threads)
                    : run_decoder(isa, (uint8_t *)moved, b[0].size, h->numbers[1], (hfq_decoder_call *)call, threads);
    for (i64 i = 0; i < count; i++) free(tensors[i]);
    free(tensors), free(words), free(moved);
    return done;
}

static bool run(const hfq_isa *isa, const header *h, const hfq_buffer *b, uint8_t *out, i64 threads) {
    const i64 *n = h->numbers;
    if (h->kind == NORM) {
        hfq_norm norm = {b[0], {b[1], {0}, h->reals[0], h->reals[1]}, out, threads};
        return !hfq_check_norm(&norm) && isa->normalize(&norm);
    }
    if (h->kind == BLOCK || h->kind == DECODER) return run_recorded(isa, h, b, out, threads);
    if (h->kind == ATTENTION) {
        hfq_attention a = {b[0], {b[1], {n[5], n[6]}}, {b[2], {n[7], n[8]}}, b[3], n[0], n[1], n[2], n[3], n[4],
                           out, threads, h->reals[0], h->reals[1] != 0};
        return !hfq_check_attention(&a) && isa->attend(&a);
    }
    if (h->kind == COLUMN_LOOP) {
        const i64 size = b[0].size;
        hfq_column_loop t = {b[0], b[1], b[2], b[3], b[4], {out, size}, {n[6] ? out : out + size, size}, b[5], n[0], n[1],
                             n[6], threads, n[2] / 2.0f, n[3] / 2.0f, h->reals[0], h->reals[1]}; /* a grid may end at 7.5 */
        memcpy(t.levels, n + 4, sizeof t.levels);
        return !hfq_check_column_loop(&t) && isa->quantize_columns(&t);
    }
    /* A layer is the numbers and then all but the last two buffers, which are the input and the bias. */
    _Static_assert(offsetof(hfq_layer, groups) == NUMBERS * sizeof *n + (BUFFERS - 2) * sizeof *b, "a new field");
    hfq_layer layer = {0};
    memcpy(&layer, n, NUMBERS * sizeof *n), memcpy(&layer.weight, b, (BUFFERS - 2) * sizeof *b);
    hfq_call call = {&layer, b[BUFFERS - 2], b[BUFFERS - 1], out, h->count / h->row_length, threads};
    return !hfq_check_layer(&layer) && !hfq_check_call(&call) && isa->linear(&call);
}

static void run_all(const hfq_isa *isa, const uint8_t *data) {
    i64 index = 0, failures = 0;
    for (header h; memcpy(&h, data, sizeof h), h.kind != END; index++) {
        hfq_buffer buffers[BUFFERS] = {0};
        data += sizeof h;
        for (int i = 0; i < BUFFERS; data += h.sizes[i++])
            if (h.sizes[i])
                buffers[i] = (hfq_buffer){memcpy(malloc(h.sizes[i] + 1) + 1, data, h.sizes[i]), h.sizes[i], h.types[i]};
        uint8_t *out = memset(malloc(h.count * type_size(h.out_type) + 1), 0x7B, h.count * type_size(h.out_type) + 1);
        if (!run(isa, &h, buffers, out + 1, 1 + index % 3) || !matches(&h, out + 1, data))
            failures++, printf("failed %s %lld\n", isa->name, (long long)index);
        data += 4 * h.count;
        free(out);
        for (int i = BUFFERS; i--;)
            if (buffers[i].data) free((void *)(buffers[i].data - 1));
    }
    printf("passed %s %lld\n", isa->name, (long long)(index - failures));
}

int main(int count, char **arguments) {
    static uint8_t data[128 << 20];
    if (!fread(data, 1, sizeof data, stdin) || !feof(stdin)) return 1;
    for (int i = 0; hfq_supported_isa(i); i++) run_all(hfq_supported_isa(i), data);
}
