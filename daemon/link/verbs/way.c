#include "daemon/link/verbs/way.h"

#include <stdlib.h>

#include "daemon/link/verbs/lanes.h"

enum { CONTROL_RECEIVES = 8 };

struct way *way_create(struct connection *connection, struct nic *nic, const struct path_ends *ends,
                       const struct nic_user *user)
{
    uint32_t workers = nic->server_link->server->config.workers;
    struct way *way = calloc(1, sizeof *way + workers * sizeof(struct served_lane *));

    if (!way)
        return NULL;
    way->connection = connection;
    way->nic = nic;
    way->user = *user;
    way->ends = *ends;
    way->references = 1;
    nic_join(nic, &way->user);
    connection->parts++;
    return way;
}

enum status way_connect(struct way *way, const struct qp_end *peer, bool is_spare,
                        struct error *err)
{
    struct nic *nic = way->nic;
    struct channel_shape shape = {CONTROL_RECEIVES, is_spare, nic->events, &way->user};

    if (nic_find_path(nic, &way->ends, &way->port, &way->path, err) != STATUS_OK ||
        qp_open_address(nic->pd, &way->path, &way->replies.ah, err) != STATUS_OK)
        return err->status;
    way->pd = ibv_alloc_pd(nic->context);
    if (!way->pd)
        return verbs_fail(err, "make a protection domain");
    if (channel_open(&way->channel, way->pd, &shape, err) != STATUS_OK)
        return err->status;
    return channel_connect(&way->channel, &way->path, peer, err);
}

static void release_objects(struct offload *offload)
{
    struct way *way = CONTAINER_OF(offload, struct way, offload);

    /* The queue pairs go first: until then the client can write to its rings. */
    qp_close(&way->requests);
    channel_close(&way->channel, false);
    lanes_close(way);
    if (way->replies.ah)
        ibv_destroy_ah(way->replies.ah);
    if (way->pd)
        ibv_dealloc_pd(way->pd);
}

static void free_way(struct offload *offload)
{
    struct way *way = CONTAINER_OF(offload, struct way, offload);
    struct connection *connection = way->connection;

    list_remove(&way->user.listed);
    free(way);
    connection_release_part(connection);
}

void way_release(struct way *way)
{
    if (--way->references == 0)
        offload_start(&way->offload, &way->nic->server_link->loop, way->connection->helper,
                      release_objects, free_way);
}

void way_retire(struct way *way)
{
    if (!way)
        return;
    way->retired = true;
    lanes_retire(way);
    way_release(way);
}
