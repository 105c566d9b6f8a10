/* Where each slot's copies belong. The map holds the result, so all nodes work toward the same. */
#pragma once

#include "proto/placement/slots.h"

/*
 * Sets the slots' targets, after a change of the active members, of their zones or of `replicas`.
 * There must be an active member. Each slot spans as many zones as it can. Within that rule, the
 * members get equal shares of the copies and of the primaries, by as few moves as it finds.
 */
void balance_targets(struct slot_map *map);

/* Of these members, the one that a hash picks for the slot; or MOST_MEMBERS if there is none. */
uint32_t balance_pick(uint32_t slot, member_set among);
