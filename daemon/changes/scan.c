#include "daemon/changes/scan.h"

#include "daemon/store/stub.h"

enum { STEP_BUCKETS = 32, STEP_BYTES = 64 << 10 };

struct scan_visit {
    struct change_queue *queue;
    uint64_t queue_end;
    uint64_t step_end;
    bool blocked;
};

static bool copy_key(void *context, struct bytes key, const struct item *item)
{
    struct scan_visit *visit = context;
    struct change_queue *queue = visit->queue;

    if (UNLIKELY(item->size > STORE_MAX_SMALL) && store_place_of(item).at != 0)
        return true;
    if (queue->head + CHANGE_MAX_SIZE > visit->queue_end ||
        (item->extent && !change_queue_may_pin(queue, item->size))) {
        visit->blocked = true;
        return false;
    }
    if (queue->head >= visit->step_end)
        return false;
    change_queue_add_value(queue, key, item);
    return true;
}

enum scan_result scan_step(struct change_queue *queue, uint64_t *place)
{
    struct scan_visit visit = {queue, change_queue_end(queue), queue->head + STEP_BYTES, false};
    bool more = store_scan(queue->store, place, STEP_BUCKETS, copy_key, &visit);

    change_queue_show(queue);
    if (!more)
        return SCAN_DONE;
    return visit.blocked ? SCAN_BLOCKED : SCAN_MORE;
}

static struct store_stats stats_in_memory(const struct change_queue *queue)
{
    struct store_stats stats;

    store_read_stats(queue->store, &stats);
    stats.keys -= stats.disk_keys;
    stats.live_bytes -= stats.disk_bytes;
    return stats;
}

uint64_t scan_estimate(const struct change_queue *queue)
{
    struct store_stats stats = stats_in_memory(queue);

    return stats.live_bytes + stats.keys * CHANGE_PUT_OVERHEAD;
}

uint64_t scan_bound(const struct change_queue *queue)
{
    struct store_stats stats = stats_in_memory(queue);

    /* Each part of a large value has a head, and the last part of each may be short. */
    uint64_t parts =
        stats.live_bytes / CHANGE_PART_SIZE + MIN(stats.keys, stats.live_bytes / STORE_MAX_SMALL);
    return stats.live_bytes + stats.keys * CHANGE_MAX_OVERHEAD + parts * CHANGE_HEAD_SIZE;
}
