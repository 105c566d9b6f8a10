/*
 * The way from a routed front to the cluster's keys. Each worker has one of libkvd's routers, which
 * reaches every member, this one included, as any client does. The router dials on threads of its
 * own, follows the map, and repeats what is safe, so nothing here waits.
 *
 * Threads: the worker's, except where noted.
 */
#pragma once

#include "client/lib/router/router.h"
#include "daemon/front/engine/private.h"

/* The operations that one sender has under way. */
struct front_calls {
    /* It waits in no list. Once all are back, its collect() runs, and it then gets a turn. */
    struct front_sender *sender;
    uint32_t pending;
};

/* cluster.c */

/* Any thread. A router for the cluster of the front's own node. It has dialled nothing yet. */
enum status front_open_router(const struct front *front, struct keyring *keyring,
                              struct router **result, struct error *err);

/* routing.c */

/* Before the server starts, and after it has stopped. The second takes a worker with lanes too. */
enum status front_routing_open(struct front_worker *worker, struct error *err);
void front_routing_close(struct front_worker *worker);

/*
 * Starts a get, stat, put, touch or delete, of any size. A get's value goes into `room`. The router
 * borrows *call, the room, and the operation's key and value until the sender's collect() runs.
 */
void front_route(struct front_worker *worker, struct front_calls *calls, kvd_op *call,
                 const struct wire_op *op, kvd_piece room);

/* Any thread. A get whose value did not fit in its room has the value's size, and no payload. */
struct wire_reply front_reply_of(const kvd_op *call);

/* Whether a read has failed only because the router also serves others, and is to be sent again. */
bool front_must_repeat(const struct front_worker *worker, const kvd_op *call);

/* These give a failure as an outcome's cause, which lasts until the next of the two is called. */
const char *front_routing_explain(struct front_worker *worker, const kvd_op *call);
const char *front_routing_cause(struct front_worker *worker, const struct error *err);
