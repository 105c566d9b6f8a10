/*
 * A routed front's transaction. The router moves large values, and needs their room beforehand, so
 * a read offers room for the size that was last seen, and is sent again if the value has outgrown
 * it.
 *
 * All this front's updates of one key run on one worker, one after another. They wait for no other
 * key, whose member may be slow. Other members' fronts compete with them, as other clients do.
 */
#include "daemon/front/engine/attempt_private.h"

/*
 * An update from further away takes longer, and would lose every race against a key's updates that
 * follow each other here without a gap. So one in this many begins with a short pause.
 */
enum { UPDATES_A_PAUSE = 256 };

enum { GROWTH_SHARE = 8 }; /* a large value may grow by this share between two reads, and fit */

/* What the transaction's next operation is for. */
enum transaction_phase { JOINING_QUEUE, QUEUED, BEGINNING, READING, WRITING, FINISHED };

static bool wants_value(struct front_transaction *transaction)
{
    return front_has(run_of(transaction)->slow.request, FRONT_RETURNS_VALUE | FRONT_REWRITES_VALUE);
}

static void expect_size(struct front_transaction *transaction, size_t size)
{
    transaction->capacity = size > WIRE_MAX_INLINE && wants_value(transaction)
                                ? size + size / GROWTH_SHARE
                                : WIRE_MAX_INLINE;
}

/* A large value lands in the output, behind the room that its answer or its new value may take. */
static uint8_t *room_to_read(struct front_transaction *transaction)
{
    if (transaction->capacity <= WIRE_MAX_INLINE)
        return transaction->small_value;

    size_t kept = run_of(transaction)->slow.request->value.size + transaction->capacity;
    uint8_t *room = front_attempt_reserve(transaction, kept + transaction->capacity);
    return room ? room + FRONT_MAX_ANSWER + kept : NULL;
}

static bool is_in_queue(const struct front_transaction *transaction)
{
    return !list_is_empty(&transaction->queued);
}

static enum transaction_phase phase_after_plan(struct front_transaction *transaction)
{
    if (run_of(transaction)->room_wanted != 0 || !front_attempt_writes(transaction))
        return FINISHED;
    return front_attempt_touches(transaction) && !is_in_queue(transaction) ? JOINING_QUEUE
                                                                           : WRITING;
}

static void take_read(struct front_transaction *transaction, const struct wire_reply *reply)
{
    if (front_must_repeat(worker_of(transaction), &transaction->call)) {
        transaction->phase = BEGINNING;
    } else if (transaction->call.status == KVD_BUFFER_TOO_SMALL && wants_value(transaction)) {
        expect_size(transaction, reply->size);
        transaction->phase = BEGINNING;
    } else {
        const uint8_t *unfilled = front_attempt_take_read(transaction, reply);

        ASSERT(!unfilled);
        transaction->phase = (uint8_t)phase_after_plan(transaction);
    }
}

static bool collect(struct front_sender *sender)
{
    struct front_transaction *transaction = CONTAINER_OF(sender, struct front_transaction, sender);
    struct wire_reply reply = front_reply_of(&transaction->call);

    if (transaction->phase == READING)
        take_read(transaction, &reply);
    else
        transaction->phase = front_attempt_take_written(transaction, &reply) ? BEGINNING : FINISHED;
    return true;
}

static uint32_t queue_of(const struct front_transaction *transaction)
{
    return (uint32_t)placement_hash(transaction->key) % WIRE_HOLDS;
}

static struct front_transaction *transaction_at(struct list *node)
{
    return CONTAINER_OF(node, struct front_transaction, queued);
}

static void begin(struct front_transaction *transaction)
{
    transaction->phase = BEGINNING;
    front_wake(worker_of(transaction), &transaction->sender);
}

static void begin_update(struct front_transaction *transaction)
{
    struct front_worker *worker = worker_of(transaction);

    if (++worker->updates[queue_of(transaction)] % UPDATES_A_PAUSE != 0) {
        begin(transaction);
        return;
    }
    transaction->phase = BEGINNING;
    front_await_retry(worker, &transaction->sender);
}

/* After a failure all the key's updates begin at once, or each would wait out its own timeout. */
static void leave_queue(struct front_transaction *transaction, bool failed)
{
    struct list *queue = &worker_of(transaction)->transactions[queue_of(transaction)];

    list_remove(&transaction->queued);
    LIST_EACH (node, queue) {
        struct front_transaction *next = transaction_at(node);

        if (!bytes_equal(next->key, transaction->key))
            continue;
        if (next->phase == QUEUED)
            begin_update(next);
        if (!failed)
            break;
    }
}

static void join_queue(struct front_slow *slow)
{
    struct front_transaction *transaction = &front_run_of(slow)->transaction;
    struct list *queue = &worker_of(transaction)->transactions[queue_of(transaction)];

    transaction->phase = QUEUED;
    list_append(queue, &transaction->queued);

    struct list *first = queue->next;
    while (!bytes_equal(transaction_at(first)->key, transaction->key))
        first = first->next;
    if (first == &transaction->queued)
        begin_update(transaction);
}

static void go_to_queue(struct front_transaction *transaction)
{
    struct front_slow *slow = &run_of(transaction)->slow;
    uint32_t workers = slow->context->front->worker_count;

    front_slow_go(slow, placement_worker(placement_hash(transaction->key), workers), join_queue);
}

static void finish(struct front_transaction *transaction)
{
    struct front_slow_run *run = run_of(transaction);
    struct front_outcome *outcome = &transaction->plan.outcome;
    bool failed = front_is_failure(outcome->status) &&
                  outcome->status == (enum status)transaction->call.status;

    if (failed)
        outcome->cause = front_routing_explain(worker_of(transaction), &transaction->call);
    if (run->room_wanted == 0)
        front_attempt_answer(transaction);
    if (is_in_queue(transaction))
        leave_queue(transaction, failed);
    front_slow_finish(&run->slow);
}

static bool resume(struct front_sender *sender)
{
    struct front_transaction *transaction = CONTAINER_OF(sender, struct front_transaction, sender);
    kvd_piece room = {0};

    if (transaction->phase == JOINING_QUEUE) {
        go_to_queue(transaction);
        return true;
    }
    if (transaction->phase == BEGINNING) {
        front_attempt_begin(transaction);
        transaction->phase = starts_with_read(transaction) ? READING : WRITING;
    }
    if (transaction->phase == READING)
        room = (kvd_piece){room_to_read(transaction), transaction->capacity};
    if (transaction->phase == FINISHED || run_of(transaction)->room_wanted != 0) {
        finish(transaction);
        return true;
    }
    transaction->plan.write.key = transaction->key;
    front_route(worker_of(transaction), &transaction->calls, &transaction->call,
                &transaction->plan.write, room);
    return true;
}

void front_routed_transaction_start(struct front_slow *slow)
{
    struct front_slow_run *run = front_run_of(slow);
    struct front_transaction *transaction = &run->transaction;

    transaction->key = front_key(run->protocol, slow->request, transaction->decoded_key);
    front_sender_init(&transaction->sender, resume, collect);
    list_init(&transaction->queued);
    transaction->calls = (struct front_calls){.sender = &transaction->sender};
    transaction->conflicts = 0;
    expect_size(transaction, run->size_seen);
    if (slow->request->kind == FRONT_UPDATE)
        go_to_queue(transaction);
    else
        begin(transaction);
}
