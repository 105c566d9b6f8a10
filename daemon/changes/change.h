/*
 * A change to one key, as bytes. Journals and snapshots hold exactly these bytes, so the layout
 * is part of the file format, which docs/storage.md describes:
 *
 *   5 bytes left free for a checksum, u8 type, u16 key size, u16 body size,
 *   [u64 version], [u64 expiry], [u32 flags], [u8 marks], key, body
 */
#pragma once

#include "daemon/store/store.h"
#include "proto/base/limits.h"

enum change_kind {
    CHANGE_PUT = 1,
    CHANGE_LARGE = 2, /* a put whose body is only the value's size */
    CHANGE_TOUCH = 3,
    CHANGE_DELETE = 4, /* or an eviction */
    /* These two appear in files, and never in a queue. */
    CHANGE_PART = 5,  /* some bytes of the large value before it */
    CHANGE_SYNCED = 6 /* all that lies before it was on disk when it was written */
};

/* The type is a kind, with a bit for each optional field. */
enum {
    CHANGE_KIND_MASK = 0x0f,
    CHANGE_HAS_EXPIRY = 0x10,
    CHANGE_HAS_FLAGS = 0x20,
    CHANGE_HAS_MARKS = 0x40
};

enum { CHANGE_AT_TYPE = 5, CHANGE_AT_KEY_SIZE = 6, CHANGE_AT_VALUE_SIZE = 8 };

enum {
    CHANGE_HEAD_SIZE = 10,
    CHANGE_PUT_OVERHEAD = CHANGE_HEAD_SIZE + 8,
    CHANGE_MAX_OVERHEAD = CHANGE_PUT_OVERHEAD + 8 + 4 + 1 + 4,
    CHANGE_MAX_SIZE = CHANGE_MAX_OVERHEAD + WIRE_MAX_KEY + STORE_MAX_SMALL,
    CHANGE_PART_SIZE = 32 << 10 /* the body of every part but a value's last */
};

static inline void change_set_head(uint8_t *change, unsigned type, size_t key_size,
                                   size_t value_size)
{
    change[CHANGE_AT_TYPE] = (uint8_t)type;
    store_u16(change + CHANGE_AT_KEY_SIZE, (uint16_t)key_size);
    store_u16(change + CHANGE_AT_VALUE_SIZE, (uint16_t)value_size);
}

static inline enum change_kind change_kind(const uint8_t *change)
{
    return (enum change_kind)(change[CHANGE_AT_TYPE] & CHANGE_KIND_MASK);
}

static inline bool change_has_version(enum change_kind kind)
{
    return kind == CHANGE_PUT || kind == CHANGE_LARGE;
}

static inline size_t change_size(const uint8_t *change)
{
    unsigned type = change[CHANGE_AT_TYPE];
    size_t fields = (change_has_version(change_kind(change)) ? 8U : 0U) +
                    (type & CHANGE_HAS_EXPIRY ? 8U : 0U) + (type & CHANGE_HAS_FLAGS ? 4U : 0U) +
                    (type & CHANGE_HAS_MARKS ? 1U : 0U);

    return CHANGE_HEAD_SIZE + fields + load_u16(change + CHANGE_AT_KEY_SIZE) +
           load_u16(change + CHANGE_AT_VALUE_SIZE);
}

/* The bytes of the parts that follow a CHANGE_LARGE in a file; 0 for a small value. */
static inline uint64_t change_parts_bytes(uint64_t value_size)
{
    if (LIKELY(value_size <= STORE_MAX_SMALL))
        return 0;
    return value_size + (value_size + CHANGE_PART_SIZE - 1) / CHANGE_PART_SIZE * CHANGE_HEAD_SIZE;
}

/* Lays out a change, all but its first five bytes, and returns its size. */
static inline size_t change_encode(uint8_t *change, enum change_kind kind, struct bytes key,
                                   const struct item *item)
{
    uint8_t *at = change + CHANGE_HEAD_SIZE;
    unsigned type = kind;
    size_t value_size = 0;

    if (change_has_version(kind)) {
        store_u64(at, item->version);
        at += 8;
    }
    if (item->expires_at_ms) {
        type |= CHANGE_HAS_EXPIRY;
        store_u64(at, item->expires_at_ms);
        at += 8;
    }
    if (item->flags) {
        type |= CHANGE_HAS_FLAGS;
        store_u32(at, item->flags);
        at += 4;
    }
    if (item->marks) {
        type |= CHANGE_HAS_MARKS;
        *at++ = item->marks;
    }
    copy_small(at, key.data, key.size);
    at += key.size;
    if (kind == CHANGE_PUT) {
        value_size = item->size;
        copy_small(at, item->value, value_size);
    } else if (kind == CHANGE_LARGE) {
        value_size = 4;
        store_u32(at, item->size);
    }
    change_set_head(change, type, key.size, value_size);
    return (size_t)(at - change) + value_size;
}

/* Reads a change whose head is valid. *item points into it, and describes its body as the value. */
struct bytes change_decode(const uint8_t *change, struct item *item);
