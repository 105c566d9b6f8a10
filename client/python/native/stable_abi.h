/*
 * Python.h, limited to the stable ABI of CPython 3.9, so that one build serves all later versions.
 *
 * The buffer protocol joined that ABI only in 3.11. It did so unchanged, and 3.9 and 3.10 export
 * the same structure and functions, so what their headers hide is declared here.
 */
#pragma once

#define Py_LIMITED_API 0x03090000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <structmember.h>

typedef struct {
    void *buf;
    PyObject *obj;
    Py_ssize_t len;
    Py_ssize_t itemsize;
    int readonly;
    int ndim;
    char *format;
    Py_ssize_t *shape;
    Py_ssize_t *strides;
    Py_ssize_t *suboffsets;
    void *internal;
} Py_buffer;

enum { BUFFER_SIMPLE = 0, BUFFER_WRITABLE = 1, SLOT_GET_BUFFER = 1 };

PyAPI_FUNC(int) PyObject_GetBuffer(PyObject *object, Py_buffer *view, int flags);
PyAPI_FUNC(int) PyBuffer_FillInfo(Py_buffer *view, PyObject *object, void *data, Py_ssize_t size,
                                  int readonly, int flags);
PyAPI_FUNC(void) PyBuffer_Release(Py_buffer *view);

/* Some newer headers' Py_RETURN_NONE takes no reference, which older interpreters need. */
static inline PyObject *new_none(void)
{
    Py_INCREF(Py_None);
    return Py_None;
}

/* The last step of a deallocator. Each object has a reference to its type. */
static inline void object_free(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);

    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}
