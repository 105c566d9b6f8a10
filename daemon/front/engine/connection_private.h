/*
 * A client's socket. It reads only when all that it has read is answered, and it runs no requests
 * while the client leaves many answers unread, or while an answer waits for the disk.
 *
 * Threads: its worker's, except where noted.
 */
#pragma once

#include "daemon/base/meter.h"
#include "daemon/front/engine/batch_private.h"
#include "daemon/front/engine/slow_private.h"
#include "proto/link/address.h"

enum { FRONT_MIN_READ = 4096 }; /* the room that the input needs while it awaits a request */

struct front_connection {
    struct watch watch;
    struct front_sender sender;
    enum front_activity activity;
    uint32_t ignored_events; /* that came while it was not waiting for its socket */
    uint64_t active_ns;      /* when bytes last came or went, or a wait for memory ended */
    uint64_t starved_ns;     /* since when it has been waiting for memory, or 0 */
    uint64_t stalled_ns;     /* since when it has been waiting for the store, or 0 */
    uint64_t checked_ns;     /* when the sweep last asked whether its client is still there */
    size_t room_wanted;      /* in the output, for the first request */
    struct list listed;
    struct list swept;
    struct job adopt;

    char peer[ENDPOINT_TEXT_SIZE];
    const char *listen_address;
    uint64_t serial;
    uint64_t opened_ns;
    struct meter meter;

    struct front_batch batch;
    struct front_slow_run slow_run;
    uint8_t in[FRONT_BUFFER_BASE];
    uint8_t out[FRONT_BUFFER_BASE];
    struct front_routed_round routed[]; /* one, if the front is routed */
};

/*
 * Any thread. Takes fd, and hands it to the worker. False, with fd still the caller's, if a limit
 * on sessions forbids it. listen_address must outlive the connection.
 */
bool front_connection_open(struct front_worker *worker, int fd, const char *peer,
                           const char *listen_address);

/* Gives a turn to a connection that waits. */
void front_connection_wake(struct front_connection *connection);

/* Only while none of its requests is running, or after the server has stopped. */
void front_connection_close(struct front_connection *connection);

/* sweep.c */

/* Takes on a connection that starts to wait for the store, or has or needs a grown buffer. */
void front_sweep_join(struct front_connection *connection);

/* Closes a connection that waits for the store, if others need its place. Returns if it has. */
bool front_sweep_stalled(struct front_connection *connection);
