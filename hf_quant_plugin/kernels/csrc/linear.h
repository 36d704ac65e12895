/* Choosing between GEMV and GEMM, for one Linear or several at once. */

typedef enum { BY_GEMV, BY_GEMM, BY_SORTED_GEMV, BY_SORTED_GEMM } linear_path;

/* GEMV has no cost up front, and GEMM costs less for each token. The limits were measured with AVX2. */
static linear_path choose_path(const hfq_call *call) {
    const hfq_layer *l = call->layer;
    if (is_packed(l, 4) && l->g_idx.data) return call->tokens <= 24 ? BY_SORTED_GEMV : BY_SORTED_GEMM;
    gemv_kind kind = choose_gemv(l);
    i64 limit = kind == GEMV_EXPANDED ? 2 : kind >= GEMV_F32 || is_exact(kind) || has_fp4(kind) ? 20 : 13;
    return call->tokens <= limit ? BY_GEMV : BY_GEMM;
}

/* Independent calls on the same threads. Neighbours on one path run together. */
static bool linears(const hfq_call *calls, i64 count) {
    for (const hfq_call *first = calls, *end; first < calls + count; first = end) {
        const linear_path path = choose_path(first);
        for (end = first + 1; end < calls + count && path <= BY_GEMM && choose_path(end) == path; end++)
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
