/* Operation: one kvd_op, which holds its key and its buffers still for as long as it lives. */
#include "native.h"

#include <structmember.h>

enum { COPY_WITHOUT_GIL = 1 << 18 }; /* the size from which a copy is worth letting others run */

static int borrow_pieces(struct operation *self, PyObject *pieces)
{
    size_t count = (size_t)PyTuple_GET_SIZE(pieces);
    bool on_device = false;

    self->views = PyMem_Malloc(count * (sizeof *self->views + sizeof *self->pieces));
    if (!self->views) {
        PyErr_NoMemory();
        return -1;
    }
    self->pieces = (kvd_piece *)(self->views + count);
    for (size_t i = 0; i < count; i++, self->piece_count++) {
        Py_buffer *view = &self->views[i];

        if (view_open(PyTuple_GET_ITEM(pieces, i), view, self->op.type == KVD_GET, &on_device))
            return -1;
        self->pieces[i] = (kvd_piece){view->buf, (size_t)view->len};
    }
    if (on_device)
        self->op.flags |= KVD_DEVICE_MEMORY;
    if (count == 1) {
        self->op.value = self->pieces[0].data;
        self->op.size = self->pieces[0].size;
    } else if (count > 1) {
        self->op.pieces = self->pieces;
        self->op.piece_count = count > UINT32_MAX ? UINT32_MAX : (uint32_t)count;
    }
    return 0;
}

static int convert_user_flags(PyObject *number, void *result)
{
    uint64_t flags;

    if (!convert_u64(number, &flags))
        return 0;
    if (flags > UINT32_MAX) {
        PyErr_SetString(PyExc_OverflowError, "flags must fit in 32 bits");
        return 0;
    }
    *(uint32_t *)result = (uint32_t)flags;
    return 1;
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

    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "HO|O!HO&O&O&LO&O&", names, &op.type, &key, &PyTuple_Type, &pieces,
            &op.flags, convert_u64, &op.ttl_ms, convert_u64, &op.if_version, convert_u64, &offset,
            &number, convert_u64, &op.expires_at_ms, convert_user_flags, &op.user_flags))
        return NULL;

    struct operation *self = (struct operation *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    op.offset = offset;
    op.number = number;
    op.context = self;
    self->op = op;
    self->key = key_bytes(key);
    if (!self->key || (pieces && borrow_pieces(self, pieces))) {
        Py_DECREF(self);
        return NULL;
    }
    self->op.key = PyBytes_AS_STRING(self->key);
    self->op.key_size = (size_t)PyBytes_GET_SIZE(self->key);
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
    for (Py_ssize_t i = 0; i < self->piece_count; i++)
        PyBuffer_Release(&self->views[i]);
    PyMem_Free(self->views);
    Py_XDECREF(self->key);
    free(self->message);
    Py_TYPE(object)->tp_free(object);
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
        PyThreadState *thread = size >= COPY_WITHOUT_GIL ? PyEval_SaveThread() : NULL;

        memcpy(PyBytes_AS_STRING(value), self->op.value, size);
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

PyTypeObject operation_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "kvd._native.Operation",
    .tp_basicsize = sizeof(struct operation),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = operation_new,
    .tp_dealloc = operation_dealloc,
    .tp_members = members,
    .tp_getset = properties,
};
