/* The methods of Handle that look up many keys. An Operation for each would double their time. */
#include "handle.h"

struct request {
    PyObject *kept; /* a list of the bytes that `keys` point to */
    kvd_key *keys;
    size_t count;
    uint64_t lease_ms;
};

static void request_close(struct request *request)
{
    Py_XDECREF(request->kept);
    PyMem_Free(request->keys);
}

static bool request_open(struct request *request, PyObject *args)
{
    PyObject *tuple;

    if (!PyArg_ParseTuple(args, "O!O&", &PyTuple_Type, &tuple, convert_u64, &request->lease_ms))
        return false;

    Py_ssize_t count = PyTuple_Size(tuple);
    request->count = (size_t)count;
    request->keys = PyMem_Malloc(request->count * sizeof *request->keys);
    if (!request->keys) {
        PyErr_NoMemory();
        return false;
    }
    request->kept = PyList_New(count);
    for (Py_ssize_t i = 0; request->kept && i < count; i++) {
        PyObject *key = key_bytes(PyTuple_GetItem(tuple, i));

        if (key) {
            request->keys[i] = key_view(key);
            PyList_SetItem(request->kept, i, key);
        } else {
            Py_CLEAR(request->kept);
        }
    }
    if (request->kept)
        return true;
    request_close(request);
    return false;
}

PyObject *handle_lookup_prefix(struct handle *self, PyObject *args)
{
    struct request request;
    size_t present;
    kvd_status status;

    if (!request_open(&request, args))
        return NULL;
    EXCLUSIVELY(self, status = kvd_lookup_prefix(self->client, request.keys, request.count,
                                                 request.lease_ms, &present, NULL));
    PyObject *result = status == KVD_OK ? PyLong_FromSize_t(present) : raise_status(status);
    request_close(&request);
    return result;
}

static bool has_failed(const kvd_op *op)
{
    return op->status != KVD_OK && op->status != KVD_NOT_FOUND;
}

/* The context of each operation that fails is a copy of its message, or NULL. */
static kvd_status look_up(kvd_client *client, const struct request *request, kvd_op *ops)
{
    for (size_t i = 0; i < request->count; i++)
        ops[i] = (kvd_op){.type = KVD_LOOKUP,
                          .key = request->keys[i].data,
                          .key_size = request->keys[i].size,
                          .ttl_ms = request->lease_ms};

    kvd_status status = kvd_batch(client, ops, request->count);
    for (size_t i = 0; status != KVD_OK && i < request->count; i++)
        if (has_failed(&ops[i]))
            ops[i].context = strdup(kvd_op_error(client, &ops[i]));
    return status;
}

static PyObject *result_of(const kvd_op *op, PyObject *key)
{
    kvd_status status = (kvd_status)op->status;

    if (!has_failed(op))
        return PyBool_FromLong(status == KVD_OK);

    PyObject *error =
        error_with_text(status, text_object(op->context ? op->context : kvd_strerror(status)));
    if (error && PyObject_SetAttrString(error, "key", key) < 0)
        Py_CLEAR(error);
    return error;
}

/* Returns a list with a bool or an exception for each key, and whether it has any exception. */
PyObject *handle_lookup_many(struct handle *self, PyObject *args)
{
    struct request request;
    kvd_status status = KVD_OK;

    if (!request_open(&request, args))
        return NULL;

    kvd_op *ops = PyMem_Malloc(request.count * sizeof *ops);
    if (ops)
        EXCLUSIVELY(self, status = look_up(self->client, &request, ops));

    PyObject *results = ops ? PyList_New((Py_ssize_t)request.count) : PyErr_NoMemory();
    for (Py_ssize_t i = 0; ops && (size_t)i < request.count; i++) {
        PyObject *result = results ? result_of(&ops[i], PyList_GetItem(request.kept, i)) : NULL;

        if (result)
            PyList_SetItem(results, i, result);
        else
            Py_CLEAR(results);
        free(ops[i].context);
    }
    PyMem_Free(ops);
    request_close(&request);
    return results ? Py_BuildValue("NN", results, PyBool_FromLong(status != KVD_OK)) : NULL;
}
