/* A value with all that the store keeps about it. */
#pragma once

#include "proto/base/bytes.h"

/* The calls of the small path are defined in headers, and become part of their caller. */
#define STORE_INLINE static inline __attribute__((always_inline))

enum { STORE_MAX_SMALL = 4096 }; /* a larger value lies in an extent */

struct extent;

/* Its pointers are valid until the next call that changes the store. */
struct item {
    const uint8_t *value;  /* of a small value */
    struct extent *extent; /* of a large one, else NULL */
    uint32_t size;
    uint32_t flags;
    uint8_t marks;
    bool on_disk; /* it then has no extent, and `value` is not its bytes: see stub.h */
    uint64_t version;
    uint64_t expires_at_ms; /* 0 for never */
    uint8_t *record;        /* where a read found it, for store_note_use() */
};

/*
 * For an item that was just written. An assignment would load two fields at once, and such a load
 * waits until every earlier store has reached the cache, those to the client's ring among them.
 */
STORE_INLINE void item_copy(struct item *to, const struct item *from)
{
    to->value = from->value;
    to->extent = from->extent;
    to->size = from->size;
    to->flags = from->flags;
    to->marks = from->marks;
    to->on_disk = from->on_disk;
    to->version = from->version;
    to->expires_at_ms = from->expires_at_ms;
    to->record = from->record;
}
