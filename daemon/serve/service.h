/*
 * A part of the daemon that attaches to the server: persistence, a link, a front, the publisher.
 * daemon.c has the one list of them, and takes them through these steps:
 *
 *     server_open, open..., commit..., server_start, start...,
 *     reload... at each SIGHUP, check... every second,
 *     hand_over... at SIGTERM or SIGINT,
 *     stop..., server_end_sessions, server_stop, close..., server_close
 *
 * stop and close go back up the list, and the others go down it. After a failure or a
 * signal during the start, the services that were opened still get stop and close, though the
 * server may never have started: see service_host.running.
 *
 * Threads: every hook runs on the main thread. All threads inherit a mask that blocks SIGTERM,
 * SIGINT and SIGHUP, and SIGPIPE and SIGXFSZ are ignored. For long work, see base/supervisor.h.
 */
#pragma once

#include "daemon/base/cgroup.h"
#include "daemon/serve/server.h"
#include "daemon/settings/settings.h"
#include "proto/registry/registry.h"

/* How other hosts reach this node. The links fill it in, and the publisher reads it. */
struct presence {
    pthread_mutex_t lock;        /* to be held once the server runs */
    struct socket_addresses tcp; /* as bound, so perhaps wildcards */
    struct qp_bytes rdma;        /* not empty if an RDMA device is to be published */
    struct members members;      /* of the cluster; in a managed one they follow the map */
    _Atomic uint64_t silent;     /* a bit for each of those that this node does not hear from */
};

/* No step asks the disk for more than a sound one does in this time. */
#define DISK_HUNG_NS (5 * NS_PER_S)

struct disk;
struct membership;

/* Outlives every service. */
struct service_host {
    struct server *server;
    const struct settings *settings; /* as at the start; never changes */
    struct cgroup_limits limits;     /* as at the start too */
    struct presence presence;
    bool running;           /* from server_start() to server_stop(): the loops have their threads */
    atomic_bool stalled;    /* any thread: some worker has not made a turn for seconds */
    atomic_bool disk_hangs; /* any thread: a call to storage.dir has not returned for seconds */

    struct disk *disk;             /* storage.dir, locked; or NULL */
    struct membership *membership; /* in a managed cluster, or NULL */
    bool saved;                    /* persistence has closed, with every change on the disk */
    bool gave_up;                  /* a check has logged why kvd must stop, and exit with 1 */
    bool is_done;                  /* the same, to exit with 0 */
};

/* Every hook but open may be NULL. */
struct service {
    /*
     * No loop has a thread yet. Leaves *state NULL if the settings do not ask for the service,
     * which then gets no other call. Undoes itself on failure. A service that gives up because
     * supervisor_wants_stop() returns STATUS_CANCELLED, and the daemon exits with 0.
     */
    enum status (*open)(struct service_host *host, void **state, struct error *err);

    /* All have opened, and no worker runs yet. For what a start that fails must not have done. */
    enum status (*commit)(void *state, struct error *err);

    /* It may give up with STATUS_CANCELLED, like open. */
    enum status (*start)(void *state, struct error *err);

    /* settings is borrowed for the call. Take only the LIVE ones from it. */
    void (*reload)(void *state, const struct settings *settings);

    /* Looks for trouble that the service's own threads could not report. Must not block. */
    void (*check)(void *state);

    /* Gives its work to other nodes, in a bounded time. Clients are still served meanwhile. */
    void (*hand_over)(void *state);

    /* Stops accepting clients. */
    void (*stop)(void *state);

    /* Frees the state, even if it fails. A failure is logged and makes the exit status 1. */
    enum status (*close)(void *state, struct error *err);

    /* For kvd --salvage, in place of all the above: the server and the disk are open. */
    enum status (*salvage)(struct service_host *host, struct error *err);
};
