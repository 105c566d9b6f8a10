#include "proto/placement/slots.h"

#include <stdlib.h>

#include "proto/placement/private.h"

const struct slot_copy *slot_copy_of(const struct slot *slot, uint32_t member)
{
    for (uint32_t i = 0; i < slot->count; i++)
        if (slot->copies[i].member == member)
            return &slot->copies[i];
    return NULL;
}

member_set slot_members_in(const struct slot *slot, enum copy_state state)
{
    member_set members = 0;

    for (uint32_t i = 0; i < slot->count; i++)
        if (slot->copies[i].state == state)
            members |= member_bit(slot->copies[i].member);
    return members;
}

int slot_map_find(const struct slot_map *map, const char *name)
{
    for (uint32_t i = 0; i < map->member_count; i++)
        if (strcmp(map->members[i].name, name) == 0)
            return (int)i;
    return -1;
}

static bool shares_zone(const struct slot_map *map, uint32_t member, const uint16_t *chosen,
                        uint32_t count)
{
    const char *zone = map->members[member].zone;

    for (uint32_t i = 0; i < count && zone[0] != '\0'; i++)
        if (strcmp(zone, map->members[chosen[i]].zone) == 0)
            return true;
    return false;
}

/* Rendezvous hashing, in which a zone that has no copy yet beats any score. */
uint32_t slot_map_targets(const struct slot_map *map, uint32_t slot, member_set among,
                          uint16_t targets[SLOT_MOST_REPLICAS])
{
    uint32_t count = 0;

    for (among &= slot_map_everyone(map); among != 0 && count < map->replicas; count++) {
        uint64_t best = 0;

        for (member_set left = among; left != 0;) {
            uint32_t member = member_pop(&left);
            uint64_t score = mix(mix(slot + 1) + member) >> 2 | 1;

            score |= (uint64_t)!shares_zone(map, member, targets, count) << 63;
            if (score > best) {
                best = score;
                targets[count] = (uint16_t)member;
            }
        }
        among &= ~member_bit(targets[count]);
    }
    return count;
}

struct slot_map *slot_map_clone(const struct slot_map *map)
{
    struct slot_map *clone = malloc(sizeof *clone);

    if (!clone)
        return NULL;
    memcpy(clone, map,
           offsetof(struct slot_map, members) + map->member_count * sizeof *map->members);
    memcpy(clone->slots, map->slots, map->slot_count * sizeof *map->slots);
    return clone;
}
