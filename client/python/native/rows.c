/* Rows: the pieces of a value as a table of numbers, with no Python object for each. */
#include "native.h"

static int rows_init(PyObject *object, PyObject *args, PyObject *keywords)
{
    struct rows *self = (struct rows *)object;
    PyObject *table;
    PyObject *owner;
    uint64_t index;
    int on_device;

    (void)keywords;
    if (!PyArg_ParseTuple(args, "SO&Op", &table, convert_u64, &index, &owner, &on_device))
        return -1;
    if (self->table) {
        PyErr_SetString(PyExc_ValueError, "pieces are described once");
        return -1;
    }
    Py_INCREF(table);
    Py_INCREF(owner);
    self->table = table;
    self->owner = owner;
    self->index = index;
    self->on_device = (char)on_device;
    return 0;
}

static void rows_dealloc(PyObject *object)
{
    Py_XDECREF(((struct rows *)object)->table);
    Py_XDECREF(((struct rows *)object)->owner);
    object_free(object);
}

struct row {
    uint64_t address;
    uint64_t size;
    uint64_t stride;
};

size_t rows_count(const struct rows *rows)
{
    return rows->table ? (size_t)PyBytes_Size(rows->table) / sizeof(struct row) : 0;
}

void rows_fill(const struct rows *rows, kvd_piece *pieces)
{
    size_t count = rows_count(rows);
    const char *table = count ? PyBytes_AsString(rows->table) : NULL;

    for (size_t i = 0; i < count; i++) {
        struct row row;

        memcpy(&row, table + i * sizeof row, sizeof row);
        pieces[i].data = (void *)(uintptr_t)(row.address + rows->index * row.stride);
        pieces[i].size = row.size;
    }
}

static PyMemberDef members[] = {
    {"_table", T_OBJECT, offsetof(struct rows, table), READONLY, NULL},
    {"_index", T_ULONGLONG, offsetof(struct rows, index), READONLY, NULL},
    {"on_device", T_BOOL, offsetof(struct rows, on_device), READONLY, "Whether it is on a GPU."},
    {0}};

static PyType_Slot slots[] = {{Py_tp_new, PyType_GenericNew},
                              {Py_tp_init, rows_init},
                              {Py_tp_dealloc, rows_dealloc},
                              {Py_tp_members, members},
                              {0}};

PyType_Spec rows_spec = {"kvd._native.Rows", sizeof(struct rows), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
