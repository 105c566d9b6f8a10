/*
 * The client's end of a link to one node. It carries control messages and frames, and lets the
 * server reach buffers. The handshake, sequence numbers and resending are not its business.
 *
 * Threads: one at a time. Only dialling and start() may wait. After any failure of a call that
 * is not marked otherwise, the only calls are revoke(), unshare() and close(). If the failure was
 * STATUS_UNAVAILABLE, a thorough receive() and receive_control() may come first. Even where that
 * receive() fails, it must find what had arrived, since the server's farewell may be among it. The
 * two may be repeated, with read_attached() between, until the lanes have taken all of that.
 *
 * Each link's folder has a function that dials, and returns a link whose control channel works.
 * It fails with STATUS_UNSUPPORTED if one end has no such transport, and with STATUS_UNAVAILABLE
 * if nothing answered.
 */
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include "proto/auth/proof.h"
#include "proto/link/address.h"
#include "proto/link/rings.h"
#include "proto/memory/pcie.h"
#include "proto/memory/region.h"
#include "proto/wire/control.h"
#include "proto/wire/op.h"

/* clang-format off */
#define LINK_COUNTERS(X) \
    X(frames_sent) X(frames_received) X(bytes_sent) X(bytes_received) X(doorbells) \
    X(completions) X(wakeups) X(retransmits) X(reconnects) X(bytes_staged) X(bytes_direct) \
    X(reroutes)
/* clang-format on */

/* A link counts doorbells, completions and reroutes, and the library the rest. */
struct link_counters {
#define AS_FIELD(name) uint64_t name;
    LINK_COUNTERS(AS_FIELD)
#undef AS_FIELD
};

/* What dialling needs. It lasts only until start() returns. */
struct dial {
    uint64_t deadline_ns;
    int cancel_fd;           /* readable once the result is not wanted; or -1 */
    const char *rdma_device; /* a list, or NULL */
    enum gpu_direct gpu_direct;
    bool address_is_right; /* the node has published it, or has answered there before */
};

/* Memory that servers may reach, with what the links of all handles keep about it. */
struct exposed {
    struct region region;
    bool is_last_resort; /* a staging buffer, so a refusal to register it is never final */
    pthread_mutex_t lock;
    _Atomic(struct registration *) registrations; /* with NICs; verbs_deregister() ends them */
};

/* A buffer as one server reaches it: byte n is at address + n, under key. Zero at first. */
struct share {
    uint64_t address;
    uint32_t key;
    void *state; /* the link's */
};

/* Counts of bytes that have crossed a link, in either direction. Only their growth matters. */
struct link_flow {
    uint64_t moved;  /* of large values */
    uint64_t queued; /* of any kind, while others had to wait behind them */
};

/* The bytes of values that follow a reply frame. Nothing else arrives until they have been read. */
struct link_attached {
    uint32_t worker;
    uint32_t seq;
    uint32_t size; /* 0 while there are none */
    uint32_t read; /* the library counts this, and zeroes all four at the end */
};

enum { LINK_MOST_PARTS = 128 };

struct link;

/* The rail that one move takes. */
struct rail_choice {
    bool to_client;
    uint32_t rail;
    uint32_t name; /* by which the move tells the server, or 0 if it need not */
};

/* For a link on which a move takes one of several rails, and each has its own key for a buffer. */
struct rail_ops {
    /* Does now what moves of this memory would otherwise wait for. It may take long. */
    void (*prepare)(struct link *link, struct exposed *memory);

    /* Fills in the choice for a move that begins in this memory. The statuses are share()'s. */
    enum status (*choose)(struct link *link, struct exposed *memory, struct rail_choice *choice,
                          struct error *err);

    /* The memory's key on that rail, under its own addresses. False if it has none there. */
    bool (*find_key)(struct link *link, struct exposed *memory, const struct rail_choice *choice,
                     uint32_t *key);

    /*
     * The move has left, and has come back. With STATUS_UNAVAILABLE its rail has failed, and after
     * this call nothing of the move can still land.
     */
    void (*depart)(struct link *link, const struct rail_choice *choice, uint32_t size);
    void (*arrive)(struct link *link, const struct rail_choice *choice, uint32_t size,
                   const struct wire_reply *reply);
};

struct link_ops {
    enum transport transport;

    /* Ties the handshake's proofs to an encrypted channel. NULL where there is none. */
    enum status (*bind)(struct link *link, struct transcript *transcript, struct error *err);
    bool lossy; /* frames carry checksums, and are sent again if no reply comes */

    enum status (*send_control)(struct link *link, struct bytes message, struct error *err);

    /*
     * The next message that is not the link's own, valid until the link's next call, or
     * STATUS_AGAIN. Messages are found by receive() with `thorough` set.
     */
    enum status (*receive_control)(struct link *link, struct bytes *message, struct error *err);

    /* After the WELCOME: whatever else the link must set up. May be NULL. */
    enum status (*start)(struct link *link, const struct welcome *welcome, const struct dial *dial,
                         struct error *err);

    /*
     * Provides this end's rings, which last until close(). The link puts arriving frames into the
     * reply ring with ring_deliver(). *done is always the last frame that the lane has read.
     */
    enum status (*open_lane)(struct link *link, const struct lane_grant *grant,
                             const uint32_t *done, struct rings *rings, struct error *err);

    /*
     * Queues a frame, which lies in the worker's request ring, for the same slot of the server's.
     * It stays unchanged until it is acknowledged. NULL where both ends share the ring.
     */
    void (*send_frame)(struct link *link, uint32_t worker, struct bytes frame);

    /* Queues a FRAME_WAKE or FRAME_RESEND. */
    void (*send_nudge)(struct link *link, const struct frame_header *nudge);

    /* Sends what is queued, with one doorbell. What finds no room leaves in a later receive(). */
    enum status (*flush)(struct link *link, struct error *err);

    /*
     * Takes in what has arrived. With `thorough`, which comes after every sleep and after
     * idleness, it also makes the system calls that find control messages, events and a dead
     * peer, and leaves fd unreadable unless more has come.
     */
    enum status (*receive)(struct link *link, bool thorough, struct error *err);

    /*
     * Queues bytes for the session's inbox, where they land before any later frame. It borrows them
     * until `written` has reached what it returns. NULL, like the next, if it attaches nothing.
     */
    uint64_t (*attach)(struct link *link, uint32_t offset, struct bytes bytes);

    /*
     * Reads attached bytes into at most LINK_MOST_PARTS parts, and returns how many. 0 if there are
     * none yet, and after a failure, which the next receive() reports.
     */
    size_t (*read_attached)(struct link *link, const struct iovec *parts, size_t count);

    /* Makes fd turn readable when receive() has work. A thorough receive() follows. Or NULL. */
    enum status (*arm)(struct link *link, struct error *err);

    /* Replies are long overdue: find out, in a later receive(), if the peer is gone. Or NULL. */
    void (*probe)(struct link *link);

    /* Replies are overdue: is the link itself the reason? NULL if only replies show progress. */
    struct link_flow (*flow)(struct link *link);

    /*
     * Lets the server read and write a buffer. STATUS_PENDING: the server has been asked.
     * STATUS_AGAIN: it cannot be asked yet. After either, call with the same share after a thorough
     * receive(). STATUS_UNSUPPORTED or STATUS_LIMIT: not this buffer; the link still works. A share
     * that is ready or pending goes to unshare().
     */
    enum status (*share)(struct link *link, const struct region *region, struct share *share,
                         struct error *err);

    /*
     * Ends a share that no move uses any more. STATUS_PENDING and STATUS_AGAIN are as for share(),
     * and after either the server still has the buffer.
     */
    enum status (*unshare)(struct link *link, struct share *share);

    /* If it is not NULL, it stands in for share() and unshare(). */
    const struct rail_ops *rails;

    /*
     * Cuts the server off from all buffers, for good. Returns false while it may still finish a
     * copy, and may be asked again. NULL where only our own calls touch them.
     */
    bool (*revoke)(struct link *link);

    /* With `forked`, this is a child's copy: free it without disturbing the parent's link. */
    void (*close)(struct link *link, bool forked);
};

struct link {
    const struct link_ops *ops;
    int fd;               /* the same for the link's life; watched for reading */
    bool blocked;         /* fd is to be watched for writing too */
    uint32_t reply_bytes; /* the credit to ask for each lane; start() may lower it */
    struct link_attached attached;
    uint64_t written; /* for attach() */
    bool reroutes;    /* a move whose rail fails comes back, and can be sent again on another */
    uint32_t rails;   /* that are ready */
    char address[ENDPOINT_TEXT_SIZE];
    struct link_counters counters;
    char fallback[ERROR_TEXT_SIZE]; /* why it is TCP, where RDMA was tried first; or "" */
};
