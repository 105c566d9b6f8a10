/* The leases of one partition: keys that eviction passes over for a few seconds. */
#pragma once

#include "daemon/store/shared.h"

enum {
    LEASE_TICK_MS = 128, /* a lease is rounded up to whole ticks */
    LEASE_WHEEL_TICKS = 256
};

struct lease {
    uint64_t hash;
    uint32_t end_tick;
    uint32_t weight : 31; /* of the value that was leased; a heavier one is not covered */
    uint32_t tier : 1;
};

struct leases {
    struct lease *table;
    uint64_t sets;
    /* Ticks only go forward, and only while something is leased, whatever the clock does. */
    uint32_t tick;
    uint64_t next_tick_ms;
    uint64_t weight[TIERS];
    uint64_t ending[LEASE_WHEEL_TICKS][TIERS]; /* the part of `weight` that ends at each tick */
};

static inline bool leases_exist(const struct leases *leases)
{
    return (leases->weight[TIER_HOST] | leases->weight[TIER_DEVICE]) != 0;
}
