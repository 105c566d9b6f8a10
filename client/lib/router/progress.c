/* What moves a router's operations along: polling all its sessions, and sleeping. */
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "client/lib/router/private.h"

/* Waking from a sleep costs tens of microseconds, so a wait starts by polling. */
#define SLEEP_AFTER_NS (200 * NS_PER_US)

enum { PASSES_A_CLOCK_READ = 16, STARTED_AT_ONCE = 256, CALL_TRIES = 3 };

static inline bool receive(struct router *router, bool thorough)
{
    bool arrived = false;

    if (router->only_session)
        arrived = client_session_receive(router->only_session, thorough);
    else
        for (uint32_t i = 0; i < router->driven; i++)
            if (router->nodes[i]->state != NODE_DOWN)
                arrived |= client_session_receive(router->nodes[i]->session, thorough);
    if (UNLIKELY(router->doubt.active))
        arrived |= router_settle_doubt(router);
    else if (UNLIKELY(router->stirred))
        arrived |= follower_step(router);
    return arrived;
}

static void ring_doorbells(struct router *router)
{
    for (uint32_t i = 0; router->group.unflushed > 0 && i < router->driven; i++)
        if (router->nodes[i]->state == NODE_UP)
            client_session_flush(router->nodes[i]->session);
}

/* Returns the number of operations in the frames that stay open. */
static inline size_t send_by_rule(struct router *router, enum send_rule rule)
{
    size_t kept = 0;

    if (router->only_session)
        return client_session_send(router->only_session, rule);
    for (uint32_t i = 0; i < router->driven; i++)
        if (router->nodes[i]->state == NODE_UP)
            kept += client_session_send(router->nodes[i]->session, rule);
    return kept;
}

static inline void send_open_frames(struct router *router)
{
    router->handed_back = 0;
    send_by_rule(router, SEND_ALL);
}

/*
 * A caller with many operations in flight submits more as they come back, so frames that wait a
 * little leave fuller. They wait only while the workers have most of those operations, and never
 * for longer than all of them take to come back once.
 */
static inline void send_ripe_frames(struct router *router, enum send_rule rule)
{
    if (router->batch_bytes || router->handed_back >= router->pending ||
        2 * send_by_rule(router, rule) >= router->pending)
        send_open_frames(router);
}

static void look_after_sessions(struct router *router)
{
    for (uint32_t i = 0; i < router->driven && router->armed; i++)
        if (router->nodes[i]->state != NODE_DOWN)
            client_session_disarm(router->nodes[i]->session);
    router->armed = false;
    receive(router, true);

    uint64_t now_ns = router_now_ns(router);
    for (uint32_t i = 0; i < router->driven; i++)
        if (router->nodes[i]->state != NODE_DOWN)
            client_session_run_timers(router->nodes[i]->session, now_ns);
    if (router->follower && follower_step(router))
        send_open_frames(router);
}

/*
 * What needs system calls, done every few milliseconds and after each sleep. Before an idle
 * handle sends, this is how it learns that a node has restarted.
 */
static inline void look_after(struct router *router)
{
    uint64_t tick = environment_tick(router->group.environment);

    if (LIKELY(tick == router->tick && !router->armed))
        return;
    router->tick = tick;
    look_after_sessions(router);
}

/* Returns when the timers next need to run, or 0 if there is a reason not to sleep. */
static uint64_t arm(struct router *router)
{
    const void *last_done = router->done.tail;
    size_t batch_left = router->batch_left;
    uint64_t next_ns = NEVER;

    send_open_frames(router);
    router->armed = true;
    for (uint32_t i = 0; i < router->driven; i++) {
        struct node *node = router->nodes[i];
        uint64_t due_ns = node->state == NODE_DOWN ? NEVER : client_session_arm(node->session);
        next_ns = MIN(next_ns, due_ns);
    }
    if (router->doubt.active)
        next_ns = router_settle_doubt(router) ? 0 : MIN(next_ns, router->doubt.deadline_ns);
    else if (router->follower)
        next_ns = follower_step(router) ? 0 : MIN(next_ns, follower_due_ns(router));
    return last_done != router->done.tail || batch_left != router->batch_left ? 0 : next_ns;
}

static void set_timer(struct router *router, uint64_t due_ns)
{
    struct itimerspec when = {0};

    if (due_ns == NEVER && !router->timer_set)
        return;
    router->timer_set = due_ns != NEVER;
    if (router->timer_set)
        when.it_value = (struct timespec){(time_t)(due_ns / NS_PER_S), (long)(due_ns % NS_PER_S)};
    timerfd_settime(router->timer_fd, TFD_TIMER_ABSTIME, &when, NULL);
}

void router_sleep(struct router *router, uint64_t until_ns)
{
    uint64_t due_ns = arm(router);

    due_ns = MIN(due_ns, until_ns);
    if (due_ns != 0 && router->group.environment) {
        router->group.environment->wait(router->group.environment, due_ns);
    } else if (due_ns != 0) {
        struct epoll_event event;
        set_timer(router, NEVER);
        epoll_wait(router->epoll_fd, &event, 1, clock_wait_ms(clock_now_ns(), due_ns));
    }
    look_after(router);
}

static bool is_satisfied(const struct router *router)
{
    return router->batch_bytes ? router->batch_left == 0 : router->done.head != NULL;
}

static void wait_until_satisfied(struct router *router, uint64_t wait_ns)
{
    uint64_t until_ns = 0;
    uint64_t quiet_since_ns = 0;
    enum send_rule rule = SEND_UNPLAIN;

    for (uint32_t passes = 1; !is_satisfied(router); passes++) {
        send_ripe_frames(router, rule);
        if (receive(router, false))
            quiet_since_ns = 0;
        if (passes % PASSES_A_CLOCK_READ != 0 && !router->group.environment)
            continue;

        uint64_t now_ns = router_now_ns(router);
        if (until_ns == 0)
            until_ns = wait_ns == NEVER ? NEVER : now_ns + wait_ns;
        if (quiet_since_ns == 0)
            quiet_since_ns = now_ns;
        if (is_satisfied(router) || now_ns >= until_ns)
            break;
        uint64_t patience_ns =
            spin_is_crowded(&router->spin, now_ns) ? SPIN_ALONE_NS : SLEEP_AFTER_NS;
        if (now_ns - quiet_since_ns > patience_ns || router->group.environment)
            router_sleep(router, until_ns);
        else if (now_ns - quiet_since_ns > SPIN_ALONE_NS && rule != SEND_TO_IDLE)
            rule = SEND_TO_IDLE;
        else if (now_ns - quiet_since_ns >= spin_patience_ns(&router->spin))
            spin_yield(&router->spin, now_ns);
        look_after(router);
    }
}

void router_submit(struct router *router, kvd_op *const *ops, size_t count)
{
    bool inherited = router_is_inherited(router);

    if (router->pending == 0 && !inherited)
        look_after(router);
    router->pending += count;
    for (size_t i = 0; i < count && UNLIKELY(inherited); i++)
        router_complete(router, ops[i], STATUS_INVALID);
    if (UNLIKELY(inherited))
        return;
    router_start(router, ops, count);
    ring_doorbells(router);
}

void router_flush(struct router *router)
{
    if (router_is_inherited(router))
        return;
    send_open_frames(router);
    /* The caller may not be back soon, so we must see now whether a worker has parked. */
    atomic_thread_fence(memory_order_seq_cst);
    receive(router, false);
    send_open_frames(router);
}

size_t router_poll(struct router *router, kvd_op **done, size_t capacity, int wait_ms)
{
    if (LIKELY(!router_is_inherited(router)) && (!router->done.head || router->armed)) {
        /* A lone operation leaves before anything else is done. */
        if (router->pending == 1)
            send_open_frames(router);
        look_after(router);
        router->group.wanted = capacity;
        receive(router, false);
        if (wait_ms != 0 && router->pending > 0 && capacity > 0)
            wait_until_satisfied(router, wait_ms < 0 ? NEVER : (uint64_t)wait_ms * NS_PER_MS);
        if (router->done.head)
            send_ripe_frames(router, SEND_UNPLAIN_TO_IDLE);
        else
            send_open_frames(router);
        router->group.wanted = SIZE_MAX;
    }

    size_t count = 0;
    kvd_op *op = router->done.head;
    for (; op && count < capacity; op = op->internal)
        done[count++] = op;
    router->done.head = op;
    if (!op)
        op_queue_init(&router->done);
    router->pending -= count;
    router->handed_back += count;
    return count;
}

size_t router_pending(const struct router *router)
{
    return router->pending;
}

int router_fd(const struct router *router)
{
    return router->epoll_fd;
}

bool router_arm(struct router *router)
{
    if (router->done.head || router_is_inherited(router))
        return !router->done.head;
    uint64_t due_ns = arm(router);
    if (due_ns != 0 && !router->group.environment)
        set_timer(router, due_ns);
    return due_ns != 0;
}

/* From here to finish_batch(), completions of these operations are counted and not queued. */
static void begin_batch(struct router *router, const kvd_op *ops, size_t count)
{
    router->batch_start = (uintptr_t)ops;
    router->batch_bytes = count * sizeof *ops;
    router->batch_left = count;
}

static void finish_batch(struct router *router)
{
    wait_until_satisfied(router, NEVER);
    send_open_frames(router);
    router->batch_bytes = 0;
}

void router_run(struct router *router, kvd_op *ops, size_t count)
{
    kvd_op *some[STARTED_AT_ONCE];

    if (UNLIKELY(router_is_inherited(router) || count == 0)) {
        for (size_t i = 0; i < count; i++)
            ops[i].status = KVD_INVALID;
        return;
    }
    look_after(router);
    begin_batch(router, ops, count);
    for (size_t size; count > 0; count -= size) {
        size = MIN(count, COUNT_OF(some));
        for (size_t i = 0; i < size; i++)
            some[i] = ops++;
        router_start(router, some, size);
    }
    finish_batch(router);
}

enum status router_call(struct router *router, uint32_t node, struct call *call, struct error *err)
{
    char name[WIRE_NAME_SIZE];
    int index;

    if (router_check_process(router, err) != STATUS_OK)
        return err->status;
    memcpy(name, router->nodes[node]->target.name, sizeof name);
    look_after(router);
    for (int tries = 0; (index = placement_map_find(router->map, name)) >= 0; tries++) {
        uint32_t changes = router->map_changes;
        if (tries == CALL_TRIES)
            return FAIL(err, STATUS_UNAVAILABLE, "the cluster's members keep changing; try again");
        begin_batch(router, &call->op, 1);
        router_start_call(router, (uint32_t)index, call);
        finish_batch(router);
        if (call->op.status == KVD_OK)
            return STATUS_OK;
        /* A change of the map drops the calls that have not left, as KVD_UNAVAILABLE. */
        index = placement_map_find(router->map, name);
        if (index >= 0 && (changes == router->map_changes || call->op.status != KVD_UNAVAILABLE)) {
            node_explain(router->nodes[index], &call->op, err);
            return err->status;
        }
    }
    return FAIL(err, STATUS_UNAVAILABLE, "node %s is no longer a member of the cluster", name);
}
