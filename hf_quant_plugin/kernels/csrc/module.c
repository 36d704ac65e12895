/* The Python binding. Tensors arrive as addresses and sizes, so the extension does not link to torch. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "hfq.h"
#include "python_structs.h"
#include "twister.h"

static const char PLAN[] = "hf_quant_plugin.plan", BLOCK_PLAN[] = "hf_quant_plugin.block_plan";
static const char DECODER_PLAN[] = "hf_quant_plugin.decoder_plan";

typedef struct {
    hfq_layer layer;
    const hfq_isa *isa;
} plan;

static PyObject *fail(const char *problem) {
    PyErr_SetString(PyExc_ValueError, problem);
    return NULL;
}

static const hfq_isa *find_isa(const char *name) {
    const hfq_isa *isa;
    for (int i = 0; (isa = hfq_supported_isa(i)); i++)
        if (strcmp(isa->name, name) == 0) return isa;
    fail("this CPU lacks the instruction set");
    return NULL;
}

static void free_plan(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))); }

static PyObject *make_plan(PyObject *self, PyObject *args) {
    const char *name;
    PyObject *layer;
    plan made = {0};
    if (!PyArg_ParseTuple(args, "sO", &name, &layer) || !(made.isa = find_isa(name))) return NULL;
    if (!read_value(layer, &hfq_layer_info, &made.layer)) return NULL;
    const char *problem = hfq_check_layer(&made.layer);
    if (problem) return fail(problem);
    plan *kept = malloc(sizeof made);
    if (!kept) return PyErr_NoMemory();
    *kept = made;
    PyObject *capsule = PyCapsule_New(kept, PLAN, free_plan);
    if (!capsule) free(kept);
    return capsule;
}

/* Takes the GIL back after a kernel, and returns None or raises MemoryError. */
static PyObject *finish(PyThreadState *state, bool done) {
    PyEval_RestoreThread(state);
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static bool read_integers(PyObject *const *args, int count, i64 *out) {
    for (int i = 0; i < count; i++)
        if ((out[i] = PyLong_AsLongLong(args[i])) == -1 && PyErr_Occurred()) return false;
    return true;
}

static PyObject *linear(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 9) return fail("linear takes 9 arguments");
    const plan *p = PyCapsule_GetPointer(args[0], PLAN);
    if (!p) return NULL;
    i64 v[8];
    if (!read_integers(args + 1, 8, v)) return NULL;
    hfq_call call = {
        .layer = &p->layer,
        .x = {(const uint8_t *)v[0], v[1], v[2]},
        .bias = {(const uint8_t *)v[3], v[4], v[5]},
        .out = (uint8_t *)v[6],
        .tokens = v[1] / (p->layer.columns * type_size(v[2])),
        .threads = v[7],
    };
    const char *problem = hfq_check_call(&call);
    if (problem) return fail(problem);
    PyThreadState *state = PyEval_SaveThread();
    return finish(state, p->isa->linear(&call));
}

/* These expand to the arguments with which PyArg_ParseTuple fills in an hfq_buffer or an hfq_states. */
#define BUFFER(b) &(b).data, &(b).size, &(b).type
#define STATES(s) BUFFER((s).buffer), &(s).strides[0], &(s).strides[1]

static PyObject *normalize(PyObject *self, PyObject *args) {
    const char *name;
    const hfq_isa *isa;
    hfq_norm n = {0};
    if (!PyArg_ParseTuple(args, "s(LLL)(LLL)ddLL", &name, BUFFER(n.x), BUFFER(n.gain.weight), &n.gain.epsilon,
                          &n.gain.offset, &n.out, &n.threads) ||
        !(isa = find_isa(name)))
        return NULL;
    const char *problem = hfq_check_norm(&n);
    if (problem) return fail(problem);
    PyThreadState *state = PyEval_SaveThread();
    return finish(state, isa->normalize(&n));
}

static PyObject *attend(PyObject *self, PyObject *args) {
    const char *name;
    const hfq_isa *isa;
    hfq_attention a = {0};
    if (!PyArg_ParseTuple(args, "s(LLL)(LLLLL)(LLLLL)(LLL)(LLLLLL)fLL", &name, BUFFER(a.queries), STATES(a.keys),
                          STATES(a.values), BUFFER(a.mask), &a.batch, &a.heads, &a.kv_heads, &a.length, &a.head_dim,
                          &a.is_prompt, &a.scale, &a.out, &a.threads) ||
        !(isa = find_isa(name)))
        return NULL;
    const char *problem = hfq_check_attention(&a);
    if (problem) return fail(problem);
    PyThreadState *state = PyEval_SaveThread();
    return finish(state, isa->attend(&a));
}

/* Returns a capsule that owns a plan and knows its instruction set, or frees the plan and raises its problem. */
static PyObject *keep_plan(void *made, const char *name, const hfq_isa *isa, const char *problem) {
    PyObject *capsule = PyErr_Occurred() ? NULL : problem ? fail(problem) : PyCapsule_New(made, name, free_plan);
    if (capsule) PyCapsule_SetContext(capsule, (void *)isa);
    else free(made);
    return capsule;
}

static PyObject *plan_block(PyObject *self, PyObject *args) {
    const char *name;
    PyObject *fields, *experts;
    const hfq_isa *isa;
    if (!PyArg_ParseTuple(args, "sOO!", &name, &fields, &PyTuple_Type, &experts) || !(isa = find_isa(name)))
        return NULL;
    const i64 expert_count = PyTuple_Size(experts), size = sizeof(hfq_block) + expert_count * sizeof(hfq_mlp);
    hfq_block *block = calloc(1, size);
    if (!block) return PyErr_NoMemory();
    bool is_read = read_value(fields, &hfq_block_info, block);
    for (i64 e = 0; is_read && e < expert_count; e++)
        is_read = read_value(PyTuple_GetItem(experts, e), &hfq_mlp_info, block->experts + e);
    return keep_plan(block, BLOCK_PLAN, isa, is_read ? hfq_check_block(block, size) : NULL);
}

/* The caller keeps the blocks' plans alive for as long as the decoder's, as it does all tensors. */
static PyObject *plan_decoder(PyObject *self, PyObject *args) {
    const char *name;
    PyObject *fields, *blocks, *memories;
    const hfq_isa *isa;
    if (!PyArg_ParseTuple(args, "sOO!O", &name, &fields, &PyTuple_Type, &blocks, &memories) || !(isa = find_isa(name)))
        return NULL;
    const i64 count = PyTuple_Size(blocks);
    if (!is_tuple_of(memories, count, "the blocks' memories")) return NULL;
    hfq_decoder *decoder = calloc(1, sizeof *decoder + count * sizeof(hfq_block_memory));
    if (!decoder) return PyErr_NoMemory();
    decoder->block_count = count;
    bool is_read = read_value(fields, &hfq_decoder_info, decoder);
    for (i64 i = 0; is_read && i < count; i++)
        is_read = read_value(PyTuple_GetItem(memories, i), &hfq_block_memory_info, decoder->blocks + i) &&
                  (decoder->blocks[i].block = PyCapsule_GetPointer(PyTuple_GetItem(blocks, i), BLOCK_PLAN));
    return keep_plan(decoder, DECODER_PLAN, isa, is_read ? hfq_check_decoder(decoder) : NULL);
}

typedef struct {
    PyObject *function;
    PyThreadState *state;
} confirmation;

/* Calls the Python function with the block's index and each expert that has tokens, and returns whether it confirms
 * them all. An exception counts as a refusal, and stays set. */
static bool confirm_experts(void *context, i64 index, const i64 *counts, i64 experts) {
    confirmation *c = context;
    bool confirmed = true;
    PyEval_RestoreThread(c->state);
    for (i64 e = 0; confirmed && e < experts; e++) {
        if (!counts[e]) continue;
        PyObject *answer = PyObject_CallFunction(c->function, "LL", (long long)index, (long long)e);
        confirmed = answer == Py_True;
        Py_XDECREF(answer);
    }
    c->state = PyEval_SaveThread();
    return confirmed;
}

/* Takes the GIL back after a block or a decoder, and returns whether it has run to its end. */
static PyObject *report(confirmation *context, hfq_status status, const char *problem) {
    PyEval_RestoreThread(context->state);
    if (problem) return fail(problem);
    if (status == HFQ_NO_MEMORY) return PyErr_NoMemory();
    return PyErr_Occurred() ? NULL : PyBool_FromLong(status == HFQ_DONE);
}

static PyObject *run_block(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return fail("run_block takes a plan, a function or None, and a call");
    confirmation context = {args[1]};
    hfq_block_call call = {.block = PyCapsule_GetPointer(args[0], BLOCK_PLAN), .context = &context};
    if (!call.block || !read_value(args[2], &hfq_block_call_info, &call)) return NULL;
    if (context.function != Py_None) call.confirm = confirm_experts;
    const hfq_isa *isa = PyCapsule_GetContext(args[0]);
    const char *problem;
    context.state = PyEval_SaveThread();
    const hfq_status status = hfq_run_block(isa, &call, &problem);
    return report(&context, status, problem);
}

static PyObject *run_decoder(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return fail("run_decoder takes a plan, a function or None, and a call");
    confirmation context = {args[1]};
    hfq_decoder_call call = {.decoder = PyCapsule_GetPointer(args[0], DECODER_PLAN), .context = &context};
    if (!call.decoder || !read_value(args[2], &hfq_decoder_call_info, &call)) return NULL;
    if (context.function != Py_None) call.confirm = confirm_experts;
    const hfq_isa *isa = PyCapsule_GetContext(args[0]);
    const char *problem;
    context.state = PyEval_SaveThread();
    const hfq_status status = hfq_run_decoder(isa, &call, &problem);
    return report(&context, status, problem);
}

static PyObject *quantize_columns(PyObject *self, PyObject *args) {
    const char *name;
    const hfq_isa *isa;
    hfq_column_loop t = {0};
    const char *levels;
    Py_ssize_t level_count;
    if (!PyArg_ParseTuple(args, "s((LLL)(LLL)(LLL)(LLL)(LLL)(LLL)(LLL)(LLL))(LLL)(ffff)y#L", &name, BUFFER(t.wanted),
                          BUFFER(t.reference), BUFFER(t.feedback), BUFFER(t.scale), BUFFER(t.zero_point),
                          BUFFER(t.codes), BUFFER(t.errors), BUFFER(t.costs), &t.columns, &t.rows, &t.trials, &t.bottom,
                          &t.top, &t.first_power, &t.magic, &levels, &level_count, &t.threads) ||
        !(isa = find_isa(name)))
        return NULL;
    if (level_count != sizeof t.levels) return fail("a table has 16 levels");
    memcpy(t.levels, levels, sizeof t.levels);
    const char *problem = hfq_check_column_loop(&t);
    if (problem) return fail(problem);
    PyThreadState *state = PyEval_SaveThread();
    return finish(state, isa->quantize_columns(&t));
}

static PyObject *pick_twister_outputs(PyObject *self, PyObject *args) {
    Py_buffer state, places;
    long long next;
    uint32_t words[TWISTER_WORDS];
    if (!PyArg_ParseTuple(args, "w*Lw*", &state, &next, &places)) return NULL;
    if (state.len == sizeof words && places.len % sizeof(i64) == 0) {
        next = pick_outputs(memcpy(words, state.buf, sizeof words), next, places.buf, places.len / sizeof(i64));
        memcpy(state.buf, words, sizeof words);
    } else {
        next = -1;
    }
    PyBuffer_Release(&state), PyBuffer_Release(&places);
    return next < 0 ? fail("expected a twister's words, an index into them, and rising places") : PyLong_FromLong(next);
}

static PyObject *read_memory(PyObject *self, PyObject *args) {
    Py_buffer view;
    int threads;
    if (!PyArg_ParseTuple(args, "y*i", &view, &threads)) return NULL;
    uint32_t sum = hfq_supported_isa(0)->read(view.buf, view.len, max(1, min(threads, 1024)));
    PyBuffer_Release(&view);
    return PyLong_FromUnsignedLong(sum);
}

static PyObject *instruction_sets(PyObject *self, PyObject *unused) {
    int count = 0;
    while (hfq_supported_isa(count)) count++;
    PyObject *names = PyTuple_New(count);
    for (int i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(hfq_supported_isa(i)->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyObject *multiplies_bfloat16(PyObject *self, PyObject *unused) {
    return PyBool_FromLong(hfq_cpu_multiplies_bfloat16());
}

static PyObject *use_openmp(PyObject *self, PyObject *address) {
    void *entry = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) return NULL;
    hfq_use_openmp((hfq_gomp_parallel)entry);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"constants", constants, METH_NOARGS, "Return the value of each enumeration constant, by name."},
    {"layouts", layouts, METH_NOARGS, "Return the size and the fields of each struct that Python fills in, by name."},
    {"plan", make_plan, METH_VARARGS, "Check a layer's description and bind it to an instruction set."},
    {"linear", (PyCFunction)(void (*)(void))linear, METH_FASTCALL, "Multiply by a planned layer."},
    {"normalize", normalize, METH_VARARGS, "Apply RMSNorm to each token."},
    {"attend", attend, METH_VARARGS, "Compute attention for one new token, or for a whole prompt."},
    {"plan_block", plan_block, METH_VARARGS, "Check a decoder block's description and bind it to an instruction set."},
    {"run_block", (PyCFunction)(void (*)(void))run_block, METH_FASTCALL, "Run a planned block. False if refused."},
    {"plan_decoder", plan_decoder, METH_VARARGS, "Check a decoder's description and bind it to an instruction set."},
    {"run_decoder", (PyCFunction)(void (*)(void))run_decoder, METH_FASTCALL, "Run a decoder's step. False if refused."},
    {"quantize_columns", quantize_columns, METH_VARARGS, "Run the column loop of GPTQ."},
    {"pick_outputs", pick_twister_outputs, METH_VARARGS, "Skip through a Mersenne Twister, and keep some outputs."},
    {"read", read_memory, METH_VARARGS, "Stream through a buffer as fast as possible, to measure bandwidth."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "Return the instruction sets of this CPU, fastest first."},
    {"multiplies_bfloat16", multiplies_bfloat16, METH_NOARGS, "Whether this CPU has bfloat16 dot products."},
    {"use_openmp", use_openmp, METH_O, "Set the address of GOMP_parallel; 0 selects plain threads."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
