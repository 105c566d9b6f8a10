/*
 * Progress that a link makes between replies. Where one connection carries all the lanes, a slow
 * one may be busy for longer than the timeout before it brings any lane's next reply.
 */
#include "client/lib/session/transfers_private.h"

enum { LOOKS_A_TIMEOUT = 8 };

/* No socket buffers and rings hold this much, so a lane that waits longer has a stuck worker. */
#define MOST_BYTES_AHEAD (UINT64_C(64) << 20)

static void look(struct client_session *session, uint64_t now_ns)
{
    struct flow_record *record = &session->flow;
    struct link_flow flow = session->link->ops->flow(session->link);

    if (flow.moved != record->counts.moved)
        record->moved_ns = now_ns;
    if (flow.queued != record->counts.queued)
        record->queued_ns = now_ns;
    record->counts = flow;
    record->looked_ns = now_ns;
}

uint64_t flow_run_timer(struct client_lane *lane, uint64_t now_ns)
{
    struct client_session *session = lane->session;
    const struct flow_record *record = &session->flow;
    uint64_t timeout_ns = session->group->timeout_ns;
    uint64_t interval_ns = timeout_ns / LOOKS_A_TIMEOUT;

    /* Looking takes a system call, so a lane whose replies are coming does not look. */
    if (now_ns < lane->progress_ns + interval_ns)
        return lane->progress_ns + interval_ns;
    if (now_ns >= record->looked_ns + interval_ns)
        look(session, now_ns);
    if (lane->transfers && transfers_are_moving(lane))
        lane->progress_ns = MAX(lane->progress_ns, record->moved_ns);
    if (record->counts.queued - lane->queued_at_reply < MOST_BYTES_AHEAD)
        lane->progress_ns = MAX(lane->progress_ns, record->queued_ns);
    return MIN(record->looked_ns + interval_ns, lane->progress_ns + timeout_ns);
}
