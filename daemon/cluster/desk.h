/*
 * Where workers answer for the node: they hand out its map, answer heartbeats with leases, and take
 * an operator's amendments. The agent keeps it up to date, and reads from it which leases are out.
 *
 * Threads: any. The lock is held only to copy a few words or a page.
 */
#pragma once

#include "daemon/replicate/orders.h"
#include "daemon/serve/server.h"
#include "proto/wire/cluster.h"

/* What the desk has seen of one member. Times are on the lease clock. */
struct visitor {
    uint64_t incarnation;        /* as the map has it */
    uint64_t granted_ns;         /* its last lease from this node */
    uint64_t granted_earlier_ns; /* the same for its earlier incarnations */
};

struct desk {
    struct server_desk base;
    struct server *server;
    struct exchange *exchange;
    struct loop *agent; /* is woken by news of a newer map */
    uint64_t incarnation;
    bool has_disk;

    pthread_mutex_t lock;
    uint64_t cluster_id;
    struct bytes map; /* the agent's, which lasts until the next desk_set_map() */
    uint32_t member_count;
    uint32_t lease_ms;
    uint32_t self; /* or HEARTBEAT_NO_MEMBER */
    bool is_healthy;
    member_set refused;
    uint32_t newest_epoch;      /* that a visitor has named, */
    uint32_t newest_at;         /* and that visitor */
    uint64_t newest_cluster_id; /* the cluster that those two are of, until there is a map */
    uint32_t named_epoch;       /* the last that a visitor has named above the map's, */
    uint64_t named_ns;          /* and when it did */
    struct visitor visitors[MOST_MEMBERS];

    struct amendment amendment; /* one at a time */
    struct error verdict;
    uint64_t asked_ns; /* when its client last asked for the verdict */
    bool is_collected; /* that client has had a final one */
};

/*
 * The caller has set the fields from `server` to `has_disk`. Every member counts as having just
 * been granted a lease, since the node's last run may have granted one.
 */
void desk_open(struct desk *desk);
void desk_close(struct desk *desk);

void desk_set_map(struct desk *desk, const struct slot_map *map, struct bytes bytes, uint32_t self);
void desk_set_health(struct desk *desk, bool is_healthy);

/*
 * From now on refuses leases to these members, and to no others. Fails, and changes nothing, if one
 * of them has had a lease since granted_by_ns.
 */
bool desk_refuse(struct desk *desk, member_set members, uint64_t granted_by_ns);

/* Returns the newest epoch that it has heard of, and sets *at to a member that has it. */
uint32_t desk_read(struct desk *desk, struct visitor visitors[MOST_MEMBERS], uint32_t *at);

/* Whether an amendment waits for its verdict, with a client that still asks for it. */
bool desk_read_amendment(struct desk *desk, struct amendment *amendment);
void desk_give_verdict(struct desk *desk, uint64_t id, const struct error *verdict);

/* Fills in the memory that this node uses, and the room that it has left. */
void desk_measure(const struct desk *desk, struct standing *own);
