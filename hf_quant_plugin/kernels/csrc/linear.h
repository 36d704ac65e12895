/* Choosing between GEMV and GEMM, for one Linear or several at once. */
#pragma once

#include "activations.h"
#include "gemm_call.h"
#include "gemm_g_idx.h"
#include "gemv.h"
#include "gemv_call.h"
#include "gemv_g_idx.h"
#include "weights.h"

typedef enum { BY_GEMV, BY_GEMM, BY_SORTED_GEMV, BY_SORTED_GEMM } linear_path;

/* Returns the kernel for a call. GEMV has no cost up front, and GEMM costs less for each token. The limits on the
 * number of tokens were measured with AVX2. */
static linear_path choose_path(const hfq_call *call) {
    const hfq_layer *l = call->layer;
    if (is_packed(l, 4) && l->g_idx.data) return call->tokens <= 24 ? BY_SORTED_GEMV : BY_SORTED_GEMM;
    gemv_kind kind = choose_gemv(l);
    i64 limit = 13;
    if (kind == GEMV_EXPANDED) limit = 2;
    else if (has_floats(kind) || GEMV[kind].exact || has_fp4(kind)) limit = 20;
    return call->tokens <= limit ? BY_GEMV : BY_GEMM;
}

/* Runs several independent calls. Neighbours that take the same kernel run together. */
static bool linears(const hfq_call *calls, i64 count) {
    for (const hfq_call *first = calls, *end; first < calls + count; first = end) {
        const linear_path path = choose_path(first);
        const bool joins_calls = path == BY_GEMV || path == BY_GEMM;
        for (end = first + 1; end < calls + count && joins_calls && choose_path(end) == path; end++)
            if (path == BY_GEMM && !share_input(first, end)) break;
        bool done = path == BY_GEMV          ? gemv_linears(first, end - first)
                    : path == BY_GEMM        ? gemm_linears(first, end - first)
                    : path == BY_SORTED_GEMV ? gemv_g_idx_linear(first)
                                             : gemm_g_idx_linear(first);
        if (!done) return false;
    }
    return true;
}

static bool linear(const hfq_call *call) { return linears(call, 1); }
