/* Empties the slots that a worker has lost or is to learn, with one pass over the index for all. */
#include "daemon/replicate/private.h"

enum { STEP_BUCKETS = 32, STEP_BYTES = 4 << 10 };

#define RETRY_NS NS_PER_MS

/* The keys that one step has found to remove. A scan's visitor may not remove them itself. */
struct found_keys {
    const struct replicator *replicator;
    struct encoder keys;
};

static bool add_key(void *context, struct bytes key, const struct item *item)
{
    struct found_keys *found = context;
    const struct replicator *replicator = found->replicator;

    (void)item;
    if (!replicator->holdings[lead_slot_of(&replicator->lead, key)].must_empty)
        return true;
    if (found->keys.size + sizeof(uint16_t) + key.size > found->keys.capacity)
        return false;
    encode_u16(&found->keys, (uint16_t)key.size);
    encode_bytes(&found->keys, key.data, key.size);
    return true;
}

/* Returns false if the disk has to make room first. */
static bool remove_keys(struct replicator *replicator, struct bytes keys)
{
    for (size_t at = 0; at < keys.size;) {
        struct bytes key = bytes_of(keys.data + at + sizeof(uint16_t), load_u16(keys.data + at));
        struct lookup lookup;

        store_prefetch_bucket(partition_store(replicator->partition), key, &lookup);
        if (partition_apply(replicator->partition, lead_slot_of(&replicator->lead, key),
                            CHANGE_DELETE, &lookup, &(struct item){0}) != STATUS_OK)
            return false;
        at += sizeof(uint16_t) + key.size;
    }
    return true;
}

/* A slot that was given up during the pass may have keys in the part that was already done. */
static void end_pass(struct replicator *replicator)
{
    replicator->sweep.wanted = false;
    replicator->sweep.disk_mark = partition_disk_mark(replicator->partition);
    replicator->pass.may_begin = true;
    for (uint32_t slot = 0; slot <= replicator->lead.slot_mask; slot++) {
        struct holding *holding = &replicator->holdings[slot];

        holding->must_empty &= replicator->lead.keys[slot] > 0;
        replicator->sweep.wanted |= holding->must_empty;
    }
}

static bool sweep_on(struct replicator *replicator)
{
    uint8_t buffer[STEP_BYTES];
    struct found_keys found = {replicator, {.data = buffer, .capacity = sizeof buffer}};
    uint64_t cursor = replicator->sweep.cursor;
    bool more = partition_scan_all(replicator->partition, &cursor, STEP_BUCKETS, add_key, &found);

    if (!remove_keys(replicator, encoded(&found.keys))) {
        replicator->sweep.retry_ns = replicator->worker->now_ns + RETRY_NS;
        return false;
    }
    replicator->sweep.cursor = more ? cursor : 0;
    if (!more)
        end_pass(replicator);
    return true;
}

bool sweep_step(struct replicator *replicator)
{
    if (LIKELY(replicator->report.emptied_epoch == replicator->lead.epoch &&
               !replicator->sweep.wanted))
        return false;
    if (replicator->sweep.wanted)
        return sweep_on(replicator);
    if (partition_hurry_disk(replicator->partition, replicator->sweep.disk_mark))
        REPORT(replicator, emptied_epoch, replicator->lead.epoch);
    return false;
}
