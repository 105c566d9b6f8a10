/*
 * How the memory is divided between probation and main. A key that returns soon after its eviction
 * is a miss that more room in its queue would have saved, so that queue gets some. The division is
 * the whole pool's, since keys that are used together lie in all partitions.
 */
#include "daemon/store/private.h"

/* Probation's share of the weight. */
static const double SHARE_LEAST = 0.03;
static const double SHARE_FIRST = 0.6;
static const double SHARE_MOST = 0.97;
static const double SHARE_IN_SCAN = 0.1;    /* the most while no evicted key returns */
static const double SHARE_FOR_COUNTS = 0.3; /* below it, how often a key was hit matters */

/* How far a returning key moves the share, as a multiple of its own part of the memory. */
static const double PULL_OF_PROBATION = 4;
static const double PULL_OF_MAIN = -4.6;
/* Without this, keys that all return after the same long time would never move it. */
static const double PULL_OF_OLD_GHOST = 0.25;

/*
 * A key that returns from probation shows that the load is no scan, until this many times its
 * weight has joined the queues. All such keys together vouch for a part of the memory at most.
 */
enum { VOUCHED_PER_RETURN = 48, VOUCHED_MEMORY_SHARE = 4 };

static uint64_t memory_size(const struct pool *pool)
{
    return pool->config.size + pool->config.device_size;
}

static double learned_share(const struct pool *pool)
{
    return SHARE_FIRST + atomic_load_explicit(&pool->share_change, memory_order_relaxed);
}

double balance_share(const struct pool *pool)
{
    bool is_scan = atomic_load_explicit(&pool->no_scan_until, memory_order_relaxed) <=
                   atomic_load_explicit(&pool->clock, memory_order_relaxed);

    return is_scan ? MIN(learned_share(pool), SHARE_IN_SCAN) : learned_share(pool);
}

/* Where keys die after a few uses, each further round would only keep a dead one. */
bool balance_counts_hits(const struct pool *pool)
{
    return learned_share(pool) < SHARE_FOR_COUNTS;
}

/* Whether probation would have kept the key if it had all of main's room too. */
static bool is_young(const struct store *store, const struct ghost *ghost)
{
    return ghost->rank == QUEUE_PROBATION &&
           (double)ghost->age_bytes < (double)total_weight(store) * store->eviction.main_share;
}

uint32_t balance_first_rank(const struct store *store, const struct ghost *ghost)
{
    return is_young(store, ghost) ? QUEUE_MAIN : QUEUE_PROBATION;
}

void balance_learn_from(struct store *store, const struct ghost *ghost, uint32_t weight)
{
    struct eviction *eviction = &store->eviction;

    bucket_set(ghost->bucket, ghost->slot, 0, 0);
    if (ghost->age_bytes < total_weight(store) / GHOST_FRESH_SHARE)
        eviction->pull += weight * (ghost->rank == QUEUE_MAIN ? PULL_OF_MAIN : PULL_OF_PROBATION);
    else if (is_young(store, ghost))
        eviction->pull += weight * PULL_OF_OLD_GHOST;
    if (ghost->rank == QUEUE_PROBATION && ghost->age_bytes < total_weight(store))
        eviction->returned_bytes += weight;
}

/* Two partitions that do this at once may lose one's lesson, which later keys make up for. */
void balance_tell_pool(struct store *store, uint64_t clock)
{
    struct eviction *eviction = &store->eviction;
    struct pool *pool = store->pool;

    if (eviction->pull != 0) {
        double share = learned_share(pool) + eviction->pull / (double)memory_size(pool);

        atomic_store_explicit(&pool->share_change,
                              MAX(SHARE_LEAST, MIN(SHARE_MOST, share)) - SHARE_FIRST,
                              memory_order_relaxed);
    }
    if (eviction->returned_bytes > 0) {
        uint64_t until = atomic_load_explicit(&pool->no_scan_until, memory_order_relaxed);

        until = MAX(until, clock) + VOUCHED_PER_RETURN * eviction->returned_bytes;
        atomic_store_explicit(&pool->no_scan_until,
                              MIN(until, clock + memory_size(pool) / VOUCHED_MEMORY_SHARE),
                              memory_order_relaxed);
    }
    eviction->pull = 0;
    eviction->returned_bytes = 0;
    eviction->main_share = 1 - balance_share(pool);
}
