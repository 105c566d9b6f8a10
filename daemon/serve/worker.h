/* A worker: one thread, one partition, and the lanes that lead to it. */
#pragma once

#include "daemon/base/counters.h"
#include "daemon/base/loop.h"
#include "proto/base/spin.h"

struct journal;
struct lane;
struct pipeline;
struct server;
struct store;

/* Something that a worker drives on every turn, such as a completion queue. */
struct poller {
    /* Runs after the turn's replies are made: the place to ring a doorbell. True if it worked. */
    bool (*poll)(struct poller *poller);
    /* Before sleep: arms a descriptor that the loop watches. False if work came. May be NULL. */
    bool (*arm)(struct poller *poller);
    struct list listed;
};

enum { WORKER_LANE_BUCKETS = 1024 };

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

    /* The rest is for daemon/serve alone. */
    struct store *store;
    struct journal *journal; /* NULL without persistence */
    struct pipeline *pipeline;
    struct list polled;
    struct list pollers;
    struct list holders;
    struct list copies;
    struct list flights;
    bool owns_every_key;
    bool polling;     /* some lane is within its park time */
    bool upkeep_left; /* the last step said that more is waiting */
    struct spin spin;
    uint64_t next_tick_ns;
    _Atomic uint64_t turns;
    struct lane *lanes[WORKER_LANE_BUCKETS];
};

/* On the worker's thread, or before it starts. To end it, list_remove(&poller->listed). */
void worker_add_poller(struct worker *worker, struct poller *poller);

/* One turn, with no sleep and no clock. Returns whether it did any work. */
bool worker_turn(struct worker *worker, uint64_t now_ns, uint64_t unix_ms);

/* After a turn with no work and nothing to poll: when to make the next, unless woken. */
uint64_t worker_next_duty_ns(const struct worker *worker);

/* The rest is for daemon/serve alone. */

enum status worker_open(struct server *server, uint32_t index, int cpu, uint32_t numa_node,
                        struct worker **result, struct error *err);
void worker_close(struct worker *worker);
enum status worker_start(struct worker *worker, struct error *err);

/* Copies the store's figures to the counters. */
void worker_publish_stats(struct worker *worker);
