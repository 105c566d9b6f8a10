/* The methods of Handle that describe and change a managed cluster. */
#include "handle.h"

enum { MAX_MEMBERS = 256, MEMBER_TEXTS = 4 };

/* What the library reports is copied here, since no Python object can be made under the lock. */
struct members {
    size_t count;
    struct member {
        char texts[MEMBER_TEXTS][TEXT_SIZE];
        kvd_member_info info; /* without its strings */
    } rows[MAX_MEMBERS];
};

static void add_member(void *context, size_t node, const kvd_member_info *info)
{
    const char *texts[] = {info->name, info->zone, info->address, info->error};
    struct members *members = context;

    if (node >= MAX_MEMBERS)
        return;
    members->count = node + 1;
    members->rows[node].info = *info;
    for (size_t i = 0; i < MEMBER_TEXTS; i++)
        snprintf(members->rows[node].texts[i], TEXT_SIZE, "%s", texts[i]);
}

static PyObject *member_list(const struct members *members)
{
    PyObject *list = PyList_New((Py_ssize_t)members->count);

    for (size_t i = 0; list && i < members->count; i++) {
        const struct member *member = &members->rows[i];
        const kvd_member_info *info = &member->info;
        PyObject *row = Py_BuildValue("NNNNi(IIII)II", text_object(member->texts[0]),
                                      text_object(member->texts[1]), text_object(member->texts[2]),
                                      text_object(member->texts[3]), info->status, info->primaries,
                                      info->backups, info->learning, info->restarted, info->state,
                                      info->sole_copies);
        if (row)
            PyList_SetItem(list, (Py_ssize_t)i, row);
        else
            Py_CLEAR(list);
    }
    return list;
}

PyObject *handle_cluster(struct handle *self, PyObject *args)
{
    kvd_cluster_info info = {.size = sizeof info};
    kvd_status status;

    (void)args;
    struct members *members = calloc(1, sizeof *members);
    if (!members)
        return PyErr_NoMemory();
    EXCLUSIVELY(self, status = kvd_cluster_describe(self->client, &info, add_member, members));
    PyObject *result =
        status != KVD_OK
            ? raise_status(status)
            : Py_BuildValue("(KIIIIIII)N", (unsigned long long)info.epoch, info.lease_ms,
                            info.replicas, info.slots, info.slots_leaderless, info.slots_degraded,
                            info.slots_learning, info.slots_misplaced, member_list(members));
    free(members);
    return result;
}

PyObject *handle_cluster_remove(struct handle *self, PyObject *args)
{
    const char *name;
    kvd_status status;

    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    EXCLUSIVELY(self, status = kvd_cluster_remove(self->client, name));
    return none_or_raise(status);
}

PyObject *handle_cluster_remove_dead(struct handle *self, PyObject *args)
{
    const char *name;
    uint32_t most_lost;
    kvd_status status;

    if (!PyArg_ParseTuple(args, "sO&", &name, convert_u32, &most_lost))
        return NULL;
    EXCLUSIVELY(self, status = kvd_cluster_remove_dead(self->client, name, most_lost));
    return none_or_raise(status);
}

static PyObject *set_number(struct handle *self, PyObject *args,
                            kvd_status (*set)(kvd_client *client, uint32_t number))
{
    uint32_t number;
    kvd_status status;

    if (!PyArg_ParseTuple(args, "O&", convert_u32, &number))
        return NULL;
    EXCLUSIVELY(self, status = set(self->client, number));
    return none_or_raise(status);
}

PyObject *handle_cluster_set_replicas(struct handle *self, PyObject *args)
{
    return set_number(self, args, kvd_cluster_set_replicas);
}

PyObject *handle_cluster_set_lease(struct handle *self, PyObject *args)
{
    return set_number(self, args, kvd_cluster_set_lease);
}
