/*
 * Shares out the memory for grown buffers. A timer on each worker takes it back from connections
 * that are idle, wakes those that wait for some, and closes those that stall while others wait.
 * It also closes those that wait for the store on behalf of a client that has gone.
 */
#include <poll.h>

#include "daemon/base/log.h"
#include "daemon/front/engine/connection_private.h"

enum {
    SWEEP_MS = 1000,        /* how long an idle connection keeps grown buffers */
    SHORTAGE_SWEEP_MS = 20, /* how often those that wait for memory try again */
    MAX_STALL_MS = 2000,    /* how long a silent client may keep memory that others wait for */
    /* A client that has only shut down its sending looks gone too, so it gets this long. */
    MAX_ABANDONED_MS = 60000,
    MAX_ABANDONED_CROWDED_MS = 1000,
    CHECK_MS = 250 /* how often a stalled connection's socket is asked */
};

static bool is_recent(const struct front_worker *worker, uint64_t shortage_ns)
{
    return shortage_ns != 0 && front_now_ns(worker) < shortage_ns + 2 * NS_PER_MS * SWEEP_MS;
}

static bool is_memory_short(const struct front_worker *worker)
{
    return is_recent(worker, worker->context.front->shortage_ns);
}

/* Gives back the memory that a waiting connection has no use for. */
static void trim(struct front_connection *connection)
{
    struct front_batch *batch = &connection->batch;
    bool needs_its_room = connection->activity == FRONT_AWAITS_INPUT &&
                          (batch->stop.verdict == FRONT_NEEDS_VALUE ||
                           front_buffer_size(&batch->in) + FRONT_MIN_READ > FRONT_BUFFER_BASE);

    /* The parser lets go of the input only when it stops. */
    if (front_batch_is_empty(batch) && batch->stop.verdict != FRONT_PARSED && !needs_its_room)
        front_buffer_trim(&batch->in);
    front_buffer_trim(&batch->out);
}

static bool is_abandoned(struct front_connection *connection, uint64_t stalled_ms)
{
    const struct front_worker *worker = connection->batch.worker;
    struct pollfd socket = {.fd = connection->watch.fd, .events = POLLRDHUP};

    if (stalled_ms < (server_is_crowded(worker->context.front->server) ? MAX_ABANDONED_CROWDED_MS
                                                                       : MAX_ABANDONED_MS) ||
        front_now_ns(worker) < connection->checked_ns + CHECK_MS * NS_PER_MS)
        return false;
    connection->checked_ns = front_now_ns(worker);
    return poll(&socket, 1, 0) == 1;
}

bool front_sweep_stalled(struct front_connection *connection)
{
    const struct front_worker *worker = connection->batch.worker;
    const struct front *front = worker->context.front;
    uint64_t stalled_ms = (front_now_ns(worker) - connection->stalled_ns) / NS_PER_MS;

    if (stalled_ms > MAX_STALL_MS && front_batch_is_grown(&connection->batch) &&
        is_recent(worker, front->answer_shortage_ns))
        log_warning("closed the %s client %s: it waited for the disk with a large value while "
                    "reads waited for memory; check the disk, or raise sessions.memory",
                    front->config.name, connection->peer);
    else if (is_abandoned(connection, stalled_ms))
        log_warning("closed the %s client %s: it hung up while its commands waited for the disk, "
                    "and those that had not run are dropped; check the disk",
                    front->config.name, connection->peer);
    else
        return false;
    front_connection_close(connection);
    return true;
}

static void sweep_connection(struct front_connection *connection, bool shortage)
{
    const struct front_worker *worker = connection->batch.worker;

    if (connection->activity == FRONT_BUSY)
        return;
    trim(connection);
    if (connection->activity == FRONT_AWAITS_MEMORY) {
        front_connection_wake(connection);
    } else if (connection->activity == FRONT_AWAITS_STORE) {
        front_sweep_stalled(connection);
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
