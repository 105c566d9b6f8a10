#include "client/lib/progress.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "client/lib/route.h"

/* Waking from a sleep costs tens of microseconds, so a wait starts by polling. */
#define SLEEP_AFTER_NS (200 * NS_PER_US)

enum { PASSES_A_CLOCK_READ = 16 };

static bool receive(kvd_client *client, bool thorough)
{
    bool arrived = false;

    for (uint32_t i = 0; i < client->node_count; i++)
        arrived |= node_receive(&client->nodes[i], thorough);
    return arrived;
}

static void ring_doorbells(kvd_client *client)
{
    if (!client->unflushed)
        return;
    client->unflushed = false;
    for (uint32_t i = 0; i < client->node_count; i++)
        node_flush(&client->nodes[i]);
}

/* Unless `all`, a frame whose worker is busy with earlier ones stays open, to leave fuller. */
static void send_open_frames(kvd_client *client, bool all)
{
    for (uint32_t i = 0; i < client->node_count; i++) {
        LIST_EACH (at, &client->nodes[i].active) {
            struct route *route = CONTAINER_OF(at, struct route, listed);
            if (packer_is_open(&route->requests) && (all || !route_is_awaited(route)))
                route_send(route);
        }
    }
    ring_doorbells(client);
}

static uint64_t run_timers(kvd_client *client)
{
    uint64_t now_ns = environment_now_ns(client->environment);
    uint64_t next_ns = NEVER;

    for (uint32_t i = 0; i < client->node_count; i++) {
        uint64_t due_ns = node_run_timers(&client->nodes[i], now_ns);
        next_ns = MIN(next_ns, due_ns);
    }
    ring_doorbells(client);
    return next_ns;
}

static void disarm(kvd_client *client)
{
    client->armed = false;
    for (uint32_t i = 0; i < client->node_count; i++)
        node_disarm(&client->nodes[i]);
}

/*
 * What needs system calls, done every few milliseconds and after each sleep. Before an idle
 * handle sends, this is how it learns that a node has restarted.
 */
static inline void look_after(kvd_client *client)
{
    uint64_t tick = environment_tick(client->environment);

    if (LIKELY(tick == client->tick && !client->armed))
        return;
    client->tick = tick;
    if (client->armed)
        disarm(client);
    receive(client, true);
    run_timers(client);
}

/* Returns when the timers next need to run, or 0 if there is a reason not to sleep. */
static uint64_t arm(kvd_client *client)
{
    const void *last_done = client->done.tail;
    size_t batch_left = client->batch_left;

    send_open_frames(client, true);
    client->armed = true;
    client->sleeps += 2;
    for (uint32_t i = 0; i < client->node_count; i++)
        node_arm(&client->nodes[i], client->sleeps | 1);
    /* Pairs with a worker's fence before it parks: it sees our frames, or we see its flag. */
    atomic_thread_fence(memory_order_seq_cst);

    bool arrived = receive(client, true);
    send_open_frames(client, true);
    uint64_t due_ns = run_timers(client);
    for (uint32_t i = 0; i < client->node_count; i++)
        node_watch_output(&client->nodes[i]);
    return arrived || last_done != client->done.tail || batch_left != client->batch_left ? 0
                                                                                         : due_ns;
}

static void set_timer(kvd_client *client, uint64_t due_ns)
{
    struct itimerspec when = {0};

    if (due_ns == NEVER && !client->timer_set)
        return;
    client->timer_set = due_ns != NEVER;
    if (client->timer_set)
        when.it_value = (struct timespec){(time_t)(due_ns / NS_PER_S), (long)(due_ns % NS_PER_S)};
    timerfd_settime(client->timer_fd, TFD_TIMER_ABSTIME, &when, NULL);
}

void progress_sleep(kvd_client *client, uint64_t until_ns)
{
    uint64_t due_ns = arm(client);

    due_ns = MIN(due_ns, until_ns);
    if (due_ns != 0 && client->environment) {
        client->environment->wait(client->environment, due_ns);
    } else if (due_ns != 0) {
        struct epoll_event event;
        set_timer(client, NEVER);
        epoll_wait(client->epoll_fd, &event, 1, clock_wait_ms(clock_now_ns(), due_ns));
    }
    look_after(client);
}

static bool is_satisfied(const kvd_client *client)
{
    return client->batch_bytes ? client->batch_left == 0 : client->done.head != NULL;
}

static void wait_until_satisfied(kvd_client *client, uint64_t wait_ns)
{
    uint64_t until_ns = 0;
    uint64_t quiet_since_ns = 0;

    for (uint32_t passes = 1; !is_satisfied(client); passes++) {
        send_open_frames(client, true);
        if (receive(client, false))
            quiet_since_ns = 0;
        if (passes % PASSES_A_CLOCK_READ != 0 && !client->environment)
            continue;

        uint64_t now_ns = environment_now_ns(client->environment);
        if (until_ns == 0)
            until_ns = wait_ns == NEVER ? NEVER : now_ns + wait_ns;
        if (quiet_since_ns == 0)
            quiet_since_ns = now_ns;
        if (is_satisfied(client) || now_ns >= until_ns)
            break;
        uint64_t patience_ns =
            spin_is_crowded(&client->spin, now_ns) ? SPIN_ALONE_NS : SLEEP_AFTER_NS;
        if (now_ns - quiet_since_ns > patience_ns || client->environment)
            progress_sleep(client, until_ns);
        else if (now_ns - quiet_since_ns > SPIN_ALONE_NS)
            spin_yield(&client->spin, now_ns);
        else
            look_after(client);
    }
    send_open_frames(client, false);
}

static void submit_checked(kvd_client *client, kvd_op *op)
{
    struct error ignored;
    enum status status = request_check(op, &ignored);

    /* However it ends, the caller may then free the value. */
    if (op->type == KVD_GET && (op->flags & KVD_ALLOCATE))
        op->value = NULL;
    if (status == STATUS_OK)
        node_submit(&client->nodes[request_node(client, op)], op);
    else
        handle_complete(client, op, status);
}

static struct route *route_for(const kvd_client *client, const kvd_op *op)
{
    uint64_t hash = placement_hash(request_key(op));
    const struct node *node =
        &client->nodes[client->node_count == 1 ? 0 : placement_node(&client->members, hash)];

    return node->link ? node->routes[placement_worker(hash, node->workers)] : NULL;
}

__attribute__((always_inline)) static inline void submit(kvd_client *client, kvd_op *op)
{
    op->status = KVD_PENDING;
    if (LIKELY(route_op_is_plain(op) && client->buffers.on_devices == 0)) {
        struct route *route = client->only_route ? client->only_route : route_for(client, op);
        if (LIKELY(route)) {
            if (UNLIKELY(!route->clear || !route_write_plain(route, op)))
                route_submit(route, op);
            return;
        }
    }
    submit_checked(client, op);
}

void kvd_submit(kvd_client *client, kvd_op *const *ops, size_t count)
{
    bool inherited = handle_is_inherited(client);

    if (client->pending == 0 && !inherited)
        look_after(client);
    client->pending += count;
    for (size_t i = 0; i < count && UNLIKELY(inherited); i++)
        handle_complete(client, ops[i], STATUS_INVALID);
    if (UNLIKELY(inherited))
        return;
    for (size_t i = 0; i < count; i++)
        submit(client, ops[i]);
    ring_doorbells(client);
}

void kvd_flush(kvd_client *client)
{
    if (handle_is_inherited(client))
        return;
    send_open_frames(client, true);
    /* As in arm(): the caller may not be back soon to see that a worker has parked. */
    atomic_thread_fence(memory_order_seq_cst);
    receive(client, false);
    send_open_frames(client, true);
}

size_t kvd_poll(kvd_client *client, kvd_op **done, size_t capacity, int wait_ms)
{
    if (LIKELY(!handle_is_inherited(client)) && (!client->done.head || client->armed)) {
        /* A lone operation leaves before anything else is done. */
        if (client->pending == 1)
            send_open_frames(client, true);
        look_after(client);
        client->wanted = capacity;
        receive(client, false);
        if (wait_ms != 0 && client->pending > 0 && capacity > 0)
            wait_until_satisfied(client, wait_ms < 0 ? NEVER : (uint64_t)wait_ms * NS_PER_MS);
        else
            send_open_frames(client, !client->done.head);
        client->wanted = SIZE_MAX;
    }

    size_t count = 0;
    kvd_op *op = client->done.head;
    for (; op && count < capacity; op = op->internal)
        done[count++] = op;
    client->done.head = op;
    if (!op)
        op_queue_init(&client->done);
    client->pending -= count;
    return count;
}

size_t kvd_pending(const kvd_client *client)
{
    return client->pending;
}

int kvd_fd(const kvd_client *client)
{
    return client->epoll_fd;
}

int kvd_arm(kvd_client *client)
{
    if (client->done.head || handle_is_inherited(client))
        return !client->done.head;
    uint64_t due_ns = arm(client);
    if (due_ns != 0 && !client->environment)
        set_timer(client, due_ns);
    return due_ns != 0;
}

static void run_batch(kvd_client *client, kvd_op *ops, size_t count, const struct call *call)
{
    if (handle_is_inherited(client)) {
        for (size_t i = 0; i < count; i++)
            ops[i].status = KVD_INVALID;
        return;
    }
    look_after(client);
    client->batch_start = (uintptr_t)ops;
    client->batch_bytes = count * sizeof *ops;
    client->batch_left = count;
    if (call)
        node_submit(&client->nodes[call->node], ops);
    for (size_t i = 0; i < count && !call; i++)
        submit(client, &ops[i]);
    wait_until_satisfied(client, NEVER);
    client->batch_bytes = 0;
}

void progress_run(kvd_client *client, kvd_op *ops, size_t count)
{
    if (count > 0)
        run_batch(client, ops, count, NULL);
}

kvd_status progress_call(kvd_client *client, struct call *call)
{
    kvd_op op = {.type = REQUEST_CALL, .context = call};

    run_batch(client, &op, 1, call);
    if (op.status != KVD_OK)
        request_explain(client, &op, handle_last_error());
    return (kvd_status)op.status;
}
