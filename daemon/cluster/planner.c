#include "daemon/cluster/planner.h"

/* More than a worker writes before the clock, which starts its versions, has gone further. */
#define VERSION_JUMP (UINT64_C(1) << 42)

struct planning {
    struct slot_map *map; /* already with the next epoch */
    const struct sight *sight;
    struct plan plan;
};

static member_set members_of(const struct slot *slot)
{
    member_set members = 0;

    for (uint32_t i = 0; i < slot->count; i++)
        members |= member_bit(slot->copies[i].member);
    return members;
}

/* Returns how many copies went. */
static uint32_t remove_copies(struct slot *slot, member_set members)
{
    struct slot kept = {.term = slot->term};
    uint32_t count = slot->count;

    for (uint32_t i = 0; i < count; i++)
        if (!(members & member_bit(slot->copies[i].member)))
            kept.copies[kept.count++] = slot->copies[i];
    *slot = kept;
    return count - kept.count;
}

static void make_primary(struct slot *slot, uint32_t member, uint32_t term)
{
    struct slot_copy *copy = slot->copies + (slot_copy_of(slot, member) - slot->copies);
    struct slot_copy primary = {copy->since, copy->member, COPY_IN_SYNC};

    *copy = slot->copies[0];
    slot->copies[0] = primary;
    slot->term = term;
}

/* Of the members that are there to lead a slot, the one to which it would later be handed. */
static bool is_first_choice(const struct planning *planning, uint32_t number, member_set among)
{
    uint16_t targets[SLOT_MOST_REPLICAS];

    return slot_map_targets(planning->map, number, among & planning->sight->heard, targets) > 0 &&
           targets[0] == planning->sight->self;
}

/* Whether the slot's primary can no longer be serving on a lease of this node's. */
static bool primary_is_out(const struct planning *planning, const struct slot *slot, int patience)
{
    member_set primary = member_bit(slot_primary(slot));

    if (slot->copies[0].state == COPY_IN_SYNC)
        return (planning->sight->lapsed[patience] & primary) != 0;
    return slot_primary(slot) == planning->sight->self ||
           (planning->sight->lapsed_before_restart & primary) != 0;
}

static void lead(struct planning *planning, struct slot *slot, member_set keeping)
{
    if (slot->copies[0].state == COPY_IN_SYNC)
        planning->plan.deposed |= member_bit(slot_primary(slot));
    make_primary(slot, planning->sight->self, planning->map->epoch);
    remove_copies(slot, ~(keeping | member_bit(planning->sight->self)));
}

static void consider_taking_over(struct planning *planning, uint32_t number)
{
    struct slot *slot = &planning->map->slots[number];
    member_set backups = slot_members_in(slot, COPY_IN_SYNC) & ~member_bit(slot_primary(slot));
    bool is_first = is_first_choice(planning, number, backups);

    /* If the first choice still hears the primary, only the link to this node is broken. */
    if (!primary_is_out(planning, slot, is_first ? 0 : 1) ||
        (!is_first && slot->copies[0].state != COPY_IN_SYNC))
        return;
    planning->plan.blamed |= member_bit(slot_primary(slot));
    planning->plan.taken_over++;
    lead(planning, slot, backups);
}

/* A copy from before a restart leads alone, since it cannot know how the others differ from it. */
static void consider_resuming(struct planning *planning, uint32_t number, enum copy_state state)
{
    const struct sight *sight = planning->sight;
    struct slot *slot = &planning->map->slots[number];
    member_set in_sync = slot_members_in(slot, COPY_IN_SYNC);

    for (enum copy_state better = COPY_RESTARTED; better < state; better++)
        if (slot_members_in(slot, better) != 0 || in_sync != 0)
            return;
    if ((in_sync & (sight->heard | ~sight->lapsed[2])) != 0 || !primary_is_out(planning, slot, 2))
        return;
    if (state >= COPY_NO_DISK && slot_members_in(slot, COPY_LOST) != 0 && !sight->is_cache) {
        planning->plan.stranded++;
        return;
    }
    if (!is_first_choice(planning, number, slot_members_in(slot, state)) ||
        (state > COPY_RESTARTED && sight->is_cache && !sight->has_emptied))
        return;
    planning->plan.resumed++;
    planning->plan.emptied += state > COPY_RESTARTED;
    lead(planning, slot, 0);
}

static void drop_failed(struct planning *planning, struct slot *slot)
{
    const struct sight *sight = planning->sight;
    member_set learners = slot_members_in(slot, COPY_LEARNING);
    member_set restarted = members_of(slot) & ~learners & ~slot_members_in(slot, COPY_IN_SYNC);
    member_set failed = members_of(slot) & (sight->failed | (sight->spoilt & learners));

    planning->plan.blamed |= failed;
    planning->plan.dropped += remove_copies(slot, failed | restarted);
}

static bool leads(const struct planning *planning, const struct slot *slot)
{
    return slot_primary(slot) == planning->sight->self && slot->copies[0].state == COPY_IN_SYNC;
}

static void mend(struct planning *planning, uint32_t number)
{
    struct slot *slot = &planning->map->slots[number];
    const struct slot_copy *own = slot_copy_of(slot, planning->sight->self);

    if (!own || own->state == COPY_LEARNING)
        return;
    if (own->state != COPY_IN_SYNC)
        consider_resuming(planning, number, own->state);
    else if (own != slot->copies)
        consider_taking_over(planning, number);
    if (leads(planning, slot))
        drop_failed(planning, slot);
}

struct targets {
    uint32_t count;
    uint16_t members[SLOT_MOST_REPLICAS];
    member_set all;
};

static struct targets targets_of(const struct planning *planning, uint32_t number)
{
    struct targets targets = {0};

    targets.count =
        slot_map_targets(planning->map, number, ~planning->sight->away, targets.members);
    for (uint32_t i = 0; i < targets.count; i++)
        targets.all |= member_bit(targets.members[i]);
    return targets;
}

/* Gets the slot's copies onto its targets, one at a time. Returns whether one is on its way. */
static bool place_copies(struct planning *planning, uint32_t number, const struct targets *targets)
{
    const struct sight *sight = planning->sight;
    struct slot *slot = &planning->map->slots[number];
    struct slot_copy *last = &slot->copies[slot->count - 1];

    if (last->state == COPY_LEARNING) {
        if (!slot_set_has(&sight->learnt, number) || !(sight->heard & member_bit(last->member)))
            return true;
        last->state = COPY_IN_SYNC;
        planning->plan.promoted++;
        return true;
    }

    member_set spare = members_of(slot) & ~targets->all & ~member_bit(sight->self);
    if (slot->count > planning->map->replicas && spare != 0 &&
        (members_of(slot) & ~spare & ~sight->heard) == 0) {
        planning->plan.trimmed += remove_copies(slot, member_bit(member_pop(&spare)));
        return true;
    }

    member_set missing = targets->all & ~members_of(slot) & sight->steady & sight->roomy;
    if (missing == 0 || slot->count == SLOT_MOST_COPIES)
        return false;
    slot->copies[slot->count++] =
        (struct slot_copy){planning->map->epoch, (uint16_t)member_pop(&missing), COPY_LEARNING};
    planning->plan.learners++;
    return true;
}

/* The member that should lead in this node's place, or this node. */
static uint32_t heir_of(const struct planning *planning, const struct slot *slot,
                        const struct targets *targets)
{
    const struct sight *sight = planning->sight;

    for (uint32_t i = 1; i < slot->count; i++)
        if (!(sight->steady & member_bit(slot->copies[i].member)) ||
            sight->doubts_epochs[slot->copies[i].member] < slot->term)
            return sight->self;
    for (uint32_t i = 0; i < targets->count; i++)
        if (slot_copy_of(slot, targets->members[i]))
            return targets->members[i];
    return sight->self;
}

struct plan planner_next(struct slot_map *map, const struct sight *sight, uint64_t next_version)
{
    struct planning planning = {.map = map, .sight = sight};
    struct plan *plan = &planning.plan;
    struct slot_set still = {0};

    map->epoch++;
    for (uint32_t number = 0; number < map->slot_count; number++)
        mend(&planning, number);
    if (plan->resumed > 0)
        map->version_floor = MAX(map->version_floor, next_version) + VERSION_JUMP;

    /* A failure goes alone, so that nothing has to be prepared before it is proposed. */
    bool mends = plan_changes_map(plan);
    for (uint32_t number = 0; number < map->slot_count; number++) {
        const struct slot *slot = &map->slots[number];

        if (!leads(&planning, slot))
            continue;
        struct targets targets = targets_of(&planning, number);
        plan->unsettled += slot_members_in(slot, COPY_IN_SYNC) != targets.all ||
                           slot->count != targets.count || targets.members[0] != sight->self;
        if (!mends)
            slot_set_put(&still, number, !place_copies(&planning, number, &targets));
    }
    if (plan_changes_map(plan))
        return *plan;

    for (uint32_t number = 0; number < map->slot_count; number++) {
        if (!slot_set_has(&still, number))
            continue;
        struct targets targets = targets_of(&planning, number);
        uint32_t heir = heir_of(&planning, &map->slots[number], &targets);

        if (heir != sight->self) {
            make_primary(&map->slots[number], heir, map->epoch);
            plan->handed_over++;
        }
    }
    return *plan;
}

bool planner_enter(struct slot_map *map, const struct slot_member *self, enum copy_state standing,
                   uint64_t next_version)
{
    int found = slot_map_find(map, self->name);

    if (found < 0 && map->member_count == WIRE_MAX_MEMBERS)
        return false;

    uint32_t member = found < 0 ? map->member_count++ : (uint32_t)found;
    map->epoch++;
    map->members[member] = *self;
    map->version_floor = MAX(map->version_floor, next_version);
    for (struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++) {
        remove_copies(slot, slot_members_in(slot, COPY_LEARNING) & member_bit(member));
        for (struct slot_copy *copy = slot->copies; copy < slot->copies + slot->count; copy++)
            if (copy->member == member)
                copy->state = MAX(copy->state, (uint16_t)standing);
    }
    return true;
}

void planner_found(struct slot_map *map, const struct slot_member *self)
{
    map->epoch = 1;
    map->member_count = 1;
    map->members[0] = *self;
    for (uint32_t number = 0; number < map->slot_count; number++)
        map->slots[number] = (struct slot){.term = 1, .count = 1, .copies[0].since = 1};
}
