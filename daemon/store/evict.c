/*
 * S3-FIFO on the log. A new key joins probation. If it reaches the front without a hit it leaves a
 * ghost; with one, or on returning while its ghost is young, it joins main. At the front of main
 * each hit buys another round. The ghosts of both queues steer the border between them.
 */
#include "daemon/store/segment_private.h"

enum {
    GHOST_INDEX_SHARE = 16, /* of the keys' weight is the most that the index grows to for ghosts */
    GHOST_BUCKET_LOAD = 7,
    GHOST_WEIGHT_SAMPLES = 16,
    REFUSAL_PATIENCE_MS = 2000,
    REFUSAL_RETRY_MS = 100
};

/* Probation's share of the weight. The most leaves room in main for a hot set of half. */
static const double PROBATION_LEAST = 0.03;
static const double PROBATION_FIRST = 0.1;
static const double PROBATION_MOST = 0.4;

static uint64_t queue_weight(const struct store *store, enum tier tier, uint32_t rank)
{
    return store->queues[tier * TIER_QUEUES + rank].weight;
}

static uint64_t tier_weight(const struct store *store, enum tier tier)
{
    return queue_weight(store, tier, QUEUE_PROBATION) + queue_weight(store, tier, QUEUE_MAIN);
}

static uint64_t total_weight(const struct store *store)
{
    return tier_weight(store, TIER_HOST) + tier_weight(store, TIER_DEVICE);
}

void evict_init(struct store *store)
{
    store->eviction =
        (struct eviction){.probation_share = PROBATION_FIRST, .refused_since_ms = NO_TIME};
}

uint32_t evict_first_rank(const struct store *store, const struct ghost *ghost)
{
    bool young =
        ghost->bucket && ghost->rank == QUEUE_PROBATION && ghost->age_bytes < total_weight(store);

    return young ? QUEUE_MAIN : QUEUE_PROBATION;
}

/* A fresh ghost is a miss that a little more room would have saved, so its queue gets some. */
void evict_learn_from(struct store *store, const struct ghost *ghost, uint32_t weight)
{
    if (!ghost->bucket)
        return;
    bucket_set(ghost->bucket, ghost->slot, 0, 0);
    if (ghost->age_bytes >= total_weight(store) / GHOST_FRESH_SHARE)
        return;
    double step = (double)weight / (double)total_weight(store) / 2;
    double share = store->eviction.probation_share + (ghost->rank == QUEUE_MAIN ? -step : step);
    store->eviction.probation_share = MAX(PROBATION_LEAST, MIN(PROBATION_MOST, share));
}

/* While small values knock at a store full of large ones, ghosts far outnumber keys. */
uint64_t evict_buckets_wanted(const struct store *store)
{
    if (!store->hot.evict || store->eviction.ghost_weight == 0)
        return 0;
    uint64_t ghosts = total_weight(store) / store->eviction.ghost_weight;

    return MIN((store->stats.keys + ghosts) / GHOST_BUCKET_LOAD,
               tier_weight(store, TIER_HOST) / GHOST_INDEX_SHARE / sizeof(struct index_bucket));
}

/* A queue's weight for its share. The heaviest gives way, within a partition and among them. */
static uint64_t scaled_weight(const struct store *store, enum tier tier, uint32_t rank)
{
    double share = store->eviction.probation_share;

    return (uint64_t)((double)queue_weight(store, tier, rank) /
                      (rank == QUEUE_MAIN ? 1 - share : share));
}

static uint32_t heavier_rank(const struct store *store, enum tier tier)
{
    return scaled_weight(store, tier, QUEUE_MAIN) > scaled_weight(store, tier, QUEUE_PROBATION)
               ? QUEUE_MAIN
               : QUEUE_PROBATION;
}

uint64_t evict_offer(const struct store *store, enum tier tier)
{
    if (!store->hot.evict || store->stats.keys == 0 || store->hot.now_ms < store->eviction.retry_ms)
        return 0;
    uint64_t weight = scaled_weight(store, tier, heavier_rank(store, tier));
    uint64_t all = tier_weight(store, tier);
    uint64_t leased = MIN(store->leases.weight[tier], all);

    /* A partition with only leased keys is asked last. */
    if (leased > 0)
        weight = 1 + (uint64_t)((double)weight * (double)(all - leased) / (double)all);
    /* Values on the device hold a little host memory too. */
    return weight / BLOCK_SIZE_BYTES + (weight > 0 || tier == TIER_HOST);
}

static void evict(struct store *store, uint32_t rank, uint64_t hash, uint8_t *record)
{
    struct eviction *eviction = &store->eviction;
    uint32_t weight = weight_of(account_of(record));

    store->stats.evictions++;
    eviction->evicted_bytes[rank] += weight;
    if (rank == QUEUE_PROBATION)
        eviction->ghost_weight =
            ((GHOST_WEIGHT_SAMPLES - 1) * eviction->ghost_weight + weight) / GHOST_WEIGHT_SAMPLES;
    segment_drop(store, hash, record);
    ghost_add(store, hash, rank);
}

static bool is_allowed(struct store *store, const uint8_t *record)
{
    struct eviction *eviction = &store->eviction;

    if (!store->config.may_evict ||
        store->config.may_evict(store->config.context, record_key(record))) {
        eviction->refused_since_ms = NO_TIME;
        return true;
    }
    /* Nobody asked in between, so the refusal need not have lasted. */
    if (store->hot.now_ms > eviction->refused_last_ms + REFUSAL_PATIENCE_MS)
        eviction->refused_since_ms = NO_TIME;
    eviction->refused_since_ms = MIN(eviction->refused_since_ms, store->hot.now_ms);
    eviction->refused_last_ms = store->hot.now_ms;
    if (store->hot.now_ms - eviction->refused_since_ms >= REFUSAL_PATIENCE_MS)
        eviction->retry_ms = store->hot.now_ms + REFUSAL_RETRY_MS;
    return false;
}

/* Whether eviction has gone all round the queue, and met only leased keys. An empty one counts. */
static bool is_all_leased(const struct store *store, uint32_t queue)
{
    return store->eviction.spared[queue] >= store->queues[queue].weight;
}

/* Sends a leased key to the back of its queue, unless there is no other key left to evict. */
static bool spare(struct store *store, uint32_t queue, uint64_t hash, uint8_t *record)
{
    uint32_t weight = weight_of(account_of(record));

    if ((is_all_leased(store, queue) && is_all_leased(store, queue ^ QUEUE_MAIN)) ||
        !segment_move(store, hash, record, queue, TAKER_EVICTION))
        return false;
    store->eviction.spared[queue] += weight;
    return true;
}

/* Takes a record off the front of its queue, one way or another, unless that is refused. */
static bool pass_front(struct store *store, uint32_t queue, uint64_t hash, uint8_t *record)
{
    uint32_t rank = queue % TIER_QUEUES;
    uint32_t hits = record_hits(record);

    if (has_expired(store, record_expiry_ms(record))) {
        expiry_drop(store, hash, record);
        return true;
    }
    uint8_t *kept =
        hits ? segment_move(store, hash, record, queue | QUEUE_MAIN, TAKER_EVICTION) : NULL;
    if (kept) {
        record_set_hits(kept, rank == QUEUE_PROBATION ? 0 : hits - 1);
        /* This key may be one without a lease, so the round of its new queue starts again. */
        if (!leases_exist(&store->leases) || !lease_covers(store, hash, kept))
            store->eviction.spared[queue | QUEUE_MAIN] = 0;
        return true;
    }
    bool leased = UNLIKELY(leases_exist(&store->leases)) && lease_covers(store, hash, record);
    if (leased && spare(store, queue, hash, record))
        return true;
    if (!is_allowed(store, record))
        return false;
    store->stats.leases_broken += leased;
    memset(store->eviction.spared, 0, sizeof store->eviction.spared);
    evict(store, rank, hash, record);
    return true;
}

uint32_t evict_step(struct store *store, enum tier tier)
{
    if (tier_weight(store, tier) == 0)
        tier = TIER_DEVICE;
    uint32_t queue = tier * TIER_QUEUES + heavier_rank(store, tier);
    if (is_all_leased(store, queue) && !is_all_leased(store, queue ^ QUEUE_MAIN))
        queue ^= QUEUE_MAIN;
    struct segment *front = LIST_FIRST_OF(&store->queues[queue].segments, struct segment, in_queue);
    struct record_batch batch;
    uint16_t cursor = segment_gather(store, front, front->start, false, &batch);

    for (uint32_t i = 0; i < batch.count; i++) {
        uint8_t *record = batch.records[i];
        bool last = front->live == record_size(record);

        if (!pass_front(store, queue, batch.hashes[i], record)) {
            segment_set_start(store, front, (uint16_t)(record - segment_data(store, front)));
            return UINT16_MAX;
        }
        if (last) /* the segment may be gone */
            return batch.cost;
    }
    segment_set_start(store, front, cursor);
    return batch.cost;
}
