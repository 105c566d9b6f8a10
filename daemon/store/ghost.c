/*
 * The memory of evicted keys. A ghost lies in a free slot of its key's bucket, so it costs neither
 * memory nor a cache miss. Its 48 bits are a time (30), the key's tag (16), its queue, and a 1.
 * Each queue has its own clock, which counts the bytes evicted from it.
 */
#include "daemon/store/private.h"

enum {
    RANK_SHIFT = 1,
    TAG_SHIFT = 2,
    TIME_SHIFT = 18,
    TIME_MASK = (1 << 30) - 1,
    TICKS_IN_BUDGET_SHIFT = 22 /* so a clock wraps only after a hundred turnovers or more */
};

static int tick_shift(const struct store *store)
{
    const struct pool_config *config = &store->pool->config;

    return MAX(0, 63 - __builtin_clzll(config->size + config->device_size) - TICKS_IN_BUDGET_SHIFT);
}

static uint64_t time_of(const struct store *store, uint32_t rank)
{
    return store->eviction.evicted_bytes[rank] >> tick_shift(store) & TIME_MASK;
}

static struct ghost decode(const struct store *store, uint64_t bits)
{
    uint32_t rank = bits >> RANK_SHIFT & 1;
    uint64_t ticks = (time_of(store, rank) - (bits >> TIME_SHIFT)) & TIME_MASK;

    return (struct ghost){.rank = rank, .age_bytes = ticks << tick_shift(store)};
}

uint32_t ghost_oldest_slot(const struct store *store, const struct index_bucket *bucket,
                           uint32_t slots)
{
    uint64_t now[TIER_QUEUES] = {time_of(store, QUEUE_PROBATION), time_of(store, QUEUE_MAIN)};
    uint64_t oldest = 0;

    /* With no branch on what a slot holds, which nothing can predict. The first empty one wins. */
    for (; slots; slots &= slots - 1) {
        uint32_t slot = (uint32_t)__builtin_ctz(slots);
        uint64_t bits = bucket_offset(bucket, slot);
        uint64_t rank = bits >> RANK_SHIFT & 1;
        /* Those from main are of use only while they are fresh. */
        uint64_t age =
            ((now[rank] - (bits >> TIME_SHIFT)) & TIME_MASK) * (1 + rank * (GHOST_FRESH_SHARE - 1));

        age += (uint64_t)(bits == 0) * (BUCKET_SLOTS - slot) << 40;
        oldest = MAX(oldest, age * BUCKET_SLOTS + slot);
    }
    return (uint32_t)(oldest % BUCKET_SLOTS);
}

static uint32_t free_slots(const struct index_bucket *bucket)
{
    return bucket_link(bucket) ? 0 : bucket_match(bucket, 0);
}

void ghost_add(struct store *store, uint64_t hash, uint32_t rank)
{
    struct index_bucket *bucket = store_bucket_of(&store->hot, hash);
    uint32_t slots = free_slots(bucket);
    uint64_t bits = time_of(store, rank) << TIME_SHIFT | (uint64_t)bucket_tag(hash) << TAG_SHIFT |
                    rank << RANK_SHIFT | 1;

    if (slots)
        bucket_set(bucket, ghost_oldest_slot(store, bucket, slots), 0, bits);
}

struct ghost ghost_find(const struct store *store, struct index_bucket *bucket, uint64_t hash)
{
    for (uint32_t slots = store->hot.evict ? free_slots(bucket) : 0; slots; slots &= slots - 1) {
        uint32_t slot = (uint32_t)__builtin_ctz(slots);
        uint64_t bits = bucket_offset(bucket, slot);

        if ((uint16_t)(bits >> TAG_SHIFT) == bucket_tag(hash)) {
            struct ghost ghost = decode(store, bits);

            ghost.bucket = bucket;
            ghost.slot = slot;
            return ghost;
        }
    }
    return (struct ghost){0};
}
