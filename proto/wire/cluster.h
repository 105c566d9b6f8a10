/*
 * What a managed cluster adds to the operations of op.h. docs/replication.md has the protocol.
 */
#pragma once

#include "proto/base/codec.h"
#include "proto/wire/op.h"

enum {
    /* In a HELLO: the client can follow a map. In a CHALLENGE: it must, and gets it by OP_MAP. */
    FEATURE_MANAGED = 1 << 0,
    FEATURE_MEMBER = 1 << 1 /* in a HELLO: it is another member, which clients must not keep out */
};

enum cluster_op_code {
    /*
     * A page of the node's map: NUMBER is the offset, and IF_VERSION an epoch that the caller has.
     * The reply's VERSION is the map's epoch and SIZE its size. It has a payload only if that epoch
     * is higher. UNAVAILABLE while the node has no map. Any worker answers.
     */
    OP_MAP = 14,
    /*
     * NUMBER is the epoch of the map by which the lane's later operations are routed, and waits
     * until the worker has that map. Until the next of these, the lane gets WRONG_OWNER for every
     * slot that this node does not lead or has come to lead since, so an operation that was refused
     * cannot be overtaken. A new lane starts at epoch 0, and so is refused every slot.
     *
     * IF_VERSION names the handle, and RANGE's offset counts its sessions with this node. Of two
     * sessions of one handle, the older is ended before the newer's operations run.
     */
    OP_EPOCH = 15,

    /* The rest pass only between members. VALUE is a heartbeat, and so is the reply's payload. */
    OP_HEARTBEAT = 16,
    /*
     * These carry a stamp. A put has VALUE or HOLD, and IF_VERSION is the value's version. A touch
     * applies to that version only. Both have [EXPIRES_AT] [FLAGS].
     */
    OP_COPY_PUT = 17,
    OP_COPY_TOUCH = 18,
    OP_COPY_DELETE = 19,
    OP_COPY_END = 20, /* answered once all before it is on disk; IF_VERSION bounds all versions */
    OP_DOUBT = 21     /* from a backup: send your state of this key to all the slot's copies */
};

enum {
    OP_ANSWERS = OP_LAST,         /* on a copied put or delete: it answers a doubt */
    OP_LEAVES_HOLE = OP_IF_ABSENT /* on a copied delete: it stands for a put that did not fit */
};

/* Who sent a change, and its place among that worker's. It fills RANGE, NUMBER and [TTL]. */
struct stamp {
    uint32_t member;
    uint32_t worker;
    uint32_t epoch;   /* of the sender's map when it made the change */
    uint32_t session; /* counts that worker's sessions with the receiver */
    uint64_t serial;  /* counts its changes, from 1, in 48 bits */
    /* If other copies get the change too: the lowest serial that may not be at all of them; or 0.
     */
    uint64_t doubtful;
};

static inline void stamp_put(struct wire_op *op, const struct stamp *stamp)
{
    op->options |= (uint16_t)(OP_RANGE | OP_NUMBER | (stamp->doubtful ? OP_TTL : 0));
    op->offset = stamp->epoch;
    op->length = stamp->session;
    op->number = stamp->serial << 16 | stamp->worker << 8 | stamp->member;
    op->ttl_ms = stamp->doubtful;
}

static inline struct stamp stamp_of(const struct wire_op *op)
{
    return (struct stamp){.member = op->number & 0xff,
                          .worker = op->number >> 8 & 0xff,
                          .epoch = op->offset,
                          .session = op->length,
                          .serial = op->number >> 16,
                          .doubtful = op->ttl_ms};
}

/* A request fills in the first four fields, and a reply all of them. */
struct heartbeat {
    uint64_t cluster_id;
    uint64_t incarnation;
    uint32_t member; /* the sender's index, or HEARTBEAT_NO_MEMBER while it has none */
    uint32_t epoch;

    bool healthy;           /* its workers and its disk make progress */
    bool grants;            /* it takes over no slot of the asker's for the length of a lease */
    uint32_t emptied_epoch; /* it has emptied the slots that it is to learn by this epoch's map */
    uint32_t doubts_epoch;  /* the asker has had all its doubts about the terms up to this */
    uint64_t memory_room;   /* the bytes that it could still take */
    uint64_t disk_room;
};

enum { HEARTBEAT_SIZE = 50, HEARTBEAT_NO_MEMBER = 0xffff };

void heartbeat_encode(struct encoder *out, const struct heartbeat *heartbeat);
bool heartbeat_decode(struct bytes bytes, struct heartbeat *heartbeat);
