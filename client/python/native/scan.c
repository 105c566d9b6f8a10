/* Scan: an iterator over the keys that have a prefix. */
#include "handle.h"

struct scan {
    PyObject ob_base;
    struct handle *handle;
    kvd_scan *cursor;
};

/* A negative node stands for all of them. */
static kvd_status open_cursor(kvd_client *client, Py_ssize_t node, const char *data, size_t size,
                              kvd_scan **cursor)
{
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
    PyObject *prefix = PyArg_ParseTuple(args, "O!O|n", handle_type, &handle, &text, &node)
                           ? key_bytes(text)
                           : NULL;
    if (!prefix)
        return NULL;
    kvd_key key = key_view(prefix);
    EXCLUSIVELY(handle, status = open_cursor(handle->client, node, key.data, key.size, &cursor));
    Py_DECREF(prefix);
    if (status != KVD_OK)
        return raise_status(status);

    struct scan *self = (struct scan *)PyType_GenericAlloc(type, 0);
    if (!self) {
        EXCLUSIVELY(handle, kvd_scan_close(cursor));
        return NULL;
    }
    Py_INCREF(&handle->ob_base);
    self->handle = handle;
    self->cursor = cursor;
    return (PyObject *)self;
}

static void scan_dealloc(PyObject *object)
{
    struct scan *self = (struct scan *)object;

    if (!handle_is_inherited(self->handle))
        EXCLUSIVELY(self->handle, kvd_scan_close(self->cursor));
    Py_DECREF(&self->handle->ob_base);
    object_free(object);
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

static PyType_Slot slots[] = {{Py_tp_new, scan_new},
                              {Py_tp_dealloc, scan_dealloc},
                              {Py_tp_iter, PyObject_SelfIter},
                              {Py_tp_iternext, scan_next},
                              {0}};

PyType_Spec scan_spec = {"kvd._native.Scan", sizeof(struct scan), 0, Py_TPFLAGS_DEFAULT, slots};
