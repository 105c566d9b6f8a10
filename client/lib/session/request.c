#include "client/lib/session/request.h"

#include <stdlib.h>

#include "client/lib/buffers/value.h"
#include "proto/wire/inquiry.h"

static uint16_t allowed_flags(const kvd_op *op)
{
    switch (op->type) {
    case KVD_GET:
        return KVD_RANGE | KVD_ALLOCATE | KVD_DETAILS | KVD_DEVICE_MEMORY | CALL_WITH_MARKS;
    case KVD_STAT:
        return CALL_WITH_MARKS;
    case KVD_PUT:
        return KVD_IF_ABSENT | KVD_IF_PRESENT | KVD_IF_VERSION | KVD_KEEP_EXPIRY |
               KVD_DEVICE_MEMORY | CALL_WITH_MARKS;
    case KVD_DELETE:
        return KVD_IF_VERSION;
    case KVD_TOUCH:
        return op->flags & CALL_WITH_MARKS ? KVD_IF_VERSION | KVD_KEEP_EXPIRY | CALL_WITH_MARKS
                                           : KVD_IF_VERSION;
    default:
        return 0;
    }
}

static enum status check_value(const kvd_op *op, struct error *err)
{
    if (op->flags & KVD_ALLOCATE)
        return op->pieces || (op->flags & KVD_RANGE)
                   ? FAIL(err, STATUS_INVALID, "KVD_ALLOCATE takes neither pieces nor a range")
                   : STATUS_OK;
    if (op->pieces && op->piece_count > KVD_MAX_PIECES)
        return FAIL(err, STATUS_TOO_LARGE, "%u pieces were given, and the limit is %d; join some",
                    op->piece_count, KVD_MAX_PIECES);

    struct value value = value_of(op);
    for (uint32_t i = 0; i < value.count; i++)
        if (!value_piece(&value, i).data && value_piece(&value, i).size > 0)
            return FAIL(err, STATUS_INVALID, "the value's memory is NULL, but its size is not 0");
    if (op->type == KVD_PUT && value_size(&value) > KVD_MAX_VALUE_SIZE)
        return FAIL(err, STATUS_TOO_LARGE,
                    "the value is above the limit of 1 GiB (%zu bytes); split it over several keys",
                    KVD_MAX_VALUE_SIZE);
    return STATUS_OK;
}

enum status request_check(const kvd_op *op, struct error *err)
{
    if (op->type < KVD_GET || op->type > KVD_LOOKUP)
        return FAIL(err, STATUS_INVALID, "%u is not a kvd_op_type", op->type);
    if (op->flags & ~allowed_flags(op))
        return FAIL(err, STATUS_INVALID, "the flags 0x%x do not apply to this type of operation",
                    op->flags & ~allowed_flags(op));
    if ((op->flags & KVD_IF_ABSENT) && (op->flags & (KVD_IF_PRESENT | KVD_IF_VERSION)))
        return FAIL(err, STATUS_INVALID, "KVD_IF_ABSENT rules out the other conditions; give one");
    if (op->key_size > KVD_MAX_KEY_SIZE)
        return FAIL(err, STATUS_TOO_LARGE,
                    "the key has %zu bytes, and the limit is %d; use a hash of it", op->key_size,
                    KVD_MAX_KEY_SIZE);
    if (!op->key || op->key_size == 0)
        return FAIL(err, STATUS_INVALID, "the key is empty; a key has 1 to %d bytes",
                    KVD_MAX_KEY_SIZE);
    return op->type == KVD_GET || op->type == KVD_PUT ? check_value(op, err) : STATUS_OK;
}

enum status request_prepare(kvd_op *op)
{
    struct error ignored;

    /* However the operation ends, the caller may then free the value. */
    if (op->type == KVD_GET && (op->flags & KVD_ALLOCATE))
        op->value = NULL;
    return request_check(op, &ignored);
}

static bool code_writes(uint8_t code)
{
    return code != OP_GET && code != OP_STAT && code != OP_SCAN && code != OP_PING &&
           code != OP_STATS && code != OP_SESSIONS && code != OP_SAMPLE;
}

static bool is_stat(const kvd_op *op)
{
    return op->type == KVD_EXISTS_OP || op->type == KVD_STAT || op->type == KVD_LOOKUP;
}

bool request_writes(const kvd_op *op)
{
    if (call_of(op))
        return code_writes(call_of(op)->request.code);
    return op->type != KVD_GET && !is_stat(op);
}

bool request_queue_touches(const struct op_queue *queue, const struct region *region)
{
    for (const kvd_op *op = queue->head; op; op = op->internal)
        if (value_touches(op, region))
            return true;
    return false;
}

bool request_is_large(const kvd_op *op)
{
    if (op->type != KVD_GET && op->type != KVD_PUT)
        return call_uploads(op);
    struct value value = value_of(op);
    return (op->flags & (KVD_RANGE | KVD_ALLOCATE)) || value_size(&value) > WIRE_MAX_INLINE;
}

struct wire_op request_encode(const kvd_op *op)
{
    static const uint8_t codes[] = {
        [KVD_GET] = OP_GET,        [KVD_PUT] = OP_PUT,    [KVD_DELETE] = OP_DELETE,
        [KVD_EXISTS_OP] = OP_STAT, [KVD_STAT] = OP_STAT,  [KVD_TOUCH] = OP_TOUCH,
        [KVD_INCR] = OP_INCR,      [KVD_LOOKUP] = OP_STAT};

    if (call_of(op))
        return call_of(op)->request;

    unsigned options = (op->flags & KVD_IF_ABSENT ? OP_IF_ABSENT : 0U) |
                       (op->flags & KVD_IF_PRESENT ? OP_IF_PRESENT : 0U) |
                       (op->flags & KVD_IF_VERSION ? OP_IF_VERSION : 0U) |
                       (op->flags & KVD_KEEP_EXPIRY ? OP_KEEP_EXPIRY : 0U) |
                       (op->flags & KVD_RANGE ? OP_RANGE : 0U) |
                       (op->flags & KVD_DETAILS || op->type == KVD_STAT ? OP_DETAILS : 0U) |
                       (op->type == KVD_LOOKUP ? OP_LOOKUP | OP_DETAILS : 0U) |
                       (request_writes(op) ? request_expiry_option(op) : 0U) |
                       (op->type == KVD_PUT && op->user_flags ? OP_FLAGS : 0U) |
                       (op->type == KVD_INCR ? OP_NUMBER : 0U);
    struct wire_op wire = {.code = codes[op->type],
                           .options = (uint16_t)options,
                           .key = request_key(op),
                           .if_version = op->if_version,
                           .ttl_ms = op->ttl_ms,
                           .expires_at_ms = op->expires_at_ms,
                           .flags = op->user_flags,
                           .number = (uint64_t)op->number};
    if ((op->flags & CALL_WITH_MARKS) && request_writes(op)) {
        wire.options |= OP_FLAGS;
        wire.marks = (uint8_t)op->number;
    }
    if (op->flags & KVD_RANGE) {
        struct value value = value_of(op);
        wire.offset = (uint32_t)MIN(op->offset, KVD_MAX_VALUE_SIZE);
        wire.length = (uint32_t)MIN(value_size(&value), KVD_MAX_VALUE_SIZE);
    }
    return wire;
}

static enum status take_value(struct buffers *buffers, kvd_op *op, const struct wire_reply *reply)
{
    op->value_size = reply->fields & REPLY_SIZE ? reply->size : reply->payload.size;
    if (op->value_size > KVD_MAX_VALUE_SIZE || reply->payload.size > op->value_size)
        return STATUS_PROTOCOL;
    if (reply->fields & REPLY_ATTACHED)
        return STATUS_OK; /* it is in place already */
    if ((op->flags & KVD_ALLOCATE) && !(op->value = malloc(MAX(op->value_size, 1))))
        return STATUS_NO_MEMORY;

    struct value value = value_of(op);
    size_t needed = op->flags & KVD_RANGE ? reply->payload.size : op->value_size;
    size_t capacity = value_size(&value);
    if (needed > capacity)
        return STATUS_BUFFER_TOO_SMALL;
    if (needed > reply->payload.size && !(reply->fields & REPLY_HELD))
        return STATUS_PROTOCOL;
    /* Whoever offers room for a large value cannot know that the key will hold a small one. */
    value.ask_driver |= capacity > WIRE_MAX_INLINE;
    return value_copy(buffers, &value, 0, (uint8_t *)reply->payload.data, reply->payload.size,
                      VALUE_TO_CALLER);
}

static enum status take_call_reply(struct call *call, const struct wire_reply *reply)
{
    if (reply->payload.size > call->op.size)
        return STATUS_PROTOCOL;
    copy_small(call->op.value, reply->payload.data, reply->payload.size);
    call->reply = *reply;
    call->reply.payload.data = call->op.value;
    return STATUS_OK;
}

enum status request_take_reply(struct buffers *buffers, kvd_op *op, const struct wire_reply *reply)
{
    if (reply->status != STATUS_OK)
        return reply->status;
    if (call_of(op))
        return take_call_reply(call_of(op), reply);

    op->version = reply->version;
    if (reply->fields & REPLY_DETAILS) {
        op->expires_at_ms = reply->expires_at_ms;
        op->user_flags = reply->flags;
        if (op->flags & CALL_WITH_MARKS)
            op->number = reply->marks;
    }
    if (op->type == KVD_INCR)
        op->number = (int64_t)reply->number;
    if (is_stat(op))
        op->value_size = reply->size;
    return op->type == KVD_GET ? take_value(buffers, op, reply) : STATUS_OK;
}
