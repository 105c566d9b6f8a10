/*
 * What passes between a node's agent and its workers. The agent gives orders: a view of the map,
 * and what it has heard from the other members. Each worker reports how far it has obeyed.
 *
 * Threads: any. A worker never waits for the lock: it keeps what it has, and tries again.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "proto/placement/map.h"

/* What a proposal that is not resolved yet asks of a slot's primary. */
enum slot_intent {
    INTENT_NONE,
    INTENT_PROMOTE,   /* its learner counts as a backup */
    INTENT_HAND_OVER, /* it is not served */
    INTENT_WITNESS    /* it needs a lease from one more member */
};

/* It never changes once it is given out. */
struct view {
    atomic_uint references;
    uint32_t serial; /* from 1 */
    uint32_t self;
    uint32_t min_copies;
    bool is_last; /* the node is no member any more, so it serves nothing and takes no changes */
    struct slot_map *map;
    uint8_t intents[SLOT_COUNT];
    uint8_t witnesses[SLOT_COUNT]; /* for INTENT_WITNESS, the member whose lease is needed */
};

/* What a member's last heartbeat said. The node's own entry has only the room. */
struct standing {
    uint64_t lease_ns; /* its lease lasts until then, on the lease clock */
    uint32_t emptied_epoch;
    uint32_t doubts_epoch;
    uint32_t room_serial; /* grows with each new figure for the two below */
    uint64_t memory_room;
    uint64_t disk_room;
    uint64_t memory_used;
};

struct orders {
    struct view *view;                     /* NULL until the node is in the map */
    struct standing members[MOST_MEMBERS]; /* only those of the view's map are passed on */
};

/* It has no padding, so that two can be compared. */
struct report {
    uint32_t view_serial; /* the view that it obeys, of which the rest speaks */
    uint32_t epoch;
    uint32_t emptied_epoch;
    uint16_t drained;    /* 1 if the slots to hand over have no change in flight */
    uint16_t wants_room; /* 1 if a write waits for newer figures */
    member_set doubted;  /* primaries that have not had all its doubts */
    member_set stuck;    /* members that do not take its changes */
    member_set spoilt;   /* members whose learning it has given up */
    struct slot_set learnt;
};

struct exchange {
    _Alignas(CACHE_LINE) _Atomic uint64_t version; /* of the orders */

    _Alignas(CACHE_LINE) pthread_mutex_t lock;
    struct orders orders;
    uint32_t workers;
    struct exchange_box {
        struct report report;
        uint64_t version; /* that it has taken */
    } boxes[];
};

/* NULL if there is no memory. The second takes NULL too. */
struct exchange *exchange_open(uint32_t workers);
void exchange_close(struct exchange *exchange);

/* A view with no intents and one reference, which owns a clone of the map. Or NULL. */
struct view *view_make(const struct slot_map *map);
void view_release(struct view *view);

/* The agent. Returns the orders' version. The exchange takes a reference of its own. */
uint64_t exchange_give(struct exchange *exchange, const struct orders *orders);

/*
 * All workers' reports as one: the lowest serial and epochs, what any of them says of a member, and
 * the slots that all have taught. Returns the lowest version of the orders that they have taken.
 */
uint64_t exchange_read(struct exchange *exchange, struct report *all);

void orders_copy(struct orders *to, const struct orders *from);

/* A worker. If there are newer orders, replaces *orders, with a reference to its view. */
bool exchange_take(struct exchange *exchange, uint32_t worker, uint64_t *version,
                   struct orders *orders);

/* A worker. False if it must try again. */
bool exchange_report(struct exchange *exchange, uint32_t worker, const struct report *report);
