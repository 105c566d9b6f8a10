#include <stdlib.h>
#include <sys/mman.h>

#include "daemon/store/shared.h"

enum { MIB = 1 << 20, PARTITION_LEAST_MIB = 1, PARTITION_GOOD_MIB = 8, MARGIN_SHARE = 64 };

/* What a slot of the index can refer to. */
static const uint64_t MAX_SIZE = UINT64_C(1) << (48 - STORE_CLASS_BITS + 1);

uint32_t pool_most_partitions(size_t size)
{
    return (uint32_t)MAX(1, size / MIB / PARTITION_GOOD_MIB);
}

enum status pool_check_size(size_t size, uint32_t partitions, struct error *err)
{
    size_t least_mib = (size_t)partitions * PARTITION_LEAST_MIB;

    if (size / MIB >= least_mib)
        return STATUS_OK;
    return FAIL(err, STATUS_INVALID,
                "too small for %u workers; set it to at least %zuM, or lower workers", partitions,
                least_mib);
}

static enum status check(const struct pool_config *config, uint32_t *nodes, struct error *err)
{
    if (config->partitions == 0)
        return FAIL(err, STATUS_INVALID, "the store needs at least one worker");
    if (pool_check_size(config->size, config->partitions, err) != STATUS_OK) {
        error_prefix(err, "memory");
        return STATUS_INVALID;
    }
    if (config->size > MAX_SIZE || config->device_size > MAX_SIZE)
        return FAIL(err, STATUS_INVALID, "memory and gpu.memory can each be at most 64T");
    *nodes = 1;
    for (uint32_t i = 0; config->numa_nodes && i < config->partitions; i++) {
        if (config->numa_nodes[i] >= POOL_MAX_NUMA_NODES)
            return FAIL(err, STATUS_INVALID, "NUMA node %u is beyond the %d that kvd knows",
                        config->numa_nodes[i], POOL_MAX_NUMA_NODES);
        *nodes = MAX(*nodes, config->numa_nodes[i] + 1);
    }
    return STATUS_OK;
}

static uint32_t node_of(const struct pool_config *config, uint32_t partition)
{
    return config->numa_nodes ? config->numa_nodes[partition] : 0;
}

/* The tables that grow with the budget lie at its start, so that it bounds them too. */
static bool open_host(struct pool *pool, uint32_t nodes)
{
    uint64_t blocks = pool->config.size / BLOCK_SIZE_BYTES;
    uint64_t tables =
        blocks * CACHE_LINE + (blocks / CHUNK_BLOCKS + 1) * sizeof(struct arena_chunk);
    uint32_t shares[POOL_MAX_NUMA_NODES] = {0};

    for (uint32_t i = 0; i < pool->config.partitions; i++)
        shares[node_of(&pool->config, i)]++;
    return arena_open(&pool->arenas[TIER_HOST], tables / BLOCK_SIZE_BYTES + 1, blocks,
                      pool_block_line(pool->config.memory, blocks), shares, nodes);
}

static bool open_device(struct pool *pool)
{
    uint64_t blocks = pool->config.device_size / BLOCK_SIZE_BYTES;
    struct arena_chunk *chunks = calloc(blocks / CHUNK_BLOCKS + 1, sizeof *chunks);

    return arena_open(&pool->arenas[TIER_DEVICE], 0, blocks, chunks, (const uint32_t[]){1}, 1) &&
           chunks;
}

static bool open_peers(struct pool *pool)
{
    const struct pool_config *config = &pool->config;

    pool->peers = aligned_alloc(CACHE_LINE, config->partitions * sizeof(struct peer));
    for (uint32_t i = 0; pool->peers && i < config->partitions; i++) {
        pool->peers[i] = (struct peer){.expiry_ms = UINT64_MAX, .node = node_of(config, i)};
        peer_clear_queues(&pool->peers[i]);
    }
    return pool->peers != NULL;
}

enum status pool_open(const struct pool_config *config, struct pool **pool, struct error *err)
{
    uint32_t nodes;
    enum status status = check(config, &nodes, err);

    if (status != STATUS_OK)
        return status;
    struct pool *opened = aligned_alloc(CACHE_LINE, sizeof *opened);
    if (opened)
        *opened = (struct pool){.config = *config};
    if (!opened || !open_host(opened, nodes) || !open_device(opened) || !open_peers(opened)) {
        pool_close(opened);
        return FAIL(err, STATUS_NO_MEMORY, "cannot allocate the store's tables; free some memory");
    }
    *pool = opened;
    return STATUS_OK;
}

void pool_close(struct pool *pool)
{
    if (!pool)
        return;
    free(pool->arenas[TIER_DEVICE].chunks);
    for (enum tier tier = 0; tier < TIERS; tier++)
        arena_close(&pool->arenas[tier]);
    free(pool->peers);
    free(pool);
}

struct pool_range pool_range_of(const struct pool *pool, uint32_t partition)
{
    const struct arena *host = &pool->arenas[TIER_HOST];
    const struct arena_node *node = &host->nodes[pool->peers[partition].node];
    const size_t chunk_size = (size_t)CHUNK_BLOCKS * BLOCK_SIZE_BYTES;
    /* The tables go with the range that follows them. */
    uint64_t first = node->first == host->nodes[0].first ? 0 : node->first;

    return (struct pool_range){first * chunk_size, (node->end - first) * chunk_size};
}

size_t pool_used(const struct pool *pool)
{
    const struct arena *host = &pool->arenas[TIER_HOST];
    int64_t capacity = (int64_t)arena_capacity(host);

    return (size_t)(capacity - atomic_load(&host->available)) * BLOCK_SIZE_BYTES;
}

size_t pool_available(const struct pool *pool)
{
    const struct arena *host = &pool->arenas[TIER_HOST];
    /* Below 0 while the margin is owed, which what is freed pays first. */
    int64_t bytes = atomic_load(&host->available) * BLOCK_SIZE_BYTES;

    bytes += (int64_t)atomic_load(&host->leaving);
    for (uint32_t i = 0; i < pool->config.partitions; i++)
        bytes += (int64_t)atomic_load(&pool->peers[i].reclaimable);
    /* The parts are read at different moments, so one block may have been seen twice. */
    return MIN((size_t)MAX(bytes, 0), arena_capacity(host) * BLOCK_SIZE_BYTES);
}

void pool_keep_margin(struct pool *pool)
{
    struct arena *host = &pool->arenas[TIER_HOST];

    /* Each partition's index, overflow and log may each round up to one more block. */
    arena_withhold(host,
                   arena_capacity(host) / MARGIN_SHARE + 3 * (uint64_t)pool->config.partitions);
}

uint32_t pool_take(struct pool *pool, enum tier tier, uint32_t partition, uint32_t count,
                   struct block_run *runs)
{
    uint32_t node = tier == TIER_HOST ? pool->peers[partition].node : 0;
    bool cold;
    uint32_t run_count = arena_take(&pool->arenas[tier], node, count, runs, &cold);

    if (cold && tier == TIER_HOST && pool->config.cold &&
        !atomic_exchange(&pool->cold_told[node], true))
        pool->config.cold(pool->config.context, node);
    return run_count;
}

/* Changes no byte, so a partition may be using the pages already. Old kernels refuse; no matter. */
static void populate(uint8_t *base, uint64_t offset, uint64_t size)
{
    uint64_t start = offset / BLOCK_SIZE_BYTES * BLOCK_SIZE_BYTES;

    (void)madvise(base + start, offset + size - start, MADV_POPULATE_WRITE);
}

static size_t warm_chunk(struct pool *pool, uint32_t numa_node, bool always)
{
    struct arena *host = &pool->arenas[TIER_HOST];
    uint64_t chunk;

    if (!arena_advance(host, numa_node, always, &chunk))
        return 0;
    uint64_t first = chunk * CHUNK_BLOCKS;
    uint64_t count = MIN(CHUNK_BLOCKS, host->end - first);

    populate(pool->config.memory, first * BLOCK_SIZE_BYTES, count * BLOCK_SIZE_BYTES);
    populate(pool->config.memory, first * CACHE_LINE, count * CACHE_LINE);
    return count * BLOCK_SIZE_BYTES;
}

void pool_warm(struct pool *pool, uint32_t numa_node)
{
    if (numa_node >= pool->arenas[TIER_HOST].node_count)
        return;
    atomic_store(&pool->cold_told[numa_node], false);
    while (warm_chunk(pool, numa_node, false) > 0)
        continue;
}

size_t pool_prefault(struct pool *pool, uint32_t numa_node)
{
    return warm_chunk(pool, numa_node, true);
}
