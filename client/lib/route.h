/* The client's end of a lane: what a handle has under way at one worker. */
#pragma once

#include "client/lib/node.h"
#include "client/lib/resend.h"
#include "proto/link/packer.h"

/* A frame with this many is full, so that the worker starts on it while we fill the next. */
enum { ROUTE_FRAME_OPS = 64 };

enum route_state { ROUTE_CLOSED, ROUTE_ASKED, ROUTE_OPEN };

struct route {
    struct packer requests;
    uint32_t frame_ops;   /* in the open frame */
    bool clear;           /* a plain operation may go straight into a frame */
    struct op_queue sent; /* in frames, and so in the order of their replies */
    uint32_t unplain;     /* how many of those are not plain */

    struct node *node;
    struct list listed;
    enum route_state state;
    uint32_t published;
    struct ring replies;
    uint32_t received; /* the last reply frame that we are done with */
    uint32_t known;    /* the last one that the worker is sure to know that of */
    uint32_t ack_threshold;
    struct lane_signals *signals;
    uint32_t woken_park;

    struct op_queue backlog; /* waiting for the lane, for room, or for an earlier large put */
    struct transfers *transfers;

    bool progressed; /* since the timers last ran */
    uint64_t progress_ns;
    struct resend resend;
};

struct route *route_open(struct node *node, uint32_t worker);

/* Fails its operations. With `lent`, the server may still finish a copy. */
void route_close(struct route *route, enum status cause, bool lent);

enum status route_take_grant(struct route *route, const struct lane_grant *grant,
                             struct error *err);

/* Takes an operation that has been checked. */
void route_submit(struct route *route, kvd_op *op);

/* Appends an operation to the open frame. If owner is not NULL, the reply goes to it. */
bool route_write(struct route *route, const struct wire_op *wire, kvd_op *owner);

/* Seals the open frame, and hands all sealed ones to the link. */
void route_send(struct route *route);

/* Whether the worker has frames of ours to answer, so that the open one may go on filling. */
static inline bool route_is_awaited(const struct route *route)
{
    return route->requests.acked != route->published;
}

/*
 * Takes in replies, and with `usable` starts what they have made room for. STATUS_AGAIN if
 * there were none. After a failure the session must end.
 */
enum status route_receive(struct route *route, bool usable, struct error *err);

/* Sends a FRAME_WAKE or FRAME_RESEND. */
void route_nudge(struct route *route, enum frame_kind kind);

/* Returns when to call again. A time that has come means that the operations have timed out. */
uint64_t route_run_timers(struct route *route, uint64_t now_ns);

/* A get into one small host buffer, or a put of one with nothing else to say. It is valid. */
static inline bool route_op_is_plain(const kvd_op *op)
{
    uint64_t extras = op->type == KVD_PUT ? op->ttl_ms | op->expires_at_ms | op->user_flags : 0;

    return (op->flags | (uintptr_t)op->pieces | extras) == 0 && op->type - (unsigned)KVD_GET <= 1 &&
           op->key_size - 1 < WIRE_MAX_KEY && op->size <= WIRE_MAX_INLINE && op->key && op->value;
}

/* The quick way for a plain operation on a clear route. False if the open frame has no room. */
static inline bool route_write_plain(struct route *route, kvd_op *op)
{
    uint8_t *at = route->requests.at;
    size_t key_size = op->key_size;
    size_t size = OP_HEAD_SIZE + key_size;

    if (op->type == KVD_GET) {
        if (UNLIKELY(size > packer_room(&route->requests)))
            return false;
        store_u32(at, op_head(OP_GET, key_size, 0));
        copy_small(at + OP_HEAD_SIZE, op->key, key_size);
    } else {
        size_t value_at = size + sizeof(uint16_t);
        size = value_at + op->size;
        if (UNLIKELY(size > packer_room(&route->requests)))
            return false;
        store_u32(at, op_head(OP_PUT, key_size, OP_VALUE));
        store_u16(at + OP_HEAD_SIZE, (uint16_t)op->size);
        copy_small(at + OP_HEAD_SIZE + sizeof(uint16_t), op->key, key_size);
        copy_small(at + value_at, op->value, op->size);
    }
    prefetch_for_store(at + PACKER_LOOKAHEAD);
    route->requests.at = at + size;
    op_queue_push(&route->sent, op);
    if (UNLIKELY(++route->frame_ops == ROUTE_FRAME_OPS))
        route_send(route);
    return true;
}

/*
 * What the library keeps in a sent operation's reserved[0]: 0 for a plain one, else one of
 * these.
 */
enum { ROUTE_UNPLAIN = 1, ROUTE_FIRST_HOLD = 2 };
