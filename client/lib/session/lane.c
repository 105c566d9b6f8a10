/* A lane's life, and its requests. replies.c has the other direction. */
#include <stdlib.h>

#include "client/lib/buffers/value.h"
#include "client/lib/session/carry_private.h"
#include "client/lib/session/transfers_private.h"

struct client_lane *client_lane_open(struct client_session *session, uint32_t worker)
{
    struct client_lane *lane = calloc(1, sizeof *lane);

    if (lane) {
        lane->session = session;
        lane->worker = worker;
        op_queue_init(&lane->sent);
        op_queue_init(&lane->backlog);
        list_init(&lane->listed);
    }
    return lane;
}

/* The order of these steps is the order in which each key's operations were submitted. */
void client_lane_close(struct client_lane *lane, enum status cause, bool lent)
{
    enum op_reach reach = client_lane_has_heard_all(lane) ? REACH_NOWHERE : REACH_NODE;

    transfers_abandon_answered(lane, cause, lent);
    for (kvd_op *op; (op = op_queue_pop(&lane->sent));) {
        uint64_t kind = op->reserved[0] & SENT_KIND;
        op->reserved[0] = 0;
        if (kind >= SENT_FIRST_HOLD)
            transfers_abandon_sent(lane, (uint32_t)(kind - SENT_FIRST_HOLD), reach, cause, lent);
        else
            client_session_abandon(lane->session, op, reach, cause);
    }
    transfers_close(lane, cause, lent);
    for (kvd_op *op; (op = op_queue_pop(&lane->backlog));)
        client_session_abandon(lane->session, op, REACH_NOWHERE, cause);
    list_remove(&lane->listed);
    free(lane);
}

/* While this holds the worker owes nothing, so the lane's timeout must not run. */
static bool has_all_answers(const struct client_lane *lane)
{
    return !client_lane_is_awaited(lane) && !(lane->transfers && transfers_are_open(lane));
}

static void publish(struct client_lane *lane)
{
    struct client_session *session = lane->session;
    struct link *link = session->link;
    struct link_counters *counters = &session->group->counters;

    lane->progressed |= has_all_answers(lane);
    while (requester_has_sealed(&lane->requester)) {
        struct bytes frame = requester_publish(&lane->requester);
        counters->frames_sent++;
        counters->bytes_sent += frame.size;
        if (link->ops->send_frame) {
            link->ops->send_frame(link, lane->worker, frame);
            client_session_note_queued(session);
        }
    }
    if (link->ops->lossy)
        resend_note_sent(lane);
}

void client_lane_send(struct client_lane *lane)
{
    requester_seal(&lane->requester);
    lane->frame_ops = 0;
    if (requester_has_sealed(&lane->requester))
        publish(lane);
}

/* Making room for an operation may have sealed frames. */
static void send_sealed(struct client_lane *lane)
{
    if (requester_has_sealed(&lane->requester)) {
        lane->frame_ops = 0;
        publish(lane);
    }
}

bool client_lane_write(struct client_lane *lane, const struct wire_op *wire, kvd_op *owner)
{
    if (!requester_append(&lane->requester, wire))
        return false;
    if (owner) {
        owner->reserved[0] =
            wire->options & OP_HOLD ? (uint64_t)SENT_FIRST_HOLD + wire->hold : SENT_UNPLAIN;
        owner->reserved[0] |= wire->options & OP_CARRY ? SENT_CARRIES : 0U;
        op_queue_push(&lane->sent, owner);
        lane->unplain++;
    }
    send_sealed(lane);
    if (++lane->frame_ops >= LANE_FRAME_OPS)
        client_lane_send(lane);
    return true;
}

static bool write_small(struct client_lane *lane, kvd_op *op)
{
    struct wire_op wire = request_encode(op);
    struct value value = value_of(op);
    uint8_t bytes[WIRE_MAX_INLINE];

    if (op->type != KVD_PUT)
        return client_lane_write(lane, &wire, op);
    wire.options |= OP_VALUE;
    wire.value = bytes_of(bytes, value_size(&value));
    if (!packer_fits(&lane->requester.requests, op_size(&wire)))
        return false;
    enum status status = value_copy(lane->session->group->buffers, &value, 0, bytes,
                                    wire.value.size, VALUE_FROM_CALLER);
    if (status == STATUS_OK)
        return client_lane_write(lane, &wire, op);
    client_session_complete(lane->session, op, status);
    return true;
}

/* Returns false if the operation has to wait. */
static bool start(struct client_lane *lane, kvd_op *op)
{
    if (lane->transfers && transfers_hold_back(lane, op))
        return false;
    if (carry_suits_small_put(lane, op))
        return carry_start(lane, op);
    if (request_is_plain(op) && *lane->session->device_buffers == 0) {
        size_t size =
            op->key_size + (op->type == KVD_PUT
                                ? op_key_at(request_encode_plain_put(op).options) + op->size
                                : OP_HEAD_SIZE);
        if (size <= packer_frame_payload(&lane->requester.requests)) {
            if (!requester_reserve(&lane->requester, size))
                return false;
            send_sealed(lane);
            return client_lane_write_plain(lane, op);
        }
    }
    return request_is_large(op) ? carry_start(lane, op) : write_small(lane, op);
}

static void update_clear(struct client_lane *lane)
{
    lane->clear = lane->state == LANE_OPEN && !lane->backlog.head &&
                  !(lane->transfers && transfers_are_uploading(lane));
}

static enum status ask_for_lane(struct client_lane *lane, struct error *err)
{
    struct link *link = lane->session->link;
    uint8_t buffer[WIRE_MAX_CONTROL];
    struct control request = {.type = CONTROL_OPEN_LANE,
                              .open_lane = {lane->worker, link->reply_bytes}};

    lane->state = LANE_ASKED;
    return link->ops->send_control(link, control_encode(buffer, &request), err);
}

void client_lane_submit(struct client_lane *lane, kvd_op *op)
{
    struct client_session *session = lane->session;
    struct error err;

    if (list_is_empty(&lane->listed)) {
        list_append(&session->active, &lane->listed);
        lane->progressed = true;
    }
    if (lane->state != LANE_OPEN || lane->backlog.head || !start(lane, op))
        op_queue_push(&lane->backlog, op);
    update_clear(lane);
    if ((UNLIKELY(lane->state == LANE_CLOSED) && ask_for_lane(lane, &err) != STATUS_OK) ||
        (lane->transfers && transfers_follow(lane, op, &err) != STATUS_OK))
        client_session_lose_link(session, &err);
}

static bool ring_is_within(uint32_t slots, uint32_t frame_size, uint32_t least, uint32_t most)
{
    uint64_t size = (uint64_t)slots * frame_size;

    return size >= least && size <= most;
}

static enum requester_kind kind_for(const struct link *link)
{
    if (!link->ops->send_frame)
        return REQUESTER_SHARED;
    return link->ops->lossy ? REQUESTER_CHECKED : REQUESTER_COPIED;
}

enum status client_lane_take_grant(struct client_lane *lane, const struct lane_grant *grant,
                                   struct error *err)
{
    struct client_session *session = lane->session;
    struct rings rings = {.requests = {NULL, grant->request_slots, session->frame_size},
                          .replies = {NULL, grant->reply_slots, session->frame_size}};

    if (lane->state != LANE_ASKED)
        return FAIL(err, STATUS_PROTOCOL, "the server granted a lane that was not asked for");
    if (grant->refusal.status != STATUS_OK) {
        session->refusal = grant->refusal;
        lane->state = LANE_CLOSED;
        for (kvd_op *op; (op = op_queue_pop(&lane->backlog));)
            client_session_complete(session, op, grant->refusal.status);
        return STATUS_OK;
    }
    if (!ring_is_within(grant->request_slots, session->frame_size, WIRE_MIN_REQUEST_RING,
                        WIRE_MAX_REQUEST_RING) ||
        !ring_is_within(grant->reply_slots, session->frame_size, WIRE_MIN_REPLY_RING,
                        WIRE_MAX_REPLY_RING))
        return FAIL(err, STATUS_PROTOCOL, "the server granted rings of a size that is not allowed");
    enum status status =
        session->link->ops->open_lane(session->link, grant, &lane->requester.received, &rings, err);
    if (status != STATUS_OK)
        return status;

    requester_init(&lane->requester, &rings, session->id, grant->worker, kind_for(session->link));
    lane->signals = session->link->ops->send_frame ? NULL : rings.signals;
    /* The grant may come during arming, after the lanes that were open have been marked. */
    if (lane->signals && session->asleep)
        atomic_store(&lane->signals->client_asleep, session->asleep);
    lane->carries.in_frames = MIN(grant->carries.in_frames, WIRE_MAX_IN_FRAMES);
    if (session->link->ops->attach)
        lane->carries.attached = MIN(grant->carries.attached, WIRE_MAX_ATTACHED);
    lane->state = LANE_OPEN;
    lane->progressed = true;
    if (session->workers == 1)
        session->only_lane = lane;
    return STATUS_OK;
}

void client_lane_nudge(struct client_lane *lane, enum frame_kind kind)
{
    struct client_session *session = lane->session;
    struct frame_header nudge = {.ack = requester_give_ack(&lane->requester),
                                 .size = FRAME_HEADER_SIZE,
                                 .kind = (uint8_t)kind,
                                 .worker = (uint8_t)lane->worker,
                                 .session = session->id};

    session->link->ops->send_nudge(session->link, &nudge);
    session->group->counters.wakeups++;
    client_session_note_queued(session);
}

enum status client_lane_start_waiting(struct client_lane *lane, struct error *err)
{
    bool was_owed = client_lane_is_owed(lane);
    enum status status = lane->transfers ? transfers_advance(lane, err) : STATUS_OK;

    for (kvd_op *op; status == STATUS_OK && (op = lane->backlog.head);) {
        /* Starting an operation links it into another queue, so it must leave this one first. */
        struct op_queue before = lane->backlog;
        void *next = op->internal;
        op_queue_pop(&lane->backlog);
        if (!start(lane, op)) {
            op->internal = next;
            lane->backlog = before;
            break;
        }
    }
    /* The worker's time starts now, and not when we began to wait for a buffer. */
    lane->progressed |= !was_owed && client_lane_is_owed(lane);
    update_clear(lane);
    return status == STATUS_OK ? carry_ask_for_inbox(lane->session, err) : status;
}

bool client_lane_is_busy(const struct client_lane *lane)
{
    return lane->sent.head || lane->backlog.head || (lane->transfers && transfers_are_open(lane));
}

void client_lane_visit(const struct client_lane *lane, op_visitor *visit, void *context)
{
    op_queue_visit(&lane->sent, visit, context);
    op_queue_visit(&lane->backlog, visit, context);
    if (lane->transfers)
        transfers_visit(lane, visit, context);
}

static uint64_t run_timeout(struct client_lane *lane, uint64_t now_ns)
{
    struct client_session *session = lane->session;

    if (lane->progressed) {
        session->progress_ns = lane->progress_ns = now_ns;
        lane->queued_at_reply = session->flow.counts.queued;
    }
    lane->progressed = false;
    /* A lane with nothing at its worker is waiting for a buffer, so any lane's progress counts. */
    if (!client_lane_is_owed(lane) && lane->state == LANE_OPEN)
        lane->progress_ns =
            MAX(lane->progress_ns, MAX(session->progress_ns, session->flow.moved_ns));
    if (session->link->ops->flow)
        return flow_run_timer(lane, now_ns);

    uint64_t deadline_ns = lane->progress_ns + session->group->timeout_ns;
    if (!session->link->ops->lossy || !client_lane_is_owed(lane))
        return deadline_ns;
    return resend_run_timer(lane, now_ns, deadline_ns);
}

uint64_t client_lane_run_timers(struct client_lane *lane, uint64_t now_ns)
{
    uint64_t question_ns = lane->transfers ? transfers_next_question_ns(lane, now_ns) : NEVER;

    /* A pause in line is our own, and the worker owes nothing during it. */
    lane->progressed |= question_ns != NEVER && !client_lane_is_owed(lane);
    lane->progressed |= packer_is_open(&lane->requester.requests) && has_all_answers(lane);
    uint64_t due_ns = run_timeout(lane, now_ns);
    return MIN(due_ns, question_ns);
}
