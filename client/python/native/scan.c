/* Scan: an iterator over the keys that have a prefix. */
#include "handle.h"

struct scan {
    PyObject ob_base;
    struct handle *handle;
    kvd_scan *cursor;
};

/* A negative node stands for all of them. */
static kvd_status open_cursor(kvd_client *client, Py_ssize_t node, PyObject *prefix,
                              kvd_scan **cursor)
{
    const char *data = PyBytes_AS_STRING(prefix);
    size_t size = (size_t)PyBytes_GET_SIZE(prefix);

    return node < 0 ? kvd_scan_open(client, data, size, cursor)
                    : kvd_scan_open_node(client, (size_t)node, data, size, cursor);
}

static PyObject *scan_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    struct handle *handle;
    PyObject *text;
    Py_ssize_t node = -1;
    kvd_scan *cursor;
    kvd_status status;

    (void)keywords;
    PyObject *prefix = PyArg_ParseTuple(args, "O!O|n", &handle_type, &handle, &text, &node)
                           ? key_bytes(text)
                           : NULL;
    if (!prefix)
        return NULL;
    EXCLUSIVELY(handle, status = open_cursor(handle->client, node, prefix, &cursor));
    Py_DECREF(prefix);
    if (status != KVD_OK)
        return raise_status(status);

    struct scan *self = (struct scan *)type->tp_alloc(type, 0);
    if (!self) {
        EXCLUSIVELY(handle, kvd_scan_close(cursor));
        return NULL;
    }
    Py_INCREF(handle);
    self->handle = handle;
    self->cursor = cursor;
    return (PyObject *)self;
}

static void scan_dealloc(PyObject *object)
{
    struct scan *self = (struct scan *)object;

    if (!handle_is_inherited(self->handle))
        EXCLUSIVELY(self->handle, kvd_scan_close(self->cursor));
    Py_DECREF(self->handle);
    Py_TYPE(object)->tp_free(object);
}

/* Another thread's call would replace the cursor's key, so it is copied under the lock. */
static kvd_status copy_next(kvd_scan *cursor, char *copy, size_t *size)
{
    kvd_key key;
    kvd_status status = kvd_scan_next(cursor, &key);

    if (status == KVD_OK) {
        memcpy(copy, key.data, key.size);
        *size = key.size;
    }
    return status;
}

static PyObject *scan_next(PyObject *object)
{
    struct scan *self = (struct scan *)object;
    char key[KVD_MAX_KEY_SIZE];
    size_t size = 0;
    kvd_status status;

    if (handle_is_inherited(self->handle))
        return PyErr_Format(PyExc_RuntimeError, "a scan does not survive fork; start another");
    EXCLUSIVELY(self->handle, status = copy_next(self->cursor, key, &size));
    if (status == KVD_OK)
        return PyBytes_FromStringAndSize(key, (Py_ssize_t)size);
    return status == KVD_NOT_FOUND ? NULL : raise_status(status);
}

PyTypeObject scan_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "kvd._native.Scan",
    .tp_basicsize = sizeof(struct scan),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = scan_new,
    .tp_dealloc = scan_dealloc,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = scan_next,
};
