#include "daemon/link/verbs/connection.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/link/verbs/control.h"
#include "daemon/link/verbs/lanes.h"
#include "daemon/link/verbs/rails.h"
#include "daemon/link/verbs/setup.h"
#include "daemon/serve/lane.h"
#include "proto/base/clock.h"

enum {
    MOST_WITHOUT_SESSION = 4096,
    MOST_PARTS = 2 * (VERBS_MOST_RAILS + 2),
    /* A channel's page, and a page or two for each queue that the driver maps. */
    WAY_BYTES = sizeof(struct way) + (32 << 10)
};

#define PARK_NS (2 * NS_PER_MS)
#define KEEPALIVE_NS (5 * NS_PER_S)
#define LINGER_NS (2 * NS_PER_S)

static struct server_link *server_link_of(const struct connection *connection)
{
    return connection->nic->server_link;
}

static void release_objects(struct offload *offload)
{
    struct connection *connection = CONTAINER_OF(offload, struct connection, offload);

    lanes_unreserve(connection);
    if (connection->answer_ah)
        ibv_destroy_ah(connection->answer_ah);
}

static void free_connection(struct offload *offload)
{
    struct connection *connection = CONTAINER_OF(offload, struct connection, offload);

    server_link_of(connection)->without_session--;
    list_remove(&connection->listed);
    list_remove(&connection->user.listed);
    free(connection);
}

enum status connection_check_parts(const struct connection *connection, struct error *err)
{
    if (connection->parts < MOST_PARTS)
        return STATUS_OK;
    return FAIL(err, STATUS_LIMIT, "the session's old queue pairs are still closing; try again");
}

/* A connection keeps its way until it is closing, so no open one can lose its last part. */
void connection_release_part(struct connection *connection)
{
    if (--connection->parts == 0)
        offload_start(&connection->offload, &server_link_of(connection)->loop, connection->helper,
                      release_objects, free_connection);
}

static void close_if_done(struct connection *connection)
{
    bool delivered = connection->peer_gone || channel_is_drained(&connection->way->channel) ||
                     clock_now_ns() > connection->due_ns;

    if (!delivered || !connection->arrival.meeting->leave(connection))
        return;
    connection->state = CONNECTION_CLOSING;
    way_retire(connection->way);
    connection->way = NULL;
}

static void linger(struct connection *connection)
{
    connection->state = CONNECTION_LINGERING;
    connection->due_ns = clock_now_ns() + LINGER_NS;
    close_if_done(connection);
}

/* A meeting may call this while it handles an event, so closing waits for the next tick. */
void connection_lost(struct connection *connection, const char *why)
{
    connection->peer_gone = true;
    if (connection->state == CONNECTION_OPEN)
        session_end(&connection->session, why);
}

static void on_broken(struct nic_user *user, const char *why)
{
    connection_lost(CONTAINER_OF(user, struct connection, user), why);
}

void connection_tick(struct connection *connection, uint64_t now_ns)
{
    if (connection->state == CONNECTION_OPEN && now_ns >= connection->due_ns) {
        connection->due_ns = now_ns + KEEPALIVE_NS;
        control_keep_alive(connection, now_ns);
    } else if (connection->state == CONNECTION_LINGERING) {
        close_if_done(connection);
    }
}

static bool send_control(struct session *session, struct bytes message)
{
    struct connection *connection = connection_of(session);
    struct error err;

    if (!connection->peer_gone &&
        channel_send(&connection->way->channel, message, &err) != STATUS_OK)
        connection->peer_gone = true;
    return !connection->peer_gone;
}

void connection_send(struct connection *connection, const struct verbs_message *message)
{
    uint8_t buffer[VERBS_MESSAGE_MAX_SIZE];

    if (!send_control(&connection->session, verbs_message_encode(buffer, message)))
        connection_lost(connection, "a control message cannot be sent");
}

void connection_answer(struct connection *connection, uint8_t type, struct verbs_message *message)
{
    bool only_a_trial = type == VERBS_SPARE_READY || (message->rail_flags & RAIL_PROBED);

    if (message->refusal.status != STATUS_OK) {
        if (only_a_trial)
            log_debug("cannot reach %s by a port: %s", connection->arrival.peer,
                      message->refusal.text);
        else
            log_warning("cannot serve %s over RDMA: %s", connection->arrival.peer,
                        message->refusal.text);
        error_prefix(&message->refusal, "at the server");
    }
    message->type = type;
    if (connection->state == CONNECTION_OPEN)
        connection_send(connection, message);
}

void connection_offer_ports(struct connection *connection)
{
    struct server_link *server_link = server_link_of(connection);
    struct offered_port met = {.index = connection->nic->port->index,
                               .place = connection->answer.place,
                               .fabric = connection->answer.fabric};
    struct verbs_message message = {.type = VERBS_PORTS};
    /* A client that has come by name has chosen among the ports itself. */
    bool spreads = !connection->started && connection->arrival.request_id == 0;

    ports_offer(server_link, &met, &message.ports);
    message.ports.preferred = spreads ? ports_take_turn(server_link, met.index) : met.index;
    connection_send(connection, &message);
}

enum status connection_resolve(struct connection *connection, const struct named_pair *pair,
                               struct nic **nic, struct path_ends *ends, struct error *err)
{
    const struct server_port *port = server_link_of(connection)->ports[pair->server_port];
    const struct place *place = &connection->answer.place;

    *nic = connection->nic;
    *ends = connection->arrival.ends;
    ends->peer = pair->client;
    if (port != connection->nic->port) {
        if (!port || !port->offered)
            return FAIL(err, STATUS_UNAVAILABLE, "that port is down");
        if (nic_get(server_link_of(connection), port->device, port->number, 0, nic, err))
            return err->status;
        place = &port->place;
        ends->fabric = nic_fabric(*nic, ends->fabric.traffic_class, ends->fabric.service_level);
        ends->local = port->local;
        ends->path_mtu = 0;
    }
    if (!place_equal(place, &pair->server))
        return FAIL(err, STATUS_UNAVAILABLE, "that port's address or MTU has changed");
    return STATUS_OK;
}

struct loop *connection_helper_for(struct connection *connection, const struct path_ends *ends)
{
    const struct path_ends *proved = &connection->way->ends;

    return place_equal(&ends->peer, &proved->peer) &&
                   memcmp(&ends->local, &proved->local, sizeof ends->local) == 0
               ? connection->helper
               : &server_link_of(connection)->helpers[TRIALS_HELPER];
}

static void stop(struct session *session)
{
    struct connection *connection = connection_of(session);

    connection->state = CONNECTION_ENDED;
    connection_send(connection, &(struct verbs_message){.type = VERBS_GOODBYE});
    control_drop_spare(connection);
    lanes_retire(connection->way);
    rails_stop(connection);
}

static void destroy(struct session *session)
{
    struct connection *connection = connection_of(session);

    server_link_of(connection)->without_session++;
    linger(connection);
}

static void start_move(struct move *move)
{
    rail_submit(&connection_of(lane_of_move(move)->session)->rail_table, move);
}

static const struct session_link verbs_link = {
    .transport = TRANSPORT_RDMA,
    .lossy = true,
    .park_ns = PARK_NS,
    .send_control = send_control,
    .on_control = setup_take_message,
    .open_lane = lanes_open,
    .stop = stop,
    .destroy = destroy,
    .send_reply = lanes_send_reply,
    .bulk.start_move = start_move,
};

/*
 * An answer by name gets an address handle of its own. It needs one even if it is a refusal, and
 * its datagram may still be unsent when the first way has been closed.
 */
static void prepare(struct offload *offload)
{
    struct connection *connection = CONTAINER_OF(offload, struct connection, offload);
    struct answer *answer = &connection->answer;
    struct way *way = connection->way;
    enum status status =
        way_connect(way, &connection->arrival.offer.control, false, &answer->refusal);

    if (way->replies.ah && connection->arrival.request_id != 0 &&
        qp_open_address(way->nic->pd, &way->path, &connection->answer_ah, &answer->refusal))
        status = answer->refusal.status;
    answer->refusal.status = status;
    answer->place = way->port.place;
    answer->control = way->channel.queue.end;
}

static enum status start_session(struct connection *connection, struct error *err)
{
    struct server_link *server_link = server_link_of(connection);
    size_t ways = server_link->port_count > 1 ? 2 : 1;
    struct session_config config = {
        .link = &verbs_link,
        .owner = &server_link->loop,
        .frame_size = connection->way->path.mtu,
        .link_bytes = sizeof *connection + ways * WAY_BYTES,
        .peer = connection->arrival.peer,
    };

    if (server_link->stopping)
        return FAIL(err, STATUS_UNAVAILABLE, "the server is stopping");
    return session_start(&connection->session, server_link->server, &config, err);
}

static void prepared(struct offload *offload)
{
    struct connection *connection = CONTAINER_OF(offload, struct connection, offload);
    struct error *refusal = &connection->answer.refusal;

    if (connection->peer_gone) {
        linger(connection);
        return;
    }
    if (refusal->status == STATUS_OK) {
        refusal->status = start_session(connection, refusal);
    } else {
        counter_add_shared(&server_link_of(connection)->server->counters.sessions_refused, 1);
        log_warning("cannot serve %s over RDMA: %s", connection->arrival.peer, refusal->text);
    }
    if (refusal->status != STATUS_OK) {
        connection->arrival.meeting->answer(connection);
        connection->peer_gone = true;
        linger(connection);
        return;
    }
    server_link_of(connection)->without_session--;
    connection->state = CONNECTION_OPEN;
    connection->way->connected = true;
    connection->due_ns = clock_now_ns() + KEEPALIVE_NS;
    if (connection->arrival.meeting->answer(connection))
        control_poll(connection->way);
    else
        connection_lost(connection, "the client cannot be answered");
}

enum status connection_open(struct nic *nic, const struct arrival *arrival, struct connection **out,
                            struct error *err)
{
    struct server_link *server_link = nic->server_link;

    if (server_link->without_session >= MOST_WITHOUT_SESSION)
        return FAIL(err, STATUS_LIMIT, "too many clients are connecting at once; try again");

    struct connection *connection = calloc(1, sizeof *connection);

    if (connection)
        connection->way = way_create(connection, nic, &arrival->ends, &control_user);
    if (!connection || !connection->way) {
        free(connection);
        return FAIL(err, STATUS_NO_MEMORY, "the server is out of memory");
    }
    connection->nic = nic;
    connection->helper = &server_link->helpers[server_link->next_helper++ % SESSION_HELPERS];
    connection->user.broke = on_broken;
    connection->arrival = *arrival;
    connection->answer.request_id = arrival->request_id;
    connection->answer.fabric = arrival->ends.fabric;
    connection->answer.request_kinds = nic->request_kinds;
    rail_table_init(&connection->rail_table, server_link, nic->port->index);
    nic_join(nic, &connection->user);
    list_append(&server_link->connections, &connection->listed);
    server_link->without_session++;
    offload_start(&connection->offload, &server_link->loop, connection->helper, prepare, prepared);
    *out = connection;
    return STATUS_OK;
}
