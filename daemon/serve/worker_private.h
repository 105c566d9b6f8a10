/* A worker's state, and its life as the server drives it. */
#pragma once

#include "daemon/bulk/bulk.h"
#include "daemon/serve/worker.h"
#include "proto/base/spin.h"

enum { WORKER_LANE_BUCKETS = 1024 };

struct worker_private {
    struct worker base;

    struct bulk *bulk;
    struct pipeline *pipeline;
    struct list polled;
    struct list pollers;
    struct list samplers;
    bool polling;     /* some lane is within its park time */
    bool upkeep_left; /* the last step said that more is waiting */
    bool halted;      /* the server is stopping, and no lane runs anything more */
    struct spin spin;
    uint64_t active_ns;    /* the latest of its lanes' */
    uint32_t lanes_polled; /* in this turn */
    uint64_t next_tick_ns;
    _Atomic uint64_t turns;
    struct lane_private *lanes[WORKER_LANE_BUCKETS]; /* by the session's id */
};

static inline struct worker_private *worker_private(const struct worker *worker)
{
    return CONTAINER_OF(worker, struct worker_private, base);
}

/* Sets *result even if it fails, and the caller then closes it, its partition first. */
enum status worker_open(struct server *server, uint32_t index, int cpu, uint32_t numa_node,
                        struct worker **result, struct error *err);
void worker_close(struct worker *worker);
enum status worker_start(struct worker *worker, struct error *err);

static inline void worker_set_unix_ms(struct worker *worker, uint64_t unix_ms)
{
    if (unix_ms != worker->unix_ms) {
        worker->unix_ms = unix_ms;
        partition_set_time(worker->partition, unix_ms);
    }
}
