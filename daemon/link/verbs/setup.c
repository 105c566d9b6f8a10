#include "daemon/link/verbs/setup.h"

#include "daemon/link/verbs/control.h"
#include "daemon/link/verbs/lanes.h"
#include "daemon/link/verbs/rails.h"

static struct way *way_of(struct offload *offload)
{
    return CONTAINER_OF(offload, struct way, offload);
}

static void start_on_helper(struct way *way, const struct verbs_message *request,
                            void (*work)(struct offload *offload),
                            void (*done)(struct offload *offload))
{
    way->message = *request;
    way->references++;
    offload_start(&way->offload, &way->nic->server_link->loop,
                  connection_helper_for(way->connection, &way->ends), work, done);
}

static void open_requests(struct offload *offload)
{
    static const struct qp_terms terms = {.access = IBV_ACCESS_REMOTE_WRITE,
                                          .timeout = QP_PATIENT_TIMEOUT};
    struct way *way = way_of(offload);
    struct verbs_message *message = &way->message;
    struct error *err = &message->refusal;
    /* It never sends or receives, so it has no completions to mix with the channel's. */
    struct qp_shape shape = {
        .type = message->request_kind == REQUESTS_UC ? IBV_QPT_UC : IBV_QPT_RC,
        .send_cq = way->channel.cq,
        .receive_cq = way->channel.cq,
        .context = &way->user,
    };
    enum status status = lanes_reserve(way->connection, err);

    if (status == STATUS_OK)
        status = qp_open(&way->requests, way->pd, &shape, err);
    if (status == STATUS_OK)
        status = qp_connect(&way->requests, &way->path, &message->end, &terms, err);
    err->status = status;
    message->end = way->requests.end;
}

static void requests_opened(struct offload *offload)
{
    struct way *way = way_of(offload);
    struct connection *connection = way->connection;

    if (way->message.refusal.status == STATUS_OK && connection->state == CONNECTION_OPEN) {
        if (!connection->started)
            connection_offer_ports(connection);
        connection->started = true;
        way->state = WAY_STARTED;
    }
    connection_answer(connection, VERBS_STARTED, &way->message);
    lanes_route(connection);
    way_release(way);
}

static void connect_spare(struct offload *offload)
{
    struct way *way = way_of(offload);
    struct verbs_message *message = &way->message;

    message->refusal.status = way_connect(way, &message->end, true, &message->refusal);
    message->end = way->channel.queue.end;
}

static void spare_connected(struct offload *offload)
{
    struct way *way = way_of(offload);
    struct connection *connection = way->connection;

    way->connected = way->message.refusal.status == STATUS_OK;
    if (!way->connected && way == connection->spare)
        control_drop_spare(connection);
    connection_answer(connection, VERBS_SPARE_READY, &way->message);
    control_poll(way);
    way_release(way);
}

/* The session's frames and its kinds of request were settled on its first way. */
static enum status start_spare(struct connection *connection, const struct verbs_message *request,
                               struct error *err)
{
    struct path_ends ends;
    struct nic *nic;

    if (connection_check_parts(connection, err) != STATUS_OK ||
        connection_resolve(connection, &request->pair, &nic, &ends, err) != STATUS_OK)
        return err->status;
    if (MIN(request->pair.server.mtu, request->pair.client.mtu) < connection->session.frame_size ||
        (connection->answer.request_kinds & ~nic->request_kinds))
        return FAIL(err, STATUS_UNSUPPORTED, "that port cannot carry the session's frames");
    connection->spare = way_create(connection, nic, &ends, &control_user);
    if (!connection->spare)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    start_on_helper(connection->spare, request, connect_spare, spare_connected);
    return STATUS_OK;
}

static bool is_in_order(const struct connection *connection, const struct verbs_message *message)
{
    if (message->type == VERBS_START)
        return connection->way->state == WAY_NEW &&
               (message->request_kind & connection->answer.request_kinds);
    if (message->type == VERBS_SPARE)
        return connection->way->state == WAY_STARTED &&
               (!connection->spare || connection->spare->connected);
    return message->type != VERBS_BULK || connection->started;
}

enum status setup_take_message(struct session *session, struct bytes bytes, struct error *err)
{
    struct connection *connection = connection_of(session);
    struct verbs_message message;

    if (!verbs_message_decode(bytes, &message))
        return FAIL(err, STATUS_PROTOCOL, "a malformed control message of type %u", message.type);
    if (!is_in_order(connection, &message))
        return FAIL(err, STATUS_PROTOCOL, "a control message of type %u out of turn", message.type);
    if (message.type == VERBS_BULK)
        return rails_take_request(connection, &message, err);
    if (message.type == VERBS_START) {
        connection->way->state = WAY_STARTING;
        connection->way->replies.name = message.mailbox;
        start_on_helper(connection->way, &message, open_requests, requests_opened);
    } else if (message.type == VERBS_BULK_GONE) {
        rails_stop_one(connection, message.rail);
    } else if (message.type == VERBS_SPARE) {
        control_drop_spare(connection);
        if (start_spare(connection, &message, &message.refusal) != STATUS_OK)
            connection_answer(connection, VERBS_SPARE_READY, &message);
    }
    return STATUS_OK;
}
