/*
 * A partition in a managed cluster. Its store then holds keys that it leads and keys that it only
 * backs up, so a hit proves nothing, and every operation asks whether its slot is being served.
 * Replication provides a `struct lead`, which says that and takes each change for the other copies.
 *
 * Threads: the partition's worker.
 */
#pragma once

#include "daemon/changes/change.h"
#include "proto/wire/listing.h"

struct partition;
struct lead;

#define LEAD_CLOSED UINT32_MAX

struct lead_write {
    uint32_t slot;
    uint64_t size;   /* of its key and value */
    uint64_t growth; /* of that over the key's old ones */
    bool removes;
};

struct lead_ops {
    /* Before each batch, once its requests have been collected. Brings open_terms up to date. */
    void (*check_leases)(struct lead *lead);

    /* Why a slot is not open to the caller. STATUS_AGAIN if it soon may be. */
    enum status (*explain)(struct lead *lead, uint32_t slot);

    /* Whether another member leads the slot, and has done so since the caller's epoch. */
    bool (*follows)(struct lead *lead, uint32_t slot);

    /* Whether the other copies can take a client's write. */
    enum status (*admit)(struct lead *lead, const struct lead_write *write);

    /* Whether it leads the slot, and could send a removal of the node's own making now. */
    bool (*may_remove)(struct lead *lead, uint32_t slot);

    /* Sends a change that one of those two allowed. Returns its mark, or 0 if nothing need wait. */
    uint64_t (*add)(struct lead *lead, uint32_t slot, enum change_kind kind, struct bytes key,
                    const struct item *item);

    /* An operation from another member. *item has its value, if it has one. */
    enum status (*take)(struct lead *lead, const struct wire_op *op, const struct lookup *lookup,
                        struct item *item);

    uint64_t (*next_step_ns)(const struct lead *lead);
};

struct lead {
    const struct lead_ops *ops;
    uint32_t slot_mask;
    uint32_t epoch;        /* of the worker's map */
    uint32_t caller_epoch; /* of the lane whose operations run: the pipeline sets it */
    uint64_t mark;         /* these two are as partition_mark() and partition_settled() */
    uint64_t settled;
    uint64_t led_keys;

    uint32_t open_terms[SLOT_COUNT]; /* the term of a slot that is being served, or LEAD_CLOSED */
    uint32_t keys[SLOT_COUNT];       /* the partition counts them */
    bool leads[SLOT_COUNT];
    bool has_holes[SLOT_COUNT]; /* a cache may lack keys that the slot's other copies have */
};

/* Counts the keys that the store has. lead must last until partition_stop_leading(). */
enum status partition_start_leading(struct partition *partition, struct lead *lead,
                                    struct error *err);
void partition_stop_leading(struct partition *partition);

static inline uint32_t lead_slot_of(const struct lead *lead, struct bytes key)
{
    return (uint32_t)placement_hash(key) & lead->slot_mask;
}

static inline bool lead_is_open(const struct lead *lead, uint32_t slot)
{
    return lead->open_terms[slot] <= lead->caller_epoch;
}

/*
 * A change that passes no rule and goes to no other member: a primary's, or the emptying of a slot.
 * A put keeps its version, and a touch applies to that version only. A missing key is no failure.
 */
enum status partition_apply(struct partition *partition, uint32_t slot, enum change_kind kind,
                            const struct lookup *lookup, struct item *item);

/*
 * Sends the key as it is here, or its removal. There must be room, as may_remove() says, and
 * partition_fetch_key() must just have returned true.
 */
void partition_restate(struct partition *partition, uint32_t slot, const struct lookup *lookup);

/*
 * Narrows head->slots to those that are being served to the caller, or with `of_backups` to those
 * that it follows, and fills in the rest of *head. If none is left, the status says why.
 */
enum status partition_cover(struct partition *partition, bool of_backups,
                            struct listing_head *head);

/* As store_scan(), over the keys of all slots. */
bool partition_scan_all(struct partition *partition, uint64_t *cursor, uint32_t buckets,
                        store_visitor *visit, void *context);

/* Raises the version that the next write will get. */
void partition_skip_versions(struct partition *partition, uint64_t next_version);

/* The place of the last change among those that the disk gets, a backup's too. */
uint64_t partition_disk_mark(const struct partition *partition);

/* The place up to which a reply need not wait for the disk. */
uint64_t partition_disk_settled(const struct partition *partition);

/* Whether all up to that place is on the disk, in any mode. If not, the worker is woken when it is.
 */
bool partition_hurry_disk(struct partition *partition, uint64_t mark);
