/*
 * How far a scan or a clear has come with one slot of a managed cluster, in terms that hold on any
 * node. docs/replication.md has the reasons.
 *
 * A key's *position* is the high half of its placement hash, so each worker of each node has one
 * range of positions. A slot is gone through from the lowest to the highest, a worker at a time.
 * Within its range a worker has an order of its own, and a *cut* records where that was left off.
 */
#pragma once

#include "proto/placement/slots.h"

#define POSITION_END (UINT64_C(1) << 32)

/* It covers the keys with a position below `end`, and a listing_place() below `cursor`. */
struct cut {
    uint64_t end;
    uint64_t seed;
    uint64_t cursor;
};

enum slot_stage {
    STAGE_PRIMARY,
    STAGE_BACKUPS, /* a clear goes on to the copies that may have keys which the primary lacks */
    STAGE_DONE
};

/* Zeroed, it is at the beginning. */
struct slot_progress {
    uint64_t from; /* all keys with a lower position are covered */
    struct cut *cuts;
    uint32_t cut_count;
    uint32_t term;
    uint32_t holes_epoch; /* of the primary's map when it last said that it has holes, or 0 */
    uint16_t member;      /* that is to be asked next */
    uint8_t stage;
};

/* The position after the last of a worker's. */
static inline uint64_t position_after(uint32_t worker, uint32_t workers)
{
    return ((worker + 1) * POSITION_END + workers - 1) / workers;
}

/* Takes in the slot as a map has it. Returns whether it is still to be asked for as before. */
bool slot_progress_follow(struct slot_progress *progress, const struct slot *slot, uint32_t epoch);

/* Whether, by that map, there is a member that could be asked now. */
bool slot_progress_is_ready(const struct slot_progress *progress, const struct slot *slot,
                            uint32_t epoch);

bool slot_progress_covers(const struct slot_progress *progress, struct bytes key, uint64_t hash);

/* The cursor up to which a worker with this range and seed has nothing new. */
uint64_t slot_progress_cursor(const struct slot_progress *progress, uint64_t end, uint64_t seed);

/* False if there is no memory. */
bool slot_progress_cut(struct slot_progress *progress, const struct cut *cut);

/* Notes that a worker has covered all up to `end`. slot_progress_follow() must come next. */
void slot_progress_advance(struct slot_progress *progress, uint64_t end, uint32_t holes_epoch);

/* Frees the cuts, and makes the slot done. */
void slot_progress_finish(struct slot_progress *progress);
