#include "daemon/bulk/private.h"
#include "proto/base/clock.h"

/* With the lock held, which keeps the waiter and its worker alive. */
static void call_first(struct line *line)
{
    atomic_store(&line->occupied, !list_is_empty(&line->waiters));
    if (list_is_empty(&line->waiters))
        return;

    struct waiter *first = LIST_FIRST_OF(&line->waiters, struct waiter, listed);
    if (atomic_exchange(&first->bulk->first_in_line, first) != first)
        loop_wake(first->bulk->config.loop);
}

void line_join(struct bulk *bulk, struct waiter *waiter, uint32_t size)
{
    struct line *line = bulk->config.line;

    *waiter = (struct waiter){
        .bulk = bulk, .size = size, .status = STATUS_PENDING, .joined_ns = *bulk->config.now_ns};
    counter_add(&bulk->config.counters->waits_in_line, 1);
    pthread_mutex_lock(&line->lock);
    list_append(&line->waiters, &waiter->listed);
    call_first(line);
    pthread_mutex_unlock(&line->lock);
}

static void step_out(struct waiter *waiter)
{
    struct line *line = waiter->bulk->config.line;

    pthread_mutex_lock(&line->lock);
    list_remove(&waiter->listed);
    if (atomic_load(&waiter->bulk->first_in_line) == waiter)
        atomic_store(&waiter->bulk->first_in_line, NULL);
    call_first(line);
    pthread_mutex_unlock(&line->lock);
}

void line_leave(struct waiter *waiter)
{
    if (!waiter->bulk)
        return;
    if (waiter->status == STATUS_PENDING)
        step_out(waiter);
    else if (waiter->extent)
        partition_unpin(waiter->bulk->config.partition, waiter->extent);
    *waiter = (struct waiter){0};
}

void line_note_progress(const struct bulk *bulk, uint64_t now_ns)
{
    if (line_is_occupied(bulk))
        atomic_store_explicit(&bulk->config.line->progress_ns, now_ns, memory_order_relaxed);
}

static bool gives_up(const struct waiter *waiter, enum status status, uint64_t now_ns)
{
    uint64_t progress_ns = atomic_load(&waiter->bulk->config.line->progress_ns);

    return now_ns > waiter->first_since_ns + LINE_FRONT_S * NS_PER_S ||
           (status == STATUS_FULL &&
            now_ns > MAX(progress_ns, waiter->joined_ns) + LINE_STALL_S * NS_PER_S);
}

bool line_step(struct bulk *bulk)
{
    struct waiter *waiter = atomic_load(&bulk->first_in_line);
    struct partition *partition = bulk->config.partition;
    uint64_t now_ns = *bulk->config.now_ns;

    if (waiter->first_since_ns == 0)
        waiter->first_since_ns = now_ns;

    enum status status = partition_reserve(partition, waiter->size, &waiter->extent);
    if (status == STATUS_AGAIN ||
        (status == STATUS_FULL && partition_may_wait_for(partition, waiter->size))) {
        if (!gives_up(waiter, status, now_ns))
            return false;
        status = STATUS_FULL;
    }
    if (status == STATUS_OK)
        line_note_progress(bulk, now_ns);
    step_out(waiter);
    waiter->status = status;
    return true;
}
