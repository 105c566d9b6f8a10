/*
 * How many bytes a rail keeps in flight. A NIC says nothing until a whole work request is done, and
 * sends all that it is given. On a slow link, large requests would therefore hide their progress
 * for seconds, and queue up in front of other sessions' packets. So the window shrinks until
 * requests complete promptly, and on a fast link it reaches its full size within two round trips.
 */
#pragma once

#include "proto/base/bytes.h"
#include "proto/base/clock.h"

enum { PACE_LEAST_WINDOW = 32 << 10, PACE_FIRST_WINDOW = 128 << 10, PACE_MOST_WINDOW = 4 << 20 };

#define PACE_QUEUEING_NS (100 * NS_PER_MS) /* well below the time after which a NIC sends again */
#define PACE_FORGET_NS NS_PER_S

/* It starts zeroed. */
struct pace {
    uint32_t window;
    uint64_t quickest_ns; /* of all completions, which stands for the link's round trip */
    uint64_t last_ns;     /* when the last one came */
};

/* Comes before an idle rail posts again. After a pause, others may be using the link. */
static inline void pace_resume(struct pace *pace, uint64_t now_ns)
{
    if (pace->window == 0 || now_ns - pace->last_ns > PACE_FORGET_NS)
        *pace = (struct pace){.window = PACE_FIRST_WINDOW, .quickest_ns = NEVER, .last_ns = now_ns};
}

/* The bytes after which to ask for a completion. */
static inline uint32_t pace_batch(const struct pace *pace)
{
    return pace->window / 4;
}

/* A request has completed. When it was posted, in_flight bytes were under way, its own included. */
static inline void pace_complete(struct pace *pace, uint32_t in_flight, uint64_t posted_ns,
                                 uint64_t now_ns)
{
    uint64_t took_ns = MAX(now_ns - posted_ns, 1);

    pace->last_ns = now_ns;
    pace->quickest_ns = MIN(pace->quickest_ns, took_ns);
    uint64_t allowed_ns = MIN(pace->quickest_ns, PACE_QUEUEING_NS) + PACE_QUEUEING_NS;
    uint64_t window = pace->window;
    uint64_t fitting = in_flight * allowed_ns / took_ns;
    window = took_ns > allowed_ns ? MIN(window, fitting) : MAX(window, MIN(fitting, 2 * window));
    pace->window =
        (uint32_t)MAX(MIN(window, (uint64_t)PACE_MOST_WINDOW), (uint64_t)PACE_LEAST_WINDOW);
}
