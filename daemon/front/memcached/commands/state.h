/* What the commands keep between requests. */
#pragma once

#include <stdatomic.h>

#include "daemon/front/memcached/commands/counts.h"

struct server;
struct settings;

struct mc_shared {
    struct server *server;
    const struct settings *settings; /* as at the start */
    _Atomic uint32_t max_connections;
    atomic_bool evicts;

    /* The server's totals at the last `stats reset`. Only the first worker uses them. */
    uint64_t refusals_at_reset;
    uint64_t puts_at_reset;
    uint64_t evictions_at_reset;
    uint64_t expirations_at_reset;
};

/* The state in a worker's context. */
struct mc_worker {
    _Alignas(CACHE_LINE) struct mc_counts counts;
    size_t max_value;
    struct mc_shared *shared;
};

static inline struct mc_worker *mc_worker_of(const struct front_context *context)
{
    return context->state;
}
