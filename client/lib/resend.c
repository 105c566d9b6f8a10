#include "client/lib/resend.h"

#include "client/lib/route.h"

#define FIRST_WAIT_NS (20 * NS_PER_MS)
#define LEAST_WAIT_NS (2 * NS_PER_MS)
#define MOST_WAIT_NS (250 * NS_PER_MS)

enum {
    MOST_BACKOFF = 8,
    TRIES_BEFORE_PROBE = 4,
    /* A caller that has not called for a while has not been resending either. */
    TRIES_BEFORE_TIMEOUT = 2
};

void resend_note_sent(struct route *route)
{
    struct resend *resend = &route->resend;
    uint64_t now_ns = environment_now_ns(route->node->client->environment);

    /* A WRITE raises no completion, and we cannot see whether the lane is parked. */
    if (now_ns - resend->sent_ns >= route->node->park_ns / 2)
        route_nudge(route, FRAME_WAKE);
    resend->sent_ns = now_ns;
    if (resend->waiting_ns == 0)
        resend->waiting_ns = now_ns;
}

void resend_note_reply(struct route *route)
{
    struct resend *resend = &route->resend;
    uint64_t now_ns = environment_now_ns(route->node->client->environment);

    if (resend->waiting_ns != 0 && resend->tries == 0) {
        uint64_t sample_ns = MIN(now_ns - resend->waiting_ns, MOST_WAIT_NS);
        uint64_t typical_ns = resend->typical_ns ? resend->typical_ns : sample_ns;
        uint64_t error_ns = MAX(sample_ns, typical_ns) - MIN(sample_ns, typical_ns);
        resend->spread_ns = (3 * resend->spread_ns + error_ns) / 4;
        resend->typical_ns = (7 * typical_ns + sample_ns) / 8 + 1;
        resend->backoff = 0;
    }
    resend->tries = 0;
    resend->waiting_ns = route->sent.head || route_is_awaited(route) ? now_ns : 0;
}

static uint64_t wait_ns(const struct route *route)
{
    const struct resend *resend = &route->resend;
    uint64_t base_ns = resend->typical_ns
                           ? MAX(2 * resend->typical_ns + 4 * resend->spread_ns, LEAST_WAIT_NS)
                           : FIRST_WAIT_NS;

    return MIN(base_ns << resend->backoff, MIN(MOST_WAIT_NS, route->node->client->timeout_ns / 8));
}

static void send_again(struct route *route)
{
    const struct packer *requests = &route->requests;
    struct link *link = route->node->link;
    /* Enough for the largest operation, without flooding a network that is losing packets. */
    uint32_t count =
        MIN(route->published - requests->acked, WIRE_MIN_REQUEST_RING / requests->ring.frame_size);

    for (uint32_t i = 1; i <= count; i++)
        link->ops->send_frame(link, requests->worker, packer_frame(requests, requests->acked + i));
    route_nudge(route, FRAME_RESEND);
    route->node->client->counters.retransmits += count;
    if (++route->resend.tries % TRIES_BEFORE_PROBE == 0 && link->ops->probe)
        link->ops->probe(link);
}

uint64_t resend_run_timer(struct route *route, uint64_t now_ns, uint64_t deadline_ns)
{
    struct resend *resend = &route->resend;

    if (now_ns >= deadline_ns && resend->tries > TRIES_BEFORE_TIMEOUT)
        return now_ns;
    if (resend->waiting_ns == 0)
        resend->waiting_ns = now_ns;
    if (now_ns >= resend->waiting_ns + wait_ns(route)) {
        send_again(route);
        resend->backoff = MIN(resend->backoff + 1, (uint32_t)MOST_BACKOFF);
        resend->sent_ns = resend->waiting_ns = now_ns;
    }
    uint64_t again_ns = resend->waiting_ns + wait_ns(route);
    return now_ns < deadline_ns ? MIN(again_ns, deadline_ns) : again_ns;
}
