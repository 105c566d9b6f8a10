/* The queue pair on which a client WRITEs its frames into the server's rings. */
#pragma once

#include "client/lib/link/link.h"
#include "proto/link/verbs/queue_pair.h"

enum { REQUESTS_CHAIN = 128, REQUESTS_BACKLOG = 1024 };

/* Each of a link's send queues takes at most this part of the memlock limit. */
enum { LINK_QUEUE_SHARE = 256 };

struct frame_write {
    struct ibv_sge from;
    uint64_t to;
    uint32_t key;
};

struct requests {
    struct ibv_cq *cq;
    struct queue_pair queue;
    struct link_counters *counters;
    uint32_t depth;

    /* Counts of frames, each at most the one before it. They wrap. */
    uint32_t queued;
    uint32_t posted;
    uint32_t signalled;
    uint32_t completed;

    struct frame_write backlog[REQUESTS_BACKLOG];
    struct ibv_send_wr chain[REQUESTS_CHAIN];
};

/*
 * `requests` starts zeroed, and must be closed even after a failure. `kinds` has the bits of enum
 * request_kinds that the server takes, of which UC is preferred.
 */
enum status requests_open(struct requests *requests, struct ibv_pd *pd, const struct port *port,
                          struct ibv_comp_channel *events, uint8_t kinds, struct error *err);

/* Afterwards it may be opened again. */
void requests_close(struct requests *requests);

/* Beyond the backlog a frame is dropped, as the fabric might drop it. */
void requests_queue(struct requests *requests, const struct frame_write *write);

static inline bool requests_are_waiting(const struct requests *requests)
{
    return requests->queued != requests->posted;
}

/* Takes completions, and so finds a failure. */
enum status requests_reap(struct requests *requests, struct error *err);

/* Posts what there is room for. If frames still wait, a completion will come that makes room. */
enum status requests_flush(struct requests *requests, struct error *err);
