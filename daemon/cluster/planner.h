/*
 * What a member should propose next. These are pure functions of the map and of what the node has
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
    uint32_t doubts_epochs[MOST_MEMBERS];
    uint16_t self;
    uint16_t min_copies;
    bool is_cache;
    bool has_emptied;     /* all that the map has it empty */
    bool is_stopping;     /* it has been told to */
    bool old_leases_over; /* none is out that it granted before the lease's length last changed */
};

struct plan {
    uint32_t taken_over; /* slots, from a primary that has failed */
    uint32_t resumed;    /* from its own copies after a restart, or from nothing */
    uint32_t emptied;    /* of those, with data that may be incomplete or gone */
    uint32_t dropped;    /* copies and witnesses on members that have failed */
    uint32_t released;   /* the same on members that stop, or that are not wanted there */
    uint32_t promoted;
    uint32_t learners;
    uint32_t witnesses;
    uint32_t handed_over;
    uint32_t notes;     /* changes to the members' entries, and the like */
    member_set deposed; /* must get no lease until this is resolved */
    member_set blamed;

    uint32_t unsettled; /* slots that it leads, and that are not as they should be */
    uint32_t stranded;  /* slots whose every copy came back empty */
};

static inline bool plan_changes_map(const struct plan *plan)
{
    return (plan->taken_over | plan->resumed | plan->dropped | plan->released | plan->promoted |
            plan->learners | plan->witnesses | plan->handed_over | plan->notes) != 0;
}

/* Whether the workers must obey the next map too before it is proposed. */
static inline bool plan_asks_of_workers(const struct plan *plan)
{
    return (plan->promoted | plan->witnesses | plan->handed_over) != 0;
}

/* *map is a clone of the current map, and becomes the next. next_version is the node's highest. */
struct plan planner_next(struct slot_map *map, const struct sight *sight, uint64_t next_version);

/* Whether a node that is stopping could still get rid of a slot by waiting. */
bool planner_can_give_away(const struct slot_map *map, const struct sight *sight);
