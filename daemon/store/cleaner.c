/* Frees the segment with the most garbage, by moving what lives in it to the end of its queue. */
#include "daemon/store/segment_private.h"

/* The least garbage that is worth the copying. A cache would rather evict than copy much. */
static uint32_t least_grade(const struct store *store, enum urge urge)
{
    if (urge == URGE_IDLE)
        return GARBAGE_GRADES / 2 + 1;
    if (store->hot.evict)
        return GARBAGE_GRADES / 4;
    return urge == URGE_SOON ? GARBAGE_GRADES / 8 : 1;
}

bool cleaner_has_work(const struct store *store, enum urge urge)
{
    /* With memory to spare, garbage may ripen until it is a third of the log. */
    if (urge == URGE_IDLE && 3 * store->garbage < (store->segments + QUEUES) * BLOCK_SIZE_BYTES)
        return false;
    return store->spare_count > 0 && store->grades_in_use >> (least_grade(store, urge) - 1) != 0;
}

static void choose_victim(struct store *store)
{
    int best = 31 - __builtin_clz(store->grades_in_use);
    struct segment *victim = LIST_FIRST_OF(&store->grades[best], struct segment, in_grade);
    struct segment_queue *queue = &store->queues[victim->queue];

    if (queue->open == victim)
        queue->open = NULL;
    store->victim = victim;
}

/*
 * A move cannot fail. The victim fits in one spare, no write appends while a spare is out, and no
 * other upkeep takes a spare for records until the victim is free.
 */
uint32_t cleaner_step(struct store *store)
{
    struct record_batch batch;

    if (!store->victim)
        choose_victim(store);
    struct segment *victim = store->victim;
    uint16_t cursor = segment_gather(store, victim, victim->start, false, &batch);

    for (uint32_t i = 0; i < batch.count; i++) {
        uint8_t *record = batch.records[i];

        if (has_expired(store, record_expiry_ms(record))) {
            expiry_drop(store, batch.hashes[i], record);
        } else {
            store->stats.cleaned_bytes += record_size(record);
            bool moved = segment_move(store, batch.hashes[i], record, victim->queue, TAKER_UPKEEP);
            ASSERT(moved);
        }
    }
    if (store->victim)
        segment_set_start(store, victim, cursor);
    return batch.cost;
}
