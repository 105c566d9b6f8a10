/* The log: segments, the queues that they form, and the accounts of what lives in them. */
#include "daemon/store/private.h"

enum {
    GATHER_MOST_SKIPPED = 256,
    GATHER_MOST_WEIGHT = 16 << 10,
    SKIPS_IN_COST = 4,
    BYTES_IN_COST = 256,
    LINES_AHEAD = 8
};

_Static_assert(sizeof(struct segment) <= CACHE_LINE, "a segment is described in one line");

static uint64_t payload_of(const uint8_t *record)
{
    const struct extent *extent = record_extent(record);

    return record_key(record).size + (extent ? extent->size : record_value(record).size);
}

/* Not what lies before `start`, which is freed when cleaning or eviction gets to the end. */
static uint32_t garbage_of(const struct segment *segment)
{
    return (uint32_t)MAX(0, segment->end - segment->start - segment->live);
}

static void regrade(struct store *store, struct segment *segment, uint32_t old_garbage)
{
    uint32_t garbage = garbage_of(segment);
    uint32_t grade = (garbage * GARBAGE_GRADES + BLOCK_SIZE_BYTES - 1) / BLOCK_SIZE_BYTES;

    store->garbage = store->garbage + garbage - old_garbage;
    if (grade == segment->grade)
        return;
    list_remove(&segment->in_grade);
    if (segment->grade && list_is_empty(&store->grades[segment->grade - 1]))
        store->grades_in_use &= ~(1U << (segment->grade - 1));
    segment->grade = (uint8_t)grade;
    if (grade) {
        list_append(&store->grades[grade - 1], &segment->in_grade);
        store->grades_in_use |= 1U << (grade - 1);
    }
}

void segment_set_start(struct store *store, struct segment *segment, uint16_t start)
{
    uint32_t old_garbage = garbage_of(segment);

    segment->start = start;
    regrade(store, segment, old_garbage);
}

/* An open segment starts again, so that one key coming and going takes no lock. */
static void release(struct store *store, struct segment *segment)
{
    segment_set_start(store, segment, segment->end);
    segment->start = segment->end = 0;
    segment->expiry_ms = NO_TIME;
    list_remove(&segment->in_expiry);
    if (store->expiry.segment == segment)
        store->expiry.segment = NULL;
    if (store->victim == segment)
        store->victim = NULL;
    store->hot.epoch += 2;
    if (store->queues[segment->queue].open == segment)
        return;
    list_remove(&segment->in_queue);
    store->segments--;
    blocks_give(store, block_number(store, segment_data(store, segment)));
}

static struct segment *open_segment(struct store *store, uint32_t queue, enum taker taker)
{
    uint8_t *data = blocks_take(store, taker);

    if (!data)
        return NULL;
    struct segment *segment = segment_of(store, data);
    *segment = (struct segment){.expiry_ms = NO_TIME, .queue = (uint8_t)queue};
    list_init(&segment->in_grade);
    list_init(&segment->in_expiry);
    list_append(&store->queues[queue].segments, &segment->in_queue);
    store->queues[queue].open = segment;
    store->segments++;
    if (taker == TAKER_WRITE)
        store->hungry = upkeep_pool_is_low(store);
    return segment;
}

uint8_t *segment_append(struct store *store, uint32_t queue, uint32_t size, enum taker taker)
{
    struct segment *segment = store->queues[queue].open;

    /* The open segment may be a spare that the cleaner needs all of. */
    if (taker == TAKER_WRITE && !blocks_restock(store))
        return NULL;
    if (!segment || segment->end + size > SEGMENT_CAPACITY)
        segment = open_segment(store, queue, taker);
    if (!segment)
        return NULL;
    uint8_t *record = segment_data(store, segment) + segment->end;
    segment->end = (uint16_t)(segment->end + size);
    segment->live = (uint16_t)(segment->live + size);
    return record;
}

void segment_admit(struct store *store, const uint8_t *record)
{
    struct segment *segment = segment_of(store, record);
    struct extent *extent = record_extent(record);

    store->queues[segment->queue].weight += weight_of(record);
    store->stats.live_bytes += payload_of(record);
    if (extent)
        extent->records++;
    if (record_expiry_ms(record))
        expiry_note(store, segment, record_expiry_ms(record));
}

/* Undoes segment_admit(). The caller passes the record's extent to extent_release() afterwards. */
void segment_disown(struct store *store, const uint8_t *record)
{
    struct extent *extent = record_extent(record);

    store->queues[segment_of(store, record)->queue].weight -= weight_of(record);
    store->stats.live_bytes -= payload_of(record);
    if (extent)
        extent->records--;
}

void segment_discard(struct store *store, uint8_t *bytes, uint32_t size)
{
    struct segment *segment = segment_of(store, bytes);
    uint32_t old_garbage = garbage_of(segment);

    record_set_dead(bytes, size);
    segment->live = (uint16_t)(segment->live - size);
    regrade(store, segment, old_garbage);
    if (segment->live == 0)
        release(store, segment);
}

void segment_drop(struct store *store, uint64_t hash, uint8_t *record)
{
    struct extent *extent = record_extent(record);

    index_remove(store, hash, record);
    store->stats.keys--;
    segment_disown(store, record);
    segment_discard(store, record, record_size(record));
    if (extent)
        extent_release(store, extent);
}

uint8_t *segment_move(struct store *store, uint64_t hash, uint8_t *record, uint32_t queue,
                      enum taker taker)
{
    uint32_t size = record_size(record);
    uint8_t *moved = segment_append(store, queue, size, taker);

    if (!moved)
        return NULL;
    copy_small(moved, record, size);
    segment_admit(store, moved);
    index_replace(store, hash, record, moved);
    segment_disown(store, record);
    segment_discard(store, record, size);
    return moved;
}

/* Returns the cursor after the batch. Records passed over have their expiry noted again. */
uint16_t segment_gather(struct store *store, struct segment *segment, uint16_t cursor,
                        bool expired_only, struct record_batch *batch)
{
    uint8_t *data = segment_data(store, segment);
    uint32_t skipped = 0;
    uint32_t weight = 0;

    batch->count = 0;
    while (cursor < segment->end && batch->count < BATCH_RECORDS && skipped < GATHER_MOST_SKIPPED &&
           weight < GATHER_MOST_WEIGHT) {
        uint8_t *record = data + cursor;

        __builtin_prefetch(record + (size_t)LINES_AHEAD * CACHE_LINE);
        cursor = (uint16_t)(cursor + record_size(record));
        if (record_is_dead(record)) {
            skipped++;
        } else if (expired_only && !is_past_its_time(store, record_expiry_ms(record))) {
            skipped++;
            store->expiry.survivors++;
            if (record_expiry_ms(record))
                expiry_note(store, segment, record_expiry_ms(record));
        } else {
            uint64_t hash = store_hash(&store->hot, record_key(record));

            __builtin_prefetch(store_bucket_of(&store->hot, hash));
            batch->records[batch->count] = record;
            batch->hashes[batch->count++] = hash;
            weight += weight_of(record);
        }
    }
    batch->cost = 1 + batch->count + skipped / SKIPS_IN_COST + weight / BYTES_IN_COST;
    return cursor;
}
