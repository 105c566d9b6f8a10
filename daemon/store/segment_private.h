/*
 * The log: segments, and the accounts of what lives in them. What every write needs is inline, and
 * segment.c has the rest. What segment_append() returns is written, then passed to segment_admit().
 */
#pragma once

#include "daemon/store/private.h"

/* How far ahead of an append the log's lines are fetched, so that no write waits for them. */
enum { SEGMENT_LOOKAHEAD = 32 * CACHE_LINE };

struct segment *segment_open(struct store *store, uint32_t queue, enum taker taker);
void segment_release(struct store *store, struct segment *segment);
void segment_set_grade(struct store *store, struct segment *segment, uint32_t grade);
void segment_set_start(struct store *store, struct segment *segment, uint16_t start);
void segment_drop(struct store *store, uint64_t hash, uint8_t *record);
uint8_t *segment_move(struct store *store, uint64_t hash, uint8_t *record, uint32_t queue,
                      enum taker taker);
uint16_t segment_gather(struct store *store, struct segment *segment, uint16_t cursor,
                        bool expired_only, struct record_batch *batch);

/* Not what lies before `start`, which is freed when cleaning or eviction gets to the end. */
STORE_INLINE uint32_t segment_garbage(const struct segment *segment)
{
    return (uint32_t)MAX(0, segment->end - segment->start - segment->live);
}

STORE_INLINE void segment_regrade(struct store *store, struct segment *segment,
                                  uint32_t old_garbage)
{
    uint32_t garbage = segment_garbage(segment);
    uint32_t grade = (garbage * GARBAGE_GRADES + BLOCK_SIZE_BYTES - 1) / BLOCK_SIZE_BYTES;

    store->garbage = store->garbage + garbage - old_garbage;
    if (UNLIKELY(grade != segment->grade))
        segment_set_grade(store, segment, grade);
}

STORE_INLINE uint8_t *segment_append(struct store *store, uint32_t queue, uint32_t size,
                                     enum taker taker)
{
    struct segment *segment = store->queues[queue].open;

    /* The open segment may be a spare that the cleaner needs all of. */
    if (taker == TAKER_WRITE && UNLIKELY(store->spare_count < SPARE_BLOCKS) &&
        !blocks_restock(store))
        return NULL;
    if (UNLIKELY(!segment || segment->end + size > SEGMENT_CAPACITY))
        segment = segment_open(store, queue, taker);
    if (!segment)
        return NULL;
    uint8_t *record = segment_data(store, segment) + segment->end;
    segment->end = (uint16_t)(segment->end + size);
    segment->live = (uint16_t)(segment->live + size);
    for (uint32_t at = 0; at < MIN(size, SEGMENT_LOOKAHEAD); at += CACHE_LINE)
        prefetch_for_store(record + SEGMENT_LOOKAHEAD + at);
    return record;
}

STORE_INLINE void segment_note_expiry(struct store *store, struct segment *segment,
                                      uint64_t expires_at_ms)
{
    segment->expiry_ms = MIN(segment->expiry_ms, expires_at_ms);
    if (UNLIKELY(expires_at_ms < store->expiry.next_ms)) {
        store->expiry.next_ms = expires_at_ms;
        store->offer_is_stale = true;
    }
    if (UNLIKELY(list_is_empty(&segment->in_expiry))) {
        list_append(&store->expiry.waiting, &segment->in_expiry);
        store->offer_is_stale = true;
    }
}

STORE_INLINE void segment_admit(struct store *store, struct segment *segment,
                                struct account account)
{
    store->queues[segment->queue].weight += weight_of(account);
    store->stats.live_bytes += account.payload;
    if (account.extent)
        account.extent->records++;
    if (UNLIKELY(account.on_disk)) {
        store->stats.disk_keys++;
        store->stats.disk_bytes += account.payload;
    }
    if (account.expiry_ms)
        segment_note_expiry(store, segment, account.expiry_ms);
}

/* Undoes segment_admit(). The caller passes the record's extent to extent_release() afterwards. */
STORE_INLINE void segment_disown(struct store *store, const struct segment *segment,
                                 struct account account)
{
    store->queues[segment->queue].weight -= weight_of(account);
    store->stats.live_bytes -= account.payload;
    if (account.extent)
        account.extent->records--;
    if (UNLIKELY(account.on_disk)) {
        store->stats.disk_keys--;
        store->stats.disk_bytes -= account.payload;
    }
}

STORE_INLINE void segment_discard(struct store *store, struct segment *segment, uint8_t *record,
                                  uint32_t size)
{
    uint32_t old_garbage = segment_garbage(segment);

    store_u16(record, (uint16_t)(RECORD_DEAD | size));
    segment->live = (uint16_t)(segment->live - size);
    segment_regrade(store, segment, old_garbage);
    if (UNLIKELY(segment->live == 0))
        segment_release(store, segment);
}

/* The size of the slack that starts where a record ends, or 0. */
STORE_INLINE uint32_t segment_slack_at(const struct store *store, const struct segment *segment,
                                       const uint8_t *at)
{
    return at < segment_data(store, segment) + segment->end ? record_slack_size(at) : 0;
}

/* For a record that was rewritten in place. `room` is its old size and its slack together. */
STORE_INLINE void segment_resize(struct store *store, struct segment *segment, uint8_t *record,
                                 uint32_t old_size, uint32_t size, uint32_t room)
{
    uint32_t old_garbage = segment_garbage(segment);

    if (size < room)
        store_u16(record + size, (uint16_t)(RECORD_SLACK | (room - size)));
    segment->live = (uint16_t)(segment->live + size - old_size);
    segment_regrade(store, segment, old_garbage);
}
