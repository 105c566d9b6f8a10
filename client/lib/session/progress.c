/* What moves a session's operations along: sending, receiving, timers, and getting set to sleep. */
#include "client/lib/session/carry_private.h"
#include "client/lib/session/transfers_private.h"

__attribute__((noinline)) static void ring_doorbell(struct client_session *session)
{
    struct error err;

    session->unflushed = false;
    session->group->unflushed--;
    if (session->link->ops->flush(session->link, &err) != STATUS_OK)
        client_session_lose_link(session, &err);
}

void client_session_flush(struct client_session *session)
{
    if (session->unflushed && session->link)
        ring_doorbell(session);
}

static enum send_rule least_rule_for(const struct client_lane *lane)
{
    if (lane->frame_ops < LANE_ENOUGH_OPS && lane->clear && lane->unplain == 0 &&
        !(lane->transfers && transfers_are_open(lane)))
        return client_lane_is_awaited(lane) ? SEND_ALL : SEND_TO_IDLE;
    return client_lane_is_awaited(lane) ? SEND_UNPLAIN : SEND_UNPLAIN_TO_IDLE;
}

size_t client_session_send(struct client_session *session, enum send_rule rule)
{
    size_t kept = 0;

    LIST_EACH (at, &session->active) {
        struct client_lane *lane = client_lane_at(at);
        if (packer_is_open(&lane->requester.requests) &&
            (rule == SEND_ALL || rule >= least_rule_for(lane)))
            client_lane_send(lane);
        kept += lane->frame_ops;
    }
    client_session_flush(session);
    return kept;
}

static enum status take_control(struct client_session *session, struct bytes bytes,
                                struct error *err)
{
    struct control message;

    if (control_decode(bytes, &message)) {
        if (message.type == CONTROL_REFUSAL) {
            *err = message.refusal;
            return err->status;
        }
        if (message.type == CONTROL_LANE && message.lane.worker < session->workers &&
            session->lanes[message.lane.worker])
            return client_lane_take_grant(session->lanes[message.lane.worker], &message.lane, err);
        if (message.type == CONTROL_INBOX && carry_take_inbox(session, message.inbox_size))
            return STATUS_OK;
        if (message.type == CONTROL_FAREWELL &&
            client_session_take_farewell(session, &message.farewell))
            return STATUS_OK;
    }
    return FAIL(err, STATUS_PROTOCOL, "the server sent a malformed control message");
}

static enum status receive_link(struct client_session *session, bool thorough, struct error *err)
{
    struct link *link = session->link;

    /* A link may hold back what follows a control message until that has been taken. */
    for (;;) {
        struct bytes message;
        enum status status = link->ops->receive(link, thorough, err);
        if (status != STATUS_OK || !thorough)
            return status;
        status = link->ops->receive_control(link, &message, err);
        if (status == STATUS_AGAIN)
            return STATUS_OK;
        if (status == STATUS_OK)
            status = take_control(session, message, err);
        if (status != STATUS_OK)
            return status;
    }
}

__attribute__((always_inline)) static inline bool receive_open(struct client_session *session,
                                                               bool thorough)
{
    struct error cause;
    struct error err;
    bool arrived = false;

    thorough |= session->expects_control;
    session->expects_control = false;
    bool usable = receive_link(session, thorough, &cause) == STATUS_OK;
    /* The replies that arrived before a link broke still count. */
    LIST_EACH (at, &session->active) {
        if (UNLIKELY(client_lane_receive(client_lane_at(at), usable, &arrived, &err))) {
            client_session_lose_link(session, &err);
            return true;
        }
    }
    if (UNLIKELY(!usable)) {
        client_session_lose_link(session, &cause);
        return true;
    }
    return (UNLIKELY(session->had_farewell) && client_session_part(session)) || arrived;
}

bool client_session_receive(struct client_session *session, bool thorough)
{
    bool arrived = UNLIKELY(session->dialer) && client_session_take_dial(session);

    if (session->link && (thorough || !list_is_empty(&session->active)))
        arrived |= receive_open(session, thorough);
    client_session_deliver(session);
    return arrived;
}

static void time_out(struct client_session *session)
{
    struct error err;

    error_set(&err, STATUS_TIMEOUT,
              "no answer for %llu ms; check that kvd is running, or allow a longer timeout",
              (unsigned long long)(session->group->timeout_ns / NS_PER_MS));
    client_session_fail(session, &err);
}

uint64_t client_session_run_timers(struct client_session *session, uint64_t now_ns)
{
    uint64_t next_ns = NEVER;

    if (session->dialer)
        return client_session_run_dial_timer(session, now_ns);
    LIST_EACH (at, &session->active) {
        uint64_t due_ns = client_lane_run_timers(client_lane_at(at), now_ns);
        if (due_ns <= now_ns) {
            time_out(session);
            return NEVER;
        }
        next_ns = MIN(next_ns, due_ns);
    }
    client_session_flush(session);
    return next_ns;
}

static void mark_asleep(struct client_session *session, uint32_t asleep)
{
    session->asleep = asleep;
    LIST_EACH (at, &session->active) {
        struct lane_signals *signals = client_lane_at(at)->signals;
        if (signals)
            atomic_store_explicit(&signals->client_asleep, asleep, memory_order_release);
    }
}

uint64_t client_session_arm(struct client_session *session)
{
    struct error err;

    if (!session->link && !session->dialer)
        return NEVER;
    client_session_send(session, SEND_ALL);
    session->sleeps += 2;
    mark_asleep(session, session->sleeps | 1);
    if (session->link && session->link->ops->arm &&
        session->link->ops->arm(session->link, &err) != STATUS_OK)
        client_session_lose_link(session, &err);
    /* Pairs with a worker's fence before it parks: it sees our frames, or we see its flag. */
    atomic_thread_fence(memory_order_seq_cst);

    bool arrived = client_session_receive(session, true);
    client_session_send(session, SEND_ALL);
    uint64_t due_ns = client_session_run_timers(session, client_session_now_ns(session));
    if (session->link)
        client_session_watch_output(session);
    return arrived || (!session->link && !session->dialer) ? 0 : due_ns;
}

void client_session_disarm(struct client_session *session)
{
    mark_asleep(session, 0);
}
