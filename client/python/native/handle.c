#include "handle.h"

#include <unistd.h>

#include "libraries.h"

enum { POLL_BATCH = 256 };

#define METHOD(name) static PyObject *name(struct handle *self, PyObject *args)

bool handle_is_inherited(const struct handle *handle)
{
    return handle->pid != getpid();
}

/* libkvd sees only that a call failed, and cannot tell that a whole library is missing. */
static void raise_connect_failure(kvd_status status, unsigned library_failures_before)
{
    if (library_failures() == library_failures_before)
        raise_status(status);
    else
        raise_with_text(status, PyUnicode_FromFormat("%s. Without it: %s", library_last_failure(),
                                                     kvd_last_error()));
}

static PyObject *handle_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    kvd_options options = {.size = sizeof options};
    const char *address;
    Py_ssize_t secret_size;
    kvd_client *client;
    kvd_status status;

    (void)keywords;
    if (!PyArg_ParseTuple(args, "zO&zz#zz", &address, convert_u64, &options.timeout_ms,
                          &options.secret_file, &options.secret, &secret_size, &options.rdma_device,
                          &options.user))
        return NULL;
    options.secret_size = (size_t)secret_size;

    struct handle *self = (struct handle *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    pthread_mutex_init(&self->lock, NULL);
    self->pid = getpid();
    self->pending = PySet_New(NULL);
    if (self->pending) {
        unsigned failures = library_failures();

        EXCLUSIVELY(self, status = kvd_connect(address, &options, &client));
        if (status == KVD_OK) {
            self->client = client;
            return (PyObject *)self;
        }
        raise_connect_failure(status, failures);
    }
    Py_DECREF(&self->ob_base);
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
    object_free(object);
}

/* The kvd_op of each operation in a tuple, for use without the GIL. It goes to PyMem_Free(). */
static kvd_op **ops_of(PyObject *tuple, size_t *count)
{
    *count = (size_t)PyTuple_Size(tuple);

    kvd_op **ops = PyMem_Malloc(*count * sizeof(kvd_op *));
    if (!ops)
        PyErr_NoMemory();
    for (size_t i = 0; ops && i < *count; i++) {
        PyObject *item = PyTuple_GetItem(tuple, (Py_ssize_t)i);

        if (Py_TYPE(item) != operation_type) {
            PyErr_SetString(PyExc_TypeError, "expected operations");
            PyMem_Free(ops);
            return NULL;
        }
        ops[i] = &((struct operation *)item)->op;
    }
    return ops;
}

/* kvd_batch() wants the operations side by side, in `copies`. */
static void run_batch(kvd_client *client, kvd_op **ops, kvd_op *copies, size_t count)
{
    for (size_t i = 0; i < count; i++)
        copies[i] = *ops[i];
    kvd_batch(client, copies, count);
    for (size_t i = 0; i < count; i++) {
        *ops[i] = copies[i];
        operation_note_failure(ops[i]->context, client);
    }
}

METHOD(run)
{
    size_t count;
    kvd_op **ops = ops_of(args, &count);

    if (!ops)
        return NULL;

    kvd_op *copies = PyMem_Malloc(count * sizeof *copies);
    PyObject *result = copies ? new_none() : PyErr_NoMemory();
    if (copies)
        EXCLUSIVELY(self, run_batch(self->client, ops, copies, count));
    PyMem_Free(copies);
    PyMem_Free(ops);
    return result;
}

METHOD(submit)
{
    size_t count;
    kvd_op **ops = ops_of(args, &count);
    bool kept = ops != NULL;

    for (size_t i = 0; kept && i < count; i++)
        kept = PySet_Add(self->pending, ops[i]->context) == 0;
    if (kept)
        EXCLUSIVELY(self, kvd_submit(self->client, ops, count));
    PyMem_Free(ops);
    return kept ? new_none() : NULL;
}

METHOD(flush)
{
    (void)args;
    EXCLUSIVELY(self, kvd_flush(self->client));
    return new_none();
}

static size_t poll_or_arm(kvd_client *client, kvd_op **done, int wait_ms, bool *armed)
{
    size_t count = kvd_poll(client, done, POLL_BATCH, wait_ms);

    for (size_t i = 0; i < count; i++)
        operation_note_failure(done[i]->context, client);
    *armed = count == 0 && kvd_arm(client);
    return count;
}

/* It appends to the caller's list, since a signal's exception could lose a result on its way. */
METHOD(poll_once)
{
    kvd_op *done[POLL_BATCH];
    PyObject *completed;
    int wait_ms = 0;
    size_t count;
    bool armed;

    if (!PyArg_ParseTuple(args, "O!|i", &PyList_Type, &completed, &wait_ms))
        return NULL;
    EXCLUSIVELY(self, count = poll_or_arm(self->client, done, wait_ms, &armed));
    for (size_t i = 0; i < count; i++) {
        if (PyList_Append(completed, done[i]->context) < 0)
            return NULL;
        PySet_Discard(self->pending, done[i]->context);
    }
    return PyBool_FromLong(armed);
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
    if (PyTuple_Size(args) == 1)
        EXCLUSIVELY(self, status = kvd_buffer_alloc(self->client, size, &buffer));
    else
        EXCLUSIVELY(self, status = kvd_buffer_alloc_gpu(self->client, device, size, &buffer));
    return status == KVD_OK ? PyLong_FromVoidPtr(buffer) : raise_status(status);
}

METHOD(register_memory)
{
    struct memory *memory;
    kvd_status status;

    if (!PyArg_ParseTuple(args, "O!", memory_type, &memory))
        return NULL;
    EXCLUSIVELY(self,
                status = kvd_buffer_register(self->client, memory->address, (size_t)memory->size));
    return none_or_raise(status);
}

METHOD(release)
{
    struct memory *memory;
    kvd_status status = KVD_OK;

    if (!PyArg_ParseTuple(args, "O!", memory_type, &memory))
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

    if (!PyArg_ParseTuple(args, "O!i", memory_type, &memory, &wait_ms))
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
    kvd_key key = key_view(prefix);
    EXCLUSIVELY(self, status = kvd_clear(self->client, key.data, key.size, &deleted));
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
                                ROW("flush", flush),
                                ROW("poll", poll_once),
                                ROW("lookup_many", handle_lookup_many),
                                ROW("lookup_prefix", handle_lookup_prefix),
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
                                ROW("sessions", handle_sessions),
                                ROW("sample", handle_sample),
                                ROW("cluster", handle_cluster),
                                ROW("cluster_remove", handle_cluster_remove),
                                ROW("cluster_remove_dead", handle_cluster_remove_dead),
                                ROW("cluster_set_replicas", handle_cluster_set_replicas),
                                ROW("cluster_set_lease", handle_cluster_set_lease),
                                ROW("client_stats", handle_client_stats),
                                {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, handle_new}, {Py_tp_dealloc, handle_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec handle_spec = {"kvd._native.Handle", sizeof(struct handle), 0, Py_TPFLAGS_DEFAULT,
                           slots};
