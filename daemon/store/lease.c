/*
 * Leases lie in a table by the key's hash, since a record has no room for one. A lease that runs
 * out is never looked at: its weight leaves the accounts with all others that end at the same tick.
 */
#include <stdlib.h>

#include "daemon/store/private.h"

enum {
    LEASE_MEMORY_SHARE = 4, /* leases cover at most this part of the host, and of the device */
    SET_LEASES = 16,
    LEAST_SETS = 256,
    MEMORY_PER_SET = 512 << 10
};

_Static_assert(STORE_MAX_LEASE_MS / LEASE_TICK_MS + 2 < LEASE_WHEEL_TICKS,
               "the longest lease ends within one turn of the wheel");

bool lease_open(struct store *store)
{
    const struct pool_config *config = &store->pool->config;
    struct leases *leases = &store->leases;

    leases->sets = MAX((uint64_t)LEAST_SETS,
                       (config->size + config->device_size) / config->partitions / MEMORY_PER_SET);
    leases->table = calloc(leases->sets * SET_LEASES, sizeof *leases->table);
    return leases->table != NULL;
}

/* The pool hears only of whole blocks, so leasing a small value mostly writes nothing shared. */
static void count_weight(struct store *store, enum tier tier, uint32_t end_tick, int64_t change)
{
    struct leases *leases = &store->leases;
    uint64_t before = leases->weight[tier];

    leases->weight[tier] += (uint64_t)change;
    leases->ending[end_tick % LEASE_WHEEL_TICKS][tier] += (uint64_t)change;
    uint64_t blocks = leases->weight[tier] / BLOCK_SIZE_BYTES - before / BLOCK_SIZE_BYTES;
    if (blocks != 0)
        atomic_fetch_add(&store->pool->leased_blocks[tier], blocks);
}

void lease_pass_time(struct store *store)
{
    struct leases *leases = &store->leases;

    while (leases_exist(leases) && leases->next_tick_ms <= store->hot.now_ms) {
        uint32_t tick = ++leases->tick;

        for (enum tier tier = 0; tier < TIERS; tier++)
            count_weight(store, tier, tick,
                         -(int64_t)leases->ending[tick % LEASE_WHEEL_TICKS][tier]);
        leases->next_tick_ms += LEASE_TICK_MS;
    }
    if (!leases_exist(leases) || leases->next_tick_ms > store->hot.now_ms + LEASE_TICK_MS)
        leases->next_tick_ms = store->hot.now_ms + LEASE_TICK_MS;
}

static uint32_t ticks_left(const struct leases *leases, const struct lease *lease)
{
    uint32_t ticks = lease->end_tick - leases->tick;

    return ticks < LEASE_WHEEL_TICKS ? ticks : 0;
}

/* The key's lease if it has one, else a free place for one, else NULL. */
static struct lease *place_for(const struct leases *leases, uint64_t hash)
{
    struct lease *set = leases->table + hash % leases->sets * SET_LEASES;
    struct lease *free_place = NULL;

    for (struct lease *lease = set; lease < set + SET_LEASES; lease++) {
        if (ticks_left(leases, lease) == 0)
            free_place = lease;
        else if (lease->hash == hash)
            return lease;
    }
    return free_place;
}

static struct lease *find(const struct leases *leases, uint64_t hash)
{
    struct lease *lease = place_for(leases, hash);

    return lease && ticks_left(leases, lease) > 0 ? lease : NULL;
}

static bool share_has_room(const struct store *store, enum tier tier, uint32_t weight)
{
    uint64_t leased = atomic_load(&store->pool->leased_blocks[tier]) * BLOCK_SIZE_BYTES +
                      store->leases.weight[tier] % BLOCK_SIZE_BYTES;

    return leased + weight <=
           arena_capacity(&store->pool->arenas[tier]) * BLOCK_SIZE_BYTES / LEASE_MEMORY_SHARE;
}

static enum tier tier_of(const struct store *store, const uint8_t *record)
{
    uint32_t queue = segment_of(store, record)->queue;

    return queue == QUEUE_STUBS ? TIER_HOST : queue / TIER_QUEUES;
}

static bool grant(struct store *store, uint64_t hash, const uint8_t *record, uint64_t lease_ms)
{
    struct leases *leases = &store->leases;
    struct lease *lease = place_for(leases, hash);
    enum tier tier = tier_of(store, record);
    uint32_t weight = weight_of(account_of(record));
    /* One more, since the current tick may be about to end. */
    uint32_t ticks = (uint32_t)(ROUND_UP(lease_ms, LEASE_TICK_MS) / LEASE_TICK_MS) + 1;

    if (!lease)
        return false;
    uint32_t left = ticks_left(leases, lease);
    uint32_t counted = left > 0 && lease->tier == tier ? lease->weight : 0;
    if (weight > counted && !share_has_room(store, tier, weight - counted))
        return false;
    if (left > 0)
        count_weight(store, lease->tier, lease->end_tick, -(int64_t)lease->weight);
    *lease = (struct lease){.hash = hash,
                            .end_tick = leases->tick + MAX(ticks, left),
                            .weight = weight & INT32_MAX,
                            .tier = tier == TIER_DEVICE};
    count_weight(store, tier, lease->end_tick, weight);
    return true;
}

void store_lease(struct store *store, const struct lookup *lookup, const struct item *item,
                 uint64_t lease_ms)
{
    if (!store->hot.evict || lease_ms == 0)
        return;
    lease_pass_time(store);
    if (grant(store, lookup->hash, item->record, MIN(lease_ms, (uint64_t)STORE_MAX_LEASE_MS)))
        store->stats.leases++;
    else
        store->stats.leases_refused++;
    store->busy = true;
}

bool lease_covers(const struct store *store, uint64_t hash, const uint8_t *record)
{
    const struct lease *lease = find(&store->leases, hash);

    return lease && lease->tier == tier_of(store, record) &&
           lease->weight >= weight_of(account_of(record));
}

/* A lease that was taken on a stub goes on to cover the value, if the bounds allow it. */
void lease_follow(struct store *store, uint64_t hash, const uint8_t *record)
{
    if (find(&store->leases, hash))
        grant(store, hash, record, 0);
}

void lease_end(struct store *store, uint64_t hash)
{
    struct lease *lease = find(&store->leases, hash);

    if (!lease)
        return;
    count_weight(store, lease->tier, lease->end_tick, -(int64_t)lease->weight);
    lease->end_tick = store->leases.tick;
}
