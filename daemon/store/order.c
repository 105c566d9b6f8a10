/*
 * Keeps the partitions' queues in one order, so that the pool evicts as if it had one pair of them.
 * The blocks of a prefix lie in all partitions, and the first to go makes those behind it useless.
 * So a segment or a large value gets a stamp from the pool's clock when it joins a queue, and the
 * partition with the oldest stamp at its front evicts next.
 */
#include "daemon/store/private.h"

/* A partition evicts for itself while its front is within this part of the oldest one's age. */
enum { AGE_TOLERANCE_SHARE = 64 };

uint64_t order_stamp(struct store *store, uint64_t joining_bytes)
{
    struct eviction *eviction = &store->eviction;

    if (!store->hot.evict)
        return 0;
    /* The clock moves by whole blocks or more, so that a short value mostly writes nothing shared.
     */
    eviction->unclocked_bytes += joining_bytes;
    if (eviction->unclocked_bytes < BLOCK_SIZE_BYTES)
        return atomic_load_explicit(&store->pool->clock, memory_order_relaxed);
    uint64_t clock = atomic_fetch_add_explicit(&store->pool->clock, eviction->unclocked_bytes,
                                               memory_order_relaxed);
    eviction->unclocked_bytes = 0;
    balance_tell_pool(store, clock);
    return clock;
}

/* NO_TIME if the queue has nothing to give. A small record is as old as what came before it. */
static uint64_t front_stamp(const struct store *store, uint32_t queue)
{
    if (evict_is_resting(store) || evict_has_only_leased(store, queue))
        return NO_TIME;
    const struct segment *front =
        LIST_FIRST_OF(&store->queues[queue].segments, struct segment, in_queue);
    const uint8_t *data = segment_data(store, front);
    const uint8_t *record = data + front->start;
    const struct extent *extent = front->start < front->end && !record_is_dead(record)
                                      ? record_extent(record, record_form_of(record))
                                      : NULL;
    uint64_t stamp = MAX(load_u64(data + SEGMENT_STAMP_AT), store->queues[queue].passed_stamp);

    return extent ? MAX(stamp, extent->stamp) : stamp;
}

/* Others see it in whole blocks, which change rarely. All must see the same, or none might evict.
 */
static uint64_t shown_weight(const struct store *store, uint32_t queue)
{
    uint64_t weight = store->queues[queue].weight;

    return store->pool->config.partitions == 1
               ? weight
               : (weight + BLOCK_SIZE_BYTES / 2) / BLOCK_SIZE_BYTES * BLOCK_SIZE_BYTES;
}

void order_publish(struct store *store)
{
    for (uint32_t queue = 0; store->pool->config.partitions > 1 && queue < QUEUES; queue++) {
        peer_publish(&store->peer->fronts[queue], front_stamp(store, queue));
        peer_publish(&store->peer->weights[queue], shown_weight(store, queue));
    }
}

/* One of the two queues, over all partitions. */
struct survey {
    uint64_t weight;
    uint64_t oldest;
    uint32_t partition;
};

static struct survey survey_of(const struct store *store, uint32_t queue)
{
    const struct pool *pool = store->pool;
    uint64_t own = front_stamp(store, queue);
    struct survey survey = {shown_weight(store, queue), own, store->config.partition};

    for (uint32_t i = 0; i < pool->config.partitions; i++) {
        const struct peer *peer = &pool->peers[i];
        uint64_t front = atomic_load_explicit(&peer->fronts[queue], memory_order_relaxed);

        if (peer == store->peer)
            continue;
        survey.weight += atomic_load_explicit(&peer->weights[queue], memory_order_relaxed);
        if (front < survey.oldest) {
            survey.oldest = front;
            survey.partition = i;
        }
    }
    if (own == NO_TIME || survey.partition == store->config.partition)
        return survey;

    /* Asking another worker takes longer than evicting. */
    uint64_t age = atomic_load_explicit(&pool->clock, memory_order_relaxed) - survey.oldest;
    if (own - survey.oldest <=
        age / AGE_TOLERANCE_SHARE + (uint64_t)pool->config.partitions * BLOCK_SIZE_BYTES)
        survey.partition = store->config.partition;
    return survey;
}

struct turn order_next(const struct store *store, enum tier tier)
{
    struct survey probation = survey_of(store, tier * TIER_QUEUES + QUEUE_PROBATION);
    struct survey main = survey_of(store, tier * TIER_QUEUES + QUEUE_MAIN);
    bool main_is_heavy = (double)probation.weight <
                         balance_share(store->pool) * (double)(probation.weight + main.weight);

    if (main.oldest != NO_TIME && (main_is_heavy || probation.oldest == NO_TIME))
        return (struct turn){true, main.partition, tier * TIER_QUEUES + QUEUE_MAIN};
    return (struct turn){probation.oldest != NO_TIME, probation.partition,
                         tier * TIER_QUEUES + QUEUE_PROBATION};
}
