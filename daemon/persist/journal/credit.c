#include "daemon/persist/journal/credit.h"

#include "daemon/changes/scan.h"

enum status credit_check(struct journal_shared *shared, struct credit *credit, uint64_t size)
{
    uint64_t end = change_queue_bytes(shared->changes) + size;

    if (end >= SHARED_GET(credit, refused))
        return STATUS_STORAGE;
    if (end <= SHARED_GET(credit, granted))
        return STATUS_OK;

    /* The least that anyone waits for goes first: a larger wish must not starve it. */
    uint64_t wanted = SHARED_GET(credit, wanted);
    if (wanted == 0 || end < wanted) {
        credit_show_size(shared);
        SHARED_SET(credit, wanted, end);
        shared_wake_writer(shared);
    }
    return STATUS_AGAIN;
}

void credit_show_size(struct journal_shared *shared)
{
    struct change_queue *queue = shared->changes;
    struct store_stats stats;

    store_read_stats(queue->store, &stats);
    uint64_t base = scan_bound(queue) - change_queue_bytes(queue);
    bool shrank = stats.keys < SHARED_GET(shared, keys);

    change_queue_show(queue);
    SHARED_SET(shared, snapshot_base, base);
    SHARED_SET(shared, keys, stats.keys);
    if (shrank)
        shared_wake_writer(shared);
}
