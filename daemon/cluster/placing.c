/* How a primary gets a slot onto its targets: one copy at a time, and then by handing it over. */
#include "daemon/cluster/planner_private.h"
#include "daemon/cluster/rows.h"

bool placing_has_learner_in_view(const struct slot_map *map, const struct sight *sight,
                                 const struct slot *slot)
{
    for (const uint8_t *target = slot->targets; target < slot->targets + slot->target_count;
         target++)
        if (!slot_is_in_sync(slot, *target) && planning_can_count_on(map, sight, *target) &&
            (slot_copy_of(slot, *target) || member_has(&sight->roomy, *target)))
            return true;
    return false;
}

static bool lacks_witness(const struct planning *planning, const struct slot *slot)
{
    return !slot->has_witness && planning->map->whole_replicas == 1 && planning->sight->is_cache;
}

bool placing_is_done(const struct planning *planning, const struct slot *slot)
{
    if (lacks_witness(planning, slot))
        EACH_MEMBER (member, planning->sight->heard)
            if (planning_can_count_on(planning->map, planning->sight, member) &&
                planning->map->members[member].status == MEMBER_ACTIVE)
                return false;
    return slot_is_settled(slot);
}

/* A witness in the primary's zone would fail with it. */
static void appoint_witness(struct planning *planning, uint32_t number)
{
    const struct slot_member *members = planning->map->members;
    const char *zone = members[planning->sight->self].zone;
    struct slot *slot = &planning->map->slots[number];
    member_set elsewhere = planning->willing;

    EACH_MEMBER (member, elsewhere)
        member_put(&elsewhere, member, strcmp(members[member].zone, zone) != 0);
    slot->witness =
        (uint8_t)balance_pick(number, member_any(&elsewhere) ? elsewhere : planning->willing);
    slot->has_witness = true;
    planning->plan.witnesses++;
}

/* The member that should lead in this node's place, or this node. */
static uint32_t heir_of(const struct planning *planning, const struct slot *slot)
{
    const struct sight *sight = planning->sight;
    uint32_t heir = sight->self;

    for (const struct slot_copy *copy = slot->copies + 1; copy < slot->copies + slot->count;
         copy++) {
        if (copy->state != COPY_IN_SYNC)
            continue;
        if (!member_has(&sight->steady, copy->member) ||
            sight->doubts_epochs[copy->member] < slot->term)
            return sight->self;
        if (sight->is_stopping && planning_can_count_on(planning->map, sight, copy->member))
            heir = copy->member;
    }
    for (const uint8_t *target = slot->targets; target < slot->targets + slot->target_count;
         target++)
        if (slot_is_in_sync(slot, *target) && !planning->map->members[*target].is_stopping)
            return *target;
    return heir;
}

/* Drops a copy that is not on a target, once the others are enough and will stay. */
static bool trim(struct planning *planning, struct slot *slot)
{
    const struct slot_copy *spare = NULL;

    if (slot->count <= planning->map->replicas || planning->sight->is_stopping)
        return false;
    for (const struct slot_copy *copy = slot->copies + 1; copy < slot->copies + slot->count;
         copy++) {
        bool stays = planning_can_count_on(planning->map, planning->sight, copy->member);

        if (slot_has_target(slot, copy->member) && !stays)
            return false;
        if (!slot_has_target(slot, copy->member) && (!spare || !stays))
            spare = copy;
    }
    if (spare) {
        row_remove(slot, spare);
        planning->plan.released++;
    }
    return spare != NULL;
}

static bool add_learner(struct planning *planning, struct slot *slot)
{
    for (const uint8_t *target = slot->targets;
         target < slot->targets + slot->target_count && slot->count < SLOT_MOST_COPIES; target++) {
        if (slot_copy_of(slot, *target) || !member_has(&planning->willing, *target) ||
            !member_has(&planning->sight->roomy, *target))
            continue;
        slot->copies[slot->count++] =
            (struct slot_copy){planning->map->epoch, *target, COPY_LEARNING};
        planning->plan.learners++;
        return true;
    }
    return false;
}

bool placing_plan_copies(struct planning *planning, uint32_t number)
{
    const struct sight *sight = planning->sight;
    struct slot *slot = &planning->map->slots[number];
    struct slot_copy *learner = row_find(slot, COPY_LEARNING);

    if (sight->is_stopping && heir_of(planning, slot) != sight->self)
        return false;
    if (lacks_witness(planning, slot) && member_any(&planning->willing)) {
        appoint_witness(planning, number);
        if (learner)
            return true;
    }
    if (!learner)
        return trim(planning, slot) || add_learner(planning, slot);
    if (slot_set_has(&sight->learnt, number) && member_has(&sight->heard, learner->member)) {
        learner->state = COPY_IN_SYNC;
        planning->plan.promoted++;
    } else if (!slot_has_target(slot, learner->member)) {
        row_remove(slot, learner);
        planning->plan.released++;
    }
    return true;
}

void placing_plan_primary(struct planning *planning, uint32_t number)
{
    struct slot *slot = &planning->map->slots[number];
    uint32_t heir = heir_of(planning, slot);

    if (heir == planning->sight->self)
        return;
    /* The heir cannot know how far a learner has come. */
    row_remove_learner(slot);
    row_make_primary(slot, heir, planning->map->epoch);
    planning->plan.handed_over++;
}
