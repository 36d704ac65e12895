/* Running one block, or one step of a whole decoder from the embedding to the head, on one team of threads. */
#include "hfq.h"

/* A block's call that has been checked. */
typedef struct {
    const hfq_isa *isa;
    const hfq_block_call *call;
    hfq_status status;
} checked_block;

static void lead_block(void *argument) {
    checked_block *b = argument;
    b->status = b->isa->run_block(b->call);
}

hfq_status hfq_run_block(const hfq_isa *isa, hfq_block_call *call, const char **problem) {
    checked_block b = {isa, call, HFQ_REFUSED};
    if (!(*problem = hfq_check_block_call(call))) hfq_lead_team(lead_block, &b, call->threads);
    return b.status;
}

/* Returns `size` bytes of a buffer from `start` on. If they do not lie inside it, the result fits no shape. */
static hfq_buffer slice(hfq_buffer whole, i64 start, i64 size) {
    if (!whole.data || start < 0 || size < 0 || start > whole.size - size) return (hfq_buffer){NULL, -1};
    return (hfq_buffer){whole.data + start, size, whole.type};
}

/* Returns part `index` of a buffer that has `count` equal parts. */
static hfq_buffer nth_part(hfq_buffer whole, i64 index, i64 count) {
    if (whole.size < 0 || whole.size % count) return (hfq_buffer){NULL, -1};
    return slice(whole, index * (whole.size / count), whole.size / count);
}

static hfq_states without_first(hfq_states states, i64 bytes) {
    states.buffer = slice(states.buffer, bytes, max(states.buffer.size, 0) - bytes);
    return states;
}

/* Returns the call of one block in a step, whose input and output are both `x`. */
static hfq_block_call block_call(const hfq_decoder_call *step, i64 index, hfq_buffer x) {
    const hfq_decoder *d = step->decoder;
    const hfq_block_memory *memory = d->blocks + index;
    hfq_block_call call = {.steps = STEP_ALL, .batch = d->batch, .tokens = 1, .threads = step->threads, .x = x,
                           .out = x, .conv_state = memory->conv_state, .delta_state = memory->delta_state,
                           .block = memory->block, .confirm = step->confirm, .context = step->context, .index = index};
    if (has_delta(memory->block)) return call;
    const i64 total = memory->cached + step->step + 1;
    call.length = memory->window ? min(total, memory->window) : total;
    const i64 skipped = (total - call.length) * memory->block->attention.head_dim * type_size(x.type);
    call.keys = without_first(memory->keys, skipped), call.values = without_first(memory->values, skipped);
    call.rotated = memory->rotated;
    call.cosines = nth_part(memory->cosines, step->step, d->steps);
    call.sines = nth_part(memory->sines, step->step, d->steps);
    if (d->mask.data) {
        const i64 width = d->mask.size / d->batch, end = width - (d->steps - 1 - step->step);
        call.mask = slice(d->mask, end - call.length, (d->batch - 1) * width + call.length);
        call.mask_gap = width - call.length;
    }
    return call;
}

/* A step whose calls have been checked. */
typedef struct {
    const hfq_isa *isa;
    const hfq_decoder_call *step;
    hfq_block_call *calls;
    hfq_buffer x;
    hfq_status status;
} checked_step;

static hfq_status run_parts(const checked_step *s) {
    const hfq_decoder_call *step = s->step;
    const hfq_decoder *d = step->decoder;
    uint8_t *x = (uint8_t *)s->x.data, *out = (uint8_t *)step->out.data;
    if (step->x.data) memcpy(x, step->x.data, s->x.size);
    for (i64 row = 0, id; !step->x.data && row < d->batch; row++) {
        memcpy(&id, step->ids.data + row * sizeof id, sizeof id);
        /* The ids were checked, but another thread could have written to them since. */
        id = max(0, min(id, d->embedding.rows - 1));
        if (!s->isa->embed(&d->embedding, id, d->embedding_scale, s->x.type, x + row * (s->x.size / d->batch)))
            return HFQ_NO_MEMORY;
    }
    for (i64 i = 0; i < d->block_count; i++) {
        const hfq_status status = s->isa->run_block(s->calls + i);
        if (status != HFQ_DONE) return status;
    }
    if (d->norm.weight.data && !s->isa->normalize(&(hfq_norm){s->x, d->norm, x, step->threads, d->batch, d->hidden}))
        return HFQ_NO_MEMORY;
    if (!is_present(&d->head)) memcpy(out, x, s->x.size);
    else if (!s->isa->project_one(&d->head, s->x.type, d->batch, x, out, step->threads)) return HFQ_NO_MEMORY;
    return HFQ_DONE;
}

static void lead_step(void *argument) {
    checked_step *s = argument;
    s->status = run_parts(s);
}

hfq_status hfq_run_decoder(const hfq_isa *isa, hfq_decoder_call *step, const char **problem) {
    if ((*problem = hfq_check_decoder_call(step))) return HFQ_REFUSED;
    const hfq_decoder *d = step->decoder;
    const i64 bytes = d->batch * d->hidden * type_size(step->out.type);
    hfq_block_call *calls = malloc(d->block_count * sizeof *calls + bytes);
    if (!calls) return HFQ_NO_MEMORY;
    checked_step s = {isa, step, calls, {(uint8_t *)(calls + d->block_count), bytes, step->out.type}, HFQ_REFUSED};
    for (i64 i = 0; !*problem && i < d->block_count; i++) {
        calls[i] = block_call(step, i, s.x);
        *problem = hfq_check_block_call(calls + i);
    }
    if (!*problem) hfq_lead_team(lead_step, &s, step->threads);
    free(calls);
    return s.status;
}
