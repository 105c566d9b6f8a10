/*
 * How a router follows a managed cluster. docs/replication.md has the nodes' side.
 *
 * One rule keeps each key's operations in order. A slot is *paused* once one of its operations has
 * to wait, or its primary has changed. Its new operations then wait in the router. It resumes only
 * when no session has any of its operations left, and those that wait go first, oldest first.
 */
#pragma once

#include "client/lib/router/private.h"
#include "client/lib/session/request.h"
#include "proto/wire/cluster.h"

/* How often the nodes are asked for a newer map, while something waits. */
#define ASK_EVERY_NS (20 * NS_PER_MS)

#define NO_MAP_FORMAT                                                                              \
    "node %s does not have the cluster's map yet; see its log, and check that it reaches etcd"

enum { ROUTE_PAUSED = UINT16_MAX };

/* In place of a node's index: a session with whichever node answers at the router's address. */
#define NODE_AT_ORIGIN UINT32_MAX

struct follower {
    uint64_t serial; /* of the newest operation */
    uint32_t slot_mask;
    uint16_t routes[SLOT_COUNT];       /* each slot's primary, or ROUTE_PAUSED */
    uint32_t last_started[SLOT_COUNT]; /* the low bits of a serial */

    struct slot_map *map; /* NULL until a node has given one */
    member_set holders;   /* the members that lead any slot, or have a copy in sync or learning */
    uint32_t departed;    /* so many of the map's last members are in it only while they are busy */
    uint64_t handle_id;
    uint32_t sessions; /* how many the handle has opened */

    /* repeat.c */
    struct op_queue waiting;
    bool shuffled;      /* `waiting` may be out of order */
    bool draining;      /* a paused slot still has operations in a session */
    member_set awaited; /* the primaries that operations wait for */
    struct slot_set refused;
    uint64_t refused_ns;
    uint64_t next_pass_ns;
    /* What a session that is ending had sent. */
    struct op_queue lost_reads;
    struct op_queue lost_writes;

    /* inquire.c */
    uint64_t curious_until_ns; /* nodes are asked until then, even if nothing waits */
    uint64_t troubled_ns;      /* when there last was a reason to ask */
    uint64_t confirmed_ns;     /* when a member last answered, or the trouble began */
    uint64_t next_round_ns;
    uint32_t turn;
    uint32_t origin_dials;
    bool replaced; /* the router's address leads to another cluster, whose welcome is the doubt's */
    struct error no_map; /* why the last node that was asked gave none, or STATUS_OK */
};

/* Why the router itself has failed an operation. */
enum op_fate { FATE_NONE, FATE_SESSION_ENDED, FATE_OVERTAKEN, FATE_WAITED, FATE_NODE_BEHIND };

/* managed.c */

/* Takes a newer map of the cluster, which becomes the router's. Not from within a sink. */
void follower_adopt(struct router *router, struct slot_map *map);

/* Whether operations on keys may go to the node. */
static inline bool member_is_ready(const struct node *node)
{
    return node->state == NODE_UP && node->standing.trusted && !node->standing.behind;
}

/* Whether a call is about the slots that its node leads, and so is routed by an epoch. */
static inline bool call_covers_slots(const struct call *call)
{
    return call->request.code == OP_SCAN || call->request.code == OP_CLEAR;
}

/* Tells a ready node's lane the map's epoch, unless it knows. False if the node has failed. */
bool member_tell_epoch(struct node *node, uint32_t worker);

/* Dials a node that is down, unless that has only just failed. Returns whether it did. */
bool member_dial(struct node *node, uint64_t now_ns);

/* For how long some lane of the node has waited for its next reply. */
uint64_t member_silence_ns(const struct node *node, uint64_t now_ns);

/* repeat.c */

void repeat_refused(struct node *node, kvd_op *op);
void repeat_abandoned(struct node *node, kvd_op *op, enum op_reach reach);

/* Comes after a session's last repeat_abandoned(). */
void repeat_sort_out(struct node *node);

/* Resumes the slots that can, and fails what has waited too long. Returns whether it did much. */
bool repeat_pass(struct router *router, uint64_t now_ns);

/* Moves the waiting operations to the end of a queue, in order. */
void repeat_take_waiting(struct follower *follower, struct op_queue *to);

/* Of an operation that has failed. *node is set unless that is FATE_NONE. */
enum op_fate repeat_fate(const kvd_op *op, uint32_t *node);

/* inquire.c */

/* Takes in the nodes' answers, and asks again where needed. Returns whether it did anything. */
bool inquire_step(struct router *router, uint64_t now_ns);

/* When inquire_step() next has something to do, unless news come first. */
uint64_t inquire_due_ns(const struct router *router, uint64_t now_ns);

void inquiry_end(struct inquiry *inquiry);
