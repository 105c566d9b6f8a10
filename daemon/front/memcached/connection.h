/*
 * A client's socket. It reads only when all that it has read is answered, and stops running
 * commands while the client leaves answers unread.
 *
 * Threads: its home's, except where noted.
 */
#pragma once

#include "daemon/front/memcached/batch.h"
#include "daemon/front/memcached/flush.h"
#include "daemon/front/memcached/stats.h"
#include "daemon/front/memcached/task.h"
#include "proto/link/address.h"

enum mc_state { MC_BUSY, MC_AWAITS_INPUT, MC_AWAITS_OUTPUT, MC_AWAITS_MEMORY };

struct mc_connection {
    struct watch watch;
    struct mc_waiter waiter;
    enum mc_state state;
    uint32_t nags;       /* events that came while it could not attend to them */
    bool has_spoken;     /* its first byte has come */
    uint64_t active_ms;  /* when bytes last came or went, or memory that it waited for came */
    uint64_t starved_ms; /* since when it has been waiting for memory, or 0 */
    size_t wanted;       /* room in the output that the first command asked for */
    struct list listed;
    struct list swept;
    struct job adopt;

    struct mc_batch batch;
    union {
        struct mc_errand errand; /* the first member of each of the others */
        struct mc_task task;
        struct mc_flush flush;
        struct mc_stats stats;
    };

    char peer[ENDPOINT_TEXT_SIZE];
    const char *listen_address;
    uint8_t in[MC_BUFFER_BASE];
    uint8_t out[MC_BUFFER_BASE];
};

/*
 * Any thread. Takes fd, and hands it to the home. False, with fd still the caller's, if a limit
 * on sessions forbids it. listen_address must outlive the connection.
 */
bool mc_connection_open(struct mc_home *home, int fd, const char *peer, const char *listen_address);

/* Gives a turn to a connection that waits. */
void mc_connection_wake(struct mc_connection *connection);

/* Only while no operation or errand of it is under way, or after the server has stopped. */
void mc_connection_close(struct mc_connection *connection);
