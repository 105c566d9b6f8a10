#include "daemon/cluster/balance.h"

#define NO_PLACE UINT32_MAX

struct balancing {
    struct slot_map *map;
    uint32_t count; /* of the active members, */
    uint8_t members[MOST_MEMBERS];
    uint8_t zones[MOST_MEMBERS]; /* by index: the first member that is in the same zone */
    uint32_t zone_count;
    uint32_t loads[MOST_MEMBERS]; /* by index: its copies, and in the end its primaries */
};

static uint64_t score_of(uint32_t slot, uint32_t member)
{
    uint8_t pair[] = {(uint8_t)slot, (uint8_t)(slot >> 8), (uint8_t)member};

    return placement_hash(bytes_of(pair, sizeof pair));
}

uint32_t balance_pick(uint32_t slot, member_set among)
{
    uint32_t best = MOST_MEMBERS;

    EACH_MEMBER (member, among)
        if (best == MOST_MEMBERS || score_of(slot, member) > score_of(slot, best))
            best = member;
    return best;
}

/* A member with no zone is a zone of its own. */
static void list_members(struct balancing *balancing)
{
    const struct slot_member *entries = balancing->map->members;
    member_set active = slot_map_members(balancing->map, MEMBER_ACTIVE);

    EACH_MEMBER (member, active) {
        uint8_t *first = balancing->members;

        balancing->members[balancing->count++] = (uint8_t)member;
        while (*first != member && (entries[member].zone[0] == '\0' ||
                                    strcmp(entries[*first].zone, entries[member].zone) != 0))
            first++;
        balancing->zones[member] = *first;
        balancing->zone_count += *first == member;
    }
}

/* Whether a target of the slot, other than the one in that place, is in the member's zone. */
static bool has_zone(const struct balancing *balancing, const struct slot *slot, uint32_t member,
                     uint32_t but_place)
{
    for (uint32_t i = 0; i < slot->target_count; i++)
        if (i != but_place && balancing->zones[slot->targets[i]] == balancing->zones[member])
            return true;
    return false;
}

/* How many of the slot's targets are in a zone that an earlier one is in. */
static uint32_t repeated_zones(const struct balancing *balancing, const struct slot *slot)
{
    struct slot earlier = *slot;
    uint32_t repeated = 0;

    for (earlier.target_count = 0; earlier.target_count < slot->target_count;
         earlier.target_count++)
        repeated += has_zone(balancing, &earlier, slot->targets[earlier.target_count], NO_PLACE);
    return repeated;
}

static void remove_target(struct slot *slot, uint32_t place)
{
    memmove(slot->targets + place, slot->targets + place + 1, slot->target_count - place - 1);
    slot->targets[--slot->target_count] = 0;
}

/* Removes a target whose zone the slot has twice, if there is one, and the most loaded such. */
static void shed_target(struct balancing *balancing, struct slot *slot)
{
    uint32_t worst = 0;
    uint32_t worst_rank = 0;

    for (uint32_t place = 0; place < slot->target_count; place++) {
        uint32_t member = slot->targets[place];
        uint32_t rank =
            balancing->loads[member] + (has_zone(balancing, slot, member, place) ? SLOT_COUNT : 0);

        if (rank >= worst_rank) {
            worst = place;
            worst_rank = rank;
        }
    }
    balancing->loads[slot->targets[worst]]--;
    remove_target(slot, worst);
}

/*
 * The least loaded member that could take this place among the slot's targets, or MOST_MEMBERS.
 * With in_new_zone, only one that is in none of the other targets' zones.
 */
static uint32_t lightest_for(const struct balancing *balancing, uint32_t number, uint32_t place,
                             bool in_new_zone)
{
    const struct slot *slot = &balancing->map->slots[number];
    /* Starting anywhere settles ties differently, so that a member's backups are on all others. */
    uint32_t at = (uint32_t)(score_of(number, slot->target_count) % balancing->count);
    uint32_t best = MOST_MEMBERS;

    for (uint32_t i = 0; i < balancing->count; i++, at = at + 1 == balancing->count ? 0 : at + 1) {
        uint32_t member = balancing->members[at];

        if ((best == MOST_MEMBERS || balancing->loads[member] < balancing->loads[best]) &&
            !slot_has_target(slot, member) &&
            !(in_new_zone && has_zone(balancing, slot, member, place)))
            best = member;
    }
    return best;
}

static void add_target(struct balancing *balancing, uint32_t number)
{
    struct slot *slot = &balancing->map->slots[number];
    bool lacks_zone = slot->target_count - repeated_zones(balancing, slot) < balancing->zone_count;
    uint32_t member = lightest_for(balancing, number, NO_PLACE, lacks_zone);

    slot->targets[slot->target_count++] = (uint8_t)member;
    balancing->loads[member]++;
}

/* Gives each slot the right number of targets, in the right number of zones. */
static void complete_slots(struct balancing *balancing)
{
    struct slot_map *map = balancing->map;
    uint32_t wanted = MIN(map->replicas, balancing->count);
    uint32_t most_repeated = wanted - MIN(wanted, balancing->zone_count);

    for (struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++) {
        for (uint32_t place = slot->target_count; place-- > 0;) {
            if (map->members[slot->targets[place]].status == MEMBER_ACTIVE)
                balancing->loads[slot->targets[place]]++;
            else
                remove_target(slot, place);
        }
    }
    for (struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++)
        while (slot->target_count > wanted || repeated_zones(balancing, slot) > most_repeated)
            shed_target(balancing, slot);
    for (uint32_t number = 0; number < map->slot_count; number++)
        while (map->slots[number].target_count < wanted)
            add_target(balancing, number);
}

/* Takes some of the donor's load in this slot to a member that has less, if the rules allow. */
typedef bool move_fn(struct balancing *balancing, uint32_t number, uint32_t donor);

static bool shift_load(struct balancing *balancing, uint32_t donor, uint32_t taker)
{
    if (taker == MOST_MEMBERS || balancing->loads[taker] + 1 >= balancing->loads[donor])
        return false;
    balancing->loads[donor]--;
    balancing->loads[taker]++;
    return true;
}

static bool move_copy(struct balancing *balancing, uint32_t number, uint32_t donor)
{
    struct slot *slot = &balancing->map->slots[number];
    uint8_t *target = memchr(slot->targets, (int)donor, slot->target_count);
    if (!target)
        return false;

    uint32_t place = (uint32_t)(target - slot->targets);
    uint32_t taker =
        lightest_for(balancing, number, place, !has_zone(balancing, slot, donor, place));
    if (!shift_load(balancing, donor, taker))
        return false;
    *target = (uint8_t)taker;
    return true;
}

/* A copy that has not been made yet costs nothing to move. */
static bool move_planned_copy(struct balancing *balancing, uint32_t number, uint32_t donor)
{
    const struct slot *slot = &balancing->map->slots[number];

    return slot_has_target(slot, donor) && !slot_copy_of(slot, donor) &&
           move_copy(balancing, number, donor);
}

static bool move_primary(struct balancing *balancing, uint32_t number, uint32_t donor)
{
    struct slot *slot = &balancing->map->slots[number];
    uint8_t *taker = slot->targets;

    if (slot->targets[0] != donor)
        return false;
    for (uint8_t *target = slot->targets; target < slot->targets + slot->target_count; target++)
        taker = balancing->loads[*target] < balancing->loads[*taker] ? target : taker;
    if (!shift_load(balancing, donor, *taker))
        return false;
    slot->targets[0] = *taker;
    *taker = (uint8_t)donor;
    return true;
}

/*
 * Always takes from the member with the highest load, so that none gives what it would have to get
 * back. Each goes through the slots once, in an order of its own. Returns whether anything moved.
 */
static bool level(struct balancing *balancing, move_fn *move)
{
    uint32_t slot_count = balancing->map->slot_count;
    uint32_t seen[MOST_MEMBERS] = {0};

    for (bool moved = false;;) {
        uint32_t donor = MOST_MEMBERS;
        uint32_t least = UINT32_MAX;

        for (const uint8_t *at = balancing->members; at < balancing->members + balancing->count;
             at++) {
            least = MIN(least, balancing->loads[*at]);
            if (seen[*at] < slot_count &&
                (donor == MOST_MEMBERS || balancing->loads[*at] > balancing->loads[donor]))
                donor = *at;
        }
        if (donor == MOST_MEMBERS || balancing->loads[donor] <= least + 1)
            return moved;

        uint64_t order = score_of(balancing->map->epoch, donor);
        bool gave = false;
        while (!gave && seen[donor] < slot_count)
            gave = move(balancing,
                        (uint32_t)((order >> 32) + seen[donor]++ * (order | 1)) & (slot_count - 1),
                        donor);
        moved |= gave;
    }
}

void balance_targets(struct slot_map *map)
{
    struct balancing balancing = {.map = map};

    list_members(&balancing);
    if (balancing.count == 0)
        return;
    complete_slots(&balancing);
    while (level(&balancing, move_planned_copy))
        continue;
    while (level(&balancing, move_copy))
        continue;

    memset(balancing.loads, 0, sizeof balancing.loads);
    for (uint32_t number = 0; number < map->slot_count; number++)
        balancing.loads[map->slots[number].targets[0]]++;
    while (level(&balancing, move_primary))
        continue;
}
