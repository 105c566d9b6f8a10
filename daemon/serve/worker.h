/* A worker: one thread, one partition, and the lanes that lead to it. */
#pragma once

#include "daemon/base/counters.h"
#include "daemon/base/loop.h"
#include "daemon/partition/partition.h"

struct server;

/* Something that a worker drives on every turn, such as a completion queue. */
struct poller {
    /* Runs after the turn's replies are made: the place to ring a doorbell. True if it worked. */
    bool (*poll)(struct poller *poller);
    /* Before sleep: arms a descriptor that the loop watches. False if work came. May be NULL. */
    bool (*arm)(struct poller *poller);
    struct list listed;
};

struct worker {
    struct loop loop;
    struct server *server;
    uint32_t index;
    int cpu; /* or -1 if not pinned */
    uint32_t numa_node;
    uint64_t now_ns; /* at the start of this turn */
    uint64_t unix_ms;
    /* Watches that requests arrive on. While there are any, a busy worker asks epoll too. */
    uint32_t sockets;
    struct counters counters;
    struct partition *partition;
    struct client_lister *lister; /* or NULL while no front has had a client here */
};

/* On the worker's thread, or before it starts. To end it, list_remove(&poller->listed). */
void worker_add_poller(struct worker *worker, struct poller *poller);

/*
 * The changes from this mark on will never be safe, though their marks will settle. Ends each
 * session that has a reply which may have seen one. On the worker's thread, between batches.
 */
void worker_abandon_replies(struct worker *worker, uint64_t first_mark);

/* One turn, with no sleep and no clock. Returns whether it did any work. */
bool worker_turn(struct worker *worker, uint64_t now_ns, uint64_t unix_ms);

/* Whether the last turn left a lane that must be polled, so that the worker may not sleep. */
bool worker_is_polling(const struct worker *worker);

/* After a turn with no work and nothing to poll: when to make the next, unless woken. */
uint64_t worker_next_duty_ns(const struct worker *worker);
