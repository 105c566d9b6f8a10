/* A router, as the files of this folder see it. */
#pragma once

#include "client/lib/router/router.h"
#include "proto/base/spin.h"

/* The least time between two dials of a node that is down. */
#define REDIAL_AFTER_NS (50 * NS_PER_MS)

enum node_state { NODE_DOWN, NODE_DIALLING, NODE_UP };

/* The members, a spare session with each, and one with the router's address. */
enum { MOST_DRIVEN = 2 * MOST_MEMBERS + 1 };

/* What is known of an open session with a managed cluster's node. */
struct standing {
    uint32_t workers;
    bool told[WIRE_MAX_WORKERS]; /* whether each worker's lane has been sent the map's epoch */
    bool trusted;                /* it has shown a map of our cluster */
    bool knows_more;             /* it is to be asked for its map */
    bool has_answered;           /* it has given its map, or none, since the last survey began */
    bool behind;                 /* it has refused an epoch, and ends once it is idle */
    uint32_t session_number;
    uint64_t silent_ns; /* client_session_silent_since(), at the last look */
    char name[WIRE_NAME_SIZE];
};

/* A question for a node's map. */
struct inquiry {
    enum { INQUIRY_IDLE, INQUIRY_ASKED, INQUIRY_ANSWERED } state;
    uint8_t *bytes; /* the pages so far, or NULL */
    uint32_t size;
    uint64_t epoch;
    struct call call;
    uint8_t page[WIRE_MAX_INLINE];
};

/* One member of the cluster. It outlives its sessions. */
struct node {
    struct client_session *session; /* the latest, which has ended if the node is down; or NULL */
    enum node_state state;
    struct standing standing;
    struct session_sink sink;
    struct router *router;
    uint32_t index;    /* in the map */
    uint32_t surveyed; /* the last of the router's surveys that has asked it */
    bool was_up;
    bool is_spare;       /* a second session with a member, only for asking for the map */
    uint64_t dialled_ns; /* when the last dial began, or 0 */
    uint64_t missed_ns;  /* since when a managed cluster's operations have waited for it, or 0 */
    uint64_t failed_ns;  /* when a dial last failed or the session timed out; 0 since it was up */
    uint64_t wanted_ns;  /* when an operation last found it not up */
    struct error error;  /* the last that ended a session or a dial */
    /* Operations whose dial has failed, until the router's doubt is settled. */
    struct op_queue held;
    struct target target;
    struct inquiry inquiry;
};

/* Where the nodes are found. */
struct whereabouts {
    char cluster[WIRE_NAME_SIZE];
    char seed[WIRE_NAME_SIZE]; /* the node at the address that the router was given, or "" */
    bool managed;              /* the nodes give a map, which has their addresses */
    bool has_registry;
    struct address registry; /* which knows the others */
};

/* After a dial has failed: whether the cluster's members have changed. See members.c. */
struct doubt {
    bool active;
    struct dialer *lookup; /* of the registry's list, while that is under way */
    int lookup_fd;
    uint64_t deadline_ns; /* of the lookup */
    uint64_t next_probe_ns;
    bool has_welcome;
    bool managed;           /* the welcome is a managed node's */
    struct welcome welcome; /* from the router's own address, which disagreed with the map */
};

struct router {
    struct client_session *only_session; /* while the map has one node, and that is up */
    size_t pending;                      /* submitted, and not handed back */
    size_t handed_back;                  /* since all open frames were last sent */
    struct op_queue done;
    /* The operations of the blocking call under way, which never go to `done`. */
    uintptr_t batch_start;
    size_t batch_bytes;
    size_t batch_left;
    uint64_t tick; /* when sessions and timers were last looked after */
    unsigned generation;
    bool armed;
    bool stirred; /* follower_step() has news to act on */
    struct spin spin;

    struct placement_map *map;
    uint32_t node_count;
    uint32_t driven;           /* the nodes, and after them the spares */
    struct node **nodes;       /* by their index in the map */
    struct follower *follower; /* NULL unless the cluster is managed */

    int epoll_fd;
    int timer_fd;
    bool timer_set;
    enum transport transport;
    bool connected;
    uint32_t map_changes;
    uint32_t surveys;
    struct session_group group;
    struct doubt doubt;
    struct address origin; /* the address that it was given */
    struct whereabouts where;
};

/* Grows in the child of each fork. A router made in an earlier generation is the parent's. */
extern unsigned router_generation;

static inline bool router_is_inherited(const struct router *router)
{
    return router->generation != router_generation;
}

static inline uint64_t router_now_ns(const struct router *router)
{
    return environment_now_ns(router->group.environment);
}

/* Hands an operation that has its status to whoever waits for it. */
static inline void router_hand_back(struct router *router, kvd_op *op)
{
    if ((uintptr_t)op - router->batch_start < router->batch_bytes)
        router->batch_left--;
    else
        op_queue_push(&router->done, op);
}

static inline void router_complete(struct router *router, kvd_op *op, enum status status)
{
    op->status = (int32_t)status;
    router_hand_back(router, op);
}

/* node.c */

/* A node that is down, and has not been dialled. NULL if there is no memory. */
struct node *node_create(struct router *router, uint32_t index, const struct target *target);

/* Frees it. Operations that never left go to `unsent`, or are handed back if that is NULL. */
void node_destroy(struct node *node, bool forked, struct op_queue *unsent);

/* Hands back the operations that it holds, with the status that their dial gave them. */
void node_release_held(struct node *node);

/* Starts to connect a node that is down, in the background. */
void node_dial(struct node *node);

/* Gives a node that is down a connection. A failure closes that, and goes to node->error. */
enum status node_adopt(struct node *node, const struct dialed *connection);

/*
 * Makes sure that a node that is not up has a session for this operation to wait on. If the
 * operation should not wait there, it gets the node's error, and the result is false.
 */
bool node_prepare(struct node *node, kvd_op *op);

/* members.c */

/* Replaces the map and the nodes, none of which may be up, and starts their operations again. */
enum status router_set_members(struct router *router, const struct members *members, uint64_t epoch,
                               const struct whereabouts *where, struct error *err);

/* The same with what the node at the router's own address has said. */
enum status router_take_welcome(struct router *router, const struct welcome *welcome, bool managed,
                                struct error *err);

/* Frees the nodes and the follower. Operations that never left go to `unsent`. */
void router_drop_members(struct router *router, bool forked, struct op_queue *unsent);

/* For an active doubt: keeps the members or changes them. False while the registry is asked. */
bool router_settle_doubt(struct router *router);

void router_end_lookup(struct router *router, bool forked);

/* managed.c, inquire.c, repeat.c and survey.c; see managed_private.h */

/* NULL if there is no memory. */
struct follower *follower_create(struct environment *environment);

/* Takes NULL too. The operations that wait go to `unsent`, in order. */
void follower_destroy(struct follower *follower, struct op_queue *unsent);

/* Whether any operation that waits reads or writes the buffer. Takes NULL too. */
bool follower_uses(const struct follower *follower, const struct buffer *buffer);

/* Acts on news and on timers, and returns whether it did anything. It may replace the nodes. */
bool follower_step(struct router *router);

/* When follower_step() next needs to run, if nothing arrives. */
uint64_t follower_due_ns(const struct router *router);

/* The end of connecting, which does nothing unless the cluster is managed. */
enum status follower_await_map(struct router *router, uint64_t deadline_ns, struct error *err);

/*
 * What a node's sink does in a managed cluster. The first takes from completed operations those
 * that are not for the caller, and returns how many are left.
 */
size_t member_sift(struct node *node, struct op_queue *ops);
void member_abandon(struct node *node, kvd_op *op, enum op_reach reach);
enum status member_admit(struct node *node, const struct dialed *connection, struct error *err);
void member_ended(struct node *node);

void inquire_close_spares(struct router *router, bool forked);

/* As router_start_by_key(). */
void router_start_by_slot(struct router *router, kvd_op *const *ops, size_t count);

/* submit.c */

/* These start operations, without counting them as pending. */
void router_start_by_key(struct router *router, kvd_op *const *ops, size_t count);
void router_start_call(struct router *router, uint32_t index, struct call *call);

static inline void router_start(struct router *router, kvd_op *const *ops, size_t count)
{
    size_t taken =
        router->only_session ? client_session_submit(router->only_session, ops, count) : 0;

    if (taken < count)
        router_start_by_key(router, ops + taken, count - taken);
}

/* progress.c */

/* Sleeps until something arrives or until_ns, and takes it in. */
void router_sleep(struct router *router, uint64_t until_ns);

/* explain.c */

/* Cause and remedy for an operation or a call that has failed at a node. */
void node_explain(const struct node *node, const kvd_op *op, struct error *err);

/* buffers.c */

/* Before the sessions close: takes back the buffers on GPUs. */
void router_withdraw_devices(struct router *router);
