/*
 * The core of the daemon: the pool, the workers, and the bounds on sessions. Links, fronts and
 * persistence attach to it between server_open() and server_start().
 */
#pragma once

#include <sched.h>

#include "daemon/serve/worker.h"
#include "proto/auth/keyring.h"
#include "proto/memory/region.h"
#include "proto/placement/placement.h"
#include "proto/wire/cluster.h"

struct server_config {
    size_t memory;
    bool evict;
    uint32_t workers;   /* 0: chosen from the machine, the CPUs and the memory */
    cpu_set_t cpus;     /* empty: not pinned */
    uint64_t millicpus; /* the cgroup's quota of CPU time, or 0 */
    uint32_t max_sessions;
    size_t sessions_memory;

    struct secret_pair secrets; /* at the start */
    bool tls_required;
    bool allow_anonymous; /* clients without a secret get in even where there is one */

    char cluster[WIRE_NAME_SIZE];
    char registry[WIRE_ADDRESS_SIZE]; /* "HOST:PORT,...", or "" */
    struct members members;
    uint32_t node; /* our place in members */
    bool managed;  /* members is then this node alone, and an agent says which keys it serves */

    size_t gpu_memory;
    int gpu_device;
    uint32_t gpu_min_value;
    uint32_t disk_min_value; /* 0 without a disk tier */

    /* The simulator's, or NULL for the real ones. */
    bool (*random)(void *out, size_t size);
    uint64_t (*now_ns)(void);
    uint64_t (*unix_ms)(void);
    uint64_t (*lease_ns)(void); /* goes on while the machine is suspended */
};

/* What answers for the node as a whole in a managed cluster. Any worker may call it. */
struct server_desk {
    /* OP_MAP, OP_HEARTBEAT or OP_AMEND. Fills in *reply, whose payload goes into `payload`. */
    enum status (*answer)(struct server_desk *desk, const struct wire_op *op,
                          struct encoder *payload, struct wire_reply *reply);
    _Atomic uint32_t epoch;
};

struct server {
    struct server_config config; /* with workers and the functions filled in */
    struct worker *workers[WIRE_MAX_WORKERS];
    struct keyring keyring; /* the cluster's secrets, as they are now */
    struct pool *pool;
    struct region memory;        /* the store's, in one range */
    struct region device_memory; /* its gpu is NULL without gpu.memory */
    struct loop control;         /* accepts and shakes hands: nothing slow runs here */
    struct loop slow;            /* for driver calls and others that may block */
    struct counters counters;    /* of all threads but the workers */
    struct server_desk *desk;    /* set before it starts, if it is managed */
};

/* Makes the stores and the loops, and starts no thread. */
enum status server_open(const struct server_config *config, struct server **result,
                        struct error *err);

/* Touches one more huge page for each worker. Returns the bytes, or 0 if all are touched. */
size_t server_prefault(struct server *server);

enum status server_start(struct server *server, struct error *err);

/*
 * Refuses new sessions, ends those there are, and waits until their links have freed them. Each
 * client is told which of its operations have run. Transfers and replies that are under way get a
 * few seconds to finish, except in a server without threads.
 */
void server_end_sessions(struct server *server);

/* Joins the threads. The stores and loops are then the caller's. */
void server_stop(struct server *server);

void server_close(struct server *server);

/* Any thread. Takes or returns the place of a front's client, which has a socket. */
bool server_admit(struct server *server);
void server_dismiss(struct server *server);

/* Any thread. Names the limit that has kept such a client out, and the remedy. */
void server_explain_refusal(struct server *server, struct error *err);

/* Any thread. Takes or returns some of the mappings that clients may have. */
enum status server_take_mappings(struct server *server, uint32_t count, struct error *err);
void server_return_mappings(struct server *server, uint32_t count);

/* Any thread. Takes or returns bytes of sessions.memory. */
bool server_charge(struct server *server, size_t bytes);
void server_refund(struct server *server, size_t bytes);

/* Any thread. Whether more than half of sessions.max or of sessions.memory is taken. */
bool server_is_crowded(struct server *server);

/* Any thread. The sum over all threads, as of the last few milliseconds. */
void server_read_counters(struct server *server, struct counters *sum);

/* One thread, at intervals: whether every worker has made a turn since the last call. */
bool server_made_progress(struct server *server);

/* The main thread, while the server runs: what a reload may change. */
void server_set_evict(struct server *server, bool evict);
void server_set_session_limits(struct server *server, uint32_t max_sessions, size_t memory);

/* What the process's limits leave for clients. There are no such bounds until they are set. */
struct process_bounds {
    uint64_t sockets;         /* of sessions and unfinished handshakes together */
    uint64_t socket_sessions; /* fewer, so that a client can still be told why it is refused */
    uint64_t mappings;
};

void server_set_process_bounds(struct server *server, const struct process_bounds *bounds);
