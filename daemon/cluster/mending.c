/* Who leads a slot whose primary has failed, and whom a primary does without. */
#include "daemon/cluster/planner_private.h"
#include "daemon/cluster/rows.h"

/*
 * Whether this node is the best of those members to lead the slot. Targets come first, since the
 * slot would later be handed to one of them anyway.
 */
static bool is_first_choice(const struct planning *planning, uint32_t number, member_set among)
{
    const struct slot *slot = &planning->map->slots[number];

    among = member_common(among, planning->sight->heard);
    for (uint32_t i = 0; i < slot->target_count; i++)
        if (member_has(&among, slot->targets[i]))
            return slot->targets[i] == planning->sight->self;
    return balance_pick(number, among) == planning->sight->self;
}

/*
 * Whether the slot's primary can no longer be serving on a lease of this node's. `patience` is the
 * number of half leases for which that must have been so, to let a better candidate go first.
 */
static bool primary_is_out(const struct planning *planning, const struct slot *slot, int patience)
{
    const struct sight *sight = planning->sight;

    if (slot->copies[0].state == COPY_IN_SYNC)
        return member_has(&sight->lapsed[patience], slot_primary(slot));
    return slot_primary(slot) == sight->self ||
           member_has(&sight->lapsed_before_restart, slot_primary(slot));
}

static void lead(struct planning *planning, struct slot *slot, member_set keeping)
{
    if (slot->copies[0].state == COPY_IN_SYNC)
        member_add(&planning->plan.deposed, slot_primary(slot));
    row_make_primary(slot, planning->sight->self, planning->map->epoch);
    for (uint32_t i = slot->count; i-- > 1;)
        if (!member_has(&keeping, slot->copies[i].member))
            row_remove(slot, &slot->copies[i]);
}

static void consider_taking_over(struct planning *planning, uint32_t number)
{
    struct slot *slot = &planning->map->slots[number];
    member_set backups = slot_members_in(slot, COPY_IN_SYNC);

    member_put(&backups, slot_primary(slot), false);
    bool is_first = is_first_choice(planning, number, backups);

    /* If the first choice still hears the primary, only the link to this node is broken. */
    if (!primary_is_out(planning, slot, is_first ? 0 : 1) ||
        (!is_first && slot->copies[0].state != COPY_IN_SYNC))
        return;
    member_add(&planning->plan.blamed, slot_primary(slot));
    planning->plan.taken_over++;
    lead(planning, slot, backups);
}

static bool all_in_sync_are_out(const struct sight *sight, const struct slot *slot)
{
    for (const struct slot_copy *copy = slot->copies; copy < slot->copies + slot->count; copy++)
        if (copy->state == COPY_IN_SYNC && (member_has(&sight->heard, copy->member) ||
                                            !member_has(&sight->lapsed[2], copy->member)))
            return false;
    return true;
}

/* A copy that was given up by force is never waited for. */
static bool has_copy_to_await(const struct slot_map *map, const struct slot *slot,
                              enum copy_state state)
{
    for (const struct slot_copy *copy = slot->copies; copy < slot->copies + slot->count; copy++)
        if (copy->state == state && map->members[copy->member].status != MEMBER_FORCED)
            return true;
    return false;
}

/* The slot stays down, but must not keep a member from being removed. */
static void strand(struct planning *planning, struct slot *slot)
{
    planning->plan.stranded++;
    row_remove_learner(slot);
    for (uint32_t i = slot->count; i-- > 0;) {
        if (planning->map->members[slot->copies[i].member].status == MEMBER_FORCED) {
            row_remove(slot, &slot->copies[i]);
            planning->plan.released++;
        }
    }
    if (slot->witness == slot_primary(slot))
        row_remove_witness(slot);
}

/* A copy from before a restart leads alone, since it cannot know how the others differ from it. */
static void consider_resuming(struct planning *planning, uint32_t number, enum copy_state state)
{
    const struct sight *sight = planning->sight;
    struct slot *slot = &planning->map->slots[number];

    for (enum copy_state better = COPY_RESTARTED; better < state; better++)
        if (has_copy_to_await(planning->map, slot, better) || row_find(slot, COPY_IN_SYNC))
            return;
    if (!all_in_sync_are_out(sight, slot) || !primary_is_out(planning, slot, 2))
        return;
    if (state >= COPY_NO_DISK && row_find(slot, COPY_LOST) && !sight->is_cache) {
        strand(planning, slot);
        return;
    }
    if (!is_first_choice(planning, number, slot_members_in(slot, state)) ||
        (state > COPY_RESTARTED && sight->is_cache && !sight->has_emptied))
        return;
    planning->plan.resumed++;
    planning->plan.emptied += state > COPY_RESTARTED;
    lead(planning, slot, NO_MEMBERS);
}

/* What this node once had of the slot must be gone from its disk, or it could come back. */
static void lead_empty(struct planning *planning, struct slot *slot)
{
    const struct slot_copy *own = slot_copy_of(slot, planning->sight->self);

    if (own) {
        row_remove(slot, own);
        planning->plan.released++;
    } else if (planning->sight->has_emptied) {
        member_add(&planning->plan.deposed, slot_primary(slot));
        slot->copies[0] =
            (struct slot_copy){planning->map->epoch, planning->sight->self, COPY_NO_DISK};
        planning->plan.resumed++;
        planning->plan.emptied++;
        lead(planning, slot, NO_MEMBERS);
    }
}

/* While a slot moves it has a backup too, which gets the time to take over with its keys. */
static bool falls_to_witness(const struct planning *planning, const struct slot *slot)
{
    const struct sight *sight = planning->sight;
    bool is_alone = slot->count == 1 + slot_count_in(slot, COPY_LEARNING);

    return slot->has_witness && slot->witness == sight->self &&
           member_has(&sight->lapsed[is_alone ? 0 : 2], slot_primary(slot));
}

/* Whether all the slot's copies have been given up by force, and this node is to start it anew. */
static bool falls_to_target(const struct planning *planning, uint32_t number)
{
    const struct slot *slot = &planning->map->slots[number];

    for (uint32_t i = 0; i < slot->count; i++)
        if (planning->map->members[slot->copies[i].member].status != MEMBER_FORCED)
            return false;
    return primary_is_out(planning, slot, 0) &&
           is_first_choice(planning, number, slot_map_members(planning->map, MEMBER_ACTIVE));
}

static bool has_failed(const struct sight *sight, const struct slot_copy *copy)
{
    return member_has(&sight->failed, copy->member) ||
           (copy->state == COPY_LEARNING && member_has(&sight->spoilt, copy->member));
}

static void drop_failed(struct planning *planning, struct slot *slot)
{
    for (const struct slot_copy *copy = slot->copies + slot->count; --copy > slot->copies;) {
        bool failed = has_failed(planning->sight, copy);

        if (failed)
            member_add(&planning->plan.blamed, copy->member);
        if (failed || copy->state > COPY_LEARNING) {
            row_remove(slot, copy);
            planning->plan.dropped++;
        }
    }
}

/*
 * A backup that is stopping stays while writes need it and another copy is on its way. It also
 * stays if the primary is stopping too, so that a cluster that stops as a whole keeps its copies.
 */
static void release_stopping(struct planning *planning, struct slot *slot)
{
    const struct sight *sight = planning->sight;

    for (const struct slot_copy *copy = slot->copies + slot->count; --copy > slot->copies;) {
        if (!planning->map->members[copy->member].is_stopping)
            continue;
        if (copy->state == COPY_IN_SYNC &&
            (sight->is_stopping || (slot_count_in(slot, COPY_IN_SYNC) <= sight->min_copies &&
                                    placing_has_learner_in_view(planning->map, sight, slot))))
            continue;
        row_remove(slot, copy);
        planning->plan.released++;
    }
}

static void review_witness(struct planning *planning, struct slot *slot)
{
    const struct slot_member *witness = &planning->map->members[slot->witness];

    if (member_has(&planning->sight->failed, slot->witness) || witness->is_stopping ||
        witness->status != MEMBER_ACTIVE || planning->map->whole_replicas > 1 ||
        !planning->sight->is_cache) {
        row_remove_witness(slot);
        planning->plan.released++;
    }
}

void mending_plan(struct planning *planning, uint32_t number)
{
    struct slot *slot = &planning->map->slots[number];
    const struct slot_copy *own = slot_copy_of(slot, planning->sight->self);
    enum copy_state state = own ? own->state : COPY_LEARNING;

    if (state == COPY_IN_SYNC && own != slot->copies)
        consider_taking_over(planning, number);
    else if (state != COPY_IN_SYNC &&
             (falls_to_witness(planning, slot) || falls_to_target(planning, number)))
        lead_empty(planning, slot);
    else if (state > COPY_LEARNING)
        consider_resuming(planning, number, state);
    if (!planning_leads(planning, slot))
        return;
    drop_failed(planning, slot);
    release_stopping(planning, slot);
    if (slot->has_witness)
        review_witness(planning, slot);
}
