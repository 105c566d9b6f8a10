/* Operation: one kvd_op, which holds its key and its buffers still for as long as it lives. */
#include "native.h"

enum { COPY_WITHOUT_GIL = 1 << 18 }; /* the size from which a copy is worth letting others run */

static void attach_pieces(struct operation *self, bool on_device)
{
    size_t count = (size_t)self->piece_count;

    if (on_device)
        self->op.flags |= KVD_DEVICE_MEMORY;
    if (count == 1) {
        self->op.value = self->pieces[0].data;
        self->op.size = self->pieces[0].size;
    } else if (count > 1) {
        self->op.pieces = self->pieces;
        self->op.piece_count = count > UINT32_MAX ? UINT32_MAX : (uint32_t)count;
    }
}

static int borrow_rows(struct operation *self, struct rows *rows)
{
    size_t count = rows_count(rows);

    self->pieces = PyMem_Malloc(count * sizeof *self->pieces);
    if (!self->pieces) {
        PyErr_NoMemory();
        return -1;
    }
    Py_INCREF(&rows->ob_base);
    self->rows = &rows->ob_base;
    rows_fill(rows, self->pieces);
    self->piece_count = (Py_ssize_t)count;
    attach_pieces(self, rows->on_device);
    return 0;
}

static int borrow_buffers(struct operation *self, PyObject *pieces)
{
    size_t count = (size_t)PyTuple_Size(pieces);
    bool on_device = false;

    self->pieces = PyMem_Malloc(count * (sizeof *self->pieces + sizeof *self->views));
    if (!self->pieces) {
        PyErr_NoMemory();
        return -1;
    }
    self->views = (Py_buffer *)(self->pieces + count);
    for (size_t i = 0; i < count; i++, self->piece_count++) {
        Py_buffer *view = &self->views[i];

        if (view_open(PyTuple_GetItem(pieces, (Py_ssize_t)i), view, self->op.type == KVD_GET,
                      &on_device))
            return -1;
        self->pieces[i] = (kvd_piece){view->buf, (size_t)view->len};
    }
    attach_pieces(self, on_device);
    return 0;
}

static int borrow_pieces(struct operation *self, PyObject *pieces)
{
    if (PyTuple_Check(pieces))
        return borrow_buffers(self, pieces);
    if (PyObject_TypeCheck(pieces, rows_type))
        return borrow_rows(self, (struct rows *)pieces);
    PyErr_SetString(PyExc_TypeError, "expected a tuple of buffers, or rows");
    return -1;
}

static PyObject *operation_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"type",          "key",        "pieces", "flags",
                            "ttl_ms",        "if_version", "offset", "number",
                            "expires_at_ms", "user_flags", NULL};
    kvd_op op = {.status = KVD_PENDING};
    PyObject *key;
    PyObject *pieces = NULL;
    uint64_t offset = 0;
    long long number = 0;

    if (!PyArg_ParseTupleAndKeywords(args, keywords, "HO|OHO&O&O&LO&O&", names, &op.type, &key,
                                     &pieces, &op.flags, convert_u64, &op.ttl_ms, convert_u64,
                                     &op.if_version, convert_u64, &offset, &number, convert_u64,
                                     &op.expires_at_ms, convert_u32, &op.user_flags))
        return NULL;

    struct operation *self = (struct operation *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    op.offset = offset;
    op.number = number;
    op.context = self;
    self->op = op;
    self->key = key_bytes(key);
    if (!self->key || (pieces && borrow_pieces(self, pieces))) {
        Py_DECREF(&self->ob_base);
        return NULL;
    }
    self->op.key = PyBytes_AsString(self->key);
    self->op.key_size = (size_t)PyBytes_Size(self->key);
    return (PyObject *)self;
}

static bool holds_allocated_value(const struct operation *self)
{
    return (self->op.flags & KVD_ALLOCATE) && self->op.status == KVD_OK;
}

static void operation_dealloc(PyObject *object)
{
    struct operation *self = (struct operation *)object;

    if (holds_allocated_value(self))
        kvd_free(self->op.value);
    for (Py_ssize_t i = 0; self->views && i < self->piece_count; i++)
        PyBuffer_Release(&self->views[i]);
    PyMem_Free(self->pieces);
    Py_XDECREF(self->rows);
    Py_XDECREF(self->key);
    free(self->message);
    object_free(object);
}

void operation_note_failure(struct operation *operation, kvd_client *client)
{
    if (operation->op.status != KVD_OK && operation->op.status != KVD_NOT_FOUND &&
        !operation->message)
        operation->message = strdup(kvd_op_error(client, &operation->op));
}

static PyObject *operation_message(PyObject *object, void *unused)
{
    struct operation *self = (struct operation *)object;

    (void)unused;
    return text_object(self->message ? self->message : kvd_strerror((kvd_status)self->op.status));
}

static PyObject *operation_value(PyObject *object, void *unused)
{
    struct operation *self = (struct operation *)object;
    size_t size = holds_allocated_value(self) ? self->op.value_size : 0;
    PyObject *value = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);

    (void)unused;
    if (value && size > 0) {
        char *copy = PyBytes_AsString(value);
        PyThreadState *thread = size >= COPY_WITHOUT_GIL ? PyEval_SaveThread() : NULL;

        memcpy(copy, self->op.value, size);
        if (thread)
            PyEval_RestoreThread(thread);
    }
    return value;
}

static PyObject *operation_capacity(PyObject *object, void *unused)
{
    struct operation *self = (struct operation *)object;
    size_t capacity = 0;

    (void)unused;
    for (Py_ssize_t i = 0; i < self->piece_count; i++)
        capacity += self->pieces[i].size;
    return PyLong_FromSize_t(capacity);
}

#define FIELD(name, kind)                                                                          \
    {                                                                                              \
#name, kind, offsetof(struct operation, op.name), READONLY, NULL                           \
    }

static PyMemberDef members[] = {FIELD(status, T_INT),
                                FIELD(value_size, T_PYSSIZET),
                                FIELD(version, T_ULONGLONG),
                                FIELD(expires_at_ms, T_ULONGLONG),
                                FIELD(user_flags, T_UINT),
                                FIELD(number, T_LONGLONG),
                                {"key", T_OBJECT, offsetof(struct operation, key), READONLY, NULL},
                                {0}};

static PyGetSetDef properties[] = {{"message", operation_message, NULL, NULL, NULL},
                                   {"value", operation_value, NULL, NULL, NULL},
                                   {"capacity", operation_capacity, NULL, NULL, NULL},
                                   {0}};

static PyType_Slot slots[] = {{Py_tp_new, operation_new},
                              {Py_tp_dealloc, operation_dealloc},
                              {Py_tp_members, members},
                              {Py_tp_getset, properties},
                              {0}};

PyType_Spec operation_spec = {"kvd._native.Operation", sizeof(struct operation), 0,
                              Py_TPFLAGS_DEFAULT, slots};
