#include "daemon/link/verbs/control.h"

#include "daemon/base/log.h"
#include "daemon/link/verbs/lanes.h"
#include "proto/base/clock.h"

enum { MESSAGES_AT_A_TIME = 512 }; /* more than a client has cause to send */

void control_drop_spare(struct connection *connection)
{
    way_retire(connection->spare);
    connection->spare = NULL;
}

/* Its lanes have no route until the client has sent a START for the new way. */
static bool take_spare(struct connection *connection)
{
    struct way *old = connection->way;

    if (!connection->spare || !connection->spare->connected)
        return false;
    connection->way = connection->spare;
    connection->spare = NULL;
    channel_take_over(&connection->way->channel, &old->channel);
    log_debug("%s moves from %s to %s", connection->arrival.peer, old->nic->port->device,
              connection->way->nic->port->device);
    way_retire(old);
    return true;
}

static void take_messages(struct connection *connection)
{
    struct bytes message;
    struct error err;

    for (int count = 0; !connection->peer_gone; count++) {
        enum status status =
            count < MESSAGES_AT_A_TIME
                ? channel_receive(&connection->way->channel, &message, &err)
                : FAIL(&err, STATUS_PROTOCOL, "the client floods its control channel");
        if (status == STATUS_AGAIN)
            return;
        if (status == STATUS_UNAVAILABLE && take_spare(connection))
            continue;
        if (status != STATUS_OK)
            connection_lost(connection, err.text);
        else if (message.data[0] == VERBS_GOODBYE)
            connection_lost(connection, "the client left");
        else if (connection->state == CONNECTION_OPEN)
            session_receive(&connection->session, message);
    }
}

void control_poll(struct way *way)
{
    struct connection *connection = way->connection;
    struct bytes none;
    struct error err;

    if (!way->connected || way->retired)
        return;
    ibv_req_notify_cq(way->channel.cq, 0);
    if (way == connection->spare) {
        enum status status = channel_receive(&way->channel, &none, &err);
        if (status == STATUS_PENDING)
            take_spare(connection);
        else if (status != STATUS_AGAIN)
            control_drop_spare(connection);
    }
    if (way == connection->way)
        take_messages(connection);
}

void control_keep_alive(struct connection *connection, uint64_t now_ns)
{
    if (connection->spare && connection->spare->connected) {
        channel_probe(&connection->spare->channel, now_ns);
        control_poll(connection->spare);
    }
    channel_probe(&connection->way->channel, now_ns);
    control_poll(connection->way);
}

static void on_completed(struct nic_user *user)
{
    struct way *way = CONTAINER_OF(user, struct way, user);

    control_poll(way);
    if (!way->retired && way->connection->state == CONNECTION_LINGERING)
        connection_tick(way->connection, clock_now_ns());
}

static void on_broken(struct nic_user *user, const char *why)
{
    struct way *way = CONTAINER_OF(user, struct way, user);
    struct connection *connection = way->connection;

    if (way->retired)
        return;
    if (way == connection->spare)
        control_drop_spare(connection);
    else if (way->nic->failed && take_spare(connection))
        take_messages(connection);
    else
        connection_lost(connection, why);
}

static void on_renamed(struct nic_user *user)
{
    struct way *way = CONTAINER_OF(user, struct way, user);

    if (!way->retired)
        lanes_route(way->connection);
}

const struct nic_user control_user = {
    .completed = on_completed, .broke = on_broken, .renamed = on_renamed};
