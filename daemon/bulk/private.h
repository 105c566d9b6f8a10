/* The state of a worker's bulk path, and what its files offer each other. */
#pragma once

#include "daemon/bulk/bulk.h"
#include "daemon/bulk/move.h"

/* A put's place in the line, and then its outcome. Zeroed, it has neither. */
struct waiter {
    struct list listed; /* under the line's lock */
    struct bulk *bulk;
    uint32_t size;
    enum status status;    /* STATUS_PENDING while it waits */
    struct extent *extent; /* pinned, after STATUS_OK */
    uint64_t joined_ns;
    uint64_t first_since_ns;
};

struct bulk {
    struct bulk_config config;
    struct list holders;     /* each lane's struct holds, the least lately checked first */
    struct list copies;      /* the moves that copy.c has yet to start all of */
    struct list gpu_batches; /* one for each GPU that has been used */

    /* Set under the line's lock, by any worker, while one of our own waiters is first. */
    _Atomic(struct waiter *) first_in_line;
};

/* line.c */
static inline bool line_is_occupied(const struct bulk *bulk)
{
    return atomic_load_explicit(&bulk->config.line->occupied, memory_order_relaxed);
}

void line_join(struct bulk *bulk, struct waiter *waiter, uint32_t size);

/* Gives up the place, or the room that it was given. */
void line_leave(struct waiter *waiter);

void line_note_progress(const struct bulk *bulk, uint64_t now_ns); /* from any thread */

/* While first_in_line is set: looks for room, and returns whether its wait has ended. */
bool line_step(struct bulk *bulk);

/* copy.c: copies a part of a value or a move into the store's host memory. */
void copy_to_store(uint8_t *to, struct bytes part, size_t whole_size);

/* The copying of bulk_step(). */
bool copy_step(struct bulk *bulk);

/* holds.c */
uint64_t holds_next_duty_ns(const struct bulk *bulk);
