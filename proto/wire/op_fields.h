/*
 * The fields between an operation's head and its key. These calls are inline, so that a caller
 * that allows only some options pays for no others.
 */
#pragma once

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

#define WIRE_ADD_WIDTH(bit, width, member) size += bits & (bit) ? (width) : 0;
#define WIRE_PUT_FIELD(bit, width, member) \
    if (bits & (bit)) \
        out = wire_put_number(out, message->member, width);
#define WIRE_TAKE_FIELD(bit, width, member) \
    if (bits & (bit)) \
        message->member = (__typeof__(message->member))wire_take_number(&at, width);
/* clang-format on */

static inline uint8_t *wire_put_number(uint8_t *out, uint64_t n, size_t width)
{
    n = htole64(n);
    memcpy(out, &n, width);
    return out + width;
}

static inline uint64_t wire_take_number(const uint8_t **at, size_t width)
{
    uint64_t n = 0;

    memcpy(&n, *at, width);
    *at += width;
    return le64toh(n);
}

/* The size of the head and the fields, by the options that have a field. */
extern const uint8_t op_key_offsets[2 * OP_HOLD] __attribute__((visibility("hidden")));

static inline size_t op_key_at(uint32_t options)
{
    return op_key_offsets[options % sizeof op_key_offsets];
}

/* Writes the head and the fields, and returns where the key goes. */
__attribute__((always_inline)) static inline uint8_t *
op_encode_fields(uint8_t *out, const struct wire_op *message)
{
    uint32_t bits = message->options;

    out = wire_put_number(out, op_head(message->code, message->key.size, bits), OP_HEAD_SIZE);
    OP_FIELDS(WIRE_PUT_FIELD)
    return out;
}

/* Reads the fields of an operation that has these options, and zeroes the rest of *message. */
__attribute__((always_inline)) static inline void op_decode_fields(const uint8_t *op, uint32_t bits,
                                                                   struct wire_op *message)
{
    const uint8_t *at = op + OP_HEAD_SIZE;

    *message = (struct wire_op){.options = (uint16_t)bits};
    OP_FIELDS(WIRE_TAKE_FIELD)
}
