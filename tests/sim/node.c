/* A simulated daemon's life: its starts, stops and crashes, and the troubles of its disk. */
#include <errno.h>
#include <stdlib.h>

#include "daemon/cluster/note.h"
#include "daemon/persist/private.h"
#include "tests/sim/sim.h"

/* What "second" may lose, with room for the drift of a node's clock. */
#define UNSYNCED_NS (NS_PER_S + 10 * NS_PER_MS)

static uint64_t read_clock(void)
{
    return clock_local_ns(&sim.running->clock);
}

static uint64_t read_lease_clock(void)
{
    return clock_lease_ns(&sim.running->clock);
}

static uint64_t read_unix_ms(void)
{
    return clock_wall_ms(&sim.running->clock);
}

static void wake_worker(void *context, uint32_t worker)
{
    loop_wake(&((struct sim_node *)context)->server->workers[worker]->loop);
}

static void wake_writer(void *context, uint32_t worker)
{
    threads_wake_writer(context, worker);
}

void node_begin(struct sim_node *node)
{
    *node = (struct sim_node){.disk_slowness_ns = NS_PER_US << sim_below(12)};
    node->disk = sim.persistent ? virtual_disk_create(sim_below(UINT64_MAX)) : NULL;
    clock_begin(&node->clock);
    if (sim.managed)
        host_begin(node);
    if (sim.tier)
        sim_tier_begin(node);
}

void node_end(struct sim_node *node)
{
    if (sim.tier)
        virtual_disk_destroy(node->tier.disk);
    if (node->disk)
        virtual_disk_destroy(node->disk);
}

static enum status open_storage(struct sim_node *node, struct error *err)
{
    struct server *server = node->server;

    for (uint32_t i = 0; i < server->config.workers; i++)
        node->parts[i] =
            (struct storage_worker){server->workers[i]->partition, &server->workers[i]->counters};
    struct storage_config config = {.disk = &node->disk->disk,
                                    .mode = sim.mode,
                                    .pool = server->pool,
                                    .workers = node->parts,
                                    .worker_count = server->config.workers,
                                    .memory = sim.memory,
                                    .evict = sim.evict,
                                    .keeps_expired = sim.managed,
                                    .watches_room = sim.managed,
                                    .members = &server->config.members,
                                    .node = server->config.node,
                                    .random = sim_below(UINT64_MAX),
                                    .unix_ms = read_unix_ms(),
                                    .now_ns = read_clock,
                                    .buffer_size = 32 << 10,
                                    .slack = (64 << 10) << sim_below(4),
                                    .wake_worker = wake_worker,
                                    .wake_writer = wake_writer,
                                    .context = node};
    enum status status = storage_open(&config, &node->storage, err);

    /* A cache leaves out what no longer fits, and may have done so even if it then failed. */
    if (!sim.managed && (status == STATUS_OK ? node->storage->dropped_keys > 0 : sim.evict))
        events_befall_keys(node, ACT_EVICT);
    return status;
}

bool node_disk_is_troubled(const struct sim_node *node)
{
    return node->disk && (node->disk->failing || node->disk->capacity != UINT64_MAX ||
                          node->disk->fail_after > 0);
}

static void configure_managed(const struct sim_node *node, struct server_config *config)
{
    struct error err;

    config->managed = true;
    config->secrets.first = sim.secret;
    config->allow_anonymous = true;
    config->max_sessions = 1024;
    config->sessions_memory = 64 << 20;
    config->node = 0;
    config->members.count = 0;
    members_add(&config->members, sim.members.names[node_index(node)], &err);
}

static enum status open_all(struct sim_node *node, const struct server_config *config,
                            struct error *err)
{
    struct bytes note = bytes_of(NULL, 0);
    enum status status = sim.managed ? host_load_note(node, &note, err) : STATUS_OK;

    if (status == STATUS_OK)
        status = server_open(config, &node->server, err);
    if (status == STATUS_OK && sim.tier)
        status = sim_tier_start(node, err);
    if (status == STATUS_OK && node->disk)
        status = open_storage(node, err);
    if (status == STATUS_OK && sim.managed && (status = host_start(node, note, err)) != STATUS_OK &&
        node->storage)
        storage_close(node->storage);
    free((void *)note.data);
    if (status != STATUS_OK && node->server) {
        sim_tier_stop(node, false);
        server_close(node->server);
        node->server = NULL;
        node->storage = NULL;
    }
    return status;
}

static void start_with(struct sim_node *node, uint32_t workers)
{
    struct server_config config = {.memory = sim.memory,
                                   .evict = sim.evict,
                                   .workers = workers,
                                   .max_sessions = 64,
                                   .sessions_memory = 16 << 20,
                                   .cluster = "simulated",
                                   .members = sim.members,
                                   .node = node_index(node),
                                   .disk_min_value = sim.tier ? 5000 : 0,
                                   .random = sim_fill,
                                   .now_ns = read_clock,
                                   .unix_ms = read_unix_ms,
                                   .lease_ns = read_lease_clock};
    uint64_t failed_before = sim.tallies.failed_allocations;
    struct error err;

    sim.running = node;
    sim.now_ns += 2 * NS_PER_MS;
    sim_trace("node %u starts with %u workers", node_index(node), workers);
    if (sim.managed)
        configure_managed(node, &config);
    enum status status = open_all(node, &config, &err);
    /* Each worker has a fixed cost, so a full store may need its old number of them. */
    if (status == STATUS_FULL && workers != node->last_workers) {
        start_with(node, node->last_workers);
        return;
    }
    if (status != STATUS_OK && sim.tallies.failed_allocations == failed_before &&
        !node_disk_is_troubled(node) && !node->tier.was_killed)
        sim_fail("a node does not start: %s", err.text);
    if (status != STATUS_OK) {
        node_mend_disk(node);
        return;
    }
    node->last_workers = workers;
    node->started_ns = node->calm_since_ns = node->safe_until_ns = sim.now_ns;
    threads_start(node);
}

void node_start(struct sim_node *node)
{
    uint64_t behind_ms =
        clock_wall_range(&node->clock, 0, sim.now_ns).most_ms - clock_wall_ms(&node->clock);

    if (changes_keep_down(node))
        return;
    /* With no disk, only the wall clock keeps a new start's versions above the old ones. */
    if (!sim.managed && !node->disk && behind_ms > 0)
        clock_step(&node->clock, (int64_t)behind_ms);
    start_with(node, 1 + (uint32_t)sim_below(SIM_WORKERS));
}

/* "second" keeps its promise only while the node runs and its disk works. */
static void end_calm(struct sim_node *node, uint64_t until_ns)
{
    if (!node_disk_is_troubled(node) && node->calm_since_ns + UNSYNCED_NS <= sim.now_ns)
        node->safe_until_ns = sim.now_ns - UNSYNCED_NS;
    node->calm_since_ns = MAX(node->calm_since_ns, until_ns);
}

/* Some workers have just read their clocks, and look for requests first when they run again. */
static void catch_workers_midway(struct sim_node *node)
{
    for (int i = 0; i < SIM_WORKERS && sim.managed; i++) {
        if (sim_below(2)) {
            node->stale_ns[i] = clock_local_ns(&node->clock);
            node->turn_ns[i] = 0;
        }
    }
    node->stale_unix_ms = clock_wall_ms(&node->clock);
}

void node_pause(struct sim_node *node, uint64_t until_ns)
{
    sim_trace("node %u pauses for %lu ms", node_index(node), (until_ns - sim.now_ns) / NS_PER_MS);
    sim.tallies.stalls++;
    node->paused_until_ns = MAX(until_ns, node->clock.wakes_ns);
    end_calm(node, until_ns);
    catch_workers_midway(node);
}

void node_pause_workers(struct sim_node *node, uint64_t until_ns)
{
    sim_trace("node %u's workers pause for %lu ms", node_index(node),
              (until_ns - sim.now_ns) / NS_PER_MS);
    sim.tallies.paused_workers++;
    node->workers_paused_until_ns = until_ns;
    catch_workers_midway(node);
}

void node_hang_disk(struct sim_node *node, uint64_t until_ns)
{
    if (!node->disk || node->disk_hung_until_ns > sim.now_ns)
        return;
    sim_trace("node %u's disk hangs for %lu ms", node_index(node),
              (until_ns - sim.now_ns) / NS_PER_MS);
    sim.tallies.hung_disks++;
    node->disk_hung_since_ns = sim.now_ns;
    node->disk_hung_until_ns = until_ns;
}

void node_wipe_disk(struct sim_node *node)
{
    if (!node->disk)
        return;
    sim_trace("node %u's disk is wiped", node_index(node));
    sim.tallies.wiped_disks++;
    virtual_disk_destroy(node->disk);
    node->disk = virtual_disk_create(sim_below(UINT64_MAX));
    node->disk->capacity = UINT64_MAX;
    node->worst_standing = COPY_LOST;
}

void node_trouble_disk(struct sim_node *node)
{
    struct virtual_disk *disk = node->disk;

    if (!disk)
        return;
    sim_trace("node %u's disk has trouble", node_index(node));
    end_calm(node, sim.now_ns);
    if (sim_below(2)) {
        sim.tallies.failed_calls++;
        disk->fail_after = 1 + sim_below(30);
        disk->fail_errno = EIO;
        disk->keeps_failing = true;
    } else {
        disk->capacity = virtual_disk_used(disk) + sim_below(64 << 10);
    }
}

void node_mend_disk(struct sim_node *node)
{
    if (!node_disk_is_troubled(node))
        return;
    end_calm(node, sim.now_ns);
    sim.troubled_until_ns = MAX(sim.troubled_until_ns, sim.now_ns + NOTICE_ROOM_NS);
    node->disk->capacity = UINT64_MAX;
    node->disk->fail_after = 0;
    /* One that has failed stays so until the daemon has died of it. */
    node->disk->failing &= node->server != NULL;
}

void node_settle(struct sim_node *node)
{
    node->paused_until_ns = node->clock.wakes_ns;
    node->workers_paused_until_ns = node->disk_hung_until_ns = 0;
    if (node->server && node->disk && node->disk->failing)
        node_stop(node, false);
    node_mend_disk(node);
    if (sim.tier)
        sim_tier_mend(node);
    if (!node->server)
        node_start(node);
}

static void check_nothing_is_held(struct server *server)
{
    struct counters sum;

    for (uint32_t i = 0; i < server->config.workers; i++)
        partition_publish_stats(server->workers[i]->partition);
    server_read_counters(server, &sum);
    SIM_CHECK(sum.sessions == 0 && sum.lanes == 0 && sum.sessions_memory == 0);
    SIM_CHECK(sum.pins == 0);
    SIM_CHECK(sum.bad_frames == 0);
    SIM_CHECK(sum.memory_used <= sim.memory);
    sim.tallies.waits_in_line += sum.waits_in_line;
    sim.tallies.evictions += sum.evictions;
    sim.tallies.cleaned_bytes += sum.cleaned_bytes;
    sim.tallies.compactions += sum.compactions;
}

void node_check_idle(struct sim_node *node)
{
    struct counters sum;

    sim.running = node;
    server_read_counters(node->server, &sum);
    /* The other members of a managed cluster keep theirs. */
    if (sim.managed)
        return;
    SIM_CHECK(sum.sessions == 0 && sum.sessions_memory == 0);
    for (uint32_t i = 0; i < node->server->config.workers; i++)
        SIM_CHECK(!worker_is_polling(node->server->workers[i]));
}

/* Tells the history what this stop is allowed to lose. */
static void record_losses(struct sim_node *node, bool cleanly)
{
    if (sim.managed) {
        enum copy_state standing = !node->disk                             ? COPY_NO_DISK
                                   : cleanly || sim.mode == STORAGE_ALWAYS ? COPY_RESTARTED
                                                                           : COPY_PARTIAL;

        node->worst_standing = MAX(node->worst_standing, standing);
        sim.tallies.lossy_crashes += standing == COPY_PARTIAL;
    } else if (!node->disk) {
        events_befall_keys(node, sim.tier && cleanly ? ACT_EVICT : ACT_WIPE);
    } else if (cleanly) {
        events_are_safe(node, node->started_ns, sim.now_ns);
    } else if (sim.mode != STORAGE_ALWAYS) {
        end_calm(node, sim.now_ns);
        if (sim.mode == STORAGE_SECOND)
            events_are_safe(node, node->started_ns, node->safe_until_ns);
        events_befall_keys(node, ACT_ROLLBACK);
        sim.tallies.lossy_crashes++;
    }
}

void node_stop(struct sim_node *node, bool cleanly)
{
    uint32_t failing_allocations = sim.faults.allocation;
    struct virtual_disk *disk = node->disk;
    struct error err;

    /* A stop that finds no memory says so, and is then a crash. */
    sim.faults.allocation = 0;
    sim.running = node;
    /* Only a clean stop's farewells get out. */
    if (!cleanly)
        wires_cut(node);
    server_end_sessions(node->server);
    if (cleanly)
        wires_cut(node);
    struct bytes note = sim.managed ? host_stop(node) : bytes_of(NULL, 0);
    cleanly &= !disk || (!disk->failing && node->disk_hung_until_ns <= sim.now_ns);
    sim_trace("node %u %s", node_index(node), cleanly ? "stops" : "crashes");
    /* A disk that is full stays so: what was accepted must fit all the same. */
    if (cleanly && disk)
        disk->fail_after = 0;
    if (node->storage && cleanly && storage_stop(node->storage, &err) != STATUS_OK)
        sim_fail("a node does not stop cleanly: %s", err.text);
    if (node->storage)
        storage_close(node->storage);
    node->storage = NULL;
    sim_tier_stop(node, cleanly);
    if (cleanly && disk && note.size > 0 && note_store(&disk->disk, note, &err) != STATUS_OK) {
        SIM_CHECK(node_disk_is_troubled(node));
        cleanly = false;
    }
    free((void *)note.data);
    record_losses(node, cleanly);
    check_nothing_is_held(node->server);
    server_close(node->server);
    node->server = NULL;

    *(cleanly ? &sim.tallies.clean_restarts : &sim.tallies.crashes) += 1;
    if (disk && disk->failing)
        node_mend_disk(node);
    if (disk && sim_below(2)) {
        sim.tallies.power_losses++;
        virtual_disk_lose_power(disk);
    }
    sim.faults.allocation = failing_allocations;
}
