/*
 * A single node's transaction, which runs on its key's owner. A large value passes through the room
 * in the connection's output: one that is returned goes straight to its place in the answer, and
 * one that is rewritten is put together there. So no hold ever waits for a client.
 *
 * Nor does one wait for the disk. A transaction's connection waits for its mark, and starts it anew
 * if its write is deferred. Only a large write waits in its queue, to keep its value or its place
 * in a full cache's line, and reads have queues of their own.
 */
#include "daemon/front/engine/attempt_private.h"

enum {
    /* After this many, the front's plain writes to the worker queue up behind the transaction. */
    CONTENDED_CONFLICTS = 2,
    MAX_STALL_MS = 500, /* then a large write lets the others in its queue go back and try again */
    READ_QUEUES = 4,
    WRITE_QUEUES = WIRE_HOLDS - READ_QUEUES
};

/* What the transaction's next operation is for. */
enum transaction_phase { READING, FETCHING, RESERVING, FILLING, WRITING, CHANGING_QUEUE, FINISHED };

static void prepare_move(struct front_transaction *transaction, enum transaction_phase phase)
{
    uint32_t offset = transaction->moved;
    uint32_t size = MIN(transaction->size - offset, WIRE_MAX_MOVE);

    piece_encode(transaction->piece, &(struct piece){transaction->address + offset, size, 0});
    transaction->phase = (uint8_t)phase;
    transaction->op = (struct wire_op){.code = OP_MOVE,
                                       .options = OP_HOLD | OP_RANGE | OP_NUMBER | OP_VALUE,
                                       .value = bytes_of(transaction->piece, PIECE_SIZE),
                                       .number = transaction->hold,
                                       .offset = offset,
                                       .length = size,
                                       .hold = transaction->hold};
    transaction->moved += size;
    if (phase == FETCHING && transaction->moved == transaction->size)
        transaction->op.options |= OP_LAST;
}

static void start_moving(struct front_transaction *transaction, struct bytes value,
                         enum transaction_phase phase)
{
    ASSERT(value.size > WIRE_MAX_INLINE);
    transaction->address = address_of(value.data);
    transaction->size = (uint32_t)value.size;
    transaction->moved = 0;
    transaction->must_release = false;
    prepare_move(transaction, phase);
}

static void end_with(struct front_transaction *transaction, enum status status)
{
    transaction->plan.outcome.status = status;
    transaction->phase = FINISHED;
}

static void prepare_write(struct front_transaction *transaction)
{
    const struct wire_op *write = &transaction->plan.write;

    if (!front_attempt_writes(transaction)) {
        transaction->phase = FINISHED;
    } else if (write->value.size > WIRE_MAX_INLINE) {
        transaction->phase = RESERVING;
        transaction->op = (struct wire_op){.code = OP_RESERVE,
                                           .options = OP_HOLD | OP_NUMBER | OP_MAY_WAIT,
                                           .number = write->value.size,
                                           .hold = transaction->hold};
    } else {
        transaction->phase = WRITING;
        transaction->op = *write;
        transaction->op.key = transaction->key;
    }
}

static void prepare_commit(struct front_transaction *transaction)
{
    struct wire_op *op = &transaction->op;

    transaction->phase = WRITING;
    *op = transaction->plan.write;
    op->options = (uint16_t)((op->options & ~OP_VALUE) | OP_HOLD);
    op->key = transaction->key;
    op->value = bytes_of(NULL, 0);
    op->hold = transaction->hold;
}

static void prepare_attempt(struct front_transaction *transaction)
{
    const struct front_slow_run *run = run_of(transaction);
    struct wire_op *op = &transaction->op;

    front_attempt_begin(transaction);
    if (!starts_with_read(transaction)) {
        prepare_write(transaction);
        return;
    }

    transaction->phase = READING;
    *op = transaction->plan.write;
    if (front_has(run->slow.request, FRONT_RETURNS_VALUE | FRONT_REWRITES_VALUE)) {
        ASSERT(op->code == OP_GET);
        op->options |= OP_HOLD | OP_NUMBER;
        op->hold = transaction->hold;
        op->number = WIRE_MAX_VALUE;
    }
}

static void take_read(struct front_transaction *transaction, const struct wire_reply *reply)
{
    uint8_t *place = front_attempt_take_read(transaction, reply);

    transaction->must_release = reply->fields & REPLY_HELD;
    if (run_of(transaction)->room_wanted != 0)
        transaction->phase = FINISHED;
    else if (transaction->hold >= WRITE_QUEUES && front_attempt_touches(transaction))
        transaction->phase = CHANGING_QUEUE;
    else if (!place)
        prepare_write(transaction);
    else if (reply->fields & REPLY_HELD)
        start_moving(transaction, bytes_of(place, transaction->plan.outcome.size), FETCHING);
    else
        end_with(transaction, STATUS_LIMIT);
}

static void take_written(struct front_transaction *transaction, const struct wire_reply *reply)
{
    if (!front_attempt_take_written(transaction, reply)) {
        transaction->phase = FINISHED;
        return;
    }
    if (transaction->conflicts == CONTENDED_CONFLICTS)
        worker_of(transaction)->contended++;
    if (transaction->hold >= WRITE_QUEUES)
        transaction->phase = CHANGING_QUEUE; /* to where the key's writers wait for it */
    else
        prepare_attempt(transaction);
}

/* Hands the request back to its connection. */
static void leave(struct front_transaction *transaction)
{
    if (transaction->conflicts >= CONTENDED_CONFLICTS)
        worker_of(transaction)->contended--;
    list_remove(&transaction->queued);
    front_slow_finish(&run_of(transaction)->slow);
}

/* Their connections may have lost their clients, or have memory that others need. */
static void send_back_followers(struct front_transaction *first)
{
    struct list *queue = &worker_of(first)->transactions[first->hold];

    while (first->queued.next != queue) {
        struct front_transaction *follower =
            CONTAINER_OF(first->queued.next, struct front_transaction, queued);

        run_of(follower)->deferred = true;
        leave(follower);
    }
}

static void take_deferral(struct front_transaction *transaction, bool in_line)
{
    uint64_t now_ns = front_now_ns(worker_of(transaction));
    bool is_large = transaction->phase != READING && (transaction->op.options & OP_HOLD);
    bool waits = is_large;

    if (transaction->stalled_ns == 0)
        transaction->stalled_ns = now_ns;
    if (is_large && now_ns - transaction->stalled_ns > MAX_STALL_MS * NS_PER_MS) {
        send_back_followers(transaction);
        transaction->stalled_ns = now_ns;
        waits = in_line;
    }
    if (waits) {
        transaction->must_pause = true;
    } else {
        run_of(transaction)->deferred = true;
        transaction->must_release = is_large;
        transaction->phase = FINISHED;
    }
}

static bool collect(struct front_sender *sender)
{
    struct front_transaction *transaction = CONTAINER_OF(sender, struct front_transaction, sender);
    struct front_worker *worker = worker_of(transaction);
    struct local_reply received;
    const struct wire_reply *reply = &received.wire;

    if (!front_receive(worker, worker->context.worker, &received))
        return false;
    transaction->mark = MAX(transaction->mark, received.mark);
    if (reply->status == STATUS_AGAIN) {
        take_deferral(transaction, reply->fields & REPLY_HELD);
    } else if (transaction->phase == READING) {
        take_read(transaction, reply);
    } else if (transaction->phase == WRITING) {
        take_written(transaction, reply);
    } else {
        ASSERT(transaction->phase == RESERVING);
        if (reply->status == STATUS_OK)
            start_moving(transaction, transaction->plan.write.value, FILLING);
        else
            end_with(transaction, reply->status);
    }
    return true;
}

static struct front_transaction *first_in(const struct list *queue)
{
    ASSERT(!list_is_empty(queue));
    return LIST_FIRST_OF(queue, struct front_transaction, queued);
}

void front_transaction_moved(struct front_worker *worker, const struct wire_reply *reply)
{
    ASSERT(reply->number < WIRE_HOLDS);
    struct front_transaction *transaction = first_in(&worker->transactions[reply->number]);

    ASSERT(transaction->phase == FETCHING || transaction->phase == FILLING);
    if (reply->status == STATUS_NOT_FOUND && (reply->fields & REPLY_LOST)) {
        /* The key has gone with its value on disk, which the next read will find. */
        transaction->must_release = !(transaction->op.options & OP_LAST);
        prepare_attempt(transaction);
    } else if (reply->status != STATUS_OK) {
        transaction->must_release = !(transaction->op.options & OP_LAST);
        end_with(transaction,
                 front_is_failure(reply->status) ? reply->status : STATUS_TRANSFER_FAILED);
    } else if (transaction->moved < transaction->size) {
        prepare_move(transaction, transaction->phase);
    } else if (transaction->phase == FETCHING) {
        prepare_write(transaction);
    } else {
        prepare_commit(transaction);
    }
    front_wake(worker, &transaction->sender);
}

static void run_first(struct front_worker *worker, const struct list *queue)
{
    struct front_transaction *transaction = first_in(queue);

    prepare_attempt(transaction);
    front_wake(worker, &transaction->sender);
}

static void join_queue(struct front_slow *slow)
{
    struct front_transaction *transaction = &front_run_of(slow)->transaction;
    struct front_worker *worker = front_worker_of(slow->context);
    struct list *queue = &worker->transactions[transaction->hold];

    list_append(queue, &transaction->queued);
    if (first_in(queue) == transaction)
        run_first(worker, queue);
}

/* The owner comes from the hash's upper half, so the lower half spreads its keys evenly. */
static uint8_t queue_for(uint64_t hash, bool only_reads)
{
    return (uint8_t)(only_reads ? WRITE_QUEUES + hash % READ_QUEUES
                                : (uint32_t)hash % WRITE_QUEUES);
}

static void give_way(struct front_transaction *transaction)
{
    struct front_worker *worker = worker_of(transaction);
    struct list *queue = &worker->transactions[transaction->hold];

    ASSERT(first_in(queue) == transaction);
    list_remove(&transaction->queued);
    if (!list_is_empty(queue))
        run_first(worker, queue);
}

static void change_queue(struct front_transaction *transaction)
{
    give_way(transaction);
    transaction->hold = queue_for(placement_hash(transaction->key), false);
    join_queue(&run_of(transaction)->slow);
}

static void finish(struct front_transaction *transaction)
{
    struct front_slow_run *run = run_of(transaction);

    if (run->room_wanted == 0 && !run->deferred) {
        front_attempt_answer(transaction);
        front_slow_saw(run, transaction->mark);
    }
    give_way(transaction);
    leave(transaction);
}

static bool resume(struct front_sender *sender)
{
    struct front_transaction *transaction = CONTAINER_OF(sender, struct front_transaction, sender);
    struct front_worker *worker = worker_of(transaction);
    uint32_t owner = worker->context.worker;

    if (transaction->must_release) {
        struct wire_op release = {
            .code = OP_RELEASE, .options = OP_HOLD, .hold = transaction->hold};

        if (!front_send(worker, owner, &release))
            return false;
        transaction->must_release = false;
    }
    if (transaction->phase == FINISHED) {
        finish(transaction);
    } else if (transaction->phase == CHANGING_QUEUE) {
        change_queue(transaction);
    } else if (transaction->must_pause) {
        transaction->must_pause = false;
        front_await_retry(worker, sender);
    } else if (!front_send(worker, owner, &transaction->op)) {
        return false;
    } else if (transaction->op.code != OP_MOVE) {
        front_await_replies(worker, sender);
    }
    return true;
}

void front_lane_transaction_start(struct front_slow *slow)
{
    struct front_slow_run *run = front_run_of(slow);
    struct front_transaction *transaction = &run->transaction;

    transaction->key = front_key(run->protocol, slow->request, transaction->decoded_key);
    front_sender_init(&transaction->sender, resume, collect);
    transaction->must_release = transaction->must_pause = false;
    transaction->conflicts = 0;
    transaction->stalled_ns = transaction->mark = 0;

    uint64_t hash = placement_hash(transaction->key);
    transaction->hold = queue_for(hash, slow->request->kind == FRONT_READ);
    front_slow_go(slow, placement_worker(hash, slow->context->front->worker_count), join_queue);
}
