#include "handle.h"

#include <unistd.h>

enum { POLL_BATCH = 256 };

#define METHOD(name) static PyObject *name(struct handle *self, PyObject *args)

bool handle_is_inherited(const struct handle *handle)
{
    return handle->pid != getpid();
}

static PyObject *handle_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    kvd_options options = {.size = sizeof options};
    const char *address;
    Py_ssize_t secret_size;
    kvd_client *client;
    kvd_status status;

    (void)keywords;
    if (!PyArg_ParseTuple(args, "zO&zz#z", &address, convert_u64, &options.timeout_ms,
                          &options.secret_file, &options.secret, &secret_size,
                          &options.rdma_device))
        return NULL;
    options.secret_size = (size_t)secret_size;

    struct handle *self = (struct handle *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    pthread_mutex_init(&self->lock, NULL);
    self->pid = getpid();
    self->pending = PySet_New(NULL);
    if (self->pending) {
        EXCLUSIVELY(self, status = kvd_connect(address, &options, &client));
        if (status == KVD_OK) {
            self->client = client;
            return (PyObject *)self;
        }
        raise_status(status);
    }
    Py_DECREF(self);
    return NULL;
}

/*
 * Taking the lock is safe in a forked child. If another thread held it at the fork, that thread's
 * call still owns a reference to the handle, so the child never gets here.
 */
static void handle_dealloc(PyObject *object)
{
    struct handle *self = (struct handle *)object;

    EXCLUSIVELY(self, kvd_close(self->client));
    Py_XDECREF(self->pending);
    Py_TYPE(object)->tp_free(object);
}

static struct operation *operation_at(PyObject *tuple, Py_ssize_t index)
{
    return (struct operation *)PyTuple_GET_ITEM(tuple, index);
}

static bool are_operations(PyObject *tuple)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++) {
        if (!Py_IS_TYPE(operation_at(tuple, i), &operation_type)) {
            PyErr_SetString(PyExc_TypeError, "expected operations");
            return false;
        }
    }
    return true;
}

/* kvd_batch() wants the operations side by side, in `ops`. */
static void run_batch(kvd_client *client, PyObject *operations, kvd_op *ops)
{
    Py_ssize_t count = PyTuple_GET_SIZE(operations);

    for (Py_ssize_t i = 0; i < count; i++)
        ops[i] = operation_at(operations, i)->op;
    kvd_batch(client, ops, (size_t)count);
    for (Py_ssize_t i = 0; i < count; i++) {
        operation_at(operations, i)->op = ops[i];
        operation_note_failure(operation_at(operations, i), client);
    }
}

METHOD(run)
{
    if (!are_operations(args))
        return NULL;

    kvd_op *ops = PyMem_Malloc((size_t)PyTuple_GET_SIZE(args) * sizeof *ops);
    if (!ops)
        return PyErr_NoMemory();
    EXCLUSIVELY(self, run_batch(self->client, args, ops));
    PyMem_Free(ops);
    Py_RETURN_NONE;
}

static void submit_all(kvd_client *client, PyObject *operations)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(operations); i++) {
        kvd_op *op = &operation_at(operations, i)->op;

        kvd_submit(client, &op, 1);
    }
}

METHOD(submit)
{
    if (!are_operations(args))
        return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); i++)
        if (PySet_Add(self->pending, PyTuple_GET_ITEM(args, i)) < 0)
            return NULL;
    EXCLUSIVELY(self, submit_all(self->client, args));
    Py_RETURN_NONE;
}

static size_t poll_or_arm(kvd_client *client, kvd_op **done, bool *armed)
{
    size_t count = kvd_poll(client, done, POLL_BATCH, 0);

    for (size_t i = 0; i < count; i++)
        operation_note_failure(done[i]->context, client);
    *armed = count == 0 && kvd_arm(client);
    return count;
}

METHOD(poll_once)
{
    kvd_op *done[POLL_BATCH];
    size_t count;
    bool armed;

    (void)args;
    EXCLUSIVELY(self, count = poll_or_arm(self->client, done, &armed));
    if (armed)
        Py_RETURN_NONE;

    PyObject *operations = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; operations && i < count; i++) {
        Py_INCREF(done[i]->context);
        PyTuple_SET_ITEM(operations, (Py_ssize_t)i, done[i]->context);
        PySet_Discard(self->pending, done[i]->context);
    }
    return operations;
}

METHOD(fileno_of)
{
    (void)args;
    return PyLong_FromLong(kvd_fd(self->client));
}

METHOD(inherited)
{
    (void)args;
    return PyBool_FromLong(handle_is_inherited(self));
}

METHOD(transport)
{
    const char *name;

    (void)args;
    EXCLUSIVELY(self, name = kvd_transport(self->client));
    return text_object(name);
}

METHOD(allocate)
{
    uint64_t size;
    int device = 0;
    void *buffer;
    kvd_status status;

    if (!PyArg_ParseTuple(args, "O&|i", convert_u64, &size, &device))
        return NULL;
    if (PyTuple_GET_SIZE(args) == 1)
        EXCLUSIVELY(self, status = kvd_buffer_alloc(self->client, size, &buffer));
    else
        EXCLUSIVELY(self, status = kvd_buffer_alloc_gpu(self->client, device, size, &buffer));
    return status == KVD_OK ? PyLong_FromVoidPtr(buffer) : raise_status(status);
}

METHOD(register_memory)
{
    struct memory *memory;
    kvd_status status;

    if (!PyArg_ParseTuple(args, "O!", &memory_type, &memory))
        return NULL;
    EXCLUSIVELY(self,
                status = kvd_buffer_register(self->client, memory->address, (size_t)memory->size));
    return none_or_raise(status);
}

METHOD(release)
{
    struct memory *memory;
    kvd_status status = KVD_OK;

    if (!PyArg_ParseTuple(args, "O!", &memory_type, &memory))
        return NULL;
    if (!handle_is_inherited(self))
        EXCLUSIVELY(self, status = kvd_buffer_release(self->client, memory->address));
    return none_or_raise(status);
}

METHOD(wait_for)
{
    struct memory *memory;
    int wait_ms;
    kvd_status status;

    if (!PyArg_ParseTuple(args, "O!i", &memory_type, &memory, &wait_ms))
        return NULL;
    EXCLUSIVELY(self, status = kvd_buffer_wait(self->client, memory->address, wait_ms));
    return none_or_raise(status);
}

METHOD(clear)
{
    PyObject *text;
    uint64_t deleted;
    kvd_status status;

    PyObject *prefix = PyArg_ParseTuple(args, "O", &text) ? key_bytes(text) : NULL;
    if (!prefix)
        return NULL;
    EXCLUSIVELY(self, status = kvd_clear(self->client, PyBytes_AS_STRING(prefix),
                                         (size_t)PyBytes_GET_SIZE(prefix), &deleted));
    Py_DECREF(prefix);
    if (status == KVD_OK)
        return PyLong_FromUnsignedLongLong(deleted);

    PyObject *error = error_object(status);
    PyObject *count = error ? PyLong_FromUnsignedLongLong(deleted) : NULL;
    if (count && PyObject_SetAttrString(error, "deleted", count) == 0)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(count);
    Py_XDECREF(error);
    return NULL;
}

#define ROW(name, function)                                                                        \
    {                                                                                              \
        name, (PyCFunction)(void (*)(void))function, METH_VARARGS, NULL                            \
    }

static PyMethodDef methods[] = {ROW("run", run),
                                ROW("submit", submit),
                                ROW("poll", poll_once),
                                ROW("fileno", fileno_of),
                                ROW("inherited", inherited),
                                ROW("transport", transport),
                                ROW("allocate", allocate),
                                ROW("register", register_memory),
                                ROW("release", release),
                                ROW("wait_for", wait_for),
                                ROW("clear", clear),
                                ROW("node_count", handle_node_count),
                                ROW("describe", handle_describe),
                                ROW("node_of", handle_node_of),
                                ROW("ping", handle_ping),
                                ROW("node_stats", handle_node_stats),
                                ROW("cluster", handle_cluster),
                                ROW("client_stats", handle_client_stats),
                                {0}};

PyTypeObject handle_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "kvd._native.Handle",
    .tp_basicsize = sizeof(struct handle),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = handle_new,
    .tp_dealloc = handle_dealloc,
    .tp_methods = methods,
};
