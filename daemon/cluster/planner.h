/*
 * What a node should propose next. These are pure functions of the map and of what the node has
 * seen, and every node runs the same ones. docs/replication.md has the rules in a table.
 */
#pragma once

#include "daemon/replicate/orders.h"

/* What a node has seen. It has no padding, so that two can be compared. */
struct sight {
    member_set heard;  /* answer its heartbeats; itself too */
    member_set steady; /* have done so for a while, and may be given more to do */
    member_set roomy;  /* have the room to begin a copy */
    member_set away;   /* have been silent for cluster.replace_after */

    member_set failed; /* are to lose their copies of its slots */
    member_set spoilt; /* are to stop learning from it */

    /* Those whose last lease from it has run out; then the same, half a lease and a lease later. */
    member_set lapsed[3];
    member_set lapsed_before_restart; /* the same for the leases of their earlier incarnations */

    struct slot_set learnt;
    uint32_t doubts_epochs[WIRE_MAX_MEMBERS];
    uint32_t self;
    uint16_t is_cache;
    uint16_t has_emptied; /* all that the map has it empty */
};

struct plan {
    uint32_t taken_over; /* slots, from a primary that has failed */
    uint32_t resumed;    /* from its own copies, after a restart */
    uint32_t emptied;    /* of those, with data that may be incomplete or gone */
    uint32_t dropped;    /* copies of members that have failed */
    uint32_t promoted;
    uint32_t trimmed;
    uint32_t learners;
    uint32_t handed_over;
    member_set deposed; /* must get no lease until this is resolved */
    member_set blamed;

    uint32_t unsettled; /* slots that it leads, and that are not as they should be */
    uint32_t stranded;  /* slots whose every copy came back empty */
};

static inline bool plan_changes_map(const struct plan *plan)
{
    return (plan->taken_over | plan->resumed | plan->dropped | plan->promoted | plan->trimmed |
            plan->learners | plan->handed_over) != 0;
}

/* *map is a clone of the current map, and becomes the next. next_version is the node's highest. */
struct plan planner_next(struct slot_map *map, const struct sight *sight, uint64_t next_version);

/* The same for a node that has just started. False if the cluster has no place for one more. */
bool planner_enter(struct slot_map *map, const struct slot_member *self, enum copy_state standing,
                   uint64_t next_version);

/* Fills in the members and slots of a first map, whose other fields are set. */
void planner_found(struct slot_map *map, const struct slot_member *self);
