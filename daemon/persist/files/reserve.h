/*
 * The room that kvd keeps back on its disk, so that it can always write its keys out once more.
 * An empty file holds that room, which keeps other programs from taking it. Where the file system
 * sets no room aside, the reserve is only a sum that kvd's own files respect.
 *
 * Each worker says what it would need, in a claim, and every file grows through reserve_take().
 *
 * Threads: any. A call may block on the disk. Results are 0 or an errno value.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "daemon/persist/files/disk.h"
#include "proto/base/limits.h"

#define RESERVE_NAME "reserve"

/* One worker's needs, in bytes. */
struct claim {
    uint64_t snapshot; /* the most that its next snapshot can take */
    uint64_t twice;    /* what a compaction may leave in both that snapshot and the journal */
    uint64_t removals; /* for the deletes that lead up to a compaction */
    uint64_t lent;     /* what its unfinished snapshot has taken, which comes back at its end */
    uint64_t owed;     /* what it counts as taken, but the disk still shows as free */
};

/* What room is taken for. Each use may go deeper into the reserve than the one before. */
enum reserve_use {
    FOR_PUTS,     /* leaves all of it */
    FOR_REMOVALS, /* leaves enough for a snapshot */
    FOR_WAY_OUT   /* a snapshot, or the removals without which none fits: leaves what is owed */
};

struct reserve_share {
    struct claim claim;
    uint64_t ticket; /* its place in the line for a compaction, or 0 */
};

struct reserve {
    struct disk *disk;
    uint32_t workers;
    /* Compactions can take turns, but a save writes all snapshots before the old files go. */
    bool for_save;
    uint64_t saved_bytes; /* the size of those old files */

    _Atomic uint64_t spare; /* what puts could still take, when last seen */
    atomic_bool only_a_sum; /* the file system was seen to set no room aside */

    pthread_mutex_t lock; /* of the rest */
    struct disk_file *file;
    uint64_t held;      /* what the file system has really set aside */
    uint64_t asked;     /* and what it was asked to */
    uint64_t needed_ns; /* when about that much was last needed */
    uint64_t tickets;
    struct reserve_share shares[WIRE_MAX_WORKERS];
};

/* Leaves the file, so that the room stays kvd's while it is stopped. */
void reserve_close(struct reserve *reserve);

/* Gives all of the room back to the disk, with what an earlier run held, until the next claim. */
int reserve_release(struct reserve *reserve);

/* Sets a claim, and does nothing about it yet. */
void reserve_set_claim(struct reserve *reserve, uint32_t worker, const struct claim *claim);

/*
 * Holds what the claims need, as far as the disk has it, and updates `spare`. Room that is no
 * longer needed goes back only after a while: *again says that a later call has that to do.
 */
int reserve_review(struct reserve *reserve, uint64_t now_ns, bool *again);

/* How much could be taken for this use. */
int reserve_measure(struct reserve *reserve, enum reserve_use use, uint64_t *size);

struct reserve_request {
    enum reserve_use use;
    uint32_t worker;
    struct claim claim; /* the worker's, if this succeeds */
    struct disk_file *file;
    uint64_t offset;
    uint64_t size;    /* may be 0, for the claim alone */
    uint64_t lacking; /* set with ENOSPC: how much larger `spare` would have to be */
};

/* Sets room aside in a file, if what the use must leave is still there afterwards. */
int reserve_take(struct reserve *reserve, struct reserve_request *request);

/*
 * Whether this worker may start a compaction now. On a small disk they run one at a time, in the
 * order of asking, so ask again after another has ended. A turn lasts until reserve_end_turn().
 */
bool reserve_begin_turn(struct reserve *reserve, uint32_t worker);
void reserve_end_turn(struct reserve *reserve, uint32_t worker);
