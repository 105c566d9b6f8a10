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

/* A lane, whichever way it is on. */
struct routed_lane {
    struct reply_route *route; /* the worker's; NULL while it has none */
    size_t request_bytes;      /* 0 until the lane is granted */
};

/* A lane on one way. */
struct served_lane {
    _Alignas(CACHE_LINE) struct reply_route route;
    struct way *way;
    uint32_t index;
    size_t request_bytes;
    struct ibv_mr *mr;
    enum { LANE_PROVIDING, LANE_PROVIDED, LANE_ATTACHED, LANE_RETIRED } state;
    uint32_t told_qpn;
};

struct opening {
    struct offload offload;
    struct lane *lane; /* that waits for its grant, or NULL */
    struct served_lane *served;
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

static uint32_t workers_of(const struct connection *connection)
{
    return connection->nic->server_link->server->config.workers;
}

enum status lanes_reserve(struct connection *connection, struct error *err)
{
    size_t size = (size_t)workers_of(connection) * LANE_ROOM;

    if (connection->lanes)
        return STATUS_OK;
    if (region_create_private(&connection->rings, size, err) != STATUS_OK)
        return err->status;
    /* One huge page would make ten lanes resident. */
    madvise(pointer_to(connection->rings.address), size, MADV_NOHUGEPAGE);
    connection->lanes = calloc(workers_of(connection), sizeof *connection->lanes);
    if (connection->lanes)
        return STATUS_OK;
    region_unmap(&connection->rings);
    return FAIL(err, STATUS_NO_MEMORY, "out of memory");
}

void lanes_unreserve(struct connection *connection)
{
    region_unmap(&connection->rings);
    free(connection->lanes);
}

static uint64_t address_of_lane(const struct connection *connection, uint32_t index)
{
    return connection->rings.address + (uint64_t)index * LANE_ROOM;
}

/* The client can reach the request ring alone. Relaxed ordering is left off on purpose. */
static enum status register_requests(struct served_lane *served, struct error *err)
{
    struct way *way = served->way;

    served->mr =
        ibv_reg_mr(way->pd, pointer_to(address_of_lane(way->connection, served->index)),
                   served->request_bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    return served->mr ? STATUS_OK : verbs_fail(err, "pin a request ring");
}

static void provide(struct offload *offload)
{
    struct opening *opening = CONTAINER_OF(offload, struct opening, offload);
    struct served_lane *served = opening->served;
    struct way *way = served->way;
    struct worker *worker = way->nic->server_link->server->workers[served->index];
    struct policy old = prefer_node_of(worker);
    struct error *err = &opening->refusal;
    enum status status = replier_get(way->nic, &way->port, worker, &served->route.replier, err);

    err->status = status ? status : register_requests(served, err);
    if (old.changed)
        set_mempolicy(old.mode, old.nodes, MAX_NODES);
}

static void provided(struct offload *offload)
{
    struct opening *opening = CONTAINER_OF(offload, struct opening, offload);
    struct served_lane *served = opening->served;
    struct way *way = served->way;
    struct connection *connection = way->connection;
    struct error *refusal = &opening->refusal;

    if (refusal->status == STATUS_OK) {
        served->state = LANE_PROVIDED;
        connection->lanes[served->index].request_bytes = served->request_bytes;
        if (opening->lane)
            opening->lane->key = served->mr->rkey;
        lanes_route(connection);
    } else {
        log_warning("cannot serve %s over RDMA: %s", connection->arrival.peer, refusal->text);
        error_prefix(refusal, "at the server");
        way->lanes[served->index] = NULL;
        free(served);
        if (!opening->lane && !way->retired && connection->state == CONNECTION_OPEN)
            session_end(&connection->session, refusal->text);
    }
    if (refusal->status == STATUS_OK && connection->state != CONNECTION_OPEN)
        error_set(refusal, STATUS_UNAVAILABLE, "the session has ended");
    if (opening->lane)
        session_lane_ready(&connection->session, opening->lane,
                           refusal->status == STATUS_OK ? NULL : refusal);
    free(opening);
    way_release(way);
}

static void on_settled(struct job *job)
{
    struct way *way = CONTAINER_OF(job, struct served_lane, route.settled)->way;

    session_release(&way->connection->session);
    way_release(way);
}

/* False without memory. */
static bool start_providing(struct connection *connection, uint32_t index, size_t request_bytes,
                            struct lane *lane)
{
    struct opening *opening = malloc(sizeof *opening);
    struct served_lane *served = aligned_alloc(CACHE_LINE, sizeof *served);
    struct way *way = connection->way;

    if (!opening || !served) {
        free(opening);
        free(served);
        return false;
    }
    *served = (struct served_lane){.route = {.session = &connection->session,
                                             .in_use = &connection->lanes[index].route,
                                             .settled.run = on_settled},
                                   .way = way,
                                   .index = index,
                                   .request_bytes = request_bytes};
    *opening = (struct opening){.lane = lane, .served = served};
    way->lanes[index] = served;
    way->references++;
    offload_start(&opening->offload, connection->session.owner, connection->helper, provide,
                  provided);
    return true;
}

void lanes_open(struct session *session, struct lane *lane)
{
    struct connection *connection = connection_of(session);
    struct error refusal;

    if (!connection->started || connection->way->lanes[lane->index]) {
        error_set(&refusal, STATUS_PROTOCOL, "a lane was asked for out of turn");
    } else {
        lane->address = address_of_lane(connection, lane->index);
        lane->rings.requests.base = pointer_to(lane->address);
        lane->rings.replies.base = lane->rings.requests.base + WIRE_MAX_REQUEST_RING;
        lane->link_state = &connection->lanes[lane->index];
        if (start_providing(connection, lane->index, ring_bytes(&lane->rings.requests), lane))
            return;
        error_set(&refusal, STATUS_NO_MEMORY, "the server is out of memory");
    }
    session_lane_ready(session, lane, &refusal);
}

static void announce(struct served_lane *served)
{
    struct way *way = served->way;
    struct mailbox_name name = replier_name(served->route.replier);

    if (served->state == LANE_ATTACHED && served->told_qpn == name.qpn)
        return;
    if (served->state == LANE_PROVIDED) {
        served->state = LANE_ATTACHED;
        served->route.to = way->replies;
        replier_attach(&served->route);
    }
    served->told_qpn = name.qpn;
    connection_send(way->connection, &(struct verbs_message){.type = VERBS_ROUTE,
                                                             .worker = served->index,
                                                             .mailbox = name,
                                                             .is_extended = true,
                                                             .key = served->mr->rkey});
}

void lanes_route(struct connection *connection)
{
    for (uint32_t i = 0; i < workers_of(connection) && connection->state == CONNECTION_OPEN &&
                         connection->way->state == WAY_STARTED;
         i++) {
        struct served_lane *served = connection->way->lanes[i];
        size_t request_bytes = connection->lanes[i].request_bytes;

        if (served && served->state != LANE_PROVIDING)
            announce(served);
        else if (!served && request_bytes > 0 &&
                 !start_providing(connection, i, request_bytes, NULL))
            session_end(&connection->session, "out of memory");
    }
}

void lanes_send_reply(struct lane *lane, struct bytes frame)
{
    const struct routed_lane *routed = lane->link_state;

    if (LIKELY(routed->route))
        replier_send(routed->route, frame);
}

/* A route needs its worker until it has settled, and the workers outlive every session. */
void lanes_retire(struct way *way)
{
    for (uint32_t i = 0; i < workers_of(way->connection); i++) {
        struct served_lane *served = way->lanes[i];

        if (!served || served->state != LANE_ATTACHED)
            continue;
        served->state = LANE_RETIRED;
        way->references++;
        session_retain(&way->connection->session);
        replier_retire(&served->route);
    }
}

void lanes_close(struct way *way)
{
    for (uint32_t i = 0; i < workers_of(way->connection); i++) {
        if (way->lanes[i])
            ibv_dereg_mr(way->lanes[i]->mr);
        free(way->lanes[i]);
    }
}
