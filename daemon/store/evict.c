/*
 * Eviction from the log's queues. A new key joins probation. If it reaches the front without a hit
 * it leaves a ghost; with one, or on returning while its ghost is young, it joins main. At the
 * front of main a hit buys another round. balance.c sizes the two queues, and order.c picks the
 * front.
 */
#include "daemon/store/segment_private.h"

enum {
    GHOST_INDEX_SHARE = 16, /* of the keys' weight is the most that the index grows to for ghosts */
    ROOMY_INDEX_SHARE = 128, /* and up to this part, it grows to a bucket for each key */
    GHOST_BUCKET_LOAD = 7,
    GHOST_WEIGHT_SAMPLES = 16,
    REFUSAL_PATIENCE_MS = 2000,
    REFUSAL_RETRY_MS = 100
};

/*
 * A ghost that is crowded out sends one block of a prefix to another queue than the rest, so large
 * values get a roomy index. It grows before the first eviction, since growing erases ghosts.
 */
static uint64_t roomy_buckets(const struct store *store)
{
    const struct pool_config *config = &store->pool->config;
    uint64_t bytes = MIN(total_weight(store) / ROOMY_INDEX_SHARE,
                         config->size / config->partitions / GHOST_INDEX_SHARE);

    return MIN(store->stats.keys - store->stats.disk_keys, bytes / sizeof(struct index_bucket));
}

/* While small values knock at a store full of large ones, ghosts far outnumber keys. */
uint64_t evict_buckets_wanted(const struct store *store)
{
    if (!store->hot.evict)
        return 0;
    if (store->eviction.ghost_weight == 0)
        return roomy_buckets(store);
    uint64_t ghosts = total_weight(store) / store->eviction.ghost_weight;
    uint64_t most = tier_weight(store, TIER_HOST) / GHOST_INDEX_SHARE / sizeof(struct index_bucket);
    uint64_t for_ghosts = MIN((store->stats.keys + ghosts) / GHOST_BUCKET_LOAD, most);

    return MAX(roomy_buckets(store), for_ghosts);
}

bool evict_is_resting(const struct store *store)
{
    return !store->hot.evict || store->hot.now_ms < store->eviction.retry_ms;
}

uint64_t evict_offer(const struct store *store, enum tier tier)
{
    if (evict_is_resting(store) || store->stats.keys == store->stats.disk_keys)
        return 0;
    uint64_t weight = tier_weight(store, tier);

    /* Values on the device hold a little host memory too. */
    return weight / BLOCK_SIZE_BYTES + (weight > 0 || tier == TIER_HOST);
}

/* A value that has gone to disk leaves a ghost too, so that its return teaches the same. */
static void leave_ghost(struct store *store, uint32_t rank, uint64_t hash, uint32_t weight)
{
    struct eviction *eviction = &store->eviction;

    eviction->evicted_bytes[rank] += weight;
    if (rank == QUEUE_PROBATION)
        eviction->ghost_weight =
            ((GHOST_WEIGHT_SAMPLES - 1) * eviction->ghost_weight + weight) / GHOST_WEIGHT_SAMPLES;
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

bool evict_has_only_leased(const struct store *store, uint32_t queue)
{
    return store->queues[queue].weight <=
           MIN(store->eviction.spared[queue], store->leases.weight[queue / TIER_QUEUES]);
}

/* One batch from the front of a queue. */
struct pass {
    uint32_t queue;
    bool counts_hits; /* each hit buys a round of its own */
    bool breaks_leases;
};

enum passage { PASSED, PASS_REFUSED, PASS_WAITS_FOR_DISK };

static enum passage evict(struct store *store, uint32_t queue, uint64_t hash, uint8_t *record,
                          bool leased)
{
    uint32_t weight = weight_of(account_of(record));
    enum spill_result spilled = store->disk ? stub_spill(store, hash, record) : SPILL_REFUSED;

    if (spilled == SPILL_LATER)
        return PASS_WAITS_FOR_DISK;
    if (spilled == SPILL_REFUSED) {
        if (!is_allowed(store, record))
            return PASS_REFUSED;
        store->stats.evictions++;
        store->stats.leases_broken += leased;
        segment_drop(store, hash, record);
    }
    if (!leased)
        store->eviction.spared[queue] = 0;
    leave_ghost(store, queue % TIER_QUEUES, hash, weight);
    return PASSED;
}

/* Takes a record off the front of its queue, one way or another, unless it has to stay for now. */
static enum passage pass_front(struct store *store, struct pass pass, uint64_t hash,
                               uint8_t *record)
{
    uint64_t *spared = store->eviction.spared;
    uint32_t hits = record_hits(record);
    const struct extent *extent = record_extent(record, record_form_of(record));

    if (extent)
        store->queues[pass.queue].passed_stamp = extent->stamp;
    if (has_expired(store, record_expiry_ms(record))) {
        expiry_drop(store, hash, record);
        return PASSED;
    }
    bool leased = is_leased(store, hash, record);
    uint32_t next = hits ? pass.queue | QUEUE_MAIN : pass.queue;
    uint8_t *kept = hits || (leased && !pass.breaks_leases)
                        ? segment_move(store, hash, record, next, TAKER_EVICTION)
                        : NULL;
    if (kept) {
        record_set_hits(kept, hits && pass.counts_hits ? hits - 1 : 0);
        if (!leased)
            spared[next] = 0;
        else if (next == pass.queue)
            spared[next] += weight_of(account_of(kept));
        return PASSED;
    }
    return evict(store, pass.queue, hash, record, leased);
}

/* For when no partition has a key without a lease in this tier. */
static uint32_t last_resort(const struct store *store, enum tier tier)
{
    uint32_t queue = (tier_weight(store, tier) > 0 ? tier : TIER_DEVICE) * TIER_QUEUES;
    bool main_is_better =
        store->queues[queue].weight == 0 ||
        (evict_has_only_leased(store, queue) && !evict_has_only_leased(store, queue | QUEUE_MAIN));

    return main_is_better ? queue | QUEUE_MAIN : queue;
}

uint32_t evict_step(struct store *store, enum tier tier, struct turn turn)
{
    uint32_t queue = turn.exists ? turn.queue : last_resort(store, tier);
    struct pass pass = {.queue = queue,
                        .counts_hits = (queue & QUEUE_MAIN) && balance_counts_hits(store->pool),
                        .breaks_leases = evict_has_only_leased(store, queue)};
    struct segment *front = LIST_FIRST_OF(&store->queues[queue].segments, struct segment, in_queue);
    struct record_batch batch;
    uint16_t cursor = segment_gather(store, front, front->start, false, &batch);

    for (uint32_t i = 0; i < batch.count; i++) {
        uint8_t *record = batch.records[i];
        bool last = front->live == record_size(record);
        enum passage passage = pass_front(store, pass, batch.hashes[i], record);

        if (passage != PASSED) {
            segment_set_start(store, front, (uint16_t)(record - segment_data(store, front)));
            return passage == PASS_REFUSED ? UINT16_MAX : 0;
        }
        if (last) /* the segment may be gone */
            return batch.cost;
    }
    segment_set_start(store, front, cursor);
    return batch.cost;
}
