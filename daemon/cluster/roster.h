/*
 * Changes to a cluster's members and settings: a node's start, and what an operator asks for. These
 * are pure functions. *map is a clone of the current map and becomes the next, unless they refuse.
 */
#pragma once

#include "daemon/replicate/orders.h"
#include "proto/wire/cluster.h"

/* What the node knows of the members' memory. It knows nothing of those that it does not hear. */
struct rooms {
    member_set heard;
    const struct standing *members;
};

/* Fills in the members and slots of a first map, whose other fields are set. */
void roster_found(struct slot_map *map, const struct slot_member *self);

/*
 * For a node that has just started. next_version is its highest. A node that is new to the cluster
 * must have the room for its share, in bytes.
 */
enum status roster_enter(struct slot_map *map, const struct slot_member *self,
                         enum copy_state standing, uint64_t next_version, const struct rooms *rooms,
                         uint64_t own_room, struct error *err);

/* Whether the map already is as the amendment would make it. */
bool roster_has(const struct slot_map *map, const struct amendment *amendment);

enum status roster_amend(struct slot_map *map, const struct amendment *amendment,
                         const struct rooms *rooms, struct error *err);
