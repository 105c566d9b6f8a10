/* Reads a lane's reply frames, and completes the operations that they answer. */
#include "client/lib/session/carry_private.h"
#include "client/lib/session/transfers_private.h"

/* How far it is from the reply frame in hand to the next, or 0 if that has not come. */
static uintptr_t next_frame_offset(const struct client_lane *lane)
{
    const struct ring *ring = &lane->requester.replies;
    uint32_t next = lane->requester.received + 2;

    if (!client_lane_is_awaited(lane))
        return 0;
    __builtin_prefetch(ring_slot(ring, next + 1));
    return ring_has(ring, next) ? (uintptr_t)(ring_slot(ring, next) - ring_slot(ring, next - 1))
                                : 0;
}

/*
 * Takes replies to plain operations that went well or missed, up to the first that is not one. It
 * fetches the next frame at the same pace, because a burst of prefetches would stall it.
 */
static const uint8_t *take_plain_replies(struct client_lane *lane, const uint8_t *at,
                                         const uint8_t *end, uintptr_t ahead)
{
    struct client_session *session = lane->session;
    kvd_op *op = lane->sent.head;
    kvd_op *last = NULL;
    size_t taken = 0;

    for (; op && end - at >= REPLY_HEAD_SIZE && (lane->unplain == 0 || op->reserved[0] == 0);
         taken++) {
        uint32_t head = load_u32(at);
        size_t size = head >> REPLY_PAYLOAD_SHIFT;
        size_t capacity = op->type == KVD_GET ? op->size : 0;
        kvd_op *next = op->internal;

        __builtin_prefetch(pointer_to((uintptr_t)at + ahead));
        if (LIKELY((uint16_t)head == reply_head(STATUS_OK, REPLY_VERSION, 0) && size <= capacity &&
                   PLAIN_REPLY_SIZE + size <= (size_t)(end - at))) {
            op->version = load_u64(at + REPLY_HEAD_SIZE);
            op->value_size = size;
            copy_small(op->value, at + PLAIN_REPLY_SIZE, size);
            op->status = KVD_OK;
            at += PLAIN_REPLY_SIZE + size;
        } else if (head == reply_head(STATUS_NOT_FOUND, 0, 0)) {
            op->status = KVD_NOT_FOUND;
            at += REPLY_HEAD_SIZE;
        } else {
            break;
        }
        last = op;
        op = next;
    }
    if (!last)
        return at;

    /* They are linked in order already, so they change queues all at once. */
    last->internal = NULL;
    op_queue_join(&session->done, &(struct op_queue){lane->sent.head, &last->internal});
    session->done_count += taken;
    session->group->wanted -= MIN(taken, session->group->wanted);
    lane->sent.head = op;
    if (!op)
        op_queue_init(&lane->sent);
    return at;
}

static bool take_reply(struct client_lane *lane, const struct wire_reply *reply)
{
    struct client_session *session = lane->session;

    if (reply->fields & REPLY_MOVED)
        return transfers_take_move(lane, reply);
    kvd_op *op = lane->sent.head;
    if (!op)
        return false;

    uint64_t kind = op->reserved[0] & SENT_KIND;
    if (kind >= SENT_FIRST_PART && kind < SENT_FIRST_HOLD &&
        !carry_end_put(session, op->reserved[0]))
        return false;
    op_queue_pop(&lane->sent);
    op->reserved[0] = 0;
    lane->unplain -= kind != 0;
    if (kind >= SENT_FIRST_HOLD)
        transfers_take_reply(lane, (uint32_t)(kind - SENT_FIRST_HOLD), reply);
    else
        client_session_complete(session, op,
                                request_take_reply(session->group->buffers, op, reply));
    return true;
}

static bool take_group(struct client_lane *lane, const struct group *group, bool had_values)
{
    const uint8_t *at = group->payload.data;
    const uint8_t *end = at + group->payload.size;
    uintptr_t ahead = next_frame_offset(lane);
    while ((at = take_plain_replies(lane, at, end, ahead)) < end) {
        struct wire_reply reply;
        size_t size = reply_decode(bytes_of(at, (size_t)(end - at)), &reply);
        if (size == 0 || ((reply.fields & REPLY_ATTACHED) && !had_values) ||
            !take_reply(lane, &reply))
            return false;
        at += size;
    }
    return true;
}

static bool has_values(const struct client_lane *lane, const struct group *group)
{
    const struct link_attached *attached = &lane->session->link->attached;

    return attached->size > 0 && attached->worker == lane->worker &&
           attached->seq == group->last_seq;
}

/* Unless `all`, it stops after one group once the owner has as many completions as it wants. */
__attribute__((always_inline)) static inline enum status
take_frames(struct client_lane *lane, bool all, bool *took, struct error *err)
{
    struct session_group *shared = lane->session->group;
    struct requester *requester = &lane->requester;
    uint8_t copy[RING_COLLECT_SIZE];

    do {
        struct group group;
        enum status status = requester_peek(requester, copy, &group);
        bool values = status == STATUS_OK && has_values(lane, &group);
        if (UNLIKELY(values) && (status = carry_receive(lane, &group, err)) != STATUS_OK)
            return status == STATUS_AGAIN ? STATUS_OK : status;
        if (status == STATUS_AGAIN)
            break;
        if (status != STATUS_OK || !take_group(lane, &group, values))
            return FAIL(err, STATUS_PROTOCOL, "the server sent a malformed reply");

        uint32_t frames = group.last_seq - requester->received;
        shared->counters.frames_received += frames;
        shared->counters.bytes_received += group.payload.size + (size_t)FRAME_HEADER_SIZE * frames;
        requester_finish(requester, &group);
        *took = true;
    } while (shared->wanted > 0 || all);
    return STATUS_OK;
}

/* Makes sure that the worker is not waiting for us, parked or for room to reply. */
static void prod(struct client_lane *lane)
{
    if (!lane->signals) {
        if (UNLIKELY(requester_owes_ack(&lane->requester)) && client_lane_is_owed(lane))
            client_lane_nudge(lane, FRAME_WAKE);
        return;
    }
    uint32_t park = atomic_load_explicit(&lane->signals->parked, memory_order_relaxed);
    if (UNLIKELY(park != 0) && park != lane->woken_park && client_lane_is_owed(lane)) {
        lane->woken_park = park;
        client_lane_nudge(lane, FRAME_WAKE);
    }
}

enum status client_lane_receive(struct client_lane *lane, bool usable, bool *arrived,
                                struct error *err)
{
    bool took = false;

    if (UNLIKELY(lane->state != LANE_OPEN)) {
        lane->session->expects_control = true;
        if (lane->state == LANE_CLOSED)
            list_remove(&lane->listed);
        return STATUS_OK;
    }
    if (UNLIKELY(take_frames(lane, !usable, &took, err) != STATUS_OK))
        return err->status;
    if (took) {
        *arrived = lane->progressed = true;
        if (lane->signals)
            atomic_store_explicit(&lane->signals->ack, lane->requester.received,
                                  memory_order_release);
        else if (lane->session->link->ops->lossy)
            resend_note_reply(lane);
    }
    if (UNLIKELY(!usable))
        return STATUS_OK;
    if (UNLIKELY(!lane->clear || lane->transfers) &&
        client_lane_start_waiting(lane, err) != STATUS_OK)
        return err->status;

    prod(lane);
    if (!client_lane_is_owed(lane) && !lane->backlog.head &&
        !packer_is_open(&lane->requester.requests) &&
        !(lane->transfers && transfers_are_open(lane))) {
        list_remove(&lane->listed);
        /* The worker reads this line at every turn, and a store would take it away. */
        if (lane->signals && lane->session->asleep)
            atomic_store_explicit(&lane->signals->client_asleep, 0, memory_order_relaxed);
    }
    return STATUS_OK;
}
