/*
 * What the parts of the server's verbs link share, and its threads:
 *
 *   loop       owns the sessions: meets clients, carries control messages, takes device events
 *   helpers    make and destroy a session's verbs objects, which can block for a second
 *
 * Each port has two more that move its large values: see bulk_thread.h.
 * Workers send the replies themselves, and the name listeners have a thread for memcached.
 */
#pragma once

#include "daemon/serve/service.h"
#include "proto/link/verbs/port.h"

/* Sessions share the first few. One more tries new pairs of ports, and one registers the store. */
enum { SESSION_HELPERS = 4, TRIALS_HELPER = SESSION_HELPERS, STORE_HELPER, SERVER_LINK_HELPERS };

struct acceptor;
struct name_listeners;

struct server_link {
    struct loop loop;
    struct loop helpers[SERVER_LINK_HELPERS];

    /* Fixed after opening. */
    struct service_host *host;
    struct server *server;
    const struct settings *settings;
    struct port_wish wish;
    uint32_t memlock_ports; /* among how many ports the memlock limit is shared out */

    /* Only the loop adds one, and any thread may read them. */
    _Atomic(struct server_port *) ports[DEVICE_MAX_PORTS];

    /* The loop's. */
    struct acceptor *acceptor;        /* or NULL */
    struct name_listeners *listeners; /* or NULL */
    struct list nics;
    struct list connections;
    uint32_t without_session; /* connections that are being made, or undone */
    uint32_t next_helper;
    uint32_t port_count;
    uint32_t next_port;
    struct place told_places[DEVICE_MAX_PORTS]; /* as the clients know them */
    bool ports_changed;
    bool stopping;
    struct timer tick;

    /* Any thread's: the bytes of the store that are pinned, on all NICs together. */
    atomic_size_t store_registered;

    /* The main thread's. */
    uint32_t loops_open;
    bool started;
};
