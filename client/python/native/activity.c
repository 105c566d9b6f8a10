/* The methods of Handle that tell what a node's clients are doing. */
#include "handle.h"

enum { FIRST_CAPACITY = 16, SESSION_TEXTS = 3 };

/* What the library reports is copied here, since no Python object can be made under the lock. */
struct copies {
    size_t item_size;
    size_t count;
    size_t capacity;
    char *items;
    bool lacked_memory;
};

/* Room for one more item, or NULL. */
static void *add_copy(struct copies *copies)
{
    if (copies->count == copies->capacity) {
        size_t capacity = copies->capacity ? 2 * copies->capacity : FIRST_CAPACITY;
        char *items = reallocarray(copies->items, capacity, copies->item_size);

        if (!items) {
            copies->lacked_memory = true;
            return NULL;
        }
        copies->items = items;
        copies->capacity = capacity;
    }
    return copies->items + copies->count++ * copies->item_size;
}

/* Returns a list of the items' objects, or raises the call's failure. It frees the items. */
static PyObject *take_copies(struct copies *copies, kvd_status status,
                             PyObject *(*object_of)(const void *item))
{
    PyObject *list = status != KVD_OK        ? raise_status(status)
                     : copies->lacked_memory ? PyErr_NoMemory()
                                             : PyList_New((Py_ssize_t)copies->count);

    for (size_t i = 0; list && i < copies->count; i++) {
        PyObject *object = object_of(copies->items + i * copies->item_size);

        if (object)
            PyList_SetItem(list, (Py_ssize_t)i, object);
        else
            Py_CLEAR(list);
    }
    free(copies->items);
    return list;
}

struct session {
    char texts[SESSION_TEXTS][TEXT_SIZE];
    kvd_session_info info; /* without its strings */
};

static void add_session(void *copies, const kvd_session_info *info)
{
    const char *texts[] = {info->address, info->transport, info->user};
    struct session *session = add_copy(copies);

    if (!session)
        return;
    session->info = *info;
    for (size_t i = 0; i < SESSION_TEXTS; i++)
        snprintf(session->texts[i], TEXT_SIZE, "%s", texts[i]);
}

static PyObject *session_object(const void *item)
{
    const struct session *session = item;
    const kvd_session_info *info = &session->info;

    return Py_BuildValue("NNNKKKKN", text_object(session->texts[0]), text_object(session->texts[1]),
                         text_object(session->texts[2]), (unsigned long long)info->age_ms,
                         (unsigned long long)info->ops, (unsigned long long)info->bytes_in,
                         (unsigned long long)info->bytes_out, PyBool_FromLong(info->is_member));
}

PyObject *handle_sessions(struct handle *self, PyObject *args)
{
    struct copies copies = {.item_size = sizeof(struct session)};
    uint64_t node;
    kvd_status status;

    if (!PyArg_ParseTuple(args, "O&", convert_u64, &node))
        return NULL;
    EXCLUSIVELY(self, status = kvd_node_sessions(self->client, node, add_session, &copies));
    return take_copies(&copies, status, session_object);
}

struct sample {
    char key[KVD_MAX_KEY_SIZE];
    size_t key_size;
    double weight;
};

static void add_sample(void *copies, const void *key, size_t key_size, double weight)
{
    struct sample *sample = add_copy(copies);

    if (!sample)
        return;
    memcpy(sample->key, key, key_size);
    sample->key_size = key_size;
    sample->weight = weight;
}

static PyObject *sample_object(const void *item)
{
    const struct sample *sample = item;

    return Py_BuildValue("y#d", sample->key, (Py_ssize_t)sample->key_size, sample->weight);
}

PyObject *handle_sample(struct handle *self, PyObject *args)
{
    struct copies copies = {.item_size = sizeof(struct sample)};
    PyObject *text;
    uint64_t node;
    kvd_status status;

    PyObject *prefix =
        PyArg_ParseTuple(args, "O&O", convert_u64, &node, &text) ? key_bytes(text) : NULL;
    if (!prefix)
        return NULL;
    kvd_key key = key_view(prefix);
    EXCLUSIVELY(self, status = kvd_node_sample(self->client, node, key.data, key.size, add_sample,
                                               &copies));
    Py_DECREF(prefix);
    return take_copies(&copies, status, sample_object);
}
