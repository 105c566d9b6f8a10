/*
 * The first step of joining another pair of ports. On RoCE, connecting a queue pair blocks for a
 * second if the peer's MAC address cannot be found. So a short-lived thread, the scout, finds it.
 */
#include <stdlib.h>

#include "client/lib/link/verbs/private.h"

struct scout {
    struct host_device *device;
    struct path path;
    atomic_int references;
    _Atomic enum status status;
};

static void destroy(struct scout *scout)
{
    host_device_release(scout->device);
    free(scout);
}

static void leave(struct scout *scout)
{
    if (atomic_fetch_sub(&scout->references, 1) == 1)
        destroy(scout);
}

static void *run(void *argument)
{
    struct scout *scout = argument;
    struct ibv_ah *ah;
    struct error ignored;
    enum status status = qp_open_address(scout->device->buffers_pd, &scout->path, &ah, &ignored);

    if (status == STATUS_OK)
        ibv_destroy_ah(ah);
    scout->status = status;
    leave(scout);
    return NULL;
}

enum status trial_begin(struct verbs_link *link, struct trial *trial, struct pair_index index,
                        struct error *err)
{
    bool is_the_way = pair_is(index, link->way.ports.index);

    *trial = (struct trial){.state = TRIAL_SCOUTING};
    if (is_the_way || pair_is(index, link->met.index))
        trial->ports = is_the_way ? link->way.ports : link->met;
    else if (port_pair_resolve(&trial->ports, &link->pairs, index, err) != STATUS_OK)
        return err->status;
    if (is_the_way || !trial->ports.port.ethernet)
        return STATUS_OK;

    struct scout *scout = malloc(sizeof *scout);
    if (!scout)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory to try a port");
    *scout = (struct scout){trial->ports.device, trial->ports.path, 2, STATUS_PENDING};
    host_device_retain(scout->device);
    if (dial_start_thread(run, scout, err) != STATUS_OK) {
        destroy(scout);
        return err->status;
    }
    trial->scout = scout;
    return STATUS_OK;
}

enum status trial_scouted(struct trial *trial)
{
    enum status status = trial->scout ? trial->scout->status : STATUS_OK;

    if (trial->scout && status != STATUS_PENDING) {
        leave(trial->scout);
        trial->scout = NULL;
    }
    return status;
}

void trial_end(struct trial *trial, bool forked)
{
    /* A child of fork() has no copy of the thread. */
    if (trial->scout && forked)
        destroy(trial->scout);
    else if (trial->scout)
        leave(trial->scout);
    trial->scout = NULL;
    trial->state = TRIAL_IDLE;
}
