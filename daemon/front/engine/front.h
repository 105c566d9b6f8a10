/*
 * The engine of a front, which serves another store's protocol over TCP. It has the sockets, the
 * buffers, the batching and the order of requests, and knows no protocol: see protocol.h.
 *
 * A connection lives on one worker's loop. Its requests go through the workers' pipelines in
 * batches, and are answered in order. One that needs several operations takes the slow path.
 *
 * Operations reach their keys in one of two ways. A single node's front has lanes to the node's
 * workers. A front on a member of a cluster is *routed*: it is a client of the whole cluster.
 *
 * Threads: the main thread, in the hooks of a service, except where noted.
 */
#pragma once

#include "daemon/front/engine/protocol.h"
#include "daemon/serve/server.h"

struct rule;
struct settings;
struct socket_addresses;

struct front_config {
    const char *name;          /* the protocol's, for the log */
    const char *clear_command; /* what its users call the removal of all keys, for the log */
    const char *refusal;       /* is sent to a client for which there is no room */
    _Atomic uint64_t *open_connections; /* the counter that the engine keeps for them */
    const char *user;                   /* whose rule its clients follow, or "" */
    const struct settings *settings;    /* say how a routed front reaches its cluster */

    /* Any thread. Picks a connection's protocol by its first byte. */
    const struct front_protocol *(*choose)(uint8_t first_byte);
};

/* Listens on the addresses. Call it before server_start(), and then front_set_budget(). */
enum status front_open(struct server *server, const struct front_config *config,
                       const struct socket_addresses *addresses, struct front **result,
                       struct error *err);

/* Closes the listeners. `running` says whether the server's loops have their threads. */
void front_stop(struct front *front, bool running);

/* After front_stop(), and after server_stop() if the server was started. */
void front_close(struct front *front);

/* Sets how much of sessions.memory the buffers of large requests and answers may take together. */
void front_set_budget(struct front *front, size_t bytes);

/* Set a context's state before server_start(). After that, only its worker may use it. */
struct front_context *front_context(struct front *front, uint32_t worker);

/*
 * Any thread. Takes a connected socket, as the listeners do, and refuses it if a limit on sessions
 * is reached. listen_address must outlive the front.
 */
void front_adopt(struct front *front, int fd, const char *peer, const char *listen_address);

/* On a worker: the rule of the front's user, or NULL. */
const struct rule *front_rule(const struct front *front);

/* Any thread. Whether it serves the keys of a whole cluster. */
bool front_is_routed(const struct front *front);

/* Any thread. How many clients have been refused since the start. */
uint64_t front_refusals(const struct front *front);

enum front_activity {
    FRONT_BUSY, /* its requests are running */
    FRONT_AWAITS_INPUT,
    FRONT_AWAITS_OUTPUT, /* the client has yet to read its answers */
    FRONT_AWAITS_MEMORY,
    FRONT_AWAITS_STORE /* for room to write, or for changes to become safe */
};

struct front_client {
    int fd;
    const char *peer;
    const char *listen_address;
    enum front_activity activity;
    uint64_t idle_ms;
};

/* On the context's worker: calls visit for each connection that lives there. */
void front_each_client(struct front_context *context,
                       void (*visit)(void *argument, const struct front_client *client),
                       void *argument);

/*
 * On the context's worker: deletes its share of the keys after a delay, as front_slow_clear() does.
 * It replaces a clear that is not due.
 */
void front_schedule_clear(struct front_context *context, uint64_t delay_ms);
void front_cancel_clear(struct front_context *context);
