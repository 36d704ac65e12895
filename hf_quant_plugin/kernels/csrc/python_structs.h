/* The Python side of structs.h: reporting its constants and layouts, and reading its structs from tuples. */
#pragma once

#include <Python.h>

#include "hfq.h"

typedef struct field_info field_info;

/* The description of a struct or of a number. */
typedef struct {
    const char *name;
    i64 size;
    enum { INTEGER, REAL, STRUCT } kind;
    const field_info *fields;
    int field_count;
} type_info;

/* The description of a field. An array has a `count` above 1. */
struct field_info {
    const char *name;
    const type_info *type;
    i64 offset, count;
};

/* Each type that a field can have gets a description named TYPE_info. */
static const type_info i64_info = {"i64", sizeof(i64), INTEGER};
static const type_info hfq_address_info = {"hfq_address", sizeof(hfq_address), INTEGER};
static const type_info double_info = {"double", sizeof(double), REAL};

#define DESCRIBE_FIELD(owner, type, name, ...) \
    {#name, &type##_info, offsetof(owner, name), sizeof(type __VA_ARGS__) / sizeof(type)},
#define DESCRIBE_STRUCT(type, FIELDS)                                                 \
    static const field_info type##_fields[] = {FIELDS(DESCRIBE_FIELD, type)};         \
    static const type_info type##_info = {#type, sizeof(type), STRUCT, type##_fields, \
                                          sizeof type##_fields / sizeof(field_info)};
HFQ_STRUCTS(DESCRIBE_STRUCT)
HFQ_BLOCK_STRUCTS(DESCRIBE_STRUCT)

/* Whether `value` is a tuple of `count` items. If it is not, a TypeError is set. */
static inline bool is_tuple_of(PyObject *value, i64 count, const char *name) {
    if ((PyTuple_CheckExact(value) || PyTuple_Check(value)) && Py_SIZE(value) == count) return true;
    PyErr_Format(PyExc_TypeError, "%s must be a tuple of %d items", name, (int)count);
    return false;
}

static bool read_struct(PyObject *value, const type_info *type, void *out);

/* Reads a Python value into `out`, which must hold zeros. Returns false, with an exception set, if it does not fit.
 * A struct or an array arrives as a tuple. None leaves the zeros. */
static inline bool read_value(PyObject *value, const type_info *type, void *out) {
    if (value == Py_None) return true;
    if (type->kind == INTEGER) return (*(i64 *)out = PyLong_AsLongLong(value)) != -1 || !PyErr_Occurred();
    if (type->kind == REAL) return (*(double *)out = PyFloat_AsDouble(value)) != -1 || !PyErr_Occurred();
    return read_struct(value, type, out);
}

static bool read_struct(PyObject *value, const type_info *type, void *out) {
    if (!is_tuple_of(value, type->field_count, type->name)) return false;
    for (int f = 0; f < type->field_count; f++) {
        const field_info *field = type->fields + f;
        const type_info *element = field->type;
        PyObject *given = PyTuple_GetItem(value, f);
        uint8_t *to = (uint8_t *)out + field->offset;
        if (field->count == 1) {
            if (!read_value(given, element, to)) return false;
        } else if (given != Py_None) {
            if (!is_tuple_of(given, field->count, field->name)) return false;
            for (i64 i = 0; i < field->count; i++)
                if (!read_value(PyTuple_GetItem(given, i), element, to + i * element->size)) return false;
        }
    }
    return true;
}

/* Sets dict[name] to `value`, and gives up the reference to `value`. Returns false if either step has failed. */
static bool put(PyObject *dict, const char *name, PyObject *value) {
    const bool done = value && PyDict_SetItemString(dict, name, value) == 0;
    Py_XDECREF(value);
    return done;
}

/* Returns the value of each enumeration constant, by name. */
static PyObject *constants(PyObject *self, PyObject *unused) {
#define NAME_AND_VALUE(name) {#name, name},
    static const struct {
        const char *name;
        int value;
    } all[] = {HFQ_CONSTANTS(NAME_AND_VALUE) HFQ_BLOCK_CONSTANTS(NAME_AND_VALUE)};
    PyObject *values = PyDict_New();
    for (size_t i = 0; values && i < sizeof all / sizeof *all; i++)
        if (!put(values, all[i].name, PyLong_FromLong(all[i].value))) Py_CLEAR(values);
    return values;
}

/* Returns a struct's size, and a dict of each field's type, offset and number of elements. */
static PyObject *layout_of(const type_info *type) {
    PyObject *fields = PyDict_New();
    for (int f = 0; fields && f < type->field_count; f++) {
        const field_info *field = type->fields + f;
        PyObject *place = Py_BuildValue("sLL", field->type->name, (long long)field->offset, (long long)field->count);
        if (!put(fields, field->name, place)) Py_CLEAR(fields);
    }
    return fields ? Py_BuildValue("LN", (long long)type->size, fields) : NULL;
}

/* Returns the layout of each struct, by name. */
static PyObject *layouts(PyObject *self, PyObject *unused) {
#define DESCRIPTION_OF(type, FIELDS) &type##_info,
    const type_info *all[] = {HFQ_STRUCTS(DESCRIPTION_OF) HFQ_BLOCK_STRUCTS(DESCRIPTION_OF)};
    PyObject *structs = PyDict_New();
    for (size_t i = 0; structs && i < sizeof all / sizeof *all; i++)
        if (!put(structs, all[i]->name, layout_of(all[i]))) Py_CLEAR(structs);
    return structs;
}
