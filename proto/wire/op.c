#include "proto/wire/op.h"

/* Each field as (the bit that announces it, its width in bytes, its member), in wire order. */
/* clang-format off */
#define OP_FIELDS(X) \
    X(OP_VALUE,      2, value.size) \
    X(OP_IF_VERSION, 8, if_version) \
    X(OP_TTL,        8, ttl_ms) \
    X(OP_EXPIRES_AT, 8, expires_at_ms) \
    X(OP_FLAGS,      4, flags) \
    X(OP_FLAGS,      1, marks) \
    X(OP_NUMBER,     8, number) \
    X(OP_RANGE,      4, offset) \
    X(OP_RANGE,      4, length) \
    X(OP_HOLD,       1, hold)

#define REPLY_FIELDS(X) \
    X(REPLY_VERSION, 8, version) \
    X(REPLY_SIZE,    4, size) \
    X(REPLY_DETAILS, 8, expires_at_ms) \
    X(REPLY_DETAILS, 4, flags) \
    X(REPLY_DETAILS, 1, marks) \
    X(REPLY_NUMBER,  8, number)

#define ADD_WIDTH(bit, width, member) size += bits & (bit) ? (width) : 0;
#define ADD_BIT(bit, width, member) | (bit)
#define PUT_FIELD(bit, width, member) \
    if (bits & (bit)) \
        out = put_number(out, message->member, width);
#define TAKE_FIELD(bit, width, member) \
    if (bits & (bit)) \
        message->member = (__typeof__(message->member))take_number(&at, width);
/* clang-format on */

static inline uint8_t *put_number(uint8_t *out, uint64_t n, size_t width)
{
    n = htole64(n);
    memcpy(out, &n, width);
    return out + width;
}

static inline uint64_t take_number(const uint8_t **at, size_t width)
{
    uint64_t n = 0;

    memcpy(&n, *at, width);
    *at += width;
    return le64toh(n);
}

/* Most operations have no field but the size of a value. */
static inline bool has_other_fields(uint32_t bits)
{
    return bits & (0 OP_FIELDS(ADD_BIT)) & ~(uint32_t)OP_VALUE;
}

static inline size_t op_fixed_size(uint32_t bits)
{
    size_t size = OP_HEAD_SIZE;

    if (!has_other_fields(bits))
        return size + (bits & OP_VALUE ? sizeof(uint16_t) : 0);
    OP_FIELDS(ADD_WIDTH)
    return size;
}

size_t op_size(const struct wire_op *op)
{
    return op_fixed_size(op->options) + op->key.size +
           (op->options & OP_VALUE ? op->value.size : 0);
}

size_t op_encode_front(uint8_t *out, const struct wire_op *op)
{
    const uint8_t *start = out;
    const struct wire_op *message = op;
    uint32_t bits = op->options;

    out = put_number(out, op_head(op->code, op->key.size, bits), OP_HEAD_SIZE);
    OP_FIELDS(PUT_FIELD)
    copy_small(out, op->key.data, op->key.size);
    return (size_t)(out - start) + op->key.size;
}

void op_encode(uint8_t *out, const struct wire_op *op)
{
    out += op_encode_front(out, op);
    if (op->options & OP_VALUE)
        copy_small(out, op->value.data, op->value.size);
}

size_t op_decode(struct bytes in, struct wire_op *op)
{
    if (in.size < OP_HEAD_SIZE)
        return 0;

    struct wire_op *message = op;
    const uint8_t *at = in.data;
    uint32_t head = (uint32_t)take_number(&at, OP_HEAD_SIZE);
    uint32_t bits = head >> OP_OPTIONS_SHIFT;
    size_t size = op_fixed_size(bits);
    if (size > in.size || (bits & ~(uint32_t)OP_KNOWN_OPTIONS))
        return 0;

    *op = (struct wire_op){.code = head & ((1U << OP_KEY_SHIFT) - 1), .options = (uint16_t)bits};
    OP_FIELDS(TAKE_FIELD)
    op->key = bytes_of(at, head >> OP_KEY_SHIFT & OP_KEY_MASK);
    size += op->key.size + op->value.size;
    if (size > in.size)
        return 0;
    op->value.data = at + op->key.size;
    return size;
}

static size_t reply_fixed_size(uint32_t bits)
{
    size_t size = REPLY_HEAD_SIZE;

    REPLY_FIELDS(ADD_WIDTH)
    return size;
}

size_t reply_size(const struct wire_reply *reply)
{
    return reply_fixed_size(reply->fields) + reply->payload.size;
}

size_t reply_encode_front(uint8_t *out, const struct wire_reply *reply)
{
    const uint8_t *start = out;
    const struct wire_reply *message = reply;
    uint32_t bits = reply->fields;

    out = put_number(out, reply_head(reply->status, bits, reply->payload.size), REPLY_HEAD_SIZE);
    REPLY_FIELDS(PUT_FIELD)
    return (size_t)(out - start);
}

void reply_encode(uint8_t *out, const struct wire_reply *reply)
{
    copy_small(out + reply_encode_front(out, reply), reply->payload.data, reply->payload.size);
}

size_t reply_decode(struct bytes in, struct wire_reply *reply)
{
    if (in.size < REPLY_HEAD_SIZE)
        return 0;

    struct wire_reply *message = reply;
    const uint8_t *at = in.data;
    uint32_t head = (uint32_t)take_number(&at, REPLY_HEAD_SIZE);
    uint32_t bits = head >> REPLY_FIELDS_SHIFT & 0xff;
    size_t payload_size = head >> REPLY_PAYLOAD_SHIFT;
    size_t size = reply_fixed_size(bits) + payload_size;
    if (size > in.size || (bits & ~(uint32_t)REPLY_KNOWN_FIELDS) || (head & 0xff) == STATUS_PENDING)
        return 0;

    *reply = (struct wire_reply){.status = status_from_wire(head & 0xff), .fields = (uint8_t)bits};
    REPLY_FIELDS(TAKE_FIELD)
    reply->payload = bytes_of(at, payload_size);
    return size;
}
