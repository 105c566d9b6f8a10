/*
 * Keeps the partitions' queues in one order, so that the pool evicts as if it had one pair of them.
 * The blocks of a prefix lie in all partitions, and the first to go makes those behind it useless.
 * So a segment or a large value gets a stamp from the pool's clock when it joins a queue, and the
 * partition with the oldest stamp at its front evicts next.
 */
#include "daemon/store/private.h"

enum {
    /* A partition evicts for itself while its front is within this part of the oldest one's age. */
    AGE_TOLERANCE_SHARE = 64,
    HURRIED_TOLERANCE_SHARE = 12,
    SURVEYS_PER_TURNOVER = 256 /* the fewest, while the pool's memory fills once */
};

uint64_t order_stamp(struct store *store, uint64_t joining_bytes)
{
    struct eviction *eviction = &store->eviction;

    if (!store->hot.evict)
        return 0;
    /* The clock moves by a block or more, so that a short value mostly writes nothing shared. */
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

/*
 * The other partitions see a queue's weight in whole blocks, which change rarely. Its owner uses
 * the same figure, since partitions that chose different queues could each leave eviction to
 * another.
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

static struct survey survey_others(const struct store *store, uint32_t queue)
{
    struct survey survey = {.oldest = NO_TIME};

    for (uint32_t i = 0; i < store->pool->config.partitions; i++) {
        const struct peer *peer = &store->pool->peers[i];
        uint64_t front = atomic_load_explicit(&peer->fronts[queue], memory_order_relaxed);

        if (peer == store->peer)
            continue;
        survey.weight += atomic_load_explicit(&peer->weights[queue], memory_order_relaxed);
        if (front < survey.oldest) {
            survey.oldest = front;
            survey.partition = i;
        }
    }
    return survey;
}

static struct turn turn_in(const struct store *store, uint32_t queue, uint64_t clock, bool hurried)
{
    const struct survey *others = &store->eviction.others[queue];
    uint64_t own = front_stamp(store, queue);

    if (own == NO_TIME)
        return (struct turn){others->oldest != NO_TIME, others->partition, queue};

    /* Asking another worker takes longer than evicting. */
    uint64_t oldest = MIN(own, others->oldest);
    uint64_t age = MAX(clock, oldest) - oldest;
    uint64_t tolerance = (hurried ? age / HURRIED_TOLERANCE_SHARE : age / AGE_TOLERANCE_SHARE) +
                         (uint64_t)store->pool->config.partitions * BLOCK_SIZE_BYTES;
    return (struct turn){
        true, own - oldest <= tolerance ? store->config.partition : others->partition, queue};
}

static struct turn turn_by_last_survey(const struct store *store, enum tier tier, uint64_t clock,
                                       bool hurried)
{
    const struct survey *others = store->eviction.others;
    uint32_t probation = tier * TIER_QUEUES + QUEUE_PROBATION;
    uint32_t main_queue = tier * TIER_QUEUES + QUEUE_MAIN;
    uint64_t on_probation = shown_weight(store, probation) + others[probation].weight;
    uint64_t all = on_probation + shown_weight(store, main_queue) + others[main_queue].weight;
    uint32_t heavy =
        (double)on_probation < balance_share(store->pool) * (double)all ? main_queue : probation;
    struct turn turn = turn_in(store, heavy, clock, hurried);

    return turn.exists ? turn : turn_in(store, heavy ^ QUEUE_MAIN, clock, hurried);
}

/*
 * A survey reads a cache line of every partition. So a recent one is used again, for as long as it
 * says that this partition is the one to evict.
 */
struct turn order_next(struct store *store, enum tier tier, bool hurried)
{
    struct eviction *eviction = &store->eviction;
    uint64_t clock = atomic_load_explicit(&store->pool->clock, memory_order_relaxed);

    if (clock < eviction->next_survey[tier]) {
        struct turn turn = turn_by_last_survey(store, tier, clock, hurried);

        if (turn.exists && turn.partition == store->config.partition)
            return turn;
    }
    for (uint32_t queue = tier * TIER_QUEUES; queue < (tier + 1) * TIER_QUEUES; queue++)
        eviction->others[queue] = survey_others(store, queue);
    eviction->next_survey[tier] = clock + store->pool->config.size / SURVEYS_PER_TURNOVER;
    return turn_by_last_survey(store, tier, clock, hurried);
}
