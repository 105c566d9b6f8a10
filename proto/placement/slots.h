/*
 * A managed cluster's map: its members, and for each slot the members that hold its keys.
 * docs/replication.md says who may change what. A map is plain data, with no pointers.
 */
#pragma once

#include "proto/placement/placement.h"

enum {
    SLOT_COUNT = 4096,
    SLOT_MOST_REPLICAS = 3,
    SLOT_MOST_COPIES = SLOT_MOST_REPLICAS + 1, /* one more while a copy moves */
    SLOT_MAP_MOST_BYTES = 192 << 10,
    SLOT_MAP_LEAST_LEASE_MS = 100,
    SLOT_MAP_MOST_LEASE_MS = 60000
};

/*
 * What a member has of a slot. A member that restarts lowers its own copies to one of the states
 * after COPY_LEARNING, which are in the order of how much they can be trusted.
 */
enum copy_state {
    COPY_IN_SYNC,   /* it has every change that a client has been told of */
    COPY_LEARNING,  /* it is taking a copy from the primary */
    COPY_RESTARTED, /* it has every such change too, but may differ in those that were in flight */
    COPY_PARTIAL,   /* it crashed, and may have lost its last changes */
    COPY_NO_DISK,   /* it restarted with no storage.dir */
    COPY_LOST       /* it restarted with an empty storage.dir */
};

struct slot_copy {
    uint32_t since; /* the epoch at which the member began to take this copy */
    uint16_t member;
    uint16_t state;
};

/* copies[0] is the primary, which is never a learner. Unused places are zero. */
struct slot {
    uint32_t term; /* the epoch at which it became primary */
    uint32_t count;
    struct slot_copy copies[SLOT_MOST_COPIES];
};

struct slot_member {
    char name[WIRE_NAME_SIZE];
    char zone[WIRE_NAME_SIZE];       /* or "" */
    char address[WIRE_ADDRESS_SIZE]; /* as for kvd_connect(), with one or more hosts */
    uint64_t incarnation;            /* drawn anew at each start */
    uint32_t starts;                 /* as its storage.dir counts them */
    uint32_t workers;
};

/* A member keeps its index in all later maps. Members and slots beyond the counts are not set. */
struct slot_map {
    uint64_t cluster_id; /* never 0 */
    uint32_t epoch;      /* from 1 */
    uint32_t lease_ms;
    uint32_t replicas;
    uint32_t slot_count;    /* SLOT_COUNT, or a lower power of two in the simulator */
    uint64_t version_floor; /* no primary gives a value a lower version */
    uint32_t member_count;
    struct slot_member members[WIRE_MAX_MEMBERS];
    struct slot slots[SLOT_COUNT];
};

/* A set of members, with a bit for each index. */
typedef uint64_t member_set;

_Static_assert(WIRE_MAX_MEMBERS <= 64, "a member_set has a bit for each member");

static inline member_set member_bit(uint32_t member)
{
    return UINT64_C(1) << member;
}

/* Takes the lowest member out of a set that is not empty. */
static inline uint32_t member_pop(member_set *set)
{
    uint32_t member = (uint32_t)__builtin_ctzll(*set);

    *set &= *set - 1;
    return member;
}

static inline member_set slot_map_everyone(const struct slot_map *map)
{
    return map->member_count == 64 ? UINT64_MAX : member_bit(map->member_count) - 1;
}

/* The slot of the key with this placement_hash(). */
static inline uint32_t slot_map_slot_of(const struct slot_map *map, uint64_t hash)
{
    return (uint32_t)hash & (map->slot_count - 1);
}

static inline uint32_t slot_primary(const struct slot *slot)
{
    return slot->copies[0].member;
}

/* A member's copy of the slot, or NULL. */
const struct slot_copy *slot_copy_of(const struct slot *slot, uint32_t member);

/* The members whose copies are in this state. */
member_set slot_members_in(const struct slot *slot, enum copy_state state);

/* The index of the member with this name, or -1. */
int slot_map_find(const struct slot_map *map, const char *name);

/*
 * Where a slot belongs among some members: its primary first, then its backups, in different zones
 * as far as there are any. Returns how many, which is at most `replicas`. A member that comes or
 * goes changes only the slots that it gets or had.
 */
uint32_t slot_map_targets(const struct slot_map *map, uint32_t slot, member_set among,
                          uint16_t targets[SLOT_MOST_REPLICAS]);

/* Maps are large, so they live on the heap, and free() ends one. NULL if there is no memory. */
struct slot_map *slot_map_clone(const struct slot_map *map);

/* Equal maps give equal bytes. Returns their number. */
size_t slot_map_encode(const struct slot_map *map, uint8_t out[SLOT_MAP_MOST_BYTES]);

/* STATUS_INVALID if the bytes are damaged, and STATUS_UNSUPPORTED if a newer kvd made them. */
enum status slot_map_decode(struct bytes bytes, struct slot_map **result, struct error *err);
