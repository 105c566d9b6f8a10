/* What the planner's files share. */
#pragma once

#include "daemon/cluster/balance.h"
#include "daemon/cluster/planner.h"

struct planning {
    struct slot_map *map; /* already with the next epoch */
    const struct sight *sight;
    member_set willing; /* the other members that are active, steady and not stopping */
    struct plan plan;
};

static inline bool planning_leads(const struct planning *planning, const struct slot *slot)
{
    return slot_primary(slot) == planning->sight->self && slot->copies[0].state == COPY_IN_SYNC;
}

/* Whether the member is there, and will stay. */
static inline bool planning_can_count_on(const struct slot_map *map, const struct sight *sight,
                                         uint32_t member)
{
    return member != sight->self && member_has(&sight->heard, member) &&
           !map->members[member].is_stopping;
}

/* mending.c: gets a slot a primary, and rid of members that have failed or are stopping. */
void mending_plan(struct planning *planning, uint32_t number);

/*
 * placing.c. Moves the copies of a slot that the node leads toward its targets. Returns false if it
 * has no copy to make or drop, so that the slot may be handed over.
 */
bool placing_plan_copies(struct planning *planning, uint32_t number);

/* Hands such a slot over, if another member should lead it. */
void placing_plan_primary(struct planning *planning, uint32_t number);

bool placing_is_done(const struct planning *planning, const struct slot *slot);

/* Whether a target that has no copy in sync is there to take one. */
bool placing_has_learner_in_view(const struct slot_map *map, const struct sight *sight,
                                 const struct slot *slot);
