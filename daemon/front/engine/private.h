/*
 * A front, and its part on each worker. That part has the connections that live on the worker's
 * loop and the transactions on the worker's keys, and gives them turns at its lanes.
 *
 * Threads: the worker's, except where noted.
 */
#pragma once

#include "daemon/base/assert.h"
#include "daemon/front/engine/buffer_private.h"
#include "daemon/front/engine/front.h"
#include "daemon/link/local.h"
#include "daemon/serve/client_list.h"
#include "daemon/serve/users.h"
#include "proto/base/clock.h"

enum { FRONT_BATCH = 64 }; /* the most requests that a connection runs at a time */

struct front_port;
struct front_routing;
struct front_walk;
struct front_walker;

/* It does not change while the server runs, apart from what is atomic. */
struct front {
    struct front_config config;
    struct server *server;
    struct user *user;
    uint32_t worker_count;
    struct front_worker *workers;
    bool routed;
    uint32_t share_count;        /* of the keys: one for each worker, or one in all if routed */
    struct front_walker *walker; /* if routed */
    uint32_t port_count;
    struct front_port *ports;
    struct front_budget budget;
    _Atomic uint64_t refusals;
    _Atomic uint64_t shortage_ns;        /* when a connection last had to wait for memory, or 0 */
    _Atomic uint64_t answer_shortage_ns; /* the same, where the memory was for an answer */
    bool closing; /* the threads have stopped, and jobs that are still posted must do nothing */
};

/*
 * A connection, a transaction or a clear: something that sends operations when its turn comes. It
 * is in one of its worker's lists of senders, or in none while it waits for an event.
 */
struct front_sender {
    /* Takes its turn. Returns false, and keeps its place, if a full ring let it send nothing. */
    bool (*resume)(struct front_sender *sender);
    /* Takes the replies to what it sent. Returns true once it has them all, and is then ready. */
    bool (*collect)(struct front_sender *sender);
    struct list listed;
};

static inline void front_sender_init(struct front_sender *sender,
                                     bool (*resume)(struct front_sender *sender),
                                     bool (*collect)(struct front_sender *sender))
{
    sender->resume = resume;
    sender->collect = collect;
    list_init(&sender->listed);
}

/* The removal of one worker's share of the keys. Over lanes it makes one step for each turn. */
struct front_clear {
    struct front_sender sender;
    struct front_worker *worker;
    void (*done)(struct front_clear *clear);
    uint64_t cursor;
    uint64_t mark; /* that its removals must wait for, or 0 */
    enum status status;
    const char *cause;       /* of its failure, or NULL; valid while done() runs */
    struct front_walk *walk; /* of a routed front, while it runs */
    bool deferred;
    bool finished;
};

struct front_worker {
    /* Any thread may read these two. */
    _Alignas(CACHE_LINE) atomic_uint contended; /* transactions that other writers keep undoing */
    atomic_uint connection_count;

    _Alignas(CACHE_LINE) struct front_context context;
    struct worker *host; /* the server's worker, whose thread and loop this is */
    /* It has one of these two. */
    struct local *lanes;
    struct front_routing *routing;
    struct job turn;
    bool turn_is_due;
    struct list ready;
    struct list sent;      /* in the order of sending, which is also that of each lane's replies */
    struct list unsettled; /* they wait for changes to settle */
    struct list deferred;  /* they wait to send again what could not run */
    struct timer retry;

    struct client_lister lister;
    uint64_t last_serial;
    struct list connections; /* oldest first */
    struct list swept; /* the connections that have a grown buffer, or wait for one or the disk */
    struct timer sweep;

    /*
     * Over lanes, only the first transaction in each queue runs, and uses the hold with the queue's
     * number. In a routed front, the first of each key runs.
     */
    struct list transactions[WIRE_HOLDS];
    uint32_t updates[WIRE_HOLDS]; /* how many each queue has begun, in a routed front */

    struct timer clear_timer;
    struct front_clear scheduled_clear;
    uint32_t clears_due; /* scheduled clears whose time has come, with the one under way */
};

static inline struct front_worker *front_worker_of(struct front_context *context)
{
    return CONTAINER_OF(context, struct front_worker, context);
}

/* The time for every wait and timeout. It is monotonic, and only jobs and timers find it fresh. */
static inline uint64_t front_now_ns(const struct front_worker *worker)
{
    return worker->host->now_ns;
}

/* The request's key as the store knows it. It may lie in scratch. */
static inline struct bytes front_key(const struct front_protocol *protocol,
                                     const struct front_request *request,
                                     uint8_t scratch[WIRE_MAX_KEY])
{
    return UNLIKELY(front_has(request, FRONT_ENCODED_KEY))
               ? protocol->decode_key(request->key, scratch)
               : request->key;
}

/* scheduler.c */

/* Before the server starts. */
enum status front_worker_open(struct front_worker *worker, struct front *front, uint32_t index,
                              struct error *err);

/* Brings the context's Unix time up to date. */
void front_read_clock(struct front_worker *worker);

/* Gives a turn to a sender that is in no list. */
void front_wake(struct front_worker *worker, struct front_sender *sender);

/* For resume() to call once it has sent operations that have replies. */
static inline void front_await_replies(struct front_worker *worker, struct front_sender *sender)
{
    list_append(&worker->sent, &sender->listed);
}

/* For resume() to call: gives the sender its next turn once any marks have settled. */
static inline void front_await_settling(struct front_worker *worker, struct front_sender *sender)
{
    list_append(&worker->unsettled, &sender->listed);
}

/* For resume() to call after STATUS_AGAIN: gives the sender its next turn after a pause. */
void front_await_retry(struct front_worker *worker, struct front_sender *sender);

/*
 * lanes.c, the way from a single node's engine to its store. A key's owner is the worker that has
 * it. The calls that every turn makes do nothing in a routed front.
 */

enum status front_lanes_open(struct front_worker *worker, struct error *err);
void front_lanes_close(struct front_worker *worker);

/* What follows is another sender's, and is not deferred along with what came before. */
void front_lanes_begin_run(struct front_worker *worker);

/* Returns false if the lane's ring is full. The worker gets a turn when it has room again. */
bool front_send(struct front_worker *worker, uint32_t owner, const struct wire_op *op);

/* For collect() to call: the lane's next reply. local.h says what STATUS_AGAIN and a mark mean. */
bool front_receive(struct front_worker *worker, uint32_t owner, struct local_reply *reply);

/* These are as local.h's calls. */
bool front_has_settled(const struct front_worker *worker, uint32_t owner, uint64_t mark);
bool front_watch(struct front_worker *worker, uint32_t owner, uint64_t mark);
bool front_lanes_take_settled(struct front_worker *worker);

/* While no reply is awaited: takes the ends of moves, and news of room in the rings. */
void front_lanes_poll(struct front_worker *worker);

/* Lets all that this turn has sent leave. */
void front_lanes_flush(struct front_worker *worker);

/* lane_transaction.c */

/* Takes the reply to a move that one of the worker's transactions has started. */
void front_transaction_moved(struct front_worker *worker, const struct wire_reply *reply);

/* clear.c */

/* Calls done once the keys are gone or clear->status says why they are not. */
void front_clear_start(struct front_clear *clear, struct front_worker *worker,
                       void (*done)(struct front_clear *clear));
