#include "daemon/cluster/roster.h"

#include "daemon/cluster/balance.h"
#include "daemon/cluster/rows.h"
#include "proto/base/text.h"
#include "proto/base/units.h"

#define BYTES_TEXT(bytes) units_format_bytes((char[UNITS_TEXT_SIZE]){0}, bytes)

void roster_found(struct slot_map *map, const struct slot_member *self)
{
    map->epoch = 1;
    map->whole_replicas = map->replicas;
    map->member_count = 1;
    map->members[0] = *self;
    map->members[0].joined = 1;
    map->members[0].lease_ms = map->lease_ms;
    for (uint32_t number = 0; number < map->slot_count; number++)
        map->slots[number] =
            (struct slot){.term = 1, .count = 1, .target_count = 1, .copies[0].since = 1};
}

/* How much more memory each member will need once all slots are on their targets. */
struct needs {
    uint64_t copy_size;           /* of one slot, on average */
    uint64_t most_used;           /* by any member now */
    int32_t copies[MOST_MEMBERS]; /* how many more each will have than now */
};

static void find_needs(const struct slot_map *map, const struct rooms *rooms, struct needs *needs)
{
    uint64_t used = 0;
    uint64_t copies = 0;

    *needs = (struct needs){0};
    EACH_MEMBER (member, rooms->heard) {
        used += MIN(rooms->members[member].memory_used, UINT64_MAX / MOST_MEMBERS / SLOT_COUNT);
        needs->most_used = MAX(needs->most_used, rooms->members[member].memory_used);
    }
    for (const struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++) {
        bool has_keys = false;

        for (const struct slot_copy *copy = slot->copies; copy < slot->copies + slot->count;
             copy++) {
            bool is_whole = copy->state != COPY_LEARNING && copy->state <= COPY_PARTIAL;

            has_keys |= is_whole;
            needs->copies[copy->member] -= is_whole;
            copies += is_whole && member_has(&rooms->heard, copy->member);
        }
        for (uint32_t i = 0; i < slot->target_count; i++)
            needs->copies[slot->targets[i]] += has_keys;
    }
    needs->copy_size = copies > 0 ? used / copies : 0;
}

static uint64_t need_of(const struct needs *needs, uint32_t member)
{
    return (uint64_t)MAX(needs->copies[member], 0) * needs->copy_size;
}

static void lower_copies(struct slot_map *map, uint32_t member, enum copy_state standing)
{
    for (struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++) {
        struct slot_copy *copy = (struct slot_copy *)slot_copy_of(slot, member);

        if (copy && copy->state == COPY_LEARNING)
            row_remove(slot, copy);
        else if (copy)
            copy->state = MAX(copy->state, (uint16_t)standing);
    }
}

static void enter_again(struct slot_map *map, uint32_t member, const struct slot_member *self,
                        enum copy_state standing)
{
    struct slot_member *entry = &map->members[member];
    struct slot_member old = *entry;

    *entry = *self;
    entry->joined = old.joined;
    entry->lease_ms = old.lease_ms;
    entry->status = old.status == MEMBER_LEAVING ? MEMBER_LEAVING : MEMBER_ACTIVE;
    lower_copies(map, member, standing);
    if (entry->status != old.status || strcmp(entry->zone, old.zone) != 0)
        balance_targets(map);
}

enum status roster_enter(struct slot_map *map, const struct slot_member *self,
                         enum copy_state standing, uint64_t next_version, const struct rooms *rooms,
                         uint64_t own_room, struct error *err)
{
    int found = slot_map_find(map, self->name);
    uint32_t member = 0;
    struct needs needs;

    map->epoch++;
    map->version_floor = MAX(map->version_floor, next_version);
    if (found >= 0) {
        enter_again(map, (uint32_t)found, self, standing);
        return STATUS_OK;
    }

    while (member < map->member_count && map->members[member].status != MEMBER_GONE)
        member++;
    if (member == MOST_MEMBERS)
        return FAIL(err, STATUS_LIMIT,
                    "the cluster already has %d members, which is the most; remove one with kvctl "
                    "cluster remove",
                    MOST_MEMBERS);
    map->member_count = MAX(map->member_count, member + 1);
    map->members[member] = *self;
    map->members[member].joined = map->epoch;
    map->members[member].lease_ms = map->lease_ms;
    balance_targets(map);
    find_needs(map, rooms, &needs);
    /* A node that is no smaller than the others can only help, however full they are. */
    if (MIN(need_of(&needs, member), needs.most_used) > own_room)
        return FAIL(err, STATUS_FULL,
                    "this node's share of the cluster's keys would take about %s, and it has room "
                    "for %s; raise memory",
                    BYTES_TEXT(need_of(&needs, member)), BYTES_TEXT(own_room));
    return STATUS_OK;
}

bool roster_has(const struct slot_map *map, const struct amendment *amendment)
{
    int found = slot_map_find(map, amendment->name);
    enum member_status least = amendment->kind == AMEND_FORCE    ? MEMBER_FORCED
                               : amendment->kind == AMEND_REMOVE ? MEMBER_LEAVING
                                                                 : MEMBER_AWAY;

    if (amendment->kind == AMEND_REPLICAS)
        return map->replicas == amendment->number;
    if (amendment->kind == AMEND_LEASE)
        return map->lease_ms == amendment->number;
    return found >= 0 && map->members[found].status >= least;
}

static uint32_t active_count(const struct slot_map *map)
{
    member_set active = slot_map_members(map, MEMBER_ACTIVE);

    return member_total(&active);
}

/* Each member lowers its own figure, once the longer leases that it has granted have run out. */
static enum status set_lease(struct slot_map *map, uint32_t lease_ms, struct error *err)
{
    member_set members = slot_map_members(map, MEMBER_FORCED);

    if (lease_ms < SLOT_MAP_LEAST_LEASE_MS || lease_ms > SLOT_MAP_MOST_LEASE_MS)
        return FAIL(err, STATUS_INVALID, "a lease must be from %d ms to %d s",
                    SLOT_MAP_LEAST_LEASE_MS, SLOT_MAP_MOST_LEASE_MS / 1000);
    map->lease_ms = lease_ms;
    EACH_MEMBER (member, members)
        map->members[member].lease_ms = MAX(map->members[member].lease_ms, lease_ms);
    return STATUS_OK;
}

static enum status set_replicas(struct slot_map *map, uint32_t replicas, struct error *err)
{
    if (replicas - 1 >= SLOT_MOST_REPLICAS)
        return FAIL(err, STATUS_INVALID, "a cluster keeps 1 to %d copies of each key",
                    SLOT_MOST_REPLICAS);
    if (replicas > map->replicas && replicas > active_count(map))
        return FAIL(
            err, STATUS_LIMIT,
            "%u copies need as many members, and the cluster has %u; start another node first",
            replicas, active_count(map));
    map->replicas = replicas;
    map->whole_replicas = MIN(map->whole_replicas, replicas);
    return STATUS_OK;
}

static enum status begin_leaving(struct slot_map *map, uint32_t member, const struct rooms *rooms,
                                 struct error *err)
{
    const char *name = map->members[member].name;

    if (!member_has(&rooms->heard, member))
        return FAIL(err, STATUS_UNAVAILABLE,
                    "node %s does not answer, so it cannot give its slots away; bring it back, or "
                    "if it is dead for good, use --force",
                    name);
    map->members[member].status = MEMBER_LEAVING;
    if (active_count(map) < map->replicas)
        return FAIL(err, STATUS_LIMIT,
                    "without node %s, %u member%s would be left for %u cop%s of each key; start "
                    "another node%s first",
                    name, active_count(map), active_count(map) == 1 ? "" : "s", map->replicas,
                    map->replicas == 1 ? "y" : "ies",
                    active_count(map) > 0 ? ", or lower that with kvctl cluster replicas," : "");
    return STATUS_OK;
}

/* It is as if the member had restarted with no disk, so the usual rules wait out its leases. */
static enum status force_out(struct slot_map *map, uint32_t member, uint32_t most_lost,
                             const struct rooms *rooms, struct error *err)
{
    struct slot_member *entry = &map->members[member];
    uint32_t lost = 0;

    if (member_has(&rooms->heard, member))
        return FAIL(err, STATUS_EXISTS,
                    "node %s is running; remove it without --force, which loses nothing",
                    entry->name);
    entry->status = MEMBER_FORCED;
    entry->incarnation = ~entry->incarnation;
    if (active_count(map) == 0)
        return FAIL(
            err, STATUS_LIMIT,
            "no member would be left to take the slots of node %s; start another node first",
            entry->name);
    for (struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++) {
        lost += slot_rests_on(slot, member);
        if (slot_primary(slot) == member)
            row_remove_learner(slot);
        if (!slot_copy_of(slot, member))
            continue;
        /* The operator has given up what the slot's lost disks held, too. */
        for (struct slot_copy *copy = slot->copies; copy < slot->copies + slot->count; copy++)
            if (copy->state == COPY_LOST)
                copy->state = COPY_NO_DISK;
    }
    lower_copies(map, member, COPY_NO_DISK);
    if (lost > most_lost)
        return FAIL(err, STATUS_VERSION_MISMATCH,
                    "node %s has the only whole copy of %u slots, which is more than the %u that "
                    "were given up; look again",
                    entry->name, lost, most_lost);
    return STATUS_OK;
}

static enum status check_room(const struct slot_map *map, const struct amendment *amendment,
                              const struct rooms *rooms, struct error *err)
{
    member_set active = slot_map_members(map, MEMBER_ACTIVE);
    struct needs needs;

    find_needs(map, rooms, &needs);
    EACH_MEMBER (member, active) {
        const struct standing *standing = &rooms->members[member];
        const char *name = map->members[member].name;
        bool on_disk = standing->disk_room < standing->memory_room;
        uint64_t room = on_disk ? standing->disk_room : standing->memory_room;

        if (member_has(&rooms->heard, member) && need_of(&needs, member) > room)
            return FAIL(err, STATUS_FULL,
                        "node %s would need about %s more %s, and has %s to spare; start another "
                        "node, give the members more, or delete keys first",
                        name, BYTES_TEXT(need_of(&needs, member)),
                        on_disk ? "on its disk" : "memory", BYTES_TEXT(room));
        if (!member_has(&rooms->heard, member) && needs.copies[member] > 0 &&
            (amendment->kind == AMEND_REMOVE || amendment->kind == AMEND_REPLICAS))
            return FAIL(err, STATUS_UNAVAILABLE,
                        "node %s does not answer, and would have to take copies; bring it back or "
                        "remove it first",
                        name);
    }
    return STATUS_OK;
}

enum status roster_amend(struct slot_map *map, const struct amendment *amendment,
                         const struct rooms *rooms, struct error *err)
{
    int found = slot_map_find(map, amendment->name);
    enum status status = STATUS_OK;

    map->epoch++;
    if (amendment->kind == AMEND_LEASE)
        return set_lease(map, amendment->number, err);
    if (amendment->kind == AMEND_REPLICAS)
        status = set_replicas(map, amendment->number, err);
    else if (found < 0)
        status = FAIL(err, STATUS_NOT_FOUND,
                      "the cluster has no member \"%s\"; kvctl cluster lists them",
                      ESCAPED(amendment->name));
    else if (amendment->kind == AMEND_REMOVE)
        status = begin_leaving(map, (uint32_t)found, rooms, err);
    else if (amendment->kind == AMEND_FORCE)
        status = force_out(map, (uint32_t)found, amendment->number, rooms, err);
    else
        map->members[found].status = MEMBER_AWAY;
    if (status != STATUS_OK)
        return status;
    balance_targets(map);
    return check_room(map, amendment, rooms, err);
}
