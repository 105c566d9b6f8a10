/*
 * What a managed cluster adds to the operations of op.h. docs/replication.md has the protocol.
 */
#pragma once

#include "proto/base/codec.h"
#include "proto/base/error.h"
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
    OP_DOUBT = 21,    /* from a backup: send your state of this key to all the slot's copies */

    /*
     * From a client. VALUE is an amendment, which the node proposes. The reply's payload is a
     * verdict. While that is STATUS_PENDING, the client sends the same again: the node forgets an
     * amendment that nobody has asked about for AMENDMENT_PATIENCE_MS. Any worker answers.
     */
    OP_AMEND = 22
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
    /*
     * The lowest serial that may not have reached all the copies yet. It is 0 unless other copies
     * get this change too.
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
    uint64_t memory_used; /* by the keys of all its copies */
    uint32_t lease_ms;    /* of the lease that it grants */
};

enum { HEARTBEAT_SIZE = 62, HEARTBEAT_NO_MEMBER = 0xffff };

void heartbeat_encode(struct encoder *out, const struct heartbeat *heartbeat);
bool heartbeat_decode(struct bytes bytes, struct heartbeat *heartbeat);

enum amendment_kind {
    AMEND_REMOVE = 1, /* the member of that name, which must be up */
    AMEND_FORCE,      /* one that must be down, and on which at most `number` slots rest */
    AMEND_REPLICAS,
    AMEND_LEASE, /* in milliseconds */
    AMEND_AWAY   /* a member that has been silent for cluster.replace_after; never on the wire */
};

/* What an operator asks of a cluster. It is granted once the map has it; slots then move. */
struct amendment {
    uint64_t id; /* drawn by the client, and not 0 */
    enum amendment_kind kind;
    uint32_t number;
    char name[WIRE_NAME_SIZE];
};

enum { AMENDMENT_MOST_BYTES = 16 + WIRE_NAME_SIZE, AMENDMENT_PATIENCE_MS = 2000 };

void amendment_encode(struct encoder *out, const struct amendment *amendment);
bool amendment_decode(struct bytes bytes, struct amendment *amendment);

/* STATUS_OK, STATUS_PENDING with what the node waits for, or a refusal with cause and remedy. */
void verdict_encode(struct encoder *out, const struct error *verdict);
bool verdict_decode(struct bytes bytes, struct error *verdict);
