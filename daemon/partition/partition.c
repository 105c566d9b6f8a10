/* A partition's life, its upkeep and its figures. */
#include <stdlib.h>

#include "daemon/partition/private.h"
#include "proto/base/clock.h"

/* The wall clock may be stepped, so a wait that is measured on it is never longer than this. */
enum { LONGEST_WAIT_MS = 60000 };

static bool may_evict(void *context, struct bytes key)
{
    struct partition *partition = context;

    return partition->hot.lead ? lead_lets_go(partition, key, true)
                               : readers_add_eviction(partition, key);
}

static bool may_expire(void *context, struct bytes key)
{
    struct partition *partition = context;

    return partition->hot.lead && lead_lets_go(partition, key, false);
}

enum status partition_open(const struct partition_config *config, struct partition **opened,
                           struct error *err)
{
    struct partition *partition = aligned_alloc(CACHE_LINE, sizeof *partition);

    if (!partition)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a worker");
    *partition =
        (struct partition){.hot = {.counters = config->counters,
                                   .owns_every_key = config->workers == 1 &&
                                                     placement_map_node_count(config->map) == 1},
                           .config = *config};

    struct store_config store = {.partition = config->worker,
                                 .hash_seed = config->hash_seed,
                                 .first_version = config->first_version,
                                 .evict = config->evict,
                                 .may_evict = may_evict,
                                 .may_expire = config->managed ? may_expire : NULL,
                                 .context = partition};
    if (store_open(config->pool, &store, &partition->hot.store, err) != STATUS_OK) {
        free(partition);
        return err->status;
    }
    partition_set_time(partition, config->unix_ms);
    counter_set(&config->counters->evicts_when_full, config->evict);
    *opened = partition;
    return STATUS_OK;
}

void partition_close(struct partition *partition)
{
    if (!partition)
        return;
    ASSERT(!partition->readers);
    store_close(partition->hot.store);
    free(partition);
}

struct store *partition_store_to_fill(struct partition *partition)
{
    ASSERT(!partition->readers);
    return partition->hot.store;
}

void partition_set_time(struct partition *partition, uint64_t unix_ms)
{
    store_set_time(partition->hot.store, unix_ms);
}

bool partition_has_expired(const struct partition *partition, const struct item *item)
{
    return store_is_past(partition->hot.store, item->expires_at_ms);
}

void partition_set_evict(struct partition *partition, bool evict)
{
    partition->config.evict = evict;
    counter_set(&partition->hot.counters->evicts_when_full, evict);
    store_set_evict(partition->hot.store, evict);
}

bool partition_evicts(const struct partition *partition)
{
    return partition->config.evict;
}

bool partition_step(struct partition *partition, uint64_t now_ns)
{
    bool more = UNLIKELY(partition->disk) && partition->disk->step(partition->disk, now_ns);

    more |= store_step(partition->hot.store);
    if (partition->readers)
        more |= readers_step(partition, now_ns);
    return more;
}

uint64_t partition_next_step_ns(const struct partition *partition, uint64_t now_ns,
                                uint64_t unix_ms)
{
    uint64_t step_ms = store_next_step_ms(partition->hot.store);
    uint64_t wait_ms = step_ms - MIN(step_ms, unix_ms);
    uint64_t readers_ns = readers_next_step_ns(partition);
    const struct lead *lead = partition->hot.lead;
    uint64_t lead_ns = lead ? lead->ops->next_step_ns(lead) : NEVER;
    uint64_t disk_ns = partition->disk ? partition->disk->next_step_ns(partition->disk) : NEVER;

    return MIN(MIN(MIN(readers_ns, lead_ns), disk_ns),
               now_ns + MIN(wait_ms, LONGEST_WAIT_MS) * NS_PER_MS);
}

void partition_publish_stats(struct partition *partition)
{
    struct counters *counters = partition->hot.counters;
    struct store_stats stats;

    store_read_stats(partition->hot.store, &stats);
    uint64_t keys = partition->hot.lead ? partition->hot.lead->led_keys : stats.keys;
    counter_set(&counters->keys, keys);
    counter_set(&counters->backup_keys, stats.keys - keys);
    counter_set(&counters->data_bytes, stats.live_bytes);
    counter_set(&counters->memory_index, stats.index_bytes);
    counter_set(&counters->memory_log, stats.log_bytes);
    counter_set(&counters->memory_extents, stats.extent_bytes);
    counter_set(&counters->gpu_used, stats.device_bytes);
    counter_set(&counters->disk_keys, stats.disk_keys);
    counter_set(&counters->evictions, stats.evictions);
    counter_set(&counters->expirations, stats.expirations + partition->expirations);
    counter_set(&counters->cleaned_bytes, stats.cleaned_bytes);
    counter_set(&counters->pins, stats.pins);
    counter_set(&counters->lookup_leases, stats.leases);
    counter_set(&counters->lookup_leases_refused, stats.leases_refused);
    counter_set(&counters->lookup_leases_broken, stats.leases_broken);
    counter_set(&counters->lookup_leased_bytes, stats.leased_bytes);
}
