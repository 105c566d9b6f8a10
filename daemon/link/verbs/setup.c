#include "daemon/link/verbs/setup.h"

#include "daemon/base/log.h"
#include "daemon/link/verbs/connection.h"
#include "daemon/link/verbs/lanes.h"

static struct connection *sender_of(struct offload *offload)
{
    return CONTAINER_OF(offload, struct connection, offload);
}

static void send_away(struct connection *connection, struct loop *away,
                      void (*work)(struct offload *offload), void (*done)(struct offload *offload))
{
    offload_start(&connection->offload, connection->session.owner, away, work, done);
}

static void reply(struct offload *offload)
{
    struct connection *connection = sender_of(offload);
    struct verbs_message *message = &connection->message;

    if (message->refusal.status != STATUS_OK) {
        log_warning("cannot serve %s over RDMA: %s", connection->session.peer,
                    message->refusal.text);
        error_prefix(&message->refusal, "at the server");
    }
    connection->started |= message->type == VERBS_STARTED && message->refusal.status == STATUS_OK;
    connection->busy = false;
    if (connection->state == CONNECTION_OPEN)
        connection_send(connection, message);
    session_release(&connection->session);
}

static void open_requests(struct offload *offload)
{
    static const struct qp_terms terms = {.access = IBV_ACCESS_REMOTE_WRITE,
                                          .timeout = QP_PATIENT_TIMEOUT};
    struct connection *connection = sender_of(offload);
    struct verbs_message *message = &connection->message;
    struct error *err = &message->refusal;
    /* It never sends or receives, so it has no completions to mix with the channel's. */
    struct qp_shape shape = {
        .type = message->request_kind == REQUESTS_UC ? IBV_QPT_UC : IBV_QPT_RC,
        .send_cq = connection->channel.cq,
        .receive_cq = connection->channel.cq,
        .context = &connection->user,
    };
    enum status status = lanes_reserve(connection, err);

    if (status == STATUS_OK)
        status = qp_open(&connection->requests, connection->pd, &shape, err);
    if (status == STATUS_OK)
        status = qp_connect(&connection->requests, &connection->path, &message->end, &terms, err);
    err->status = status;
    message->type = VERBS_STARTED;
    message->end = connection->requests.end;
}

static void open_bulk(struct offload *offload)
{
    struct connection *connection = sender_of(offload);
    struct verbs_message *message = &connection->message;

    message->refusal.status = rail_open(&connection->rail, &connection->port, &connection->path,
                                        message, &message->refusal);
    message->type = VERBS_BULK_READY;
    message->end = connection->rail.queue.end;
}

static void adopt_bulk(struct offload *offload)
{
    rail_adopt(&sender_of(offload)->rail);
}

static void bulk_opened(struct offload *offload)
{
    struct connection *connection = sender_of(offload);

    connection->has_bulk =
        connection->state == CONNECTION_OPEN && connection->message.refusal.status == STATUS_OK;
    if (connection->has_bulk)
        send_away(connection, &connection->nic->server_link->bulk_loop, adopt_bulk, reply);
    else
        reply(offload);
}

static bool is_in_order(const struct connection *connection, const struct verbs_message *message)
{
    if (connection->busy)
        return false;
    if (message->type == VERBS_BULK)
        return connection->started && !connection->has_bulk;
    return connection->rings.address == 0 &&
           (message->request_kind & connection->answer.request_kinds);
}

enum status setup_take_message(struct session *session, struct bytes bytes, struct error *err)
{
    struct connection *connection = connection_of(session);
    struct verbs_message message;

    if (!verbs_message_decode(bytes, &message))
        return FAIL(err, STATUS_PROTOCOL, "a malformed control message of type %u", message.type);
    if (message.type != VERBS_START && message.type != VERBS_BULK)
        return STATUS_OK;
    if (!is_in_order(connection, &message))
        return FAIL(err, STATUS_PROTOCOL, "a control message of type %u out of turn", message.type);

    connection->busy = true;
    connection->message = message;
    session_retain(session);
    if (message.type == VERBS_START) {
        connection->replies.name = message.mailbox;
        send_away(connection, connection->helper, open_requests, reply);
    } else {
        send_away(connection, connection->helper, open_bulk, bulk_opened);
    }
    return STATUS_OK;
}
