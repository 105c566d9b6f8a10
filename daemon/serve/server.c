#include "daemon/serve/server.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "daemon/bulk/pinning.h"
#include "daemon/serve/admission.h"
#include "daemon/serve/server_private.h"
#include "daemon/serve/topology.h"
#include "daemon/serve/users.h"
#include "daemon/serve/worker_private.h"
#include "proto/base/clock.h"

enum { HUGE_PAGE = 2 << 20 };

static void wake_partition(void *context, uint32_t partition)
{
    struct server *server = context;

    loop_wake(&server->workers[partition]->loop);
}

static void warm_memory(struct job *job)
{
    struct warmer *warmer = CONTAINER_OF(job, struct warmer, job);

    pool_warm(warmer->server->pool, warmer->numa_node);
}

static void ask_for_warm_memory(void *context, uint32_t numa_node)
{
    struct server *server = context;
    uint32_t i = 0;

    while (i + 1 < server->config.workers &&
           server_private(server)->warmers[i].numa_node != numa_node)
        i++;
    loop_post(&server->slow, &server_private(server)->warmers[i].job);
}

static enum status map_memory(struct server *server, struct error *err)
{
    size_t size = server->config.memory;
    struct region whole;

    if (region_create_private(&whole, ROUND_UP(size, HUGE_PAGE) + HUGE_PAGE, err) != STATUS_OK) {
        error_prefix(err, "memory");
        return err->status;
    }
    uint64_t start = ROUND_UP(whole.address, HUGE_PAGE);
    uint64_t end = start + ROUND_UP(size, HUGE_PAGE);
    if (start > whole.address)
        munmap(pointer_to(whole.address), start - whole.address);
    munmap(pointer_to(end), whole.address + whole.size - end);
    madvise(pointer_to(start), end - start, MADV_HUGEPAGE);
    server->memory = (struct region){.address = start, .size = end - start, .fd = -1};
    server_private(server)->pinning = pinning_open(&server->memory, &server->slow);
    return STATUS_OK;
}

static enum status map_device_memory(struct server *server, struct error *err)
{
    struct region *region = &server->device_memory;

    *region = (struct region){.size = server->config.gpu_memory, .fd = -1};
    if (region->size == 0)
        return STATUS_OK;
    enum status status = gpu_open(server->config.gpu_device, &region->gpu, err);
    if (status == STATUS_OK)
        status = gpu_alloc(region->gpu, region->size, &region->address, err);
    if (status != STATUS_OK)
        error_set(err, status, "gpu.memory is set, but %s; or set gpu.memory = 0", err->text);
    return status;
}

static enum status open_workers(struct server *server, struct error *err)
{
    struct topology topology;
    enum status status = topology_choose(&server->config, &topology, err);
    if (status != STATUS_OK)
        return status;

    server->config.workers = topology.workers;
    struct pool_config pool = {
        .memory = pointer_to(server->memory.address),
        .size = server->config.memory,
        .partitions = topology.workers,
        .numa_nodes = topology.several_nodes ? topology.numa_nodes : NULL,
        .device_address = server->device_memory.address,
        .device_size = server->device_memory.size,
        .device_min_value = server->config.gpu_min_value,
        .wake = wake_partition,
        .cold = ask_for_warm_memory,
        .context = server,
    };
    for (uint32_t i = 0; i < topology.workers; i++)
        server_private(server)->warmers[i] =
            (struct warmer){.job.run = warm_memory,
                            .server = server,
                            .numa_node = topology.several_nodes ? topology.numa_nodes[i] : 0};
    status = pool_open(&pool, &server->pool, err);
    for (uint32_t i = 0; i < topology.workers && status == STATUS_OK; i++) {
        struct pool_range range = pool_range_of(server->pool, i);
        topology_place(server->memory.address + range.offset, range.size, topology.numa_nodes[i]);
    }
    for (uint32_t i = 0; i < topology.workers && status == STATUS_OK; i++)
        status = worker_open(server, i, topology.cpus[i], topology.numa_nodes[i],
                             &server->workers[i], err);
    return status;
}

enum status server_open(const struct server_config *config, struct server **result,
                        struct error *err)
{
    struct server_private *own = aligned_alloc(CACHE_LINE, sizeof *own);

    if (!own)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for the server");
    memset(own, 0, sizeof *own);

    struct server *server = &own->base;
    server->config = *config;
    server->config.random = config->random ? config->random : secret_random;
    server->config.now_ns = config->now_ns ? config->now_ns : clock_now_ns;
    server->config.lease_ns = config->lease_ns ? config->lease_ns
                              : config->now_ns ? config->now_ns
                                               : clock_boot_ns;
    server->config.unix_ms = config->unix_ms ? config->unix_ms : clock_unix_ms;
    own->started_ns = server->config.now_ns();
    line_init(&own->line);
    own->session_places.used = &server->counters.sessions;
    own->session_memory.used = &server->counters.sessions_memory;
    own->socket_sessions.used = &own->socket_sessions_used;
    own->mappings.used = &own->mappings_used;
    own->member_places.used = &own->member_places_used;
    own->member_places.limit =
        config->managed || config->members.count > 1 ? ADMISSION_MAX_MEMBER_SESSIONS : 0;
    server_set_process_bounds(server, &(struct process_bounds){UINT64_MAX, UINT64_MAX, UINT64_MAX});
    server_set_session_limits(server, config->max_sessions, config->sessions_memory);
    pthread_mutex_init(&own->sessions_lock, NULL);
    list_init(&own->handshakes);
    list_init(&own->sessions);
    pthread_mutex_init(&own->users_lock, NULL);
    list_init(&own->users);
    server->keyring = keyring_of(config->secrets);

    enum status status = loop_open(&server->control, err);
    if (loop_open(&server->slow, err) != STATUS_OK)
        status = err->status;
    if (status == STATUS_OK)
        status = placement_map_of_members(&config->members, 0, &own->map, err);
    if (status == STATUS_OK)
        status = map_memory(server, err);
    if (status == STATUS_OK)
        status = map_device_memory(server, err);
    if (status == STATUS_OK)
        status = open_workers(server, err);
    if (status == STATUS_OK)
        status = users_open(server, err);
    if (status != STATUS_OK) {
        server_close(server);
        return status;
    }
    *result = server;
    return STATUS_OK;
}

size_t server_prefault(struct server *server)
{
    size_t touched = 0;

    for (uint32_t i = 0; i < server->config.workers; i++)
        touched += pool_prefault(server->pool, server_private(server)->warmers[i].numa_node);
    return touched;
}

enum status server_start(struct server *server, struct error *err)
{
    enum status status = loop_start(&server->slow, "kvd-slow", err);

    for (uint32_t i = 0; i < server->config.workers && status == STATUS_OK; i++)
        status = worker_start(server->workers[i], err);
    if (status == STATUS_OK)
        status = loop_start(&server->control, "kvd-control", err);
    if (status != STATUS_OK)
        server_stop(server);
    return status;
}

void server_stop(struct server *server)
{
    loop_stop(&server->control);
    for (uint32_t i = 0; i < server->config.workers && server->workers[i]; i++)
        loop_stop(&server->workers[i]->loop);
    loop_stop(&server->slow);
}

void server_close(struct server *server)
{
    server_stop(server);
    loop_close(&server->slow);
    loop_close(&server->control);
    /* Closing a store may wake the others, so every loop outlasts every store. */
    for (uint32_t i = 0; i < server->config.workers && server->workers[i]; i++)
        partition_close(server->workers[i]->partition);
    for (uint32_t i = 0; i < server->config.workers && server->workers[i]; i++)
        worker_close(server->workers[i]);
    if (server->pool)
        pool_close(server->pool);
    pinning_close(server_private(server)->pinning);
    if (server->device_memory.address)
        gpu_free(server->device_memory.gpu, server->device_memory.address);
    gpu_close(server->device_memory.gpu);
    region_unmap(&server->memory);
    placement_map_free(server_private(server)->map);
    users_close(server);
    pthread_mutex_destroy(&server_private(server)->sessions_lock);
    free(server_private(server));
}

void server_read_counters(struct server *server, struct counters *sum)
{
    memset(sum, 0, sizeof *sum);
    counters_accumulate(sum, &server->counters);
    for (uint32_t i = 0; i < server->config.workers; i++)
        counters_accumulate(sum, &server->workers[i]->counters);
    counter_set(&sum->memory_limit, server->config.memory);
    counter_set(&sum->memory_used, pool_used(server->pool));
    counter_set(&sum->memory_available, pool_available(server->pool));
    counter_set(&sum->gpu_limit, server->config.gpu_memory);
    counter_set(&sum->workers, server->config.workers);
    counter_set(&sum->uptime_seconds,
                (server->config.now_ns() - server_private(server)->started_ns) / NS_PER_S);
}

bool server_made_progress(struct server *server)
{
    bool all = true;

    for (uint32_t i = 0; i < server->config.workers; i++) {
        uint64_t turns = counter_read(&worker_private(server->workers[i])->turns);
        all &= turns != server_private(server)->seen_turns[i];
        server_private(server)->seen_turns[i] = turns;
        /* A worker that is merely asleep then makes a turn before the next call. */
        loop_wake(&server->workers[i]->loop);
    }
    return all;
}

struct evict_change {
    struct partition *partition;
    bool evict;
};

static void change_evict(void *context)
{
    const struct evict_change *change = context;

    partition_set_evict(change->partition, change->evict);
}

void server_set_evict(struct server *server, bool evict)
{
    for (uint32_t i = 0; i < server->config.workers; i++)
        loop_call(&server->workers[i]->loop, change_evict,
                  &(struct evict_change){server->workers[i]->partition, evict});
}
