#include "daemon/changes/queue.h"

#include <stdlib.h>

enum { MAX_PINNED_BYTES = 32 << 20, PINS_PER_STEP = 32 };

enum status change_queue_open(struct change_queue *queue, struct store *store, size_t capacity,
                              struct error *err)
{
    ASSERT(capacity > CHANGE_MAX_SIZE && (capacity & (capacity - 1)) == 0);
    *queue = (struct change_queue){.store = store, .capacity = capacity};
    queue->ring = malloc(capacity + CHANGE_MAX_SIZE);
    queue->pins = malloc(CHANGE_QUEUE_MAX_PINS * sizeof *queue->pins);
    if (!queue->ring || !queue->pins) {
        change_queue_close(queue);
        return FAIL(err, STATUS_NO_MEMORY, "no memory for a queue of changes; free some");
    }
    return STATUS_OK;
}

static void drop_pins_to(struct change_queue *queue, uint64_t end)
{
    for (; queue->pins_dropped < end; queue->pins_dropped++) {
        const struct pinned_value *pin = &queue->pins[queue->pins_dropped % CHANGE_QUEUE_MAX_PINS];

        queue->pinned_bytes -= pin->size;
        store_unpin_for_reader(queue->store, pin->extent);
    }
}

void change_queue_close(struct change_queue *queue)
{
    drop_pins_to(queue, queue->pins_made);
    free(queue->ring);
    free(queue->pins);
    queue->ring = NULL;
    queue->pins = NULL;
}

void change_queue_follow(struct change_queue *queue, struct change_cursor *cursor)
{
    change_queue_show(queue);
    *cursor = (struct change_cursor){.position = queue->head,
                                     .pins_passed = queue->pins_made,
                                     .queue = queue,
                                     .next = queue->cursors};
    queue->cursors = cursor;
}

void change_queue_unfollow(struct change_queue *queue, const struct change_cursor *cursor)
{
    struct change_cursor **at = &queue->cursors;

    while (*at != cursor) {
        ASSERT(*at != NULL);
        at = &(*at)->next;
    }
    *at = cursor->next;
}

void change_queue_skip(const struct change_queue *queue, struct change_cursor *cursor)
{
    atomic_store_explicit(&cursor->pins_passed, queue->pins_made, memory_order_relaxed);
    atomic_store_explicit(&cursor->position, queue->head, memory_order_relaxed);
}

uint64_t change_queue_end(const struct change_queue *queue)
{
    uint64_t slowest = queue->head;

    /* Pairs with the release in cursor_pass_small(): the reader is done with those bytes. */
    for (const struct change_cursor *cursor = queue->cursors; cursor; cursor = cursor->next) {
        uint64_t position = atomic_load_explicit(&cursor->position, memory_order_acquire);

        slowest = MIN(slowest, position);
    }
    return slowest + queue->capacity;
}

bool change_queue_may_pin(const struct change_queue *queue, size_t size)
{
    uint64_t held = queue->pins_made - queue->pins_dropped;

    return held == 0 ||
           (held < CHANGE_QUEUE_MAX_PINS && queue->pinned_bytes + size <= MAX_PINNED_BYTES);
}

void change_queue_add_large(struct change_queue *queue, struct bytes key, const struct item *item)
{
    ASSERT(change_queue_may_pin(queue, item->size));
    store_pin_for_reader(queue->store, item->extent);
    queue->pins[queue->pins_made++ % CHANGE_QUEUE_MAX_PINS] =
        (struct pinned_value){item->extent, item->size};
    queue->pinned_bytes += item->size;
    queue->parts_bytes += change_parts_bytes(item->size);
    change_queue_add(queue, CHANGE_LARGE, key, item);
}

void change_queue_show(struct change_queue *queue)
{
    atomic_store_explicit(&queue->shown_bytes, change_queue_bytes(queue), memory_order_relaxed);
    atomic_store_explicit(&queue->shown_head, queue->head, memory_order_release);
}

bool change_queue_drop_pins(struct change_queue *queue)
{
    uint64_t passed = queue->pins_made;

    if (queue->pins_dropped == passed)
        return false;
    /* Pairs with the release in cursor_pass_one(): the reader is done with the value's bytes. */
    for (const struct change_cursor *cursor = queue->cursors; cursor; cursor = cursor->next) {
        uint64_t pins = atomic_load_explicit(&cursor->pins_passed, memory_order_acquire);

        passed = MIN(passed, pins);
    }
    drop_pins_to(queue, MIN(passed, queue->pins_dropped + PINS_PER_STEP));
    return queue->pins_dropped < passed;
}

static uint64_t pins_passed(const struct change_cursor *cursor)
{
    return atomic_load_explicit(&cursor->pins_passed, memory_order_relaxed);
}

const struct pinned_value *cursor_value(const struct change_cursor *cursor)
{
    ASSERT_CHECKED(change_kind(cursor_change(cursor)) == CHANGE_LARGE);
    return &cursor->queue->pins[pins_passed(cursor) % CHANGE_QUEUE_MAX_PINS];
}

void cursor_pass_one(struct change_cursor *cursor)
{
    const uint8_t *change = cursor_change(cursor);

    if (change_kind(change) == CHANGE_LARGE)
        atomic_store_explicit(&cursor->pins_passed, pins_passed(cursor) + 1, memory_order_release);
    cursor_pass_small(cursor, change_size(change));
}

void cursor_pass_small(struct change_cursor *cursor, size_t bytes)
{
    uint64_t position = cursor_position(cursor) + bytes;

    ASSERT_CHECKED(position <= change_queue_shown(cursor->queue));
    atomic_store_explicit(&cursor->position, position, memory_order_release);
}
