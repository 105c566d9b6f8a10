/* A node's disk tier: its own virtual disk, its I/O threads, and what befalls it. */
#include "daemon/store/private.h"
#include "tests/sim/sim.h"

static _Alignas(DISK_ALIGNMENT) uint8_t buffer[TIER_BUFFER_SIZE];

/* When each key last lost a value on its way from the disk, as the id of an event. */
static uint32_t lost_after[SIM_KEYS];

void sim_tier_begin(struct sim_node *node)
{
    node->tier.disk = virtual_disk_create(sim_below(UINT64_MAX));
    node->tier.size = (1 << 20) << sim_below(3);
    node->tier.slowness_ns = NS_PER_US << sim_below(14);
    memset(lost_after, 0, sizeof lost_after);
}

static void wake_worker(void *context, uint32_t worker)
{
    loop_wake(&((struct sim_node *)context)->server->workers[worker]->loop);
}

static void wake_io(void *context, enum disk_direction direction)
{
    struct sim_tier *own = &((struct sim_node *)context)->tier;
    uint64_t due_ns = sim.now_ns + sim_below(own->slowness_ns);

    own->io_ns[direction] = MIN(own->io_ns[direction], due_ns);
}

void sim_tier_run_io(struct sim_node *node, uint32_t direction)
{
    sim.running = node;
    node->tier.io_ns[direction] = NEVER;
    if (tier_io_step(node->tier.running, direction, buffer))
        wake_io(node, direction);
}

void sim_tier_mend(struct sim_node *node)
{
    node->tier.disk->capacity = UINT64_MAX;
    node->tier.disk->fail_after = 0;
    node->tier.disk->failing = false;
    node->tier.hung_until_ns = 0;
}

/* In a start or a stop, a disk that fails for good is a process that is killed at that call. */
static void fail_soon(struct virtual_disk *disk, uint64_t within, bool for_good)
{
    disk->fail_after = 1 + sim_below(within);
    disk->keeps_failing = for_good;
}

static enum status try_to_open(struct sim_node *node, struct error *err)
{
    struct server *server = node->server;
    struct tier_partition partitions[SIM_WORKERS];
    struct tier_config config = {.disk = &node->tier.disk->disk,
                                 .size = node->tier.size,
                                 .min_value = server->config.disk_min_value,
                                 .memory = sim.memory,
                                 .partitions = partitions,
                                 .partition_count = server->config.workers,
                                 .counters = &server->counters,
                                 .storage = node->disk ? &node->disk->disk : NULL,
                                 .starts_empty = sim.managed && !node->disk,
                                 .now_ns = server->config.now_ns,
                                 .wake_worker = wake_worker,
                                 .wake_io = wake_io,
                                 .context = node};

    for (uint32_t i = 0; i < config.partition_count; i++)
        partitions[i] =
            (struct tier_partition){server->workers[i]->partition, &server->workers[i]->counters};
    if (tier_open(&config, &node->tier.running, err) != STATUS_OK)
        return err->status;
    if (tier_commit(node->tier.running, err) == STATUS_OK)
        return STATUS_OK;
    tier_close(node->tier.running);
    node->tier.running = NULL;
    return err->status;
}

enum status sim_tier_start(struct sim_node *node, struct error *err)
{
    struct sim_tier *own = &node->tier;

    sim_tier_mend(node);
    own->io_ns[FROM_DISK] = own->io_ns[TO_DISK] = NEVER;
    if (sim.faults.allocation > 0 && sim_below(4) == 0)
        fail_soon(own->disk, 12, true);
    if (!sim.managed)
        events_befall_keys(node, ACT_EVICT);

    enum status status = try_to_open(node, err);
    own->was_killed = status != STATUS_OK && own->disk->failing;
    sim_tier_mend(node);
    if (status != STATUS_OK) {
        virtual_disk_lose_power(own->disk);
        return status;
    }
    for (uint32_t i = 0; i < node->server->config.workers; i++)
        sim.tallies.tier_restored +=
            partition_store(node->server->workers[i]->partition)->stats.disk_keys;
    return STATUS_OK;
}

void sim_tier_stop(struct sim_node *node, bool cleanly)
{
    struct sim_tier *own = &node->tier;
    struct counters sum;
    struct error err;

    if (!own->running)
        return;
    if (cleanly && sim_below(4) == 0)
        fail_soon(own->disk, 40, true);
    bool is_sound =
        !own->disk->failing && own->disk->fail_after == 0 && own->disk->capacity == UINT64_MAX;
    if (cleanly && tier_save(own->running, &err) != STATUS_OK && is_sound)
        sim_fail("a disk tier is not saved: %s", err.text);
    tier_close(own->running);
    own->running = NULL;
    if (own->disk->peak_bytes > own->size)
        sim_fail("disk.dir has grown to %lu bytes", own->disk->peak_bytes);

    server_read_counters(node->server, &sum);
    sim.tallies.tier_hits += sum.disk_hits;
    sim.tallies.tier_loads += sum.disk_loads;
    sim.tallies.tier_drops += sum.disk_drops;
    sim.tallies.tier_wraps += sum.disk_bytes_written > own->size;
    if (sim_below(2))
        virtual_disk_lose_power(own->disk);
}

static void flip_bytes(struct virtual_disk *disk)
{
    for (size_t i = 0; i < disk->names.count; i++) {
        size_t size;
        uint8_t *bytes = virtual_disk_bytes(disk, disk->names.items[i].text, &size);

        if (size > 0 && sim_below(2))
            bytes[sim_below(size)] ^= 1 << sim_below(8);
    }
}

static void cause_trouble(struct sim_node *node)
{
    struct virtual_disk *disk = node->tier.disk;
    uint64_t kind = sim_below(7);

    sim_trace("node %u's disk tier has trouble %lu", node_index(node), kind);
    if (kind == 0)
        flip_bytes(disk);
    else if (kind == 1)
        fail_soon(disk, 10, sim_below(2));
    else if (kind == 2)
        disk->capacity = virtual_disk_used(disk) + sim_below(64 << 10);
    else if (kind == 3)
        node->tier.hung_until_ns = sim.now_ns + (NS_PER_MS << sim_below(13));
    else
        sim_tier_mend(node);
}

/* As if another worker had asked for room. Real pressure would take megabytes of puts each time. */
static void squeeze(struct sim_node *node, uint32_t worker)
{
    struct store *store = (struct store *)partition_store(node->server->workers[worker]->partition);

    sim.running = node;
    for (uint64_t steps = sim_below(6); steps > 0 && total_weight(store) > 0 && !store->victim;
         steps--)
        evict_step(store, TIER_HOST, (struct turn){0});
    upkeep_note_change(store);
    threads_poke_worker(node, worker, true);
}

void sim_tier_act(void)
{
    struct sim_node *node = sim.tier ? sim_any_node() : NULL;

    if (!node)
        return;
    if (sim_below(24) == 0)
        cause_trouble(node);
    if (node->server && sim_below(48) == 0)
        node_stop(node, true);
    if (node->server)
        squeeze(node, (uint32_t)sim_below(node->server->config.workers));
}

bool sim_tier_lost_during(const struct event *event)
{
    return sim.tier && lost_after[event->key] >= event->id;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
enum status __real_partition_lose_value(struct partition *partition, const struct lookup *lookup,
                                        uint64_t at);

enum status __wrap_partition_lose_value(struct partition *partition, const struct lookup *lookup,
                                        uint64_t at)
{
    int key = key_find(lookup->key);

    sim.tallies.tier_losses++;
    if (key >= 0)
        lost_after[key] = events_count();
    return __real_partition_lose_value(partition, lookup, at);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
