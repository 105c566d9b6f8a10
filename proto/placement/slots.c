#include "proto/placement/slots.h"

#include <stdlib.h>

const struct slot_copy *slot_copy_of(const struct slot *slot, uint32_t member)
{
    for (uint32_t i = 0; i < slot->count; i++)
        if (slot->copies[i].member == member)
            return &slot->copies[i];
    return NULL;
}

member_set slot_members_in(const struct slot *slot, enum copy_state state)
{
    member_set members = NO_MEMBERS;

    for (uint32_t i = 0; i < slot->count; i++)
        if (slot->copies[i].state == state)
            member_add(&members, slot->copies[i].member);
    return members;
}

uint32_t slot_count_in(const struct slot *slot, enum copy_state state)
{
    uint32_t count = 0;

    for (uint32_t i = 0; i < slot->count; i++)
        count += slot->copies[i].state == state;
    return count;
}

bool slot_has_target(const struct slot *slot, uint32_t member)
{
    for (uint32_t i = 0; i < slot->target_count; i++)
        if (slot->targets[i] == member)
            return true;
    return false;
}

bool slot_is_settled(const struct slot *slot)
{
    for (uint32_t i = 0; i < slot->target_count; i++)
        if (!slot_is_in_sync(slot, slot->targets[i]))
            return false;
    return slot->count == slot->target_count && slot_primary(slot) == slot->targets[0];
}

bool slot_rests_on(const struct slot *slot, uint32_t member)
{
    const struct slot_copy *copy = slot_copy_of(slot, member);
    uint32_t whole = slot_count_in(slot, COPY_IN_SYNC) + slot_count_in(slot, COPY_RESTARTED);

    if (copy && copy->state == COPY_PARTIAL)
        return whole + slot_count_in(slot, COPY_PARTIAL) == 1;
    return copy && (copy->state == COPY_IN_SYNC || copy->state == COPY_RESTARTED) && whole == 1;
}

int slot_map_find(const struct slot_map *map, const char *name)
{
    for (uint32_t i = 0; i < map->member_count; i++)
        if (map->members[i].status != MEMBER_GONE && strcmp(map->members[i].name, name) == 0)
            return (int)i;
    return -1;
}

member_set slot_map_members(const struct slot_map *map, enum member_status up_to)
{
    member_set members = NO_MEMBERS;

    for (uint32_t i = 0; i < map->member_count; i++)
        member_put(&members, i, map->members[i].status <= up_to);
    return members;
}

void slot_map_list_names(const struct slot_map *map, const char *own, struct members *names)
{
    struct error ignored; /* a name that is there already, or one too many */

    *names = (struct members){0};
    members_add(names, own, &ignored);
    for (uint32_t i = 0; i < map->member_count; i++)
        if (map->members[i].status <= MEMBER_LEAVING)
            members_add(names, map->members[i].name, &ignored);
}

void slot_map_close_gaps(struct slot_map *map)
{
    uint8_t indexes[MOST_MEMBERS] = {0};
    uint32_t count = 0;

    for (uint32_t i = 0; i < map->member_count; i++) {
        indexes[i] = (uint8_t)count;
        if (map->members[i].status != MEMBER_GONE && count++ != i)
            map->members[count - 1] = map->members[i];
    }
    if (count == map->member_count)
        return;
    map->member_count = count;
    for (struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++) {
        slot->witness = indexes[slot->witness];
        for (uint32_t i = 0; i < SLOT_MOST_COPIES; i++) {
            slot->targets[i] = indexes[slot->targets[i]];
            slot->copies[i].member = indexes[slot->copies[i].member];
        }
    }
}

struct slot_map *slot_map_clone(const struct slot_map *map)
{
    struct slot_map *clone = malloc(sizeof *clone);

    if (clone) {
        memcpy(clone, map,
               offsetof(struct slot_map, members) + map->member_count * sizeof *map->members);
        memcpy(clone->slots, map->slots, map->slot_count * sizeof *map->slots);
    }
    return clone;
}
