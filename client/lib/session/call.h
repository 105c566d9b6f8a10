/* An operation as the wire has it, for what a kvd_op cannot say. */
#pragma once

#include "client/lib/include/kvd.h"
#include "proto/wire/op.h"

/* The type of a call's kvd_op. No caller of kvd.h can submit one. */
enum { CALL_TYPE = 64 };

/*
 * A flag of a kvd_op that only kvd's own fronts use, and that kvd.h must leave free. The
 * operation's `number` then has the value's marks: a put or a touch stores them with its user
 * flags, and a read that gives details fills them in. Such a touch also takes KVD_KEEP_EXPIRY.
 */
enum { CALL_WITH_MARKS = 1 << 14 };

/* In place of a worker's index: the worker that owns the request's key. */
#define CALL_OWNER_OF_KEY UINT32_MAX

/*
 * Calls are pipelined, and keep their order among all the operations for their worker. The request
 * must have exactly one reply, name no hold, and take at most WIRE_MAX_OP bytes.
 *
 * A call for the owner of its key is ordered only with that key's operations. It may have a large
 * value, in op.pieces, which travels as a put's does. Its request is then sent with that HOLD.
 */
struct call {
    /*
     * Stands for the call in queues and towards the sink, and gets the reply's status. Its `value`
     * and `size` are the room for the reply's payload, and its `context` is the owner's.
     */
    kvd_op op;
    uint32_t worker;         /* taken modulo the node's number of workers */
    struct wire_op request;  /* its key and value are borrowed until the call comes back */
    struct wire_reply reply; /* valid after KVD_OK; its payload then lies in op.value */
};

static inline bool call_uploads(const kvd_op *op)
{
    return op->type == CALL_TYPE && op->pieces;
}

/* The call that an operation stands for, or NULL if it is an ordinary one. */
static inline struct call *call_of(const kvd_op *op)
{
    return op->type == CALL_TYPE ? CONTAINER_OF(op, struct call, op) : NULL;
}
