#include <stdlib.h>

#include "daemon/store/private.h"

enum { MOST_RUNS = EXTENT_MAX_SIZE / BLOCK_SIZE_BYTES };

static void init(struct store *store, struct pool *pool, const struct store_config *config)
{
    *store = (struct store){
        .hot = {.base = pool->config.memory,
                .seed = config->hash_seed,
                .next_version = config->first_version,
                .evict = config->evict},
        .pool = pool,
        .peer = &pool->peers[config->partition],
        .config = *config,
        .timer_ms = NO_TIME,
        .unmergeable_at_keys = UINT64_MAX,
        .expiry.next_ms = NO_TIME,
        .eviction.refused_since_ms = NO_TIME,
        .scratch_runs = malloc(MOST_RUNS * sizeof(struct block_run)),
    };
    slab_init(&store->overflow, sizeof(struct index_bucket));
    slab_init(&store->extents, ROUND_UP(sizeof(struct extent), _Alignof(struct tail_block)));
    list_init(&store->run_lists);
    list_init(&store->dead_run_lists);
    list_init(&store->expiry.waiting);
    list_init(&store->expiry.unswept);
    for (size_t i = 0; i < COUNT_OF(store->queues); i++)
        list_init(&store->queues[i].segments);
    for (size_t i = 0; i < GARBAGE_GRADES; i++)
        list_init(&store->grades[i]);
    for (enum tier tier = 0; tier < TIERS; tier++)
        holes_init(&store->tails[tier].holes);
}

enum status store_open(struct pool *pool, const struct store_config *config, struct store **store,
                       struct error *err)
{
    if (config->partition >= pool->config.partitions)
        return FAIL(err, STATUS_INVALID, "the pool has no partition %u", config->partition);

    struct store *opened = aligned_alloc(CACHE_LINE, ROUND_UP(sizeof *opened, CACHE_LINE));
    if (opened)
        init(opened, pool, config);
    if (!opened || !opened->scratch_runs || !lease_open(opened) || !index_open(opened)) {
        store_close(opened);
        return FAIL(err, STATUS_NO_MEMORY,
                    "cannot allocate a worker's index; raise memory, or lower workers");
    }
    *store = opened;
    return STATUS_OK;
}

void store_close(struct store *store)
{
    if (!store)
        return;
    for (enum tier tier = 0; tier < TIERS; tier++)
        atomic_store(&store->peer->offer[tier], 0);
    peer_clear_queues(store->peer);
    atomic_store(&store->peer->reclaimable, 0);
    atomic_store(&store->peer->expiry_ms, NO_TIME);
    extent_free_run_lists(store);
    index_close(store);
    free(store->leases.table);
    free(store->scratch_runs);
    free(store);
}

void store_set_time(struct store *store, uint64_t now_ms)
{
    bool set_back = now_ms < store->hot.now_ms;

    store->hot.now_ms = now_ms;
    if (UNLIKELY(set_back))
        upkeep_end_waits(store);
}

void store_set_evict(struct store *store, bool evict)
{
    store->hot.evict = evict;
    upkeep_note_change(store);
}

uint64_t store_next_version(const struct store *store)
{
    return store->hot.next_version;
}

void store_skip_versions(struct store *store, uint64_t next_version)
{
    store->hot.next_version = MAX(store->hot.next_version, next_version);
}

static uint64_t extent_blocks(const struct store *store, enum tier tier)
{
    return store->body_blocks[tier] + store->tails[tier].blocks;
}

void store_read_stats(const struct store *store, struct store_stats *stats)
{
    *stats = store->stats;
    stats->index_bytes = ROUND_UP(store->hot.buckets * CACHE_LINE, BLOCK_SIZE_BYTES) +
                         store->overflow.blocks * BLOCK_SIZE_BYTES;
    stats->leased_bytes = store->leases.weight[TIER_HOST] + store->leases.weight[TIER_DEVICE];
    stats->log_bytes = store->segments * BLOCK_SIZE_BYTES;
    stats->extent_bytes =
        (extent_blocks(store, TIER_HOST) + store->extents.blocks) * BLOCK_SIZE_BYTES;
    stats->device_bytes = extent_blocks(store, TIER_DEVICE) * BLOCK_SIZE_BYTES;
}
