/* Between a kvd_op and the wire. */
#pragma once

#include "client/lib/buffers/buffers.h"
#include "client/lib/session/call.h"
#include "client/lib/session/queue.h"

/* Checks what a caller gave. */
enum status request_check(const kvd_op *op, struct error *err);

/* The same before an operation starts, when it also clears what an earlier use has left. */
enum status request_prepare(kvd_op *op);

/* Whether the key is there and within its bounds, so that it can be read. */
static inline bool request_has_key(const kvd_op *op)
{
    return op->key_size - 1 < WIRE_MAX_KEY && op->key;
}

static inline uint16_t request_expiry_option(const kvd_op *op)
{
    return op->ttl_ms ? OP_TTL : op->expires_at_ms ? OP_EXPIRES_AT : 0;
}

/* A get into one small buffer, or a put of one with no condition. Such a one is valid. */
static inline bool request_is_plain(const kvd_op *op)
{
    return (op->flags | (uintptr_t)op->pieces) == 0 && op->type - (unsigned)KVD_GET <= 1 &&
           request_has_key(op) && op->size <= WIRE_MAX_INLINE && op->value;
}

static inline struct bytes request_key(const kvd_op *op)
{
    return bytes_of(op->key, op->key_size);
}

static inline struct wire_op request_encode_plain_put(const kvd_op *op)
{
    unsigned options = OP_VALUE | request_expiry_option(op) | (op->user_flags ? OP_FLAGS : 0U);

    return (struct wire_op){.code = OP_PUT,
                            .options = (uint16_t)options,
                            .key = request_key(op),
                            .value = bytes_of(op->value, op->size),
                            .ttl_ms = op->ttl_ms,
                            .expires_at_ms = op->expires_at_ms,
                            .flags = op->user_flags};
}

/* Whether it can change a key. */
bool request_writes(const kvd_op *op);

/* Whether it may need the bulk path. */
bool request_is_large(const kvd_op *op);

/* Whether any operation in the queue reads or writes a region. */
bool request_queue_touches(const struct op_queue *queue, const struct region *region);

/* All of the operation but a put's value and a hold. */
struct wire_op request_encode(const kvd_op *op);

/* Fills in the operation's results, a small value included, and returns its status. */
enum status request_take_reply(struct buffers *buffers, kvd_op *op, const struct wire_reply *reply);
