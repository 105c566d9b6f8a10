/* Queue pairs and completion queues, made and connected by hand. Threads: any. */
#pragma once

#include "proto/link/verbs/port.h"

/* One end of a connection, as the other end must know it. */
struct qp_end {
    uint32_t qpn;
    uint32_t psn;
};

struct qp_shape {
    enum ibv_qp_type type;
    struct ibv_cq *send_cq;
    struct ibv_cq *receive_cq;
    uint32_t sends;
    uint32_t receives;
    uint32_t receive_pieces; /* 0 means 1 */
    bool inlines;
    void *context; /* comes back in async events */
};

struct queue_pair {
    struct ibv_qp *qp;
    struct qp_end end;
    uint32_t max_inline;
};

struct qp_terms {
    unsigned access;   /* what the peer may do: IBV_ACCESS_REMOTE_ bits */
    uint8_t timeout;   /* RC resends after 4.096 us * 2^timeout, seven times */
    uint8_t reads_out; /* RC: READs in flight from this end, and to it */
    uint8_t reads_in;
    bool must_give_up; /* six times, because Soft-RoCE takes seven for no limit */
};

/* About half a second, so that a peer counts as gone after about four. */
enum { QP_PATIENT_TIMEOUT = 17 };

/* A non-blocking completion channel. */
enum status cq_open_events(struct ibv_context *context, struct ibv_comp_channel **events,
                           struct error *err);

/*
 * events may be NULL. A CQ that has them starts armed, and such CQs are spread over the device's
 * interrupt vectors.
 */
enum status cq_open(struct ibv_context *context, uint32_t entries, struct ibv_comp_channel *events,
                    void *cq_context, struct ibv_cq **cq, struct error *err);

/*
 * mlx5 pins a queue's own memory, and charges it to the memlock limit. Returns the depth, of at
 * most `most`, at which a send queue and its CQ take no more than 1/share of that limit.
 */
uint32_t qp_affordable_sends(const struct port *port, uint32_t most, size_t share);

/* Makes a queue pair in the reset state. */
enum status qp_open(struct queue_pair *queue, struct ibv_pd *pd, const struct qp_shape *shape,
                    struct error *err);

/* Afterwards the device touches no memory for it. Does nothing to a zeroed queue. */
void qp_close(struct queue_pair *queue);

/* The first step of connecting, after which receives may be posted. */
enum status qp_prepare(const struct queue_pair *queue, const struct path *path,
                       const struct qp_terms *terms, struct error *err);

/* The other steps. On RoCE they may block for a second, to find the peer's MAC address. */
enum status qp_finish(const struct queue_pair *queue, const struct path *path,
                      const struct qp_end *peer, const struct qp_terms *terms, struct error *err);

/* Both, for a queue pair that receives no SEND. */
enum status qp_connect(const struct queue_pair *queue, const struct path *path,
                       const struct qp_end *peer, const struct qp_terms *terms, struct error *err);

/* May block as qp_finish() does. */
enum status qp_open_address(struct ibv_pd *pd, const struct path *path, struct ibv_ah **ah,
                            struct error *err);

/* Words the status of a failed completion, with STATUS_UNAVAILABLE. */
enum status qp_failure(enum ibv_wc_status status, struct error *err);
