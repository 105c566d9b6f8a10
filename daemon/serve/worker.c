#include "daemon/serve/worker.h"

#include <stdio.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/serve/lane_private.h"
#include "daemon/serve/pipeline.h"
#include "daemon/serve/server_private.h"
#include "daemon/serve/topology.h"
#include "proto/base/clock.h"

#define TICK_NS NS_PER_MS
#define QUIET_SOCKETS_NS (20 * NS_PER_US) /* how often a busy worker asks after quiet sockets */

static enum status open_partition(struct worker *worker, struct error *err)
{
    const struct server_config *config = &worker->server->config;
    /* No worker writes once a nanosecond, so versions never catch up with a later start's. */
    struct partition_config partition = {.pool = worker->server->pool,
                                         .counters = &worker->counters,
                                         .map = server_private(worker->server)->map,
                                         .node = config->node,
                                         .worker = worker->index,
                                         .workers = config->workers,
                                         .evict = config->evict,
                                         .managed = config->managed,
                                         .first_version = worker->unix_ms * NS_PER_MS,
                                         .unix_ms = worker->unix_ms};

    if (!config->random(&partition.hash_seed, sizeof partition.hash_seed))
        return FAIL(err, STATUS_SYSTEM, "cannot get random bytes: %m");
    return partition_open(&partition, &worker->partition, err);
}

static struct bulk *open_bulk(struct worker *worker)
{
    struct server_private *server = server_private(worker->server);

    return bulk_open(&(struct bulk_config){.loop = &worker->loop,
                                           .now_ns = &worker->now_ns,
                                           .counters = &worker->counters,
                                           .partition = worker->partition,
                                           .line = &server->line,
                                           .memory = &server->session_memory,
                                           .store_pinning = server->pinning,
                                           .store_gpu = server->base.device_memory.gpu});
}

enum status worker_open(struct server *server, uint32_t index, int cpu, uint32_t numa_node,
                        struct worker **result, struct error *err)
{
    struct worker_private *own = aligned_alloc(CACHE_LINE, sizeof *own);

    if (!own)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a worker");
    memset(own, 0, sizeof *own);
    list_init(&own->polled);
    list_init(&own->pollers);
    list_init(&own->samplers);

    struct worker *worker = *result = &own->base;
    worker->server = server;
    worker->index = index;
    worker->cpu = cpu;
    worker->numa_node = numa_node;
    worker->now_ns = server->config.now_ns();
    worker->unix_ms = server->config.unix_ms();
    if (loop_open(&worker->loop, err) != STATUS_OK || open_partition(worker, err) != STATUS_OK)
        return err->status;
    own->pipeline = pipeline_open();
    own->bulk = open_bulk(worker);
    if (!own->pipeline || !own->bulk)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a worker");
    return STATUS_OK;
}

void worker_close(struct worker *worker)
{
    struct worker_private *own = worker_private(worker);

    bulk_close(own->bulk);
    loop_close(&worker->loop);
    free(own->pipeline);
    free(own);
}

void worker_add_poller(struct worker *worker, struct poller *poller)
{
    list_append(&worker_private(worker)->pollers, &poller->listed);
}

void worker_abandon_replies(struct worker *worker, uint64_t first_mark)
{
    LIST_EACH (node, &worker_private(worker)->polled) {
        struct lane_private *lane = CONTAINER_OF(node, struct lane_private, polled);

        ASSERT(!lane_never_waits(lane)); /* a member's front is a client like any other */
        if (lane->mark >= first_mark && !lane->from_member)
            lane_end_session(lane);
    }
}

bool worker_is_polling(const struct worker *worker)
{
    return worker_private(worker)->polling;
}

static void keep_time(struct worker *worker, uint64_t now_ns, uint64_t unix_ms)
{
    struct worker_private *own = worker_private(worker);

    worker->now_ns = now_ns;
    worker_set_unix_ms(worker, unix_ms);
    if (UNLIKELY(now_ns >= own->next_tick_ns)) {
        own->next_tick_ns = now_ns + TICK_NS;
        bulk_expire_holds(own->bulk);
    }
}

static bool keep_up(struct worker *worker)
{
    struct worker_private *own = worker_private(worker);
    bool timed = own->upkeep_left;
    uint64_t start_ns = timed ? worker->server->config.now_ns() : 0;

    own->upkeep_left = partition_step(worker->partition, worker->now_ns);
    if (timed)
        histogram_add(&worker->counters.upkeep_time, worker->server->config.now_ns() - start_ns);
    return timed || own->upkeep_left;
}

bool worker_turn(struct worker *worker, uint64_t now_ns, uint64_t unix_ms)
{
    struct worker_private *own = worker_private(worker);

    keep_time(worker, now_ns, unix_ms);
    bool worked = loop_run_jobs(&worker->loop);
    worked |= pipeline_run(own);
    if (bulk_step(own->bulk)) {
        loop_run_jobs(&worker->loop);
        worked = true;
    }

    own->polling = false;
    LIST_EACH (node, &own->polled)
        own->polling |= lane_end_turn(CONTAINER_OF(node, struct lane_private, polled));
    LIST_EACH (node, &own->pollers) {
        struct poller *poller = CONTAINER_OF(node, struct poller, listed);
        worked |= poller->poll(poller);
    }
    worked |= loop_run_jobs(&worker->loop);
    worked |= loop_run_timers(&worker->loop, now_ns);
    worked |= keep_up(worker);
    if (worked)
        partition_publish_stats(worker->partition);
    counter_add(&own->turns, 1);
    return worked;
}

uint64_t worker_next_duty_ns(const struct worker *worker)
{
    const struct worker_private *own = worker_private(worker);
    uint64_t due_ns = partition_next_step_ns(worker->partition, worker->now_ns, worker->unix_ms);
    uint64_t bulk_ns = bulk_next_duty_ns(own->bulk);

    due_ns = MIN(due_ns, bulk_ns);
    /* These lanes wait for the store or the disk. Their clients do not know to wake us. */
    if (!list_is_empty(&own->polled))
        due_ns = MIN(due_ns, worker->now_ns + TICK_NS);
    return MAX(due_ns, 1);
}

static bool sleep_until_woken(struct worker *worker)
{
    struct worker_private *own = worker_private(worker);

    LIST_EACH (node, &own->pollers) {
        struct poller *poller = CONTAINER_OF(node, struct poller, listed);
        if (poller->arm && !poller->arm(poller))
            return false;
    }
    partition_publish_stats(worker->partition);
    counter_add(&worker->counters.sleeps, 1);
    return loop_run_watches(&worker->loop, worker_next_duty_ns(worker));
}

static void *run(void *argument)
{
    struct worker *worker = CONTAINER_OF(argument, struct worker, loop);
    struct worker_private *own = worker_private(worker);
    uint64_t unix_ms = 0;
    uint64_t read_unix_ns = 0;
    bool worked = false;
    uint64_t worked_ns = 0;
    uint64_t asked_ns = 0; /* when sockets were last asked after, */
    uint64_t heard_ns = 0; /* and when one last had news */

    if (!topology_enter(worker->cpu, worker->numa_node))
        log_warning("cannot bind worker %u to its CPU: %m; check the cpus setting", worker->index);
    while (!atomic_load_explicit(&worker->loop.stopping, memory_order_relaxed)) {
        uint64_t now_ns = clock_now_ns();
        if (worked) /* a batch can take longer than SPIN_ALONE_NS, so count from its end */
            worked_ns = now_ns;
        if (UNLIKELY(now_ns - read_unix_ns >= TICK_NS / 4)) {
            read_unix_ns = now_ns;
            unix_ms = clock_unix_ms();
        }
        if (worker->sockets > 0 &&
            (now_ns - heard_ns < TICK_NS || now_ns - asked_ns >= QUIET_SOCKETS_NS)) {
            asked_ns = now_ns;
            if (loop_run_watches(&worker->loop, 0))
                worked_ns = heard_ns = now_ns;
        }

        worked = worker_turn(worker, now_ns, unix_ms);
        if (worked)
            continue;
        if (!own->polling && sleep_until_woken(worker))
            worked_ns = heard_ns = clock_now_ns();
        else if (own->polling && now_ns - worked_ns >= spin_patience_ns(&own->spin))
            spin_yield(&own->spin, now_ns);
    }
    return NULL;
}

enum status worker_start(struct worker *worker, struct error *err)
{
    char name[16];

    snprintf(name, sizeof name, "kvd-worker-%u", worker->index);
    return loop_start_with(&worker->loop, name, run, err);
}
