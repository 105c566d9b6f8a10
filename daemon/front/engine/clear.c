#include "daemon/base/log.h"
#include "daemon/front/engine/walker_private.h"

static bool resume(struct front_sender *sender)
{
    struct front_clear *clear = CONTAINER_OF(sender, struct front_clear, sender);
    struct front_worker *worker = clear->worker;
    struct wire_op op = {.code = OP_CLEAR, .options = OP_NUMBER, .number = clear->cursor};

    if (clear->finished) {
        clear->done(clear);
    } else if (clear->deferred) {
        clear->deferred = false;
        front_await_retry(worker, sender);
    } else if (front_send(worker, worker->context.worker, &op)) {
        front_await_replies(worker, sender);
    } else {
        return false;
    }
    return true;
}

static bool collect(struct front_sender *sender)
{
    struct front_clear *clear = CONTAINER_OF(sender, struct front_clear, sender);
    struct local_reply reply;

    if (!front_receive(clear->worker, clear->worker->context.worker, &reply))
        return false;
    clear->deferred = reply.wire.status == STATUS_AGAIN;
    if (clear->deferred)
        return true;
    clear->status = reply.wire.status;
    clear->mark = MAX(clear->mark, reply.mark);
    clear->cursor = reply.wire.fields & REPLY_NUMBER ? reply.wire.number : 0;
    clear->finished = clear->status != STATUS_OK || clear->cursor == 0;
    return true;
}

/* A routed front's clear has two turns: one starts the walk, and the other comes at its end. */
static bool resume_routed(struct front_sender *sender)
{
    struct front_clear *clear = CONTAINER_OF(sender, struct front_clear, sender);
    struct front_worker *worker = clear->worker;

    if (clear->walk) {
        clear->status = clear->walk->error.status;
        clear->cause = front_routing_cause(worker, &clear->walk->error);
        front_walk_close(clear->walk);
        clear->done(clear);
    } else if ((clear->walk = front_walk_open(worker, sender, FRONT_WALK_CLEARS))) {
        front_walk_step(clear->walk);
    } else {
        clear->status = STATUS_NO_MEMORY;
        clear->done(clear);
    }
    return true;
}

void front_clear_start(struct front_clear *clear, struct front_worker *worker,
                       void (*done)(struct front_clear *clear))
{
    *clear = (struct front_clear){.worker = worker, .done = done};
    front_sender_init(&clear->sender, worker->routing ? resume_routed : resume, collect);
    front_wake(worker, &clear->sender);
}

static void end_scheduled_clear(struct front_clear *clear)
{
    struct front_worker *worker = clear->worker;

    if (clear->status != STATUS_OK)
        log_error("a delayed %s left keys behind: %s; send it again",
                  worker->context.front->config.clear_command,
                  clear->cause ? clear->cause : status_text(clear->status));
    ASSERT(worker->clears_due > 0);
    if (--worker->clears_due > 0)
        front_clear_start(clear, worker, end_scheduled_clear);
}

static void start_scheduled_clear(struct timer *timer)
{
    struct front_worker *worker = CONTAINER_OF(timer, struct front_worker, clear_timer);

    if (worker->clears_due++ == 0)
        front_clear_start(&worker->scheduled_clear, worker, end_scheduled_clear);
}

void front_schedule_clear(struct front_context *context, uint64_t delay_ms)
{
    struct front_worker *worker = front_worker_of(context);
    /* A delay of centuries does not fit in 64 bits of nanoseconds. */
    uint64_t delay_ns = MIN(delay_ms, INT64_MAX / NS_PER_MS) * NS_PER_MS;

    worker->clear_timer.fire = start_scheduled_clear;
    loop_set_timer(&worker->host->loop, &worker->clear_timer, front_now_ns(worker) + delay_ns);
}

void front_cancel_clear(struct front_context *context)
{
    loop_cancel_timer(&front_worker_of(context)->clear_timer);
}
