/* A worker's turn: it hands out the replies that have come, and then lets senders send. */
#include "daemon/front/engine/routing_private.h"

enum {
    MAX_RESUMES = 64, /* in one turn, so that the worker's other clients are served too */
    MAX_RETRIES = 32 /* in each LOCAL_RETRY_NS, so that a hung disk does not keep the worker busy */
};

void front_read_clock(struct front_worker *worker)
{
    worker->context.unix_ms = worker->context.front->server->config.unix_ms();
}

static void post_turn(struct front_worker *worker)
{
    worker->turn_is_due = true;
    loop_post(&worker->host->loop, &worker->turn);
}

void front_wake(struct front_worker *worker, struct front_sender *sender)
{
    ASSERT_CHECKED(list_is_empty(&sender->listed));
    list_append(&worker->ready, &sender->listed);
    if (!worker->turn_is_due)
        post_turn(worker);
}

static void wake_first(struct front_worker *worker, struct list *senders)
{
    struct front_sender *sender = LIST_FIRST_OF(senders, struct front_sender, listed);

    list_remove(&sender->listed);
    front_wake(worker, sender);
}

static void set_retry_timer(struct front_worker *worker)
{
    loop_set_timer(&worker->host->loop, &worker->retry, front_now_ns(worker) + LOCAL_RETRY_NS);
}

static void retry(struct timer *timer)
{
    struct front_worker *worker = CONTAINER_OF(timer, struct front_worker, retry);

    for (int i = 0; i < MAX_RETRIES && !list_is_empty(&worker->deferred); i++)
        wake_first(worker, &worker->deferred);
    if (!list_is_empty(&worker->deferred))
        set_retry_timer(worker);
}

void front_await_retry(struct front_worker *worker, struct front_sender *sender)
{
    if (list_is_empty(&worker->deferred))
        set_retry_timer(worker);
    list_append(&worker->deferred, &sender->listed);
}

/*
 * Replies are taken in the order of sending, across all lanes. Those that come early wait in
 * their rings, so no connection needs memory to put its answers in order.
 */
static void collect_replies(struct front_worker *worker)
{
    while (!list_is_empty(&worker->sent)) {
        struct front_sender *sender = LIST_FIRST_OF(&worker->sent, struct front_sender, listed);

        if (!sender->collect(sender))
            return;
        list_remove(&sender->listed);
        list_append(&worker->ready, &sender->listed);
    }
    front_lanes_poll(worker);
}

/* Returns whether any sender is left that could go on at once. */
static bool resume_senders(struct front_worker *worker)
{
    for (int i = 0; i < MAX_RESUMES && !list_is_empty(&worker->ready); i++) {
        struct front_sender *sender = LIST_FIRST_OF(&worker->ready, struct front_sender, listed);

        list_remove(&sender->listed);
        front_lanes_begin_run(worker);
        if (!sender->resume(sender)) {
            list_append(worker->ready.next, &sender->listed); /* puts it first again */
            return false;
        }
    }
    return !list_is_empty(&worker->ready);
}

static void take_turn(struct job *job)
{
    struct front_worker *worker = CONTAINER_OF(job, struct front_worker, turn);

    if (worker->context.front->closing)
        return;
    worker->turn_is_due = true; /* so that a sender which is woken meanwhile posts no turn */
    front_read_clock(worker);
    collect_replies(worker);
    if (UNLIKELY(!list_is_empty(&worker->unsettled)) && front_lanes_take_settled(worker))
        while (!list_is_empty(&worker->unsettled))
            wake_first(worker, &worker->unsettled);
    worker->turn_is_due = resume_senders(worker);
    front_lanes_flush(worker);
    if (worker->turn_is_due)
        post_turn(worker);
}

enum status front_worker_open(struct front_worker *worker, struct front *front, uint32_t index,
                              struct error *err)
{
    *worker = (struct front_worker){.context = {.front = front, .worker = index},
                                    .host = front->server->workers[index],
                                    .turn.run = take_turn,
                                    .retry.fire = retry};
    list_init(&worker->ready);
    list_init(&worker->sent);
    list_init(&worker->unsettled);
    list_init(&worker->deferred);
    list_init(&worker->connections);
    list_init(&worker->swept);
    for (size_t i = 0; i < COUNT_OF(worker->transactions); i++)
        list_init(&worker->transactions[i]);
    return front->routed ? front_routing_open(worker, err) : front_lanes_open(worker, err);
}
