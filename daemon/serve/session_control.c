/* What a session does with its client's control messages: the handshake, lanes and the inbox. */
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/serve/admission.h"
#include "daemon/serve/greeting.h"
#include "daemon/serve/lane_private.h"
#include "daemon/serve/session_private.h"
#include "proto/base/text.h"

static void refuse_lane(struct session *session, uint32_t worker, const struct error *refusal)
{
    log_warning("refused %s a lane: %s", session->peer, refusal->text);
    session_send(session, &(struct control){.type = CONTROL_LANE,
                                            .lane = {.worker = worker, .refusal = *refusal}});
}

/* The sizes up to which values are carried. One that may lie on a GPU or on disk never is. */
static struct carry_limits carry_limits_for(const struct session *session, const struct lane *lane)
{
    const struct server_config *config = &session->server->config;
    uint32_t on_host = config->gpu_memory > 0 ? MAX(config->gpu_min_value, 1) - 1 : UINT32_MAX;
    bool roomy = ring_bytes(&lane->rings.replies) >= WIRE_ROOMY_REPLY_RING;

    if (config->disk_min_value > 0)
        on_host = MIN(on_host, config->disk_min_value - 1);
    if (!session->carries || on_host <= WIRE_MAX_INLINE)
        return (struct carry_limits){0};
    return (struct carry_limits){roomy ? MIN(on_host, WIRE_MAX_IN_FRAMES) : 0,
                                 session->link->attaches ? MIN(on_host, WIRE_MAX_ATTACHED) : 0};
}

void session_lane_ready(struct session *session, struct lane *lane, const struct error *refusal)
{
    uint32_t worker = lane->index;

    if (refusal) {
        session->lanes[worker] = NULL;
        session_free_lane(session->server, lane);
        refuse_lane(session, worker, refusal);
    }
    if (refusal || session->state == SESSION_ENDED) {
        session_release(session);
        return;
    }
    lane_private(lane)->carries = carry_limits_for(session, lane);
    lane_attach(lane_private(lane));
    session_send(session, &(struct control){.type = CONTROL_LANE,
                                            .lane = {.worker = worker,
                                                     .request_slots = lane->rings.requests.slots,
                                                     .reply_slots = lane->rings.replies.slots,
                                                     .key = lane->key,
                                                     .address = lane->address,
                                                     .carries = lane_private(lane)->carries}});
}

static enum status open_lane(struct session *session, const struct lane_request *request,
                             struct error *err)
{
    struct server *server = session->server;
    struct rings rings = {0};
    size_t charge = admission_grant_rings(session, request->reply_bytes, &rings);
    if (charge == 0)
        return admission_out_of_memory(err);

    struct lane_private *lane = aligned_alloc(CACHE_LINE, sizeof *lane);
    if (!lane) {
        server_refund(server, charge);
        return FAIL(err, STATUS_NO_MEMORY, "the server is out of memory");
    }
    *lane = (struct lane_private){.base = {.session = session,
                                           .worker = server->workers[request->worker],
                                           .index = request->worker,
                                           .rings = rings},
                                  .charge = charge};
    counter_add_shared(&server->counters.lanes, 1);
    session->lanes[request->worker] = &lane->base;
    session_retain(session);
    session->link->open_lane(session, &lane->base);
    return STATUS_OK;
}

static enum status open_session(struct session *session, struct error *err)
{
    if (!server_charge(session->server, session->own->owed))
        return admission_out_of_memory(err);
    session->own->charge = session->own->owed;
    session->state = SESSION_OPEN;
    loop_cancel_timer(&session->own->deadline);
    admission_settle(session);
    /* A reload that removed the user just now did not see this session, and so did not end it. */
    if (session->own->user->is_removed)
        session_end_soon(session);
    return STATUS_OK;
}

static enum status admit(struct session *session, struct error *err)
{
    session->own->has_member_place = admission_take_member_place(session);
    if (!session->own->has_member_place &&
        admission_take_place(session->server, session->link->transport, err) != STATUS_OK)
        return err->status;
    session->own->admitted = true;
    session_count(session, 1);
    return open_session(session, err);
}

enum status session_open_internal(struct session *session, uint32_t reply_bytes, struct error *err)
{
    enum status status = open_session(session, err);

    for (uint32_t i = 0; i < session->server->config.workers && status == STATUS_OK; i++) {
        status = open_lane(session, &(struct lane_request){i, reply_bytes}, err);
        if (status == STATUS_OK && !session->lanes[i])
            status = FAIL(err, STATUS_NO_MEMORY, "out of memory for a lane");
    }
    return status;
}

static enum status shake_hands(struct session *session, struct bytes bytes, struct error *err)
{
    struct control message;
    struct control answer;
    enum status status;

    if (!control_decode(bytes, &message) ||
        message.type != (session->state == SESSION_NEW ? CONTROL_HELLO : CONTROL_PROOF))
        return FAIL(err, STATUS_PROTOCOL, "that is not a step of kvd's handshake");

    if (session->state == SESSION_NEW) {
        status = greeting_challenge(session, &message.hello, &answer, err);
        session->state = SESSION_CHALLENGED;
        session->carries = message.hello.features & FEATURE_CARRY;
    } else {
        status = greeting_welcome(session, &message, &answer, err);
        if (status == STATUS_OK)
            status = admit(session, err);
    }
    if (status == STATUS_OK)
        session_send(session, &answer);
    return status;
}

static enum status open_inbox(struct session *session, uint32_t wanted, struct error *err)
{
    if (!session->link->attaches || session->inbox)
        return FAIL(err, STATUS_PROTOCOL, "the session has its inbox already, or cannot have one");

    uint32_t size = admission_grant_inbox(session->server, wanted);
    /* Zeroed, since a put can name bytes that its client never wrote. */
    session->inbox = size > 0 ? calloc(1, size) : NULL;
    if (!session->inbox) {
        server_refund(session->server, size);
        size = 0;
    }
    session->own->charge += size;
    atomic_store_explicit(&session->inbox_size, size, memory_order_release);
    session_send(session, &(struct control){.type = CONTROL_INBOX, .inbox_size = size});
    return STATUS_OK;
}

static enum status serve_control(struct session *session, struct bytes bytes, struct error *err)
{
    struct control message;

    if (bytes.size > 0 && bytes.data[0] >= CONTROL_FIRST_SHM && session->link->on_control)
        return session->link->on_control(session, bytes, err);
    if (!control_decode(bytes, &message) ||
        (message.type != CONTROL_OPEN_LANE && message.type != CONTROL_INBOX))
        return FAIL(err, STATUS_PROTOCOL, "a control message is malformed or out of place");
    if (message.type == CONTROL_INBOX)
        return open_inbox(session, message.inbox_size, err);

    uint32_t worker = message.open_lane.worker;
    if (worker >= session->server->config.workers || session->lanes[worker])
        return FAIL(err, STATUS_PROTOCOL, "lane %u is open already, or does not exist", worker);
    if (open_lane(session, &message.open_lane, err) != STATUS_OK)
        refuse_lane(session, worker, err);
    return STATUS_OK;
}

void session_receive(struct session *session, struct bytes message)
{
    struct error err;

    if (session->state == SESSION_ENDED)
        return;
    enum status status = session->state == SESSION_OPEN ? serve_control(session, message, &err)
                                                        : shake_hands(session, message, &err);
    if (status == STATUS_OK)
        return;
    const char *user = session->own->transcript.user;
    log_warning("refused a client on %s from %s%s%s%s: %s",
                transport_name(session_transport(session)), session->peer,
                user[0] ? ", as the user \"" : "", ESCAPED(user), user[0] ? "\"" : "", err.text);
    counter_add_shared(&session->server->counters.sessions_refused, 1);
    session_send(session, &(struct control){.type = CONTROL_REFUSAL, .refusal = err});
    session_end(session, "it was refused");
}
