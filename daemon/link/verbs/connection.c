#include "daemon/link/verbs/connection.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/bulk/move.h"
#include "daemon/link/verbs/lanes.h"
#include "daemon/link/verbs/setup.h"
#include "daemon/serve/lane.h"
#include "proto/base/clock.h"

enum {
    CONTROL_RECEIVES = 8,
    MOST_WITHOUT_SESSION = 4096,
    MESSAGES_AT_A_TIME = 512, /* more than a client has cause to send */
    /* The channel's page, and a page or two for each queue that the driver maps. */
    QUEUE_BYTES = 32 << 10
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

    /* The queue pairs go first: until then the client can write to its rings. */
    rail_close(&connection->rail);
    qp_close(&connection->requests);
    channel_close(&connection->channel, false);
    lanes_close(connection);
    if (connection->replies.ah)
        ibv_destroy_ah(connection->replies.ah);
    if (connection->pd)
        ibv_dealloc_pd(connection->pd);
}

static void free_connection(struct offload *offload)
{
    struct connection *connection = CONTAINER_OF(offload, struct connection, offload);

    server_link_of(connection)->without_session--;
    list_remove(&connection->listed);
    list_remove(&connection->user.listed);
    free(connection);
}

static void close_if_done(struct connection *connection)
{
    bool delivered = connection->peer_gone || channel_is_drained(&connection->channel) ||
                     clock_now_ns() > connection->due_ns;

    if (connection->state != CONNECTION_LINGERING || !delivered ||
        !connection->arrival.meeting->leave(connection))
        return;
    connection->state = CONNECTION_CLOSING;
    offload_start(&connection->offload, &server_link_of(connection)->loop, connection->helper,
                  release_objects, free_connection);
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

static void take_message(struct connection *connection, struct bytes message)
{
    if (message.data[0] == VERBS_GOODBYE)
        connection_lost(connection, "the client left");
    else if (connection->state == CONNECTION_OPEN)
        session_receive(&connection->session, message);
}

static void on_completed(struct nic_user *user)
{
    struct connection *connection = CONTAINER_OF(user, struct connection, user);
    enum status status = STATUS_OK;
    struct bytes message;
    struct error err;

    if (connection->state == CONNECTION_PREPARING || connection->state == CONNECTION_CLOSING)
        return;
    ibv_req_notify_cq(connection->channel.cq, 0);
    for (int count = 0; status == STATUS_OK && !connection->peer_gone; count++) {
        status = count < MESSAGES_AT_A_TIME
                     ? channel_receive(&connection->channel, &message, &err)
                     : FAIL(&err, STATUS_PROTOCOL, "the client floods its control channel");
        if (status == STATUS_OK)
            take_message(connection, message);
        else if (status != STATUS_AGAIN)
            connection_lost(connection, err.text);
    }
    close_if_done(connection);
}

static void on_broken(struct nic_user *user, const char *why)
{
    connection_lost(CONTAINER_OF(user, struct connection, user), why);
}

void connection_tick(struct connection *connection, uint64_t now_ns)
{
    struct error err;

    if (connection->state == CONNECTION_OPEN && now_ns >= connection->due_ns) {
        connection->due_ns = now_ns + KEEPALIVE_NS;
        if (channel_probe(&connection->channel, &err) != STATUS_OK)
            connection_lost(connection, err.text);
    } else if (connection->state == CONNECTION_LINGERING) {
        close_if_done(connection);
    }
}

static bool send_control(struct session *session, struct bytes message)
{
    struct connection *connection = connection_of(session);
    struct error err;

    if (!connection->peer_gone && channel_send(&connection->channel, message, &err) != STATUS_OK)
        connection->peer_gone = true;
    return !connection->peer_gone;
}

void connection_send(struct connection *connection, const struct verbs_message *message)
{
    uint8_t buffer[VERBS_MESSAGE_MAX_SIZE];

    if (!send_control(&connection->session, verbs_message_encode(buffer, message)))
        connection_lost(connection, "a control message cannot be sent");
}

static void stop(struct session *session)
{
    struct connection *connection = connection_of(session);

    connection->state = CONNECTION_ENDED;
    connection_send(connection, &(struct verbs_message){.type = VERBS_GOODBYE});
    lanes_retire(connection);
    if (connection->has_bulk)
        rail_stop(&connection->rail);
}

static void destroy(struct session *session)
{
    struct connection *connection = connection_of(session);

    server_link_of(connection)->without_session++;
    linger(connection);
}

static void start_move(struct move *move)
{
    rail_submit(&connection_of(lane_of_move(move)->session)->rail, move);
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

static enum status find_path(struct connection *connection, struct error *err)
{
    const struct arrival *arrival = &connection->arrival;
    const struct nic *nic = connection->nic;
    struct port *port = &connection->port;
    struct port_wish wish = nic->server_link->wish;

    wish.address = arrival->local.ss_family != AF_UNSPEC ? &arrival->local : NULL;
    if (port_inspect(nic->context, nic->number, &wish, port, err) != STATUS_OK)
        return err->status;
    if (arrival->path_mtu > 0)
        port->place.mtu = MIN(port->place.mtu, arrival->path_mtu);
    connection->path = port_path(port, &arrival->offer.place, &arrival->fabric, nic->pkey_index);
    return qp_open_address(nic->pd, &connection->path, &connection->replies.ah, err);
}

static enum status open_channel(struct connection *connection, struct error *err)
{
    struct nic *nic = connection->nic;

    connection->pd = ibv_alloc_pd(nic->context);
    if (!connection->pd)
        return verbs_fail(err, "make a protection domain");
    if (channel_open(&connection->channel, connection->pd, CONTROL_RECEIVES, nic->events,
                     &connection->user, err) != STATUS_OK)
        return err->status;
    return channel_connect(&connection->channel, &connection->path,
                           &connection->arrival.offer.control, err);
}

static void prepare(struct offload *offload)
{
    struct connection *connection = CONTAINER_OF(offload, struct connection, offload);
    struct answer *answer = &connection->answer;
    enum status status = find_path(connection, &answer->refusal);

    answer->refusal.status = status ? status : open_channel(connection, &answer->refusal);
    answer->place = connection->port.place;
    answer->control = connection->channel.queue.end;
}

static enum status start_session(struct connection *connection, struct error *err)
{
    struct server_link *server_link = server_link_of(connection);
    struct session_config config = {
        .link = &verbs_link,
        .owner = &server_link->loop,
        .frame_size = connection->path.mtu,
        .link_bytes = sizeof *connection + QUEUE_BYTES,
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
    connection->due_ns = clock_now_ns() + KEEPALIVE_NS;
    if (connection->arrival.meeting->answer(connection))
        on_completed(&connection->user);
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

    if (!connection)
        return FAIL(err, STATUS_NO_MEMORY, "the server is out of memory");
    connection->nic = nic;
    connection->helper = &server_link->helpers[server_link->next_helper++ % SERVER_LINK_HELPERS];
    connection->user = (struct nic_user){.completed = on_completed, .broke = on_broken};
    connection->arrival = *arrival;
    connection->answer.request_id = arrival->request_id;
    connection->answer.fabric = arrival->fabric;
    connection->answer.request_kinds = nic->request_kinds;
    list_init(&connection->lanes);
    rail_init(&connection->rail, nic, &connection->session, connection->helper);
    nic_join(nic, &connection->user);
    list_append(&server_link->connections, &connection->listed);
    server_link->without_session++;
    offload_start(&connection->offload, &server_link->loop, connection->helper, prepare, prepared);
    *out = connection;
    return STATUS_OK;
}
