/* The order in which a member proposes, and what it proposes about the members themselves. */
#include "daemon/cluster/planner_private.h"

/*
 * A copy that leads after a restart may not have seen the highest version that was given out, so
 * the map's floor on versions rises by more than any primary can have been ahead of it.
 */
#define VERSION_JUMP (UINT64_C(1) << 42)

/* A member that is away gets a share again only once it and all active members hear each other. */
static bool hears_all_active(const struct planning *planning)
{
    member_set unheard =
        member_except(slot_map_members(planning->map, MEMBER_ACTIVE), planning->sight->steady);

    member_add_all(&unheard, member_common(slot_map_members(planning->map, MEMBER_ACTIVE),
                                           planning->sight->lapsed[0]));
    return !member_any(&unheard);
}

static void plan_own_entry(struct planning *planning)
{
    struct slot_map *map = planning->map;
    const struct sight *sight = planning->sight;
    struct slot_member *own = &map->members[sight->self];

    if (sight->is_stopping && !own->is_stopping) {
        own->is_stopping = true;
        planning->plan.notes++;
    }
    if (own->lease_ms > map->lease_ms && sight->old_leases_over) {
        own->lease_ms = map->lease_ms;
        planning->plan.notes++;
    }
    if (own->status == MEMBER_AWAY && !own->is_stopping && hears_all_active(planning)) {
        own->status = MEMBER_ACTIVE;
        balance_targets(map);
        planning->plan.notes++;
    }
}

/* Vacates the index of each member that is being removed, once no slot names it. */
static void plan_departures(struct planning *planning)
{
    struct slot_map *map = planning->map;
    member_set unused =
        member_except(slot_map_members(map, MEMBER_FORCED), slot_map_members(map, MEMBER_AWAY));

    for (const struct slot *slot = map->slots;
         slot < map->slots + map->slot_count && member_any(&unused); slot++) {
        for (uint32_t i = 0; i < slot->count; i++)
            member_put(&unused, slot->copies[i].member, false);
        if (slot->has_witness)
            member_put(&unused, slot->witness, false);
    }
    EACH_MEMBER (member, unused) {
        map->members[member] = (struct slot_member){.status = MEMBER_GONE};
        planning->plan.notes++;
    }
}

/*
 * After `replicas` is raised, the number of copies that a write needs must not rise until every
 * slot has the new number. Otherwise writes would be refused while the copies are being made.
 */
static void plan_whole_replicas(struct planning *planning)
{
    struct slot_map *map = planning->map;

    if (map->whole_replicas == map->replicas)
        return;
    for (const struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++)
        if (slot_count_in(slot, COPY_IN_SYNC) < map->replicas)
            return;
    map->whole_replicas = map->replicas;
    planning->plan.notes++;
}

struct plan planner_next(struct slot_map *map, const struct sight *sight, uint64_t next_version)
{
    struct planning planning = {
        .map = map,
        .sight = sight,
        .willing = member_common(slot_map_members(map, MEMBER_ACTIVE), sight->steady)};
    struct plan *plan = &planning.plan;
    struct slot_set may_hand_over = {0};

    EACH_MEMBER (member, planning.willing)
        member_put(&planning.willing, member, planning_can_count_on(map, sight, member));
    map->epoch++;
    plan_own_entry(&planning);
    for (uint32_t number = 0; number < map->slot_count; number++)
        mending_plan(&planning, number);
    if (plan->resumed > 0)
        map->version_floor = MAX(map->version_floor, next_version) + VERSION_JUMP;
    plan_whole_replicas(&planning);

    /* A failure gets a proposal of its own, since a move would first wait for the workers. */
    bool mends = plan_changes_map(plan);
    for (uint32_t number = 0; number < map->slot_count; number++) {
        if (!planning_leads(&planning, &map->slots[number]))
            continue;
        plan->unsettled += !placing_is_done(&planning, &map->slots[number]);
        if (!mends)
            slot_set_put(&may_hand_over, number, !placing_plan_copies(&planning, number));
    }
    plan_departures(&planning);
    if (plan_changes_map(plan))
        return *plan;
    for (uint32_t number = 0; number < map->slot_count; number++)
        if (slot_set_has(&may_hand_over, number))
            placing_plan_primary(&planning, number);
    return *plan;
}

static bool can_give_away(const struct slot_map *map, const struct sight *sight,
                          const struct slot *slot)
{
    if (slot->copies[0].state != COPY_IN_SYNC)
        return false;
    if (slot_primary(slot) != sight->self)
        return (slot_copy_of(slot, sight->self) ||
                (slot->has_witness && slot->witness == sight->self)) &&
               planning_can_count_on(map, sight, slot_primary(slot));
    for (uint32_t i = 1; i < slot->count; i++)
        if (planning_can_count_on(map, sight, slot->copies[i].member))
            return true;
    return placing_has_learner_in_view(map, sight, slot);
}

bool planner_can_give_away(const struct slot_map *map, const struct sight *sight)
{
    for (const struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++)
        if (can_give_away(map, sight, slot))
            return true;
    return false;
}
