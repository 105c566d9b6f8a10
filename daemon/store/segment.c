/* The log: segments, the queues that they form, and the accounts of what lives in them. */
#include "daemon/store/segment_private.h"

enum {
    GATHER_MOST_SKIPPED = 256,
    GATHER_MOST_WEIGHT = 16 << 10,
    SKIPS_IN_COST = 4,
    BYTES_IN_COST = 256,
    GATHER_MOST_BYTES = 32 << 10,
    GATHER_AHEAD = 4 << 10
};

_Static_assert(sizeof(struct segment) <= CACHE_LINE, "a segment is described in one line");

void segment_set_grade(struct store *store, struct segment *segment, uint32_t grade)
{
    list_remove(&segment->in_grade);
    if (segment->grade && list_is_empty(&store->grades[segment->grade - 1]))
        store->grades_in_use &= ~(1U << (segment->grade - 1));
    segment->grade = (uint8_t)grade;
    if (grade) {
        list_append(&store->grades[grade - 1], &segment->in_grade);
        store->grades_in_use |= 1U << (grade - 1);
    }
    store->offer_is_stale = true;
}

void segment_set_start(struct store *store, struct segment *segment, uint16_t start)
{
    uint32_t old_garbage = segment_garbage(segment);

    segment->start = start;
    segment_regrade(store, segment, old_garbage);
}

/* An open segment starts again, so that one key coming and going takes no lock. */
void segment_release(struct store *store, struct segment *segment)
{
    segment_set_start(store, segment, segment->end);
    segment->start = segment->end = 0;
    segment->expiry_ms = NO_TIME;
    list_remove(&segment->in_expiry);
    if (store->expiry.segment == segment)
        store->expiry.segment = NULL;
    if (store->victim == segment)
        store->victim = NULL;
    if (store->clearing.segment == segment)
        stub_clear_after(store, &segment->in_queue);
    store->hot.epoch += 2;
    store->offer_is_stale = true;
    if (store->queues[segment->queue].open == segment) {
        store_u64(segment_data(store, segment) + SEGMENT_STAMP_AT, order_stamp(store, 0));
        return;
    }
    list_remove(&segment->in_queue);
    store->segments--;
    if (segment->queue == QUEUE_STUBS)
        atomic_fetch_sub(&store->pool->stub_blocks, 1);
    blocks_give(store, block_number(store, segment_data(store, segment)));
}

struct segment *segment_open(struct store *store, uint32_t queue, enum taker taker)
{
    uint8_t *data = blocks_take(store, taker);

    if (!data)
        return NULL;
    struct segment *segment = segment_of(store, data);
    *segment = (struct segment){.expiry_ms = NO_TIME, .queue = (uint8_t)queue};
    store_u64(data + SEGMENT_STAMP_AT, order_stamp(store, BLOCK_SIZE_BYTES));
    list_init(&segment->in_grade);
    list_init(&segment->in_expiry);
    list_append(&store->queues[queue].segments, &segment->in_queue);
    store->queues[queue].open = segment;
    store->segments++;
    if (queue == QUEUE_STUBS)
        atomic_fetch_add(&store->pool->stub_blocks, 1);
    store->offer_is_stale = true;
    if (taker == TAKER_WRITE)
        store->hungry = upkeep_pool_is_low(store);
    return segment;
}

void segment_drop(struct store *store, uint64_t hash, uint8_t *record)
{
    struct segment *segment = segment_of(store, record);
    struct account account = account_of(record);

    if (UNLIKELY(leases_exist(&store->leases)))
        lease_end(store, hash);
    index_remove(store, hash, record);
    store->stats.keys--;
    segment_disown(store, segment, account);
    segment_discard(store, segment, record, account.size);
    if (account.extent)
        extent_release(store, account.extent);
}

uint8_t *segment_move(struct store *store, uint64_t hash, uint8_t *record, uint32_t queue,
                      enum taker taker)
{
    struct segment *segment = segment_of(store, record);
    struct account account = account_of(record);
    uint8_t *moved = segment_append(store, queue, account.size, taker);

    if (!moved)
        return NULL;
    copy_small(moved, record, account.size);
    if (UNLIKELY(account.extent))
        account.extent->stamp = order_stamp(store, account.extent->size);
    segment_admit(store, segment_of(store, moved), account);
    index_replace(store, hash, record, index_reference(store, moved, account.size));
    segment_disown(store, segment, account);
    segment_discard(store, segment, record, account.size);
    return moved;
}

/* Each record says where the next begins, so a walk would wait for one line at a time. */
static uint32_t prefetch_log(const uint8_t *data, uint32_t from, uint32_t to)
{
    for (; from < to; from += CACHE_LINE)
        __builtin_prefetch(data + from);
    return from;
}

/* Returns the cursor after the batch. Records passed over have their expiry noted again. */
uint16_t segment_gather(struct store *store, struct segment *segment, uint16_t cursor,
                        bool expired_only, struct record_batch *batch)
{
    uint8_t *data = segment_data(store, segment);
    const struct index_bucket *buckets[BATCH_RECORDS];
    uint32_t most = (uint32_t)cursor + GATHER_MOST_BYTES;
    uint32_t fetched = cursor;
    uint32_t count = 0;
    uint32_t skipped = 0;
    uint32_t weight = 0;

    while (cursor < segment->end && count < BATCH_RECORDS && skipped < GATHER_MOST_SKIPPED &&
           weight < GATHER_MOST_WEIGHT && cursor < most) {
        uint8_t *record = data + cursor;

        fetched = prefetch_log(data, fetched, MIN((uint32_t)cursor + GATHER_AHEAD, segment->end));
        cursor = (uint16_t)(cursor + record_size(record));
        if (record_is_dead(record)) {
            skipped++;
        } else if (expired_only && !store_is_past(store, record_expiry_ms(record))) {
            skipped++;
            store->expiry.survivors++;
            if (record_expiry_ms(record))
                segment_note_expiry(store, segment, record_expiry_ms(record));
        } else {
            batch->records[count] = record;
            batch->hashes[count] = store_hash(&store->hot, record_key(record));
            buckets[count] = store_bucket_of(&store->hot, batch->hashes[count]);
            count++;
            weight += weight_of(account_of(record));
        }
    }
    for (uint32_t i = 0; i < count; i++)
        __builtin_prefetch(buckets[i]);
    for (uint32_t i = 0; i < count; i++)
        __builtin_prefetch(store->hot.base + bucket_link(buckets[i]));
    batch->count = count;
    batch->cost = 1 + count + skipped / SKIPS_IN_COST +
                  MAX(weight, cursor + GATHER_MOST_BYTES - most) / BYTES_IN_COST;
    /* A record may grow over its slack, so no cursor rests between the two. */
    return (uint16_t)(cursor + segment_slack_at(store, segment, data + cursor));
}
