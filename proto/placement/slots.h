/*
 * A managed cluster's map: its members, and for each slot the members that hold its keys.
 * docs/replication.md says who may change what. A map is plain data, with no pointers.
 */
#pragma once

#include "proto/placement/member_set.h"
#include "proto/placement/placement.h"

enum {
    SLOT_COUNT = 4096,
    SLOT_MOST_REPLICAS = 3,
    SLOT_MOST_COPIES = SLOT_MOST_REPLICAS + 1, /* one more while a copy moves */
    SLOT_MAP_MOST_BYTES = 384 << 10,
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

/* It has no padding, and unused places are zero, so that two can be compared. */
struct slot {
    uint32_t term; /* the epoch at which copies[0] became primary */
    uint8_t count;
    uint8_t target_count;
    uint8_t targets[SLOT_MOST_COPIES]; /* where its copies belong, the primary's first */
    /* In a cache with one copy: a member that grants the lease, and may take over with no keys. */
    bool has_witness;
    uint8_t witness;
    struct slot_copy copies[SLOT_MOST_COPIES]; /* the first is the primary, and never a learner */
};

/* Only an active member is a slot's target. */
enum member_status {
    MEMBER_ACTIVE,
    MEMBER_AWAY,    /* it has been silent for cluster.replace_after */
    MEMBER_LEAVING, /* it is being removed, and gives its slots away */
    MEMBER_FORCED,  /* it is being removed as dead, and its copies count as empty */
    MEMBER_GONE     /* the index is vacant. All else is zero, and no slot names it */
};

struct slot_member {
    char name[WIRE_NAME_SIZE];
    char zone[WIRE_NAME_SIZE];       /* or "" */
    char address[WIRE_ADDRESS_SIZE]; /* as for kvd_connect(), with one or more hosts */
    uint64_t incarnation;            /* drawn anew at each start */
    uint32_t starts;                 /* as its storage.dir counts them */
    uint32_t workers;
    uint32_t joined;   /* the epoch at which it first entered the map */
    uint32_t lease_ms; /* of the longest lease that it may have out; at least the map's */
    uint8_t status;
    bool is_stopping; /* this incarnation takes on nothing more */
};

/* A member keeps its index until it is gone. Members and slots beyond the counts are not set. */
struct slot_map {
    uint64_t cluster_id; /* never 0 */
    uint32_t epoch;      /* from 1 */
    uint32_t lease_ms;
    uint32_t replicas;
    uint32_t whole_replicas; /* after `replicas` is raised, its old value until all slots follow */
    uint32_t slot_count;     /* SLOT_COUNT, or a lower power of two in the simulator */
    uint32_t member_count;   /* with those that are gone, so it never falls */
    uint64_t version_floor;  /* no primary gives a value a lower version */
    struct slot_member members[MOST_MEMBERS];
    struct slot slots[SLOT_COUNT];
};

/* A set of slots. Zeroed, it is empty. */
struct slot_set {
    uint64_t words[SLOT_COUNT / 64];
};

static inline bool slot_set_has(const struct slot_set *set, uint32_t slot)
{
    return set->words[slot / 64] >> slot % 64 & 1;
}

static inline void slot_set_put(struct slot_set *set, uint32_t slot, bool present)
{
    set->words[slot / 64] &= ~(UINT64_C(1) << slot % 64);
    set->words[slot / 64] |= (uint64_t)present << slot % 64;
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

/* The members whose status is this one or an earlier. */
member_set slot_map_members(const struct slot_map *map, enum member_status up_to);

/*
 * The names for a node's record in the registry: `own`, since a record whose list lacks its writer
 * is refused, and as many of the members that have not been given up as the list holds.
 */
void slot_map_list_names(const struct slot_map *map, const char *own, struct members *names);

static inline bool slot_is_in_sync(const struct slot *slot, uint32_t member)
{
    const struct slot_copy *copy = slot_copy_of(slot, member);

    return copy && copy->state == COPY_IN_SYNC;
}

uint32_t slot_count_in(const struct slot *slot, enum copy_state state);
bool slot_has_target(const struct slot *slot, uint32_t member);

/* Whether its targets have copies in sync, nobody else has any, and the first target leads. */
bool slot_is_settled(const struct slot *slot);

/* Whether the member has the only copy that is known to hold every write, or that holds any. */
bool slot_rests_on(const struct slot *slot, uint32_t member);

/* For a client: leaves out the members that are gone, which gives later ones lower indexes. */
void slot_map_close_gaps(struct slot_map *map);

/* Maps are large, so they live on the heap, and free() ends one. NULL if there is no memory. */
struct slot_map *slot_map_clone(const struct slot_map *map);

/* Equal maps give equal bytes. Returns their number. */
size_t slot_map_encode(const struct slot_map *map, uint8_t out[SLOT_MAP_MOST_BYTES]);

/* STATUS_INVALID if the bytes are damaged, and STATUS_UNSUPPORTED if a newer kvd made them. */
enum status slot_map_decode(struct bytes bytes, struct slot_map **result, struct error *err);

/* The cluster's id, from the first bytes of what slot_map_encode() made; or 0. */
uint64_t slot_map_peek_id(struct bytes start);
