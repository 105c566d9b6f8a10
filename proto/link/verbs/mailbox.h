/*
 * A UD queue pair with its buffers. Datagrams are copied into a registered ring, leave many to a
 * doorbell, and are seldom signalled. One that is lost is the caller's to send again.
 *
 * Threads: one at a time.
 */
#pragma once

#include "proto/link/verbs/pinned.h"
#include "proto/link/verbs/queue_pair.h"

enum { MAILBOX_CHAIN = 32 };

/* A mailbox as its peers must know it. */
struct mailbox_name {
    uint32_t qpn;
    uint32_t qkey;
};

struct destination {
    struct ibv_ah *ah;
    struct mailbox_name name;
};

struct mailbox_shape {
    uint32_t sends;
    uint32_t send_bytes; /* a power of two, and at least eight times the largest datagram */
    uint32_t receives;
    uint32_t receive_size; /* longer datagrams are dropped */
    uint8_t port;
    uint16_t pkey_index;
    bool own_doorbell;               /* one thread posts, so the device may do without a lock */
    struct ibv_comp_channel *events; /* for arrivals, or NULL */
    void *context;                   /* comes back with them */
};

/* A place in the stream of sends. Both numbers wrap. */
struct mailbox_mark {
    uint32_t sends;
    uint32_t bytes;
};

struct mailbox {
    struct mailbox_name name;
    bool failed; /* nothing is sent or received until mailbox_renew() */
    uint64_t doorbells;
    uint64_t completions;

    /* The rest is the mailbox's own. */
    struct mailbox_shape shape;
    struct mailbox_mark queued;
    struct mailbox_mark signalled;
    struct mailbox_mark completed;
    uint32_t chained;
    uint32_t stride;
    struct queue_pair queue;
    struct ibv_cq *send_cq;
    struct ibv_cq *receive_cq;
    struct ibv_pd *pd; /* of the queue pair: the caller's, or the parent domain */
    struct ibv_td *thread_domain;
    struct ibv_pd *parent_domain;
    struct pinned memory; /* the ring to send from, the receive slots, and one shared overflow */
    struct ibv_sge pieces[MAILBOX_CHAIN];
    struct ibv_send_wr chain[MAILBOX_CHAIN];
};

/* Its events start armed. Close it even on failure. */
enum status mailbox_open(struct mailbox *mailbox, struct ibv_pd *pd,
                         const struct mailbox_shape *shape, struct error *err);
void mailbox_close(struct mailbox *mailbox, bool forked);

/*
 * Gives a failed mailbox a new queue pair, since irdma cannot start a used one again. What was in
 * it is lost, and its peers must learn its new name.
 */
enum status mailbox_renew(struct mailbox *mailbox, struct error *err);

/* Queues a copy. False if there is no room even after a flush, or the mailbox has failed. */
bool mailbox_send(struct mailbox *mailbox, const struct destination *to, struct bytes datagram);

/* Rings the doorbell for what is queued, and takes back the room of completed sends. */
void mailbox_flush(struct mailbox *mailbox);

static inline bool mailbox_has_queued(const struct mailbox *mailbox)
{
    return mailbox->chained > 0;
}

/*
 * An address handle must outlive its sends. Returns whether the first `sends` of them, as counted
 * in queued.sends, are complete. If no completion would ever tell, it sends an empty datagram to
 * `to` and moves *sends on. Ask until it returns true.
 */
bool mailbox_settle(struct mailbox *mailbox, const struct destination *to, uint32_t *sends);

/* Passes up to MAILBOX_CHAIN arrivals to take(), which may send. Returns how many there were. */
typedef void mailbox_taker(void *context, struct bytes datagram);
uint32_t mailbox_receive(struct mailbox *mailbox, mailbox_taker *take, void *context);

/* Asks for one event, at the next arrival. Receive once more afterwards. */
void mailbox_arm(struct mailbox *mailbox);
