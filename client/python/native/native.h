/*
 * kvd._native: the part of the Python package that calls libkvd. It holds no policy; the Python
 * modules beside it build operations and read their results.
 */
#pragma once

#include "stable_abi.h"

#include <kvd.h>
#include <stdbool.h>

/* Bytes at an address, and the object that keeps them there. */
struct memory {
    PyObject ob_base;
    void *address;
    Py_ssize_t size;
    PyObject *owner;
    char on_device;
    char readonly;
};

/* Piece i starts at its row's address plus `index` times its row's stride. */
struct rows {
    PyObject ob_base;
    PyObject *table; /* bytes, with three 64-bit numbers a row: address, size and stride */
    uint64_t index;
    PyObject *owner;
    char on_device;
};

/* A kvd_op, and all that it borrows. */
struct operation {
    PyObject ob_base;
    kvd_op op;
    PyObject *key;
    PyObject *rows; /* or NULL, and then each piece has a view */
    Py_buffer *views;
    kvd_piece *pieces;
    Py_ssize_t piece_count;
    char *message; /* why it failed, or NULL */
};

extern PyType_Spec memory_spec, rows_spec, operation_spec, handle_spec, scan_spec;
extern PyTypeObject *memory_type, *rows_type, *operation_type, *handle_type, *scan_type;

size_t rows_count(const struct rows *rows);
void rows_fill(const struct rows *rows, kvd_piece *pieces);

/* A new reference to a key's bytes, from a str or from bytes of any kind. */
PyObject *key_bytes(PyObject *key);

/* Where those bytes lie, for use without the GIL. */
kvd_key key_view(PyObject *bytes);

/* Like PyObject_GetBuffer(), but it takes a Memory on a GPU too, and then sets *on_device. */
int view_open(PyObject *object, Py_buffer *view, bool writable, bool *on_device);

/* Keeps the library's reason for a failed operation. Needs no GIL. */
void operation_note_failure(struct operation *operation, kvd_client *client);

/* For "O&": unlike "K" and "I", these refuse what is negative or too large. */
int convert_u64(PyObject *number, void *result);
int convert_u32(PyObject *number, void *result);

/* The library's text may hold any bytes. */
PyObject *text_object(const char *text);

/* A new reference to the exception for a status, with this thread's last error as its text. */
PyObject *error_object(kvd_status status);

/* The same with this text, whose reference it takes. The text may be NULL after a failure. */
PyObject *error_with_text(kvd_status status, PyObject *message);

/* These raise those exceptions, and return NULL. */
PyObject *raise_with_text(kvd_status status, PyObject *text);
PyObject *raise_status(kvd_status status);
PyObject *none_or_raise(kvd_status status);
