/* The clock, randomness, waiting and dialling, which a simulator replaces. */
#pragma once

#include "client/lib/dial/target.h"
#include "client/lib/link/link.h"
#include "proto/base/clock.h"

/*
 * With one of these the library starts no thread and uses no registry, and its links need no
 * descriptor. NULL stands for the real world.
 */
struct environment {
    uint64_t (*now_ns)(struct environment *environment);
    bool (*random)(struct environment *environment, void *out, size_t size);
    /* Lets the world move on, and may return before until_ns. Only blocking calls use it. */
    void (*wait)(struct environment *environment, uint64_t until_ns);
    /*
     * Returns at once a new link, whose start() does not wait either. It leads to the node
     * target->name, or if that is empty to the one at target->address.
     */
    enum status (*dial)(struct environment *environment, const struct target *target,
                        struct link **link, struct error *err);
};

static inline uint64_t environment_now_ns(struct environment *environment)
{
    return UNLIKELY(environment) ? environment->now_ns(environment) : clock_now_ns();
}

/* A number that changes every few milliseconds, at a fifth of the cost of the time. */
static inline uint64_t environment_tick(struct environment *environment)
{
    return UNLIKELY(environment) ? environment->now_ns(environment) / NS_PER_MS
                                 : clock_read_ns(CLOCK_MONOTONIC_COARSE);
}
