/* The pool as partitions see it: all that they share. */
#pragma once

#include "daemon/store/arena.h"

enum tier { TIER_HOST, TIER_DEVICE, TIERS };

enum {
    /* What a partition with no keys may still hold: index, spares, open segments and slabs. */
    PARTITION_FIXED_BLOCKS = 10,
    POOL_MAX_NUMA_NODES = 1024
};

/* How partitions find one that can give memory back. They read it only when the pool is low. */
struct peer {
    /* From the owner: about how many blocks it could free, and from when expiry adds to that. */
    _Alignas(CACHE_LINE) _Atomic uint64_t offer[TIERS];
    _Atomic uint64_t expiry_ms;
    _Atomic uint64_t reclaimable; /* the bytes that it could free with no live key dropped */

    /* From the others: a bit for each tier that they wait for. */
    _Alignas(CACHE_LINE) _Atomic uint32_t asked;
    uint32_t node;
};

struct pool {
    struct arena arenas[TIERS];
    struct pool_config config;
    struct peer *peers;
    _Atomic bool cold_told[POOL_MAX_NUMA_NODES];
    _Atomic uint64_t leased_blocks[TIERS];
};

/* arena_take() for a partition, which also asks for pool_warm() when that is due. */
uint32_t pool_take(struct pool *pool, enum tier tier, uint32_t partition, uint32_t count,
                   struct block_run *runs);
