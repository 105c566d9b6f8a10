/*
 * A bounded queue of changes, which one worker adds to and any number of readers follow, each
 * with a cursor of its own. Room is used again once the slowest cursor has passed it. A large
 * value is not copied: it stays in its extent, pinned, until every cursor has passed it.
 *
 * A position counts the bytes that were ever added, so it only grows.
 *
 * Threads: change_queue_ calls are the worker's, except where noted. A cursor belongs to one
 * thread at a time, which may be another.
 */
#pragma once

#include <stdatomic.h>

#include "daemon/base/assert.h"
#include "daemon/changes/change.h"

enum { CHANGE_QUEUE_MAX_PINS = 2048 };

struct pinned_value {
    struct extent *extent;
    uint32_t size;
};

/* The fields are in sight only so that adding a change can be inlined. */
struct change_queue {
    uint8_t *ring;     /* a change that starts near its end runs on into spare room */
    uint64_t capacity; /* a power of two */
    struct pinned_value *pins;

    /* Only the worker touches this line. */
    _Alignas(CACHE_LINE) struct store *store;
    struct change_cursor *cursors;
    uint64_t head;
    uint64_t parts_bytes; /* what the large values add to head, once written out in parts */
    uint64_t pins_made;
    uint64_t pins_dropped;
    uint64_t pinned_bytes;

    /* What the readers may see. */
    _Alignas(CACHE_LINE) _Atomic uint64_t shown_head;
    _Atomic uint64_t shown_bytes;
};

struct change_cursor {
    _Alignas(CACHE_LINE) _Atomic uint64_t position;
    _Atomic uint64_t pins_passed;
    const struct change_queue *queue;
    struct change_cursor *next;
};

enum status change_queue_open(struct change_queue *queue, struct store *store, size_t capacity,
                              struct error *err);

/* Drops the pins that are left. Takes a zeroed queue too. */
void change_queue_close(struct change_queue *queue);

/* Starts a cursor at the head, and ends one. */
void change_queue_follow(struct change_queue *queue, struct change_cursor *cursor);
void change_queue_unfollow(struct change_queue *queue, const struct change_cursor *cursor);

/* Moves a cursor of the worker's own past all changes, unread. */
void change_queue_skip(const struct change_queue *queue, struct change_cursor *cursor);

/* What all changes so far take when written out, with their large values. */
static inline uint64_t change_queue_bytes(const struct change_queue *queue)
{
    return queue->head + queue->parts_bytes;
}

/* How far the head may go. */
uint64_t change_queue_end(const struct change_queue *queue);

/* Whether a large value may be added. One of any size may, while no other is pinned. */
bool change_queue_may_pin(const struct change_queue *queue, size_t size);

/* The caller has checked for room. */
static inline void change_queue_add(struct change_queue *queue, enum change_kind kind,
                                    struct bytes key, const struct item *item)
{
    queue->head +=
        change_encode(queue->ring + (queue->head & (queue->capacity - 1)), kind, key, item);
    ASSERT_CHECKED(queue->head <= change_queue_end(queue));
}

void change_queue_add_large(struct change_queue *queue, struct bytes key, const struct item *item);

static inline void change_queue_add_value(struct change_queue *queue, struct bytes key,
                                          const struct item *item)
{
    if (LIKELY(!item->extent))
        change_queue_add(queue, CHANGE_PUT, key, item);
    else
        change_queue_add_large(queue, key, item);
}

/* Lets the readers see what was added. */
void change_queue_show(struct change_queue *queue);

/* Any thread: the head that was last shown. Pairs with the release in change_queue_show(). */
static inline uint64_t change_queue_shown(const struct change_queue *queue)
{
    return atomic_load_explicit(&queue->shown_head, memory_order_acquire);
}

/* Any thread: change_queue_bytes() when it was last shown. */
static inline uint64_t change_queue_shown_bytes(const struct change_queue *queue)
{
    return atomic_load_explicit(&queue->shown_bytes, memory_order_relaxed);
}

/* Drops a few of the pins that every cursor has passed. Returns whether there are more. */
bool change_queue_drop_pins(struct change_queue *queue);

static inline uint64_t cursor_position(const struct change_cursor *cursor)
{
    return atomic_load_explicit(&cursor->position, memory_order_relaxed);
}

/* The change at the cursor, which must be below the shown head. */
static inline const uint8_t *cursor_change(const struct change_cursor *cursor)
{
    return cursor->queue->ring + (cursor_position(cursor) & (cursor->queue->capacity - 1));
}

/* Changes that start within this many bytes of the cursor follow each other in memory. */
static inline size_t cursor_contiguous(const struct change_cursor *cursor)
{
    return cursor->queue->capacity - (cursor_position(cursor) & (cursor->queue->capacity - 1));
}

/* The value of the CHANGE_LARGE at the cursor. */
const struct pinned_value *cursor_value(const struct change_cursor *cursor);

/* Moves past the one change at the cursor, and lets go of its value if that is large. */
void cursor_pass_one(struct change_cursor *cursor);

/* Moves past this many bytes of whole changes, none of which is large. */
void cursor_pass_small(struct change_cursor *cursor, size_t bytes);
