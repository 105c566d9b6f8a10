/*
 * A bounded queue of records from a worker to its writer. Records lie in it as they will in the
 * file, without checksums. A large value stays in its extent, pinned, until the writer has it.
 *
 * Threads: the functions are the worker's. The writer's side is appender.h.
 */
#pragma once

#include <stdatomic.h>

#include "daemon/persist/format.h"

enum { QUEUE_MAX_PINS = 2048 };

struct queue_pin {
    struct extent *extent;
    uint32_t size;
};

/* Positions only grow. A record that starts near the ring's end runs on into spare room. */
struct journal_queue {
    uint8_t *ring;
    uint64_t capacity; /* a power of two */
    struct queue_pin *pins;

    /* The worker's alone. */
    _Alignas(CACHE_LINE) struct store *store;
    uint64_t head;
    uint64_t data_bytes; /* what large values add to head in the file */
    uint64_t pins_made;
    uint64_t pins_dropped;
    uint64_t pinned_bytes;

    _Alignas(CACHE_LINE) _Atomic uint64_t shown_head;
    _Atomic uint64_t shown_bytes;

    /* The writer's. */
    _Alignas(CACHE_LINE) _Atomic uint64_t tail;
    _Atomic uint64_t pins_done;
    uint64_t taken_bytes; /* of queue_bytes() */
    bool in_value;        /* of the large value whose record is at tail */
    uint32_t value_offset;
};

enum status queue_create(struct journal_queue *queue, struct store *store, size_t capacity,
                         struct error *err);

/* Drops the pins that are left. Takes a zeroed queue too. */
void queue_destroy(struct journal_queue *queue);

/* What all records so far take in a file. */
static inline uint64_t queue_bytes(const struct journal_queue *queue)
{
    return queue->head + queue->data_bytes;
}

/* How far head may go. Pairs with the appender's release of tail. */
static inline uint64_t queue_end(const struct journal_queue *queue)
{
    return atomic_load_explicit(&queue->tail, memory_order_acquire) + queue->capacity;
}

/* A value of any size may be pinned while no other is. */
bool queue_may_pin(const struct journal_queue *queue, size_t size);

/* The caller has checked for room. */
static inline void queue_add(struct journal_queue *queue, enum journal_record_kind kind,
                             struct bytes key, const struct item *item)
{
    uint8_t *record = queue->ring + (queue->head & (queue->capacity - 1));

    queue->head += record_encode(record, kind, key, item);
}

void queue_add_large(struct journal_queue *queue, struct bytes key, const struct item *item);

static inline void queue_add_value(struct journal_queue *queue, struct bytes key,
                                   const struct item *item)
{
    if (LIKELY(!item->extent))
        queue_add(queue, RECORD_PUT, key, item);
    else
        queue_add_large(queue, key, item);
}

/* Lets the writer see what was added. */
void queue_show(struct journal_queue *queue);

/* Drops a few of the pins that the writer is done with. Returns whether there are more. */
bool queue_drop_pins(struct journal_queue *queue);
