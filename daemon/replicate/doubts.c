/*
 * A primary that fails may leave a change at one backup and not at another. So a backup remembers
 * each changed key until the primary's stamps say that the change is everywhere. What it still
 * remembers at the next term it raises with the new primary, and keeps until that has answered.
 */
#include <stdlib.h>

#include "daemon/replicate/private.h"

/*
 * A source normally has no more records than its primary's outbox has entries. MOST_BYTES bounds
 * those of a primary that sends the same changes again and again.
 */
enum { LEAST_BYTES = 4 << 10, MOST_BYTES = 8 << 20 };

struct record {
    uint64_t serial;
    uint32_t term;
    uint32_t raised_term; /* or 0 */
    uint16_t slot;
    uint16_t key_size;
    bool is_done;
    uint8_t key[];
};

static uint32_t size_for(size_t key_size)
{
    return (uint32_t)ROUND_UP(offsetof(struct record, key) + key_size, _Alignof(struct record));
}

static struct record *record_at(const struct source *source, uint32_t at)
{
    return (struct record *)(void *)(source->bytes + at);
}

static struct bytes key_of(const struct record *record)
{
    return bytes_of(record->key, record->key_size);
}

#define EACH_RECORD(record, source)                                                                \
    for (struct record * (record) = (source)->bytes ? record_at(source, (source)->start) : NULL;   \
         (record) && (record) < record_at(source, (source)->end);                                  \
         (record) = (struct record *)(void *)((uint8_t *)(record) + size_for((record)->key_size)))

static bool has_live_primary(const struct replicator *replicator, uint32_t slot)
{
    return map_of(replicator)->slots[slot].copies[0].state == COPY_IN_SYNC;
}

/* Forgets the oldest records that are done, or whose changes lie before `doubtful`. */
static void forget(const struct replicator *replicator, struct source *source, uint64_t doubtful)
{
    while (source->start < source->end) {
        const struct record *record = record_at(source, source->start);

        if (!record->is_done && (record->serial >= doubtful ||
                                 record->term != replicator->holdings[record->slot].term ||
                                 !has_live_primary(replicator, record->slot)))
            return;
        source->start += size_for(record->key_size);
    }
    source->start = source->end = 0;
}

static bool make_room(struct source *source, uint32_t size)
{
    uint32_t used = source->end - source->start;

    if (source->end + size <= source->capacity)
        return true;
    if (2 * (used + size) > source->capacity) {
        uint32_t capacity = MAX(2 * source->capacity, (uint32_t)LEAST_BYTES);
        uint8_t *bytes = capacity <= MOST_BYTES ? realloc(source->bytes, capacity) : NULL;

        if (!bytes)
            return false;
        source->bytes = bytes;
        source->capacity = capacity;
    }
    memmove(source->bytes, source->bytes + source->start, used);
    source->start = 0;
    source->end = used;
    return true;
}

bool doubts_remember(struct replicator *replicator, struct source *source,
                     const struct stamp *stamp, uint32_t slot, struct bytes key)
{
    forget(replicator, source, stamp->doubtful);
    /* A change that had to wait for the store comes here again, and needs no second record. */
    if (source->end > 0 && record_at(source, source->last)->serial == stamp->serial &&
        record_at(source, source->last)->term == replicator->holdings[slot].term)
        return true;
    if (!make_room(source, size_for(key.size)))
        return false;

    struct record *record = record_at(source, source->last = source->end);
    record->serial = stamp->serial;
    record->term = replicator->holdings[slot].term;
    record->raised_term = 0;
    record->slot = (uint16_t)slot;
    record->key_size = (uint16_t)key.size;
    record->is_done = false;
    copy_small(record->key, key.data, key.size);
    source->end += size_for(key.size);
    return true;
}

/* The sources that have records, one after the other from *place, which starts at 0. */
static struct source *next_source(const struct replicator *replicator, uint32_t *place)
{
    while (*place < map_of(replicator)->member_count * WIRE_MAX_WORKERS) {
        struct source *sources = replicator->sources[*place / WIRE_MAX_WORKERS];
        uint32_t worker = *place % WIRE_MAX_WORKERS;

        *place += sources ? 1 : WIRE_MAX_WORKERS;
        if (sources && sources[worker].end > 0)
            return &sources[worker];
    }
    return NULL;
}

void doubts_take_answer(struct replicator *replicator, uint32_t slot, struct bytes key)
{
    uint32_t place = 0;

    for (struct source *source; (source = next_source(replicator, &place));) {
        EACH_RECORD(record, source)
        {
            if (!record->is_done && record->slot == slot &&
                record->raised_term == replicator->holdings[slot].term &&
                bytes_equal(key_of(record), key)) {
                record->is_done = true;
                forget(replicator, source, 0);
                return;
            }
        }
    }
}

void doubts_answer(struct replicator *replicator, uint32_t slot, const struct lookup *lookup)
{
    replicator->outbox.is_answering = true;
    partition_restate(replicator->partition, slot, lookup);
    replicator->outbox.is_answering = false;
}

/* Returns false if the outbox has no room yet, or the value has yet to come from the disk tier. */
static bool raise_doubt(struct replicator *replicator, struct record *record)
{
    const struct holding *holding = &replicator->holdings[record->slot];
    struct lookup lookup;

    record->is_done |= holding->role < ROLE_LEARNER || record->term < holding->since_term;
    if (record->is_done || record->term == holding->term || record->raised_term == holding->term ||
        !has_live_primary(replicator, record->slot))
        return true;
    if (!outbox_has_room(&replicator->outbox, OUTBOX_FOR_NODE, 0))
        return false;

    store_prefetch_bucket(partition_store(replicator->partition), key_of(record), &lookup);
    if (holding->role == ROLE_PRIMARY && !partition_fetch_key(replicator->partition, &lookup))
        return false;

    record->raised_term = holding->term;
    if (holding->role == ROLE_PRIMARY) {
        record->is_done = true;
        doubts_answer(replicator, record->slot, &lookup);
    } else {
        struct entry what = {.code = OP_DOUBT, .slot = record->slot, .key = key_of(record)};

        outbox_add(replicator, &what, &holding->primary, 1);
    }
    return true;
}

static bool raise_all(struct replicator *replicator)
{
    uint32_t place = 0;

    for (struct source *source; (source = next_source(replicator, &place));) {
        EACH_RECORD(record, source)
        if (!raise_doubt(replicator, record))
            return false;
        forget(replicator, source, 0);
    }
    return true;
}

bool doubts_step(struct replicator *replicator)
{
    uint64_t serial = replicator->outbox.serial;
    member_set doubted = NO_MEMBERS;

    if (LIKELY(!member_any(&replicator->report.doubted)))
        return false;
    if (replicator->has_doubts)
        replicator->has_doubts = !raise_all(replicator);
    EACH_MEMBER (member, replicator->live_streams)
        member_put(&doubted, member, replicator->streams[member]->doubts > 0);
    if (!replicator->has_doubts && !member_same(&doubted, &replicator->report.doubted)) {
        replicator->report.doubted = doubted;
        replicator->report_changed = true;
    }
    return replicator->outbox.serial != serial;
}
