/*
 * How a polling thread treats a CPU that it may be sharing. Yielding lets a peer on the same CPU
 * answer at once, but beside a thread that only computes, each yield loses a whole time slice.
 * So a thread that has seen that twice running sleeps instead, for a while: waking from sleep
 * preempts. Once is only a passing job, which every machine has.
 */
#pragma once

#include <sched.h>
#include <sys/resource.h>

#include "proto/base/bytes.h"
#include "proto/base/clock.h"

#define SPIN_ALONE_NS (20 * NS_PER_US) /* how long to poll in vain before giving way */
#define SPIN_SHARED_NS (3 * NS_PER_US) /* a yield that finds nobody is quicker */
#define SPIN_LOST_SLICE_NS (500 * NS_PER_US)
#define SPIN_AGAIN_NS (20 * NS_PER_MS)
#define SPIN_LEAST_CROWDED_NS (50 * NS_PER_MS)
#define SPIN_MOST_CROWDED_NS (2 * NS_PER_S)

struct spin {
    uint64_t crowded_until_ns;
    uint64_t crowded_for_ns;
    bool shared; /* another thread ran during the last yield */
};

/* How long to poll in vain before the next yield. */
static inline uint64_t spin_patience_ns(const struct spin *spin)
{
    return spin->shared ? 0 : SPIN_ALONE_NS;
}

static inline bool spin_is_crowded(const struct spin *spin, uint64_t now_ns)
{
    return now_ns < spin->crowded_until_ns;
}

/* How often this thread has given its CPU to another. */
static inline long spin_switches(void)
{
    struct rusage usage;

    return getrusage(RUSAGE_THREAD, &usage) == 0 ? usage.ru_nivcsw : 0;
}

static inline void spin_yield(struct spin *spin, uint64_t now_ns)
{
    bool again = now_ns < spin->crowded_until_ns + SPIN_AGAIN_NS;
    long switches = again ? spin_switches() : -1;

    sched_yield();
    uint64_t after_ns = clock_now_ns();
    spin->shared = after_ns - now_ns >= SPIN_SHARED_NS && after_ns - now_ns < SPIN_LOST_SLICE_NS;
    /* Time that a hypervisor took is lost whatever we do, and sleeping would only lose more. */
    if (after_ns - now_ns < SPIN_LOST_SLICE_NS || spin_switches() == switches)
        return;
    uint64_t longer_ns = MAX(2 * spin->crowded_for_ns, SPIN_LEAST_CROWDED_NS);
    spin->crowded_for_ns = again ? MIN(longer_ns, SPIN_MOST_CROWDED_NS) : 0;
    spin->crowded_until_ns = after_ns + spin->crowded_for_ns;
}
