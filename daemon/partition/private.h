/* A partition's state, and what its files offer each other. */
#pragma once

#include "daemon/partition/partition.h"
#include "daemon/partition/reader.h"
#include "daemon/partition/unsettled.h"

struct partition {
    struct partition_hot hot;
    uint64_t open_until; /* a small change that takes the head no further needs no reader's word */
    uint64_t admitted;   /* the bytes of the change that was let in, and is not in the queue yet */
    struct change_reader *readers;
    struct partition_disk *disk;    /* or NULL */
    struct unsettled *unsettled;    /* there while replies wait */
    struct partition_config config; /* with `evict` as it is now */

    /* With a lead: the operation under way, and the keys that expired as they were read. */
    uint32_t slot;
    bool had_key;
    uint64_t expirations;

    struct change_queue changes; /* open while there are readers */
};

/* readers.c. As partition_admit(), for a delete, which may go on where a put is refused. */
enum status readers_admit_removal(struct partition *partition, size_t key_size);

/* A change was admitted before it is added. */
void readers_add_change(struct partition *partition, enum change_kind kind,
                        const struct lookup *lookup, const struct item *item);

/* Adds an eviction, beside any change that was admitted. False if there is no room for it now. */
bool readers_add_eviction(struct partition *partition, struct bytes key);

/* After the readers or the lead have changed. It fails only if replies have to wait from now on. */
enum status readers_note_change(struct partition *partition, struct error *err);

bool readers_step(struct partition *partition, uint64_t now_ns);
uint64_t readers_next_step_ns(const struct partition *partition);

/* lead.c. These two come before and after a client's change, and the second passes status on. */
enum status lead_begin(struct partition *partition, enum change_kind kind,
                       const struct lookup *lookup, size_t value_size);
enum status lead_end(struct partition *partition, enum status status, enum change_kind kind,
                     const struct lookup *lookup, const struct item *item);

/* Whether the store may drop a key by eviction or expiry. If so, that counts as done. */
bool lead_lets_go(struct partition *partition, struct bytes key, bool evicts);

/* Whether a get that has lost its value may be told a miss, which the other copies then follow. */
bool lead_confirms_loss(struct partition *partition, const struct lookup *lookup);

bool lead_scan(struct partition *partition, const struct slot_set *slots, uint64_t *cursor,
               uint32_t buckets, store_visitor *visit, void *context);
