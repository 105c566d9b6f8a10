/*
 * A session's bulk queue pair, on which the server READs and WRITEs the client's buffers. It lies
 * in the store's protection domain, and lets the client do nothing.
 */
#pragma once

#include "daemon/link/verbs/mover.h"
#include "daemon/link/verbs/pace.h"

struct work;

struct rail {
    /* Fixed. */
    struct nic *nic;
    struct session *session;
    struct loop *helper;

    /* A helper's until rail_adopt(), and then the bulk loop's. */
    struct mover *mover;
    struct ibv_cq *cq;
    struct queue_pair queue;
    uint32_t max_stretch;
    struct work *works; /* one for each slot of the send queue */

    /* The bulk loop's. */
    struct mover_user user;
    bool running;
    struct list moves; /* in order, until they are finished */
    struct list *next; /* the first of them that is not posted whole, or the list itself */
    uint32_t posted;
    uint32_t retired;
    uint32_t bytes_in_flight;
    uint32_t slots_held;
    struct pace pace;
    uint32_t move_count;
    uint32_t old_moves; /* how many of them were already there at shown_ns */
    uint64_t shown_ns;  /* when the clients of waiting moves were last shown progress */
    struct job stop_job;
};

void rail_init(struct rail *rail, struct nic *nic, struct session *session, struct loop *helper);

/* On a helper, for the client's VERBS_BULK. After a failure it may be called again. */
enum status rail_open(struct rail *rail, const struct port *port, const struct path *path,
                      const struct verbs_message *request, struct error *err);

/* On the bulk loop: from now on moves are carried out. Until then they fail. */
void rail_adopt(struct rail *rail);

/* On a worker. */
void rail_submit(struct rail *rail, struct move *move);

/* On the session's owner, after an adoption was sent for: fails all moves, now and later. */
void rail_stop(struct rail *rail);

/* On a helper, once nothing refers to the session. */
void rail_close(struct rail *rail);
