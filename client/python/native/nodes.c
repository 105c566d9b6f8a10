/* The methods of Handle that tell of nodes and counters. */
#include "handle.h"

enum { MAX_COUNTERS = 256, COUNTER_NAME_SIZE = 64, NODE_TEXTS = 6 };

/* What the library reports is copied here, since no Python object can be made under the lock. */
struct description {
    char texts[NODE_TEXTS][TEXT_SIZE];
    kvd_node_info info; /* without its strings */
};

struct counters {
    size_t count;
    struct counter {
        char name[COUNTER_NAME_SIZE];
        kvd_counter_kind kind;
        uint64_t value;
    } rows[MAX_COUNTERS];
};

PyObject *handle_node_count(struct handle *self, PyObject *args)
{
    size_t count;

    (void)args;
    EXCLUSIVELY(self, count = kvd_node_count(self->client));
    return PyLong_FromSize_t(count);
}

static kvd_status copy_description(kvd_client *client, size_t node, struct description *copy)
{
    kvd_node_info info = {.size = sizeof info};
    kvd_status status = kvd_node_describe(client, node, &info);

    if (status != KVD_OK)
        return status;
    const char *texts[] = {info.name,      info.cluster, info.address,
                           info.transport, info.error,   info.fallback};
    for (size_t i = 0; i < NODE_TEXTS; i++)
        snprintf(copy->texts[i], TEXT_SIZE, "%s", texts[i]);
    copy->info = info;
    return KVD_OK;
}

PyObject *handle_describe(struct handle *self, PyObject *args)
{
    struct description copy;
    uint64_t node;
    kvd_status status;

    if (!PyArg_ParseTuple(args, "O&", convert_u64, &node))
        return NULL;
    EXCLUSIVELY(self, status = copy_description(self->client, node, &copy));
    if (status != KVD_OK)
        return raise_status(status);
    return Py_BuildValue("NNNNNNiIKI", text_object(copy.texts[0]), text_object(copy.texts[1]),
                         text_object(copy.texts[2]), text_object(copy.texts[3]),
                         text_object(copy.texts[4]), text_object(copy.texts[5]), copy.info.status,
                         copy.info.workers, (unsigned long long)copy.info.epoch, copy.info.rails);
}

PyObject *handle_node_of(struct handle *self, PyObject *args)
{
    PyObject *text;
    size_t node;

    PyObject *key = PyArg_ParseTuple(args, "O", &text) ? key_bytes(text) : NULL;
    if (!key)
        return NULL;
    kvd_key view = key_view(key);
    EXCLUSIVELY(self, node = kvd_node_of(self->client, view.data, view.size));
    Py_DECREF(key);
    return PyLong_FromSize_t(node);
}

PyObject *handle_ping(struct handle *self, PyObject *args)
{
    uint64_t node;
    kvd_status status;

    if (!PyArg_ParseTuple(args, "O&", convert_u64, &node))
        return NULL;
    EXCLUSIVELY(self, status = kvd_ping(self->client, node));
    return none_or_raise(status);
}

static void add_counter(void *context, const char *name, kvd_counter_kind kind, uint64_t value)
{
    struct counters *counters = context;

    if (counters->count == MAX_COUNTERS)
        return;
    struct counter *counter = &counters->rows[counters->count++];
    snprintf(counter->name, sizeof counter->name, "%s", name);
    counter->kind = kind;
    counter->value = value;
}

static PyObject *counter_list(const struct counters *counters)
{
    PyObject *list = PyList_New((Py_ssize_t)counters->count);

    for (size_t i = 0; list && i < counters->count; i++) {
        const struct counter *counter = &counters->rows[i];
        PyObject *row = Py_BuildValue("NiK", text_object(counter->name), counter->kind,
                                      (unsigned long long)counter->value);
        if (row)
            PyList_SetItem(list, (Py_ssize_t)i, row);
        else
            Py_CLEAR(list);
    }
    return list;
}

PyObject *handle_node_stats(struct handle *self, PyObject *args)
{
    struct counters counters = {0};
    uint64_t node;
    kvd_status status;

    if (!PyArg_ParseTuple(args, "O&", convert_u64, &node))
        return NULL;
    EXCLUSIVELY(self, status = kvd_node_stats(self->client, node, add_counter, &counters));
    return status == KVD_OK ? counter_list(&counters) : raise_status(status);
}

PyObject *handle_client_stats(struct handle *self, PyObject *args)
{
    struct counters counters = {0};

    (void)args;
    EXCLUSIVELY(self, kvd_client_stats(self->client, add_counter, &counters));
    return counter_list(&counters);
}
