/*
 * The map says which node owns each key. It never changes once it is made: when a cluster's nodes
 * change, its users make a new map and free the old one. A node's index is valid only in the map
 * that gave it, so use names to follow a node from one map to the next.
 *
 * Threads: any number may read a map at once. Only making one allocates.
 */
#pragma once

#include "proto/placement/slots.h"

enum { PLACEMENT_MAP_MOST_NODES = MOST_MEMBERS };

struct placement_map;

/*
 * A map that places keys by rendezvous hashing. The nodes keep the indexes that they have in
 * `members`, which must not be empty. A list that is declared in the settings has the epoch 0.
 */
enum status placement_map_of_members(const struct members *members, uint64_t epoch,
                                     struct placement_map **result, struct error *err);

/* A map in which a key's owner is its slot's primary. The members keep their indexes. */
enum status placement_map_of_slots(const struct slot_map *slots, struct placement_map **result,
                                   struct error *err);

/* Takes NULL too. */
void placement_map_free(struct placement_map *map);

/* Of two maps of one cluster, the one with the higher epoch is the newer. */
uint64_t placement_map_epoch(const struct placement_map *map);

uint32_t placement_map_node_count(const struct placement_map *map);

/* The name lasts as long as the map. */
const char *placement_map_name(const struct placement_map *map, uint32_t node);

/* The index of the node with this name, or -1. */
int placement_map_find(const struct placement_map *map, const char *name);

/* The index of the node that owns the key with this placement_hash(). */
uint32_t placement_map_owner(const struct placement_map *map, uint64_t hash);

/* Whether the map places every key as this list of members does. */
bool placement_map_matches(const struct placement_map *map, const struct members *members);

/* The nodes' names as "a,b,c", cut to fit. Returns out. */
char *placement_map_format(char *out, size_t capacity, const struct placement_map *map);
