/*
 * What the parts of the server's verbs link share, and its threads:
 *
 *   loop       owns the sessions: meets clients, carries control messages, takes device events
 *   helpers    make and destroy a session's verbs objects, which can block for a second
 *   bulk_loop  moves large values
 *
 * Workers send the replies themselves, and the name listeners have a thread for memcached.
 */
#pragma once

#include "daemon/serve/service.h"
#include "proto/link/verbs/device.h"

enum { SERVER_LINK_HELPERS = 4 };

struct acceptor;
struct name_listeners;

struct server_link {
    struct loop loop;
    struct loop bulk_loop;
    struct loop helpers[SERVER_LINK_HELPERS];

    /* Fixed after opening. */
    struct service_host *host;
    struct server *server;
    const struct settings *settings;
    struct port_wish wish;

    /* The loop's. */
    struct acceptor *acceptor;        /* or NULL */
    struct name_listeners *listeners; /* or NULL */
    struct list nics;
    struct list connections;
    uint32_t without_session; /* connections that are being made, or undone */
    uint32_t next_helper;
    bool ports_changed;
    bool stopping;
    struct timer tick;

    /* Any thread's: the bytes of the store that are pinned, on all NICs together. */
    atomic_size_t store_registered;

    /* The main thread's. */
    uint32_t loops_open;
    bool started;
};
