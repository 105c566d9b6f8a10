/* The server's state. */
#pragma once

#include "daemon/base/budget.h"
#include "daemon/bulk/line.h"
#include "daemon/serve/server.h"

/* Has the slow loop touch memory for a NUMA node's workers, ahead of their need. */
struct warmer {
    struct job job;
    struct server *server;
    uint32_t numa_node;
};

struct server_private {
    struct server base;

    struct placement_map *map;
    struct pinning *pinning; /* of the store's host memory */
    uint64_t started_ns;
    struct line line;
    struct budget session_places;
    struct budget session_memory;
    struct budget member_places; /* for the sessions of a managed cluster's other members */
    _Atomic uint64_t member_places_used;
    struct budget socket_sessions;
    struct budget mappings;
    _Atomic uint64_t socket_sessions_used;
    _Atomic uint64_t mappings_used;
    _Atomic uint64_t most_sockets;

    /* admission.c keeps these, under the lock. */
    pthread_mutex_t sessions_lock;
    struct list handshakes;
    struct list sessions;
    uint32_t handshake_count;
    uint64_t last_serial;
    bool refusing;

    /* users.c keeps these. */
    pthread_mutex_t users_lock;
    struct list users;

    atomic_uint undestroyed; /* sessions */
    struct warmer warmers[WIRE_MAX_WORKERS];
    uint64_t seen_turns[WIRE_MAX_WORKERS];
};

static inline struct server_private *server_private(const struct server *server)
{
    return CONTAINER_OF(server, struct server_private, base);
}
