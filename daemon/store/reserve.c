/* Finds room for a large value: which tier it goes to, and how it waits when there is none. */
#include <stdlib.h>

#include "daemon/store/private.h"

enum {
    CLAIM_PATIENCE_MS = 250,
    BESIDE_BODY = 2,          /* the most blocks that a tail and a description take */
    BLOCKS_FOR_STUB_BLOCK = 2 /* with their part of the index; eviction frees neither */
};

/* Its blocks have been given back, or have become a value's. */
static void end_claim(struct store *store, enum tier tier)
{
    if (store->claims[tier].target > 0)
        atomic_fetch_sub(&store->pool->arenas[tier].gatherers, 1);
    store->claims[tier] = (struct claim){0};
}

void reserve_drop_claim(struct store *store, enum tier tier)
{
    if (store->claims[tier].blocks > 0)
        arena_unclaim(&store->pool->arenas[tier], store->claims[tier].blocks);
    end_claim(store, tier);
}

/* The largest value that waits keeps what is freed for it, or smaller ones would starve it. */
static void renew_claim(struct store *store, enum tier tier, uint32_t blocks, bool gather)
{
    struct claim *claim = &store->claims[tier];

    if (blocks < MAX(claim->target, 2))
        return;
    if (claim->target == 0) {
        claim->since_ms = store->hot.now_ms;
        atomic_fetch_add(&store->pool->arenas[tier].gatherers, 1);
    }
    if (gather)
        claim->blocks += arena_claim(&store->pool->arenas[tier], 1, blocks - claim->blocks);
    claim->target = blocks;
    claim->lapses_ms = store->hot.now_ms + CLAIM_PATIENCE_MS;
}

/* The blocks of a partition's claim that a body of this size may use. */
static uint32_t claimed_for(const struct store *store, enum tier tier, uint32_t blocks)
{
    return blocks >= store->claims[tier].target ? store->claims[tier].blocks : 0;
}

static enum status allocate_body(struct store *store, struct extent *extent)
{
    struct arena *arena = &store->pool->arenas[extent->tier];
    uint32_t blocks = extent_body_blocks(extent);
    uint32_t claimed = claimed_for(store, extent->tier, blocks);

    if (blocks == 0)
        return STATUS_OK;
    if (claimed + arena_claim(arena, blocks - claimed, blocks - claimed) < blocks)
        return STATUS_AGAIN;
    if (blocks >= store->claims[extent->tier].target)
        end_claim(store, extent->tier);

    struct block_run *taken = store->scratch_runs;
    uint32_t count = pool_take(store->pool, extent->tier, store->config.partition, blocks, taken);
    struct block_run *runs = extent->runs.few;
    if (count > EXTENT_INLINE_RUNS) {
        extent->runs.many = malloc(sizeof(struct run_list) + count * sizeof *runs);
        if (!extent->runs.many) {
            arena_give(arena, taken, 0, count);
            return STATUS_NO_MEMORY;
        }
        list_append(&store->run_lists, &extent->runs.many->link);
        runs = extent->runs.many->runs;
    }
    memcpy(runs, taken, count * sizeof *runs);
    extent->run_count = (uint16_t)count;
    store->body_blocks[extent->tier] += blocks;
    return STATUS_OK;
}

static bool suits_device(const struct store *store, uint32_t size)
{
    return arena_capacity(&store->pool->arenas[TIER_DEVICE]) > 0 &&
           size >= store->pool->config.device_min_value;
}

/* STATUS_AGAIN here only says that the tier has no room now. */
static enum status allocate(struct store *store, enum tier tier, uint32_t size,
                            struct extent **result)
{
    uint32_t blocks = size / BLOCK_SIZE_BYTES;

    if (claimed_for(store, tier, blocks) + arena_available(&store->pool->arenas[tier]) < blocks ||
        !slab_stock(store, &store->extents, TAKER_WRITE))
        return STATUS_AGAIN;

    struct extent *extent = slab_take(&store->extents);
    extent->base =
        tier == TIER_HOST ? (uintptr_t)store->hot.base : store->pool->config.device_address;
    extent->size = size;
    extent->tier = (uint8_t)tier;
    enum status status =
        tail_allocate(store, extent, true) ? allocate_body(store, extent) : STATUS_AGAIN;
    if (status != STATUS_OK) {
        extent_free(store, extent);
        return status;
    }
    /*
     * A cache makes room for the next value now, since it may have to ask another worker. Doing so
     * for values that suit the device would keep them all on the host.
     */
    if (store->hot.evict && !suits_device(store, size))
        store->hungry = upkeep_pool_is_low(store);
    store_pin(store, extent);
    *result = extent;
    return STATUS_OK;
}

static uint32_t most_blocks(uint32_t size)
{
    return ROUND_UP(size, BLOCK_SIZE_BYTES) / BLOCK_SIZE_BYTES;
}

static bool fits_beside(const struct store *store, enum tier tier, uint32_t size, uint64_t blocks)
{
    if (tier == TIER_HOST)
        blocks += (uint64_t)store->pool->config.partitions * PARTITION_FIXED_BLOCKS +
                  BLOCKS_FOR_STUB_BLOCK * atomic_load(&store->pool->stub_blocks);
    return most_blocks(size) + blocks <= arena_capacity(&store->pool->arenas[tier]);
}

/*
 * Whether the value would fit if every key were gone. In a cache with other values pinned, it must
 * also leave room for one store_reserve_briefly().
 */
static bool could_fit(const struct store *store, enum tier tier, uint32_t size)
{
    uint64_t pinned = atomic_load(&store->pool->arenas[tier].pinned);
    bool leaves_room = store->hot.evict && tier == TIER_HOST && pinned > 0;

    return fits_beside(store, tier, size,
                       pinned + (leaves_room ? most_blocks(STORE_MAX_BRIEF) : 0));
}

bool store_may_wait_for(const struct store *store, uint32_t size)
{
    return store->hot.evict && (fits_beside(store, TIER_HOST, size, 0) ||
                                (size >= store->pool->config.device_min_value &&
                                 fits_beside(store, TIER_DEVICE, size, 0)));
}

/* Values under way cannot be evicted, so together they must leave room for their own records. */
static bool would_crowd_out_keys(const struct store *store, uint32_t size)
{
    return store->hot.evict && fits_beside(store, TIER_HOST, size, 0) &&
           !could_fit(store, TIER_HOST, size);
}

enum hope { HOPE_NONE, HOPE_IN_EXPIRY, HOPE_GOOD };

/*
 * Other writers keep making a little garbage and keys keep expiring, so a value that waited while
 * there was any of either could wait for ever.
 */
static enum hope hope_for(const struct store *store, enum tier tier, uint32_t size)
{
    const struct claim *claim = &store->claims[tier];
    uint32_t body = size / BLOCK_SIZE_BYTES;

    if (!could_fit(store, tier, size))
        return HOPE_NONE;
    if (store->hot.evict || tier == TIER_DEVICE)
        return HOPE_GOOD;
    struct prospect prospect = upkeep_prospect(store);
    uint64_t at_hand = arena_leaving(&store->pool->arenas[tier]);

    at_hand += arena_available(&store->pool->arenas[tier]) + claimed_for(store, tier, body);
    if (at_hand + prospect.blocks >= body + (prospect.blocks > 0 ? 0 : BESIDE_BODY))
        return HOPE_GOOD;
    return prospect.expiry_ms <= (claim->target ? claim->since_ms : store->hot.now_ms)
               ? HOPE_IN_EXPIRY
               : HOPE_NONE;
}

static enum status wait_for(struct store *store, enum tier tier, uint32_t size)
{
    uint32_t body = size / BLOCK_SIZE_BYTES;
    uint32_t missing = body - claimed_for(store, tier, body) + BESIDE_BODY;
    enum hope hope = hope_for(store, tier, size);
    enum status status = hope == HOPE_NONE ? STATUS_FULL : upkeep_want_room(store, tier, missing);

    if (status == STATUS_AGAIN)
        renew_claim(store, tier, body, hope == HOPE_GOOD);
    else if (body >= store->claims[tier].target)
        reserve_drop_claim(store, tier);
    return status;
}

/* With both tiers full, a cache takes turns, so that values last as long in one as in the other. */
static enum status wait_for_either(struct store *store, uint32_t size)
{
    const struct arena *arenas = store->pool->arenas;
    bool host_first = store->hot.evict && store->eviction.device_lead > 0;

    /* Even a value on the device is described on the host. */
    if (arena_available(&arenas[TIER_DEVICE]) > size / BLOCK_SIZE_BYTES ||
        (list_is_empty(&store->extents.roomy) && arena_available(&arenas[TIER_HOST]) == 0))
        return upkeep_want_room(store, TIER_HOST, 1);
    enum status status = wait_for(store, host_first ? TIER_HOST : TIER_DEVICE, size);
    if (status == STATUS_FULL)
        status = wait_for(store, host_first ? TIER_DEVICE : TIER_HOST, size);
    return status;
}

static void note_turn(struct store *store, const struct extent *extent)
{
    double share = (double)extent->size / BLOCK_SIZE_BYTES /
                   (double)arena_capacity(&store->pool->arenas[extent->tier]);
    double lead = store->eviction.device_lead + (extent->tier == TIER_DEVICE ? share : -share);

    store->eviction.device_lead = MAX(-1.0, MIN(1.0, lead));
}

enum status store_reserve(struct store *store, uint32_t size, struct extent **extent)
{
    bool for_device = suits_device(store, size);
    enum status status = STATUS_AGAIN;

    if (size > EXTENT_MAX_SIZE)
        return STATUS_TOO_LARGE;
    extent_free_retired(store);
    if (for_device)
        status = allocate(store, TIER_DEVICE, size, extent);
    if (status == STATUS_AGAIN && !would_crowd_out_keys(store, size))
        status = allocate(store, TIER_HOST, size, extent);
    if (status == STATUS_AGAIN)
        return for_device ? wait_for_either(store, size) : wait_for(store, TIER_HOST, size);
    if (status == STATUS_OK && for_device)
        note_turn(store, *extent);
    upkeep_note_change(store);
    return status;
}

/* Takes the retired extent if it has just the right pages, and otherwise frees it. */
static bool reuse_retired(struct store *store, uint32_t size, struct extent **result)
{
    struct extent *extent = store->retired;

    if (!extent || ROUND_UP(extent->size, TAIL_PAGE_SIZE) != ROUND_UP(size, TAIL_PAGE_SIZE) ||
        extent_body_blocks(extent) != size / BLOCK_SIZE_BYTES) {
        extent_free_retired(store);
        return false;
    }
    store->retired = NULL;
    extent->size = size;
    extent->has_place = false;
    store_pin(store, extent);
    *result = extent;
    return true;
}

enum status store_reserve_briefly(struct store *store, uint32_t size, struct extent **extent)
{
    enum status status =
        reuse_retired(store, size, extent) ? STATUS_OK : allocate(store, TIER_HOST, size, extent);

    store->retires = status == STATUS_OK;
    if (status == STATUS_AGAIN)
        return would_crowd_out_keys(store, size)
                   ? upkeep_want_room(store, TIER_HOST, size / BLOCK_SIZE_BYTES + BESIDE_BODY)
                   : wait_for(store, TIER_HOST, size);
    upkeep_note_change(store);
    return status;
}
