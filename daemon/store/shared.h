/* The pool as partitions see it: all that they share. */
#pragma once

#include "daemon/store/arena.h"

/* In the store, a tier is a kind of memory. The disk tier is not one of them: see stub.h. */
enum tier { TIER_HOST, TIER_DEVICE, TIERS };

/* Each tier has two queues of segments. A key starts on probation, and a hit earns it main. */
enum { QUEUE_PROBATION, QUEUE_MAIN, TIER_QUEUES, QUEUES = TIERS * TIER_QUEUES };

/* The keys whose values are on disk lie in a further queue, which only their partition sees. */
enum { QUEUE_STUBS = QUEUES };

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

    /* From the owner of a cache: each queue's weight, and its oldest stamp or UINT64_MAX. */
    _Alignas(CACHE_LINE) _Atomic uint64_t weights[QUEUES];
    _Atomic uint64_t fronts[QUEUES];

    /* From the others: a bit for each tier that they wait for. */
    _Alignas(CACHE_LINE) _Atomic uint32_t asked;
    uint32_t node;
};

/* Leaves the line alone, and in its readers' caches, if the word has not changed. */
static inline void peer_publish(_Atomic uint64_t *word, uint64_t value)
{
    if (atomic_load_explicit(word, memory_order_relaxed) != value)
        atomic_store_explicit(word, value, memory_order_release);
}

/* For a partition that has no keys to evict. */
static inline void peer_clear_queues(struct peer *peer)
{
    for (uint32_t queue = 0; queue < QUEUES; queue++) {
        peer_publish(&peer->weights[queue], 0);
        peer_publish(&peer->fronts[queue], UINT64_MAX);
    }
}

struct pool {
    struct arena arenas[TIERS];
    struct pool_config config;
    struct peer *peers;
    _Atomic bool cold_told[POOL_MAX_NUMA_NODES];

    _Alignas(CACHE_LINE) _Atomic uint64_t leased_blocks[TIERS];
    _Atomic uint64_t stub_blocks;

    /* A cache's clock counts the bytes that have joined the queues of all partitions. */
    _Alignas(CACHE_LINE) _Atomic uint64_t clock;
    _Atomic uint64_t no_scan_until; /* by that clock */
    _Atomic double share_change;    /* how far probation's share has moved since the start */
};

/* arena_take() for a partition, which also asks for pool_warm() when that is due. */
uint32_t pool_take(struct pool *pool, enum tier tier, uint32_t partition, uint32_t count,
                   struct block_run *runs);
