#include "daemon/persist/queue.h"

#include <stdlib.h>

enum { MAX_PINNED_BYTES = 32 << 20, PINS_PER_STEP = 32 };

enum status queue_create(struct journal_queue *queue, struct store *store, size_t capacity,
                         struct error *err)
{
    *queue = (struct journal_queue){.store = store, .capacity = capacity};
    queue->ring = malloc(capacity + RECORD_MAX_CHANGE);
    queue->pins = malloc(QUEUE_MAX_PINS * sizeof *queue->pins);
    if (!queue->ring || !queue->pins) {
        queue_destroy(queue);
        return FAIL(err, STATUS_NO_MEMORY, "no memory for the journal's buffers; free some");
    }
    return STATUS_OK;
}

static void drop_pins_to(struct journal_queue *queue, uint64_t end)
{
    for (; queue->pins_dropped < end; queue->pins_dropped++) {
        const struct queue_pin *pin = &queue->pins[queue->pins_dropped % QUEUE_MAX_PINS];

        queue->pinned_bytes -= pin->size;
        store_unpin_for_disk(queue->store, pin->extent);
    }
}

void queue_destroy(struct journal_queue *queue)
{
    drop_pins_to(queue, queue->pins_made);
    free(queue->ring);
    free(queue->pins);
    queue->ring = NULL;
    queue->pins = NULL;
}

bool queue_may_pin(const struct journal_queue *queue, size_t size)
{
    uint64_t held = queue->pins_made - queue->pins_dropped;

    return held == 0 || (held < QUEUE_MAX_PINS && queue->pinned_bytes + size <= MAX_PINNED_BYTES);
}

void queue_add_large(struct journal_queue *queue, struct bytes key, const struct item *item)
{
    store_pin_for_disk(queue->store, item->extent);
    queue->pins[queue->pins_made++ % QUEUE_MAX_PINS] = (struct queue_pin){item->extent, item->size};
    queue->pinned_bytes += item->size;
    queue->data_bytes += record_data_bytes(item->size);
    queue_add(queue, RECORD_LARGE, key, item);
}

void queue_show(struct journal_queue *queue)
{
    atomic_store_explicit(&queue->shown_bytes, queue_bytes(queue), memory_order_relaxed);
    atomic_store_explicit(&queue->shown_head, queue->head, memory_order_release);
}

bool queue_drop_pins(struct journal_queue *queue)
{
    if (queue->pins_dropped == queue->pins_made)
        return false;

    uint64_t done = atomic_load_explicit(&queue->pins_done, memory_order_acquire);
    drop_pins_to(queue, MIN(done, queue->pins_dropped + PINS_PER_STEP));
    return queue->pins_dropped < done;
}
