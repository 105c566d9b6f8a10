/*
 * A rail, as rail.c and rail_work.c share it. Threads: the port's bulk thread, except where a
 * comment names another.
 */
#pragma once

#include "daemon/link/verbs/pace.h"
#include "daemon/link/verbs/rail.h"

enum { RAIL_MOST_DEPTH = 128, RAIL_CHAIN = 32 };

/* Of the receive for a client's probe. A send's id is its position, which has 32 bits. */
#define RAIL_PROBE_ID UINT64_MAX

/* What one work request does at this end. */
struct work {
    struct run local;
    uint8_t slot; /* or MOVER_NO_SLOT */
    bool incoming;
    bool ends_move;
    uint32_t in_flight; /* this and the next are set in the last of a batch, for the pace */
    uint64_t posted_ns;
};

/* Work requests that leave with one doorbell. The last is signalled. */
struct batch {
    uint32_t count;
    uint32_t bytes;
    uint32_t slots;
    bool fetches; /* some of those slots must be filled first */
    struct ibv_sge pieces[RAIL_CHAIN];
    struct ibv_send_wr requests[RAIL_CHAIN];
};

/* Copies that the staging thread makes for a range of works, which are its own meanwhile. */
struct copies {
    struct offload offload;
    struct rail *rail;
    bool running;
    bool failed;
    uint32_t first;
    uint32_t end;
};

struct rail {
    /* Fixed. */
    struct rail_owner *owner;
    struct bulk_thread *thread;
    struct mover *mover;
    struct ibv_cq *cq;
    struct queue_pair queue;
    uint32_t name;
    uint32_t depth;
    uint32_t max_stretch;
    bool mixes_devices; /* its client may lay one move over the host and several GPUs */

    enum { RAIL_RUNNING, RAIL_HALTING, RAIL_HALTED } state;
    bool dispensable;
    bool told_to_stop;
    bool armed;
    struct list listed;   /* in the table, while it runs */
    struct poller poller; /* in the thread's list, while it runs and has moves */
    struct chunk_asker asker;
    struct offload halt;
    struct job stop_job;

    struct list moves; /* in order, until they are finished */
    struct list *next; /* the first of them that is not posted whole, or the list itself */
    uint32_t move_count;
    uint32_t old_moves; /* how many of them were already there at shown_ns */
    uint64_t shown_ns;  /* when the clients of waiting moves were last shown progress */

    /* Counts of works, each at most the one before it. They wrap. */
    uint32_t posted;
    uint32_t completed;
    uint32_t retired;
    uint32_t bytes_in_flight;
    uint32_t slots_held;
    uint32_t slots_at_last_poll;
    struct pace pace;
    struct copies fetch;
    struct copies place;
    struct batch batch;
    struct work works[RAIL_MOST_DEPTH];
};

/* rail.c */

/* With `lost`, the fault is the network's, and a session that has other rails goes on. */
void rail_fail(struct rail *rail, const char *why, bool lost);

/* rail_work.c */

void rail_take_move(struct rail *rail, struct move *move);

/* The calls of its poller. */
bool rail_poll(struct poller *poller);
bool rail_arm(struct poller *poller);

/* Once neither the NIC nor the staging thread can touch their bytes. */
void rail_fail_moves(struct rail *rail, enum status status);
