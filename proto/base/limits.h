/* The protocol's bounds. docs/protocol.md explains them. */
#pragma once

enum {
    WIRE_VERSION = 1,
    WIRE_DEFAULT_PORT = 7611,

    WIRE_MAX_KEY = 512,
    WIRE_MAX_VALUE = 1 << 30,
    WIRE_MAX_INLINE = 4096,        /* a small value, which every lane carries in its frames */
    WIRE_MAX_IN_FRAMES = 8 << 10,  /* a lane's grant may allow this much there, */
    WIRE_MAX_ATTACHED = 256 << 10, /* and this much beside them. The rest takes the bulk path */
    WIRE_INBOX_SIZE = 1 << 20,     /* for a session's attached puts */
    WIRE_MAX_PIECES = 512,

    WIRE_MIN_FRAME = 256,
    WIRE_MAX_FRAME = 4096,
    WIRE_MAX_OP = 8832,    /* a full list of pieces or a value as long, a key and every field */
    WIRE_MAX_REPLY = 4160, /* a small value and every field */
    WIRE_MAX_CONTROL = 8192,

    /* The smallest rings hold the largest operation and reply, at any frame size. */
    WIRE_MIN_REQUEST_RING = 16 << 10,
    WIRE_MAX_REQUEST_RING = 64 << 10,
    WIRE_MIN_REPLY_RING = 8 << 10,
    WIRE_MAX_REPLY_RING = 128 << 10,
    WIRE_ROOMY_REPLY_RING = 32 << 10, /* half of it holds a reply with WIRE_MAX_IN_FRAMES */

    WIRE_HOLDS = 16,         /* large values that one lane holds at a time */
    WIRE_MOVES = 32,         /* moves that one lane has under way */
    WIRE_MAX_MOVE = 2 << 20, /* the bytes of one move */

    WIRE_MAX_WORKERS = 256,
    WIRE_MAX_MEMBERS = 64,
    WIRE_NAME_SIZE = 65,    /* a node's or cluster's name, with its NUL */
    WIRE_ADDRESS_SIZE = 512 /* an address as users type it, with its NUL */
};
