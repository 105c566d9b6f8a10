#include "proto/wire/op.h"

#include "proto/wire/op_fields.h"

/* As OP_FIELDS. */
/* clang-format off */
#define REPLY_FIELDS(X) \
    X(REPLY_VERSION, 8, version) \
    X(REPLY_SIZE,    4, size) \
    X(REPLY_DETAILS, 8, expires_at_ms) \
    X(REPLY_DETAILS, 4, flags) \
    X(REPLY_DETAILS, 1, marks) \
    X(REPLY_NUMBER,  8, number)

/* Sums OP_FIELDS for each set of options. The wire test checks every entry against the encoder. */
#define KEY_AT(n) \
    (OP_HEAD_SIZE + 2 * !!((n) & OP_VALUE) + 8 * !!((n) & OP_IF_VERSION) + 8 * !!((n) & OP_TTL) + \
     8 * !!((n) & OP_EXPIRES_AT) + 5 * !!((n) & OP_FLAGS) + 8 * !!((n) & OP_NUMBER) + \
     8 * !!((n) & OP_RANGE) + !!((n) & OP_HOLD))
#define KEY_AT_4(n)  KEY_AT(n), KEY_AT((n) + 1), KEY_AT((n) + 2), KEY_AT((n) + 3)
#define KEY_AT_16(n) KEY_AT_4(n), KEY_AT_4((n) + 4), KEY_AT_4((n) + 8), KEY_AT_4((n) + 12)
#define KEY_AT_64(n) KEY_AT_16(n), KEY_AT_16((n) + 16), KEY_AT_16((n) + 32), KEY_AT_16((n) + 48)
/* clang-format on */

const uint8_t op_key_offsets[] = {KEY_AT_64(0), KEY_AT_64(64), KEY_AT_64(128), KEY_AT_64(192)};

size_t op_size(const struct wire_op *op)
{
    return op_key_at(op->options) + op->key.size + (op->options & OP_VALUE ? op->value.size : 0);
}

size_t op_encode_front(uint8_t *out, const struct wire_op *op)
{
    uint8_t *key = op_encode_fields(out, op);

    copy_small(key, op->key.data, op->key.size);
    return (size_t)(key - out) + op->key.size;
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

    uint32_t head = load_u32(in.data);
    uint32_t bits = head >> OP_OPTIONS_SHIFT;
    size_t size = op_key_at(bits);
    if (size > in.size || (bits & ~(uint32_t)OP_KNOWN_OPTIONS))
        return 0;

    op_decode_fields(in.data, bits, op);
    op->code = head & OP_CODE_MASK;
    op->key = bytes_of(in.data + size, head >> OP_KEY_SHIFT & OP_KEY_MASK);
    size += op->key.size + op->value.size;
    if (size > in.size)
        return 0;
    op->value.data = op->key.data + op->key.size;
    return size;
}

static size_t reply_fixed_size(uint32_t bits)
{
    size_t size = REPLY_HEAD_SIZE;

    REPLY_FIELDS(WIRE_ADD_WIDTH)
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

    out =
        wire_put_number(out, reply_head(reply->status, bits, reply->payload.size), REPLY_HEAD_SIZE);
    REPLY_FIELDS(WIRE_PUT_FIELD)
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
    uint32_t head = (uint32_t)wire_take_number(&at, REPLY_HEAD_SIZE);
    uint32_t bits = head >> REPLY_FIELDS_SHIFT & 0xff;
    size_t payload_size = head >> REPLY_PAYLOAD_SHIFT;
    size_t size = reply_fixed_size(bits) + payload_size;
    if (size > in.size || (bits & ~(uint32_t)REPLY_KNOWN_FIELDS) || (head & 0xff) == STATUS_PENDING)
        return 0;

    *reply = (struct wire_reply){.status = status_from_wire(head & 0xff), .fields = (uint8_t)bits};
    REPLY_FIELDS(WIRE_TAKE_FIELD)
    reply->payload = bytes_of(at, payload_size);
    return size;
}
