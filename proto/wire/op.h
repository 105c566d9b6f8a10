/*
 * Operations and replies as bytes. Each starts with a 32-bit head that says which fields follow.
 * Replies come in the order of their operations. docs/protocol.md has the layout.
 */
#pragma once

#include "proto/base/bytes.h"
#include "proto/base/limits.h"
#include "proto/base/status.h"

enum op_code {
    /* [RANGE] [DETAILS] [HOLD, with NUMBER the largest size to hold]. A small value comes
     * inline. For a large one the reply has SIZE and no payload, and HELD if it is held. With
     * CARRY, one of at most NUMBER bytes that the lane's grant allows comes inline or ATTACHED. */
    OP_GET = 1,
    /* VALUE, or HOLD to commit what was reserved and filled, which always frees the hold.
     * With CARRY, VALUE may be as large as the grant allows, or RANGE names bytes in the inbox.
     * [IF_...] [TTL | EXPIRES_AT | KEEP_EXPIRY] [FLAGS] */
    OP_PUT = 2,
    OP_DELETE = 3, /* [IF_VERSION] */
    OP_STAT = 4,   /* [LOOKUP]; the reply has VERSION and SIZE, and DETAILS if asked */
    OP_TOUCH = 5,  /* [TTL | EXPIRES_AT | KEEP_EXPIRY] [IF_VERSION] [FLAGS]; keeps the version */
    OP_INCR = 6,   /* NUMBER, and [TTL | EXPIRES_AT] for a missing key; the reply has NUMBER */
    /* The key is a prefix and NUMBER a cursor, from 0. The reply's NUMBER is the next cursor, or
     * 0 at the end. A scan's payload is keys, each after a u16 size; a clear's SIZE, a count.
     * listing.h has what a managed cluster adds. */
    OP_SCAN = 7,
    OP_CLEAR = 8,
    OP_PING = 9,
    /* NUMBER is the first counter wanted; the reply's is the next, or 0 at the end. The payload
     * has, for each: u8 kind, u64 value, text name. */
    OP_STATS = 10,
    /* HOLD, NUMBER the size, [MAY_WAIT]: room for a large value. FULL with HELD means that the
     * hold has a place in a line: send the same again, until the answer is another. */
    OP_RESERVE = 11,
    /* HOLD, RANGE, NUMBER an id, VALUE the pieces, [LAST to free a get's hold afterwards]. Moves
     * the range, cut at the value's end, between hold and pieces. It has no reply in order:
     * one with MOVED, and NUMBER its id, comes when it is done. */
    OP_MOVE = 12,
    OP_RELEASE = 13 /* HOLD; has no reply */
};

enum op_option {
    OP_VALUE = 1 << 0,      /* u16 size; the bytes follow the key */
    OP_IF_VERSION = 1 << 1, /* u64 */
    OP_TTL = 1 << 2,        /* u64 ms */
    OP_EXPIRES_AT = 1 << 3, /* u64 Unix ms */
    OP_FLAGS = 1 << 4,      /* u32 flags, u8 marks */
    OP_NUMBER = 1 << 5,     /* u64 */
    OP_RANGE = 1 << 6,      /* u32 offset, u32 length */
    OP_HOLD = 1 << 7,       /* u8, below WIRE_HOLDS, chosen by the client */
    OP_IF_ABSENT = 1 << 8,
    OP_IF_PRESENT = 1 << 9,
    OP_KEEP_EXPIRY = 1 << 10,
    OP_DETAILS = 1 << 11,
    OP_LAST = 1 << 12,
    OP_MAY_WAIT = OP_LAST, /* the same bit, on a reserve, where older servers ignore it */
    /* On a stat, TTL makes it a use and is the lease wanted, or 0. Older servers ignore it. */
    OP_LOOKUP = OP_TTL,
    OP_CARRY = 1 << 13,
    OP_KNOWN_OPTIONS = (1 << 14) - 1
};

struct wire_op {
    uint8_t code;
    uint16_t options;
    struct bytes key;
    struct bytes value;
    uint64_t if_version;
    uint64_t ttl_ms;
    uint64_t expires_at_ms;
    uint64_t number;
    uint32_t flags;
    uint32_t offset;
    uint32_t length;
    uint8_t marks; /* the memcached front's own bits; a put without FLAGS clears them */
    uint8_t hold;
};

enum {
    OP_HEAD_SIZE = 4,
    OP_CODE_MASK = 0x3f,
    OP_KEY_SHIFT = 6,
    OP_KEY_MASK = 0x3ff,
    OP_OPTIONS_SHIFT = 16
};

static inline uint32_t op_head(uint32_t code, size_t key_size, uint32_t options)
{
    return code | (uint32_t)key_size << OP_KEY_SHIFT | options << OP_OPTIONS_SHIFT;
}

/* What a put of a small value may have beside its key, if it has no condition. */
enum { OP_PLAIN_PUT = OP_VALUE | OP_TTL | OP_EXPIRES_AT | OP_FLAGS };

size_t op_size(const struct wire_op *op);

/* out has room for op_size(op) bytes. */
void op_encode(uint8_t *out, const struct wire_op *op);

/* The same without the bytes of its value, which come last. Returns the size of what it wrote. */
size_t op_encode_front(uint8_t *out, const struct wire_op *op);

/* Returns the bytes used, or 0 if they are not a whole operation. op points into in. */
size_t op_decode(struct bytes in, struct wire_op *op);

enum reply_field {
    REPLY_VERSION = 1 << 0, /* u64 */
    REPLY_SIZE = 1 << 1,    /* u32: of the whole value, where the payload is not that */
    REPLY_DETAILS = 1 << 2, /* u64 expiry in Unix ms, u32 flags, u8 marks */
    REPLY_NUMBER = 1 << 3,  /* u64 */
    REPLY_HELD = 1 << 4,
    REPLY_MOVED = 1 << 5,
    REPLY_ATTACHED = 1 << 6, /* the value's SIZE bytes follow the reply's frame */
    /* The same bit as VERSION, on a move that is NOT_FOUND: the value could not be read from the
     * disk tier, so its get is a miss. Older clients report a failed transfer. */
    REPLY_LOST = REPLY_VERSION,
    REPLY_KNOWN_FIELDS = (1 << 7) - 1
};

/* The NUMBER of a get's answer with HELD, if its moves will wait for the disk tier. */
enum { HELD_ON_DISK = 1 };

/* The NUMBER of a cache's last answer FULL to a reserve that may wait. */
enum full_reason { FULL_CACHE_TOO_SMALL = 1, FULL_CACHE_HELD_UP = 2 };

struct wire_reply {
    enum status status;
    uint8_t fields;
    uint8_t marks;
    uint32_t size;
    uint32_t flags;
    uint64_t version;
    uint64_t expires_at_ms;
    uint64_t number;
    struct bytes payload;
};

enum { REPLY_HEAD_SIZE = 4, REPLY_FIELDS_SHIFT = 8, REPLY_PAYLOAD_SHIFT = 16 };

/* A reply to a plain get or put that went well, before its value: the head and a version. */
enum { PLAIN_REPLY_SIZE = REPLY_HEAD_SIZE + sizeof(uint64_t) };

static inline uint32_t reply_head(enum status status, uint32_t fields, size_t payload_size)
{
    return (uint32_t)status | fields << REPLY_FIELDS_SHIFT |
           (uint32_t)payload_size << REPLY_PAYLOAD_SHIFT;
}

size_t reply_size(const struct wire_reply *reply);
void reply_encode(uint8_t *out, const struct wire_reply *reply);
size_t reply_encode_front(uint8_t *out, const struct wire_reply *reply);
size_t reply_decode(struct bytes in, struct wire_reply *reply);

/* A part of a client's buffer. The link gives address and key their meaning. */
struct piece {
    uint64_t address;
    uint32_t size;
    uint32_t key;
};

enum { PIECE_SIZE = 16 };

static inline void piece_encode(uint8_t *out, const struct piece *piece)
{
    store_u64(out, piece->address);
    store_u32(out + 8, piece->size);
    store_u32(out + 12, piece->key);
}

static inline struct piece piece_decode(const uint8_t *in)
{
    return (struct piece){load_u64(in), load_u32(in + 8), load_u32(in + 12)};
}
