#include "daemon/link/verbs/lanes.h"

#include <numaif.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "daemon/base/log.h"
#include "daemon/link/verbs/replier.h"
#include "daemon/serve/lane.h"

enum {
    LANE_ROOM = WIRE_MAX_REQUEST_RING + WIRE_MAX_REPLY_RING,
    MAX_NODES = 1024,
    WORD_BITS = 8 * sizeof(unsigned long)
};

struct served_lane {
    _Alignas(CACHE_LINE) struct reply_route route;
    struct ibv_mr *mr;
    struct list listed;
    bool attached;
};

struct opening {
    struct offload offload;
    struct lane *lane;
    struct served_lane *state;
    struct error refusal;
};

struct policy {
    bool changed;
    int mode;
    unsigned long nodes[MAX_NODES / WORD_BITS];
};

/* Registering touches the pages. A thread's policy places them without splitting a mapping. */
static struct policy prefer_node_of(const struct worker *worker)
{
    unsigned long nodes[MAX_NODES / WORD_BITS] = {0};
    struct policy old = {0};

    if (worker->numa_node >= MAX_NODES ||
        get_mempolicy(&old.mode, old.nodes, MAX_NODES, NULL, 0) != 0)
        return old;
    nodes[worker->numa_node / WORD_BITS] = 1UL << worker->numa_node % WORD_BITS;
    old.changed = set_mempolicy(MPOL_PREFERRED, nodes, MAX_NODES) == 0;
    return old;
}

enum status lanes_reserve(struct connection *connection, struct error *err)
{
    struct region *rings = &connection->rings;
    size_t size = (size_t)connection->session.server->config.workers * LANE_ROOM;
    enum status status = region_create_private(rings, size, err);

    /* One huge page would make ten lanes resident. */
    if (status == STATUS_OK)
        madvise(pointer_to(rings->address), size, MADV_NOHUGEPAGE);
    return status;
}

/* The client can reach the request ring alone. Relaxed ordering is left off on purpose. */
static enum status register_requests(struct connection *connection, struct lane *lane,
                                     struct served_lane *state, struct error *err)
{
    struct ring *requests = &lane->rings.requests;

    lane->address = connection->rings.address + (uint64_t)lane->index * LANE_ROOM;
    requests->base = pointer_to(lane->address);
    lane->rings.replies.base = requests->base + WIRE_MAX_REQUEST_RING;
    state->mr = ibv_reg_mr(connection->pd, requests->base, ring_bytes(requests),
                           IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    if (!state->mr)
        return verbs_fail(err, "pin a request ring");
    lane->key = state->mr->rkey;
    return STATUS_OK;
}

static void provide(struct offload *offload)
{
    struct opening *opening = CONTAINER_OF(offload, struct opening, offload);
    struct lane *lane = opening->lane;
    struct connection *connection = connection_of(lane->session);
    struct policy old = prefer_node_of(lane->worker);
    struct error *err = &opening->refusal;
    enum status status = replier_get(connection->nic, &connection->port, lane->worker,
                                     &opening->state->route.replier, err);

    err->status = status ? status : register_requests(connection, lane, opening->state, err);
    if (old.changed)
        set_mempolicy(old.mode, old.nodes, MAX_NODES);
}

static void grant(struct connection *connection, struct lane *lane, struct served_lane *state)
{
    struct verbs_message message = {
        .type = VERBS_ROUTE, .worker = lane->index, .mailbox = replier_name(state->route.replier)};

    lane->link_state = state;
    state->route.session = lane->session;
    state->route.to = connection->replies;
    state->attached = true;
    replier_attach(&state->route);
    connection_send(connection, &message);
}

static void provided(struct offload *offload)
{
    struct opening *opening = CONTAINER_OF(offload, struct opening, offload);
    struct session *session = opening->lane->session;
    struct connection *connection = connection_of(session);
    struct error *refusal = &opening->refusal;

    if (refusal->status != STATUS_OK) {
        log_warning("cannot serve %s over RDMA: %s", session->peer, refusal->text);
        error_prefix(refusal, "at the server");
        free(opening->state);
    } else {
        list_append(&connection->lanes, &opening->state->listed);
        if (connection->state == CONNECTION_OPEN)
            grant(connection, opening->lane, opening->state);
        else
            error_set(refusal, STATUS_UNAVAILABLE, "the session has ended");
    }
    session_lane_ready(session, opening->lane, refusal->status == STATUS_OK ? NULL : refusal);
    free(opening);
}

void lanes_open(struct session *session, struct lane *lane)
{
    struct connection *connection = connection_of(session);
    struct opening *opening = calloc(1, sizeof *opening);
    struct served_lane *state = aligned_alloc(CACHE_LINE, sizeof *state);
    struct error refusal;

    if (connection->started && opening && state) {
        *state = (struct served_lane){0};
        opening->lane = lane;
        opening->state = state;
        offload_start(&opening->offload, session->owner, connection->helper, provide, provided);
        return;
    }
    free(opening);
    free(state);
    if (connection->started)
        error_set(&refusal, STATUS_NO_MEMORY, "the server is out of memory");
    else
        error_set(&refusal, STATUS_PROTOCOL, "a lane was asked for before the link was started");
    session_lane_ready(session, lane, &refusal);
}

void lanes_send_reply(struct lane *lane, struct bytes frame)
{
    struct served_lane *state = lane->link_state;

    replier_send(&state->route, frame);
}

void lanes_retire(struct connection *connection)
{
    LIST_EACH (node, &connection->lanes) {
        struct served_lane *state = CONTAINER_OF(node, struct served_lane, listed);

        if (state->attached)
            replier_retire(&state->route);
    }
}

void lanes_close(struct connection *connection)
{
    LIST_EACH (node, &connection->lanes) {
        struct served_lane *state = CONTAINER_OF(node, struct served_lane, listed);

        ibv_dereg_mr(state->mr);
        free(state);
    }
    region_unmap(&connection->rings);
}
