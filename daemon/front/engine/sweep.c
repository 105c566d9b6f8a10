/*
 * Shares out the memory for grown buffers. A timer on each worker takes it back from connections
 * that are idle, wakes those that wait for some, and closes those that stall while others wait.
 */
#include "daemon/base/log.h"
#include "daemon/front/engine/connection_private.h"

enum {
    SWEEP_MS = 1000,        /* how long an idle connection keeps grown buffers */
    SHORTAGE_SWEEP_MS = 20, /* how often those that wait for memory try again */
    MAX_STALL_MS = 2000     /* how long a silent client may keep memory that others wait for */
};

static bool is_memory_short(const struct front_worker *worker)
{
    uint64_t shortage_ns = worker->context.front->shortage_ns;

    return shortage_ns != 0 && front_now_ns(worker) < shortage_ns + 2 * NS_PER_MS * SWEEP_MS;
}

/* Gives back the memory that a waiting connection has no use for. */
static void trim(struct front_connection *connection)
{
    struct front_batch *batch = &connection->batch;
    bool needs_its_room = connection->activity == FRONT_AWAITS_INPUT &&
                          (batch->stop.verdict == FRONT_NEEDS_VALUE ||
                           front_buffer_size(&batch->in) + FRONT_MIN_READ > FRONT_BUFFER_BASE);

    /* A connection waits with an empty batch only once its parser has let go of the input. */
    if (front_batch_is_empty(batch) && !needs_its_room)
        front_buffer_trim(&batch->in);
    front_buffer_trim(&batch->out);
}

static void sweep_connection(struct front_connection *connection, bool shortage)
{
    const struct front_worker *worker = connection->batch.worker;

    if (connection->activity == FRONT_BUSY)
        return;
    trim(connection);
    if (connection->activity == FRONT_AWAITS_MEMORY) {
        front_connection_wake(connection);
    } else if (!front_batch_is_grown(&connection->batch)) {
        list_remove(&connection->swept);
    } else if (shortage &&
               front_now_ns(worker) > connection->active_ns + MAX_STALL_MS * NS_PER_MS) {
        log_warning("closed the %s client %s: it stalled in the middle of a large request or "
                    "reply while others waited for memory; if it was healthy, raise "
                    "sessions.memory",
                    worker->context.front->config.name, connection->peer);
        front_connection_close(connection);
    }
}

static uint64_t next_sweep_ns(const struct front_worker *worker, bool shortage)
{
    return front_now_ns(worker) + (shortage ? SHORTAGE_SWEEP_MS : SWEEP_MS) * NS_PER_MS;
}

static void sweep(struct timer *timer)
{
    struct front_worker *worker = CONTAINER_OF(timer, struct front_worker, sweep);
    bool shortage = is_memory_short(worker);

    LIST_EACH (node, &worker->swept)
        sweep_connection(CONTAINER_OF(node, struct front_connection, swept), shortage);
    if (!list_is_empty(&worker->swept))
        loop_set_timer(&worker->host->loop, timer, next_sweep_ns(worker, shortage));
}

void front_sweep_join(struct front_connection *connection)
{
    struct front_worker *worker = connection->batch.worker;

    if (connection->activity == FRONT_AWAITS_MEMORY)
        worker->context.front->shortage_ns = front_now_ns(worker);

    bool shortage = is_memory_short(worker);
    uint64_t due_ns = next_sweep_ns(worker, shortage);

    if (shortage)
        trim(connection);
    worker->sweep.fire = sweep;
    if (list_is_empty(&worker->swept) || due_ns < worker->sweep.due_ns)
        loop_set_timer(&worker->host->loop, &worker->sweep, due_ns);
    if (list_is_empty(&connection->swept))
        list_append(&worker->swept, &connection->swept);
}
