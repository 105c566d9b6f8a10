/* What a lossy link adds to a lane: wake-ups, and sending again when replies are overdue. */
#include "client/lib/session/lane_private.h"

#define FIRST_WAIT_NS (20 * NS_PER_MS)
#define LEAST_WAIT_NS (2 * NS_PER_MS)
#define MOST_WAIT_NS (250 * NS_PER_MS)

enum {
    MOST_BACKOFF = 8,
    TRIES_BEFORE_PROBE = 4,
    /* A caller that has not called for a while has not been resending either. */
    TRIES_BEFORE_TIMEOUT = 2
};

void resend_note_sent(struct client_lane *lane)
{
    struct resend *resend = &lane->resend;
    uint64_t now_ns = client_session_now_ns(lane->session);

    /* A WRITE raises no completion, and we cannot see whether the lane is parked. */
    if (now_ns - resend->sent_ns >= lane->session->park_ns / 2)
        client_lane_nudge(lane, FRAME_WAKE);
    resend->sent_ns = now_ns;
    if (resend->waiting_ns == 0)
        resend->waiting_ns = now_ns;
}

void resend_note_reply(struct client_lane *lane)
{
    struct resend *resend = &lane->resend;
    uint64_t now_ns = client_session_now_ns(lane->session);

    if (resend->waiting_ns != 0 && resend->tries == 0) {
        uint64_t sample_ns = MIN(now_ns - resend->waiting_ns, MOST_WAIT_NS);
        uint64_t typical_ns = resend->typical_ns ? resend->typical_ns : sample_ns;
        uint64_t error_ns = MAX(sample_ns, typical_ns) - MIN(sample_ns, typical_ns);
        resend->spread_ns = (3 * resend->spread_ns + error_ns) / 4;
        resend->typical_ns = (7 * typical_ns + sample_ns) / 8 + 1;
        resend->backoff = 0;
    }
    resend->tries = 0;
    resend->waiting_ns = lane->sent.head || client_lane_is_awaited(lane) ? now_ns : 0;
}

static uint64_t wait_ns(const struct client_lane *lane)
{
    const struct resend *resend = &lane->resend;
    const struct session_group *group = lane->session->group;
    uint64_t within_ns = group->urgency_ns ? group->urgency_ns : group->timeout_ns;
    uint64_t base_ns = resend->typical_ns
                           ? MAX(2 * resend->typical_ns + 4 * resend->spread_ns, LEAST_WAIT_NS)
                           : FIRST_WAIT_NS;

    return MIN(base_ns << resend->backoff, MIN(MOST_WAIT_NS, within_ns / 8));
}

static void send_again(struct client_lane *lane)
{
    const struct packer *requests = &lane->requester.requests;
    struct link *link = lane->session->link;
    /* Enough for the largest operation, without flooding a network that is losing packets. */
    uint32_t count = MIN(requester_unacknowledged(&lane->requester),
                         WIRE_MIN_REQUEST_RING / requests->ring.frame_size);

    for (uint32_t i = 1; i <= count; i++)
        link->ops->send_frame(link, requests->worker, packer_frame(requests, requests->acked + i));
    client_lane_nudge(lane, FRAME_RESEND);
    lane->session->group->counters.retransmits += count;
    if (++lane->resend.tries % TRIES_BEFORE_PROBE == 0 && link->ops->probe)
        link->ops->probe(link);
}

uint64_t resend_run_timer(struct client_lane *lane, uint64_t now_ns, uint64_t deadline_ns)
{
    struct resend *resend = &lane->resend;

    if (now_ns >= deadline_ns && resend->tries > TRIES_BEFORE_TIMEOUT)
        return now_ns;
    if (resend->waiting_ns == 0)
        resend->waiting_ns = now_ns;
    if (now_ns >= resend->waiting_ns + wait_ns(lane)) {
        send_again(lane);
        resend->backoff = MIN(resend->backoff + 1, (uint32_t)MOST_BACKOFF);
        resend->sent_ns = resend->waiting_ns = now_ns;
    }
    uint64_t again_ns = resend->waiting_ns + wait_ns(lane);
    return now_ns < deadline_ns ? MIN(again_ns, deadline_ns) : again_ns;
}
