#include "proto/placement/map.h"

#include <stdlib.h>

#include "proto/placement/private.h"

_Static_assert((int)WIRE_MAX_MEMBERS <= (int)PLACEMENT_MAP_MOST_NODES, "a map holds any list");

struct placement_map {
    uint64_t epoch;
    uint32_t node_count;
    uint32_t slot_count; /* or 0 for rendezvous hashing */
    uint8_t primaries[SLOT_COUNT];
    uint64_t name_hashes[PLACEMENT_MAP_MOST_NODES];
    char names[][WIRE_NAME_SIZE];
};

enum status placement_map_of_members(const struct members *members, uint64_t epoch,
                                     struct placement_map **result, struct error *err)
{
    if (members->count == 0)
        return FAIL(err, STATUS_INVALID, "the list of members is empty; name at least one");
    struct placement_map *map = malloc(sizeof *map + members->count * sizeof *map->names);
    if (!map)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for the cluster's map");

    map->epoch = epoch;
    map->node_count = members->count;
    map->slot_count = 0;
    memcpy(map->name_hashes, members->hashes, members->count * sizeof *map->name_hashes);
    memcpy(map->names, members->names, members->count * sizeof *map->names);
    *result = map;
    return STATUS_OK;
}

enum status placement_map_of_slots(const struct slot_map *slots, struct placement_map **result,
                                   struct error *err)
{
    struct placement_map *map = calloc(1, sizeof *map + slots->member_count * sizeof *map->names);
    if (!map)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for the cluster's map");

    map->epoch = slots->epoch;
    map->node_count = slots->member_count;
    map->slot_count = slots->slot_count;
    for (uint32_t i = 0; i < slots->member_count; i++)
        memcpy(map->names[i], slots->members[i].name, WIRE_NAME_SIZE);
    for (uint32_t i = 0; i < slots->slot_count; i++)
        map->primaries[i] = (uint8_t)slot_primary(&slots->slots[i]);
    *result = map;
    return STATUS_OK;
}

void placement_map_free(struct placement_map *map)
{
    free(map);
}

uint64_t placement_map_epoch(const struct placement_map *map)
{
    return map->epoch;
}

uint32_t placement_map_node_count(const struct placement_map *map)
{
    return map->node_count;
}

const char *placement_map_name(const struct placement_map *map, uint32_t node)
{
    return map->names[node];
}

int placement_map_find(const struct placement_map *map, const char *name)
{
    return names_find(map->names, map->node_count, name);
}

uint32_t placement_map_owner(const struct placement_map *map, uint64_t hash)
{
    if (map->slot_count != 0)
        return map->primaries[hash & (map->slot_count - 1)];
    return map->node_count == 1 ? 0 : rendezvous(map->name_hashes, map->node_count, hash);
}

bool placement_map_matches(const struct placement_map *map, const struct members *members)
{
    return map->slot_count == 0 && names_match(map->names, map->node_count, members);
}

char *placement_map_format(char *out, size_t capacity, const struct placement_map *map)
{
    return names_format(out, capacity, map->names, map->node_count);
}
