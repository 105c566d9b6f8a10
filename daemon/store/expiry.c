/*
 * Frees expired keys that nobody reads. Each segment knows its earliest expiry, and a pass sweeps
 * those whose time has come. The more records a pass looked at in vain, the later the next begins.
 */
#include "daemon/store/segment_private.h"

enum {
    PASS_LEAST_GAP_MS = 100,
    ASK_AGAIN_MS = 500,           /* about a key that the owner would not let go */
    SURVIVORS_PER_MS_IDLE = 1000, /* under one percent of a core */
    SURVIVORS_PER_MS_EVICTING = 8000,
    /* A pass that finds less than this is no way to make room, and a cache evicts beside it. */
    POOR_SURVIVORS_PER_DROP = 32,
    POOR_LEAST_SURVIVORS = 8192
};

void expiry_drop(struct store *store, uint64_t hash, uint8_t *record)
{
    store->stats.expirations++;
    segment_drop(store, hash, record);
}

static bool pass_is_under_way(const struct expiry *expiry)
{
    return expiry->segment || !list_is_empty(&expiry->unswept);
}

static bool pass_is_poor(const struct expiry *expiry)
{
    return expiry->survivors > POOR_LEAST_SURVIVORS + POOR_SURVIVORS_PER_DROP * expiry->dropped;
}

uint64_t expiry_due_ms(const struct store *store, enum urge urge)
{
    const struct expiry *expiry = &store->expiry;
    uint64_t gap_ms;

    if (pass_is_under_way(expiry))
        return urge != URGE_IDLE && store->hot.evict && pass_is_poor(expiry) ? NO_TIME : 0;
    if (list_is_empty(&expiry->waiting))
        return NO_TIME;
    /* No write is refused while an expired key holds memory; nor does a clock set back delay. */
    if ((urge == URGE_NOW && !store->hot.evict) || expiry->pass_ms > store->hot.now_ms)
        return expiry->next_ms;
    if (urge == URGE_IDLE)
        gap_ms = PASS_LEAST_GAP_MS + expiry->survivors / SURVIVORS_PER_MS_IDLE;
    else
        gap_ms = expiry->survivors / SURVIVORS_PER_MS_EVICTING;
    return MAX(expiry->next_ms, expiry->pass_ms + gap_ms);
}

static void begin_pass(struct store *store)
{
    struct expiry *expiry = &store->expiry;

    /* Moves all the segments to `unswept` at once: it joins their ring, and `waiting` leaves it. */
    list_append(&expiry->waiting, &expiry->unswept);
    list_remove(&expiry->waiting);
    expiry->next_ms = NO_TIME;
    expiry->pass_ms = store->hot.now_ms;
    expiry->survivors = expiry->dropped = 0;
}

static void look_at_next_segment(struct store *store)
{
    struct expiry *expiry = &store->expiry;
    struct segment *segment = LIST_FIRST_OF(&expiry->unswept, struct segment, in_expiry);

    list_remove(&segment->in_expiry);
    if (segment->expiry_ms > store->hot.now_ms) {
        expiry->survivors++;
        segment_note_expiry(store, segment, segment->expiry_ms);
        return;
    }
    segment->expiry_ms = NO_TIME;
    expiry->segment = segment;
    expiry->cursor = segment->start;
}

uint32_t expiry_step(struct store *store)
{
    struct expiry *expiry = &store->expiry;
    struct record_batch batch;

    if (!pass_is_under_way(expiry))
        begin_pass(store);
    if (!expiry->segment) {
        look_at_next_segment(store);
        return 2;
    }

    struct segment *segment = expiry->segment;
    expiry->cursor = segment_gather(store, segment, expiry->cursor, true, &batch);
    if (expiry->cursor == segment->end)
        expiry->segment = NULL;
    for (uint32_t i = 0; i < batch.count; i++) {
        if (!store->config.may_expire ||
            store->config.may_expire(store->config.context, record_key(batch.records[i]))) {
            expiry_drop(store, batch.hashes[i], batch.records[i]);
            expiry->dropped++;
        } else {
            segment_note_expiry(store, segment, store->hot.now_ms + ASK_AGAIN_MS);
            expiry->survivors++;
        }
    }
    return batch.cost;
}
