/*
 * A task reads, plans, and writes if the version is still the one read. Large values pass through
 * the room in the connection's output: a get's goes straight to its place in the answer, and an
 * append's is put together there. So no hold ever waits for a client.
 */
#include "daemon/front/memcached/task.h"

#include "daemon/front/memcached/answer.h"

enum {
    CONFLICTS_BEFORE_HELP = 2, /* then this protocol's plain writes queue up too */
    GIVE_UP_MS = 10000         /* on a key that native clients rewrite without a pause */
};

/* What task->op is for. */
enum task_phase { READING, FETCHING, RESERVING, FILLING, WRITING, FINISHED };

static bool is_update(const struct mc_task *task)
{
    return mc_reads(task->errand.request) || mc_updates(task->errand.request);
}

static void prepare_move(struct mc_task *task, enum task_phase phase)
{
    uint32_t size = MIN(task->size - task->moved, WIRE_MAX_MOVE);

    piece_encode(task->piece, &(struct piece){task->address + task->moved, size, 0});
    task->phase = (uint8_t)phase;
    task->op = (struct wire_op){.code = OP_MOVE,
                                .options = OP_HOLD | OP_RANGE | OP_NUMBER | OP_VALUE,
                                .value = bytes_of(task->piece, PIECE_SIZE),
                                .number = task->hold,
                                .offset = task->moved,
                                .length = size,
                                .hold = task->hold};
    task->moved += size;
    if (phase == FETCHING && task->moved == task->size)
        task->op.options |= OP_LAST;
}

static void start_moving(struct mc_task *task, struct bytes value, enum task_phase phase)
{
    task->address = address_of(value.data);
    task->size = (uint32_t)value.size;
    task->moved = 0;
    task->holds_value = false;
    prepare_move(task, phase);
}

static void end_with(struct mc_task *task, enum status status)
{
    task->plan.outcome.status = status;
    task->phase = FINISHED;
}

static void prepare_write(struct mc_task *task)
{
    const struct wire_op *write = &task->plan.write;

    if (write->code == 0 || task->plan.outcome.status != STATUS_OK) {
        task->phase = FINISHED;
    } else if (write->value.size > WIRE_MAX_INLINE) {
        task->phase = RESERVING;
        task->op = (struct wire_op){.code = OP_RESERVE,
                                    .options = OP_HOLD | OP_NUMBER,
                                    .number = write->value.size,
                                    .hold = task->hold};
    } else {
        task->phase = WRITING;
        task->op = *write;
        task->op.key = task->key;
    }
}

static void prepare_commit(struct mc_task *task)
{
    task->phase = WRITING;
    task->op = task->plan.write;
    task->op.options = (uint16_t)((task->op.options & ~OP_VALUE) | OP_HOLD);
    task->op.key = task->key;
    task->op.value = bytes_of(NULL, 0);
    task->op.hold = task->hold;
}

static void prepare_attempt(struct mc_task *task)
{
    const struct mc_request *request = task->errand.request;

    task->answer_end = NULL;
    task->plan = (struct mc_plan){0};
    mc_plan_first(request, task->key, task->errand.at->now_ms, &task->plan.write);
    if (!is_update(task)) {
        prepare_write(task);
        return;
    }

    task->phase = READING;
    task->op = task->plan.write;
    if (request->verb == MC_GET ? mc_has(request, MC_WITH_VALUE)
                                : task->op.code == OP_GET && request->verb != MC_ARITHMETIC) {
        task->op.options |= OP_HOLD | OP_NUMBER;
        task->op.hold = task->hold;
        task->op.number = WIRE_MAX_VALUE;
    }
}

static bool reserve_output(struct mc_task *task, size_t value_size)
{
    if (mc_buffer_reserve(task->errand.out, MC_MAX_ANSWER + value_size))
        return true;
    task->errand.wanted = MC_MAX_ANSWER + value_size;
    task->phase = FINISHED;
    return false;
}

/* Returns where the value that was read must go, or NULL if it is not wanted. */
static uint8_t *place_value(struct mc_task *task)
{
    const struct mc_errand *errand = &task->errand;
    struct mc_plan *plan = &task->plan;

    if (plan->outcome.status != STATUS_OK || plan->outcome.created)
        return NULL;
    if (errand->request->verb == MC_GET) {
        if (!reserve_output(task, mc_answer_value_size(errand->request, &plan->outcome)))
            return NULL;
        struct mc_answer answer =
            mc_write_answer(mc_buffer_room(errand->out), errand->request, &plan->outcome,
                            bytes_of(NULL, 0), errand->at->now_ms);
        task->answer_end = answer.end;
        return answer.value;
    }

    size_t size = plan->before.size + plan->outcome.size + plan->after.size;
    if (!plan->keeps_value || !reserve_output(task, size))
        return NULL;
    uint8_t *whole = mc_buffer_room(errand->out);
    copy_small(whole, plan->before.data, plan->before.size);
    copy_small(whole + size - plan->after.size, plan->after.data, plan->after.size);
    plan->write.value = bytes_of(whole, size);
    return whole + plan->before.size;
}

static void take_read(struct mc_task *task, const struct wire_reply *reply)
{
    const struct mc_home *home = task->errand.at;

    task->holds_value = reply->fields & REPLY_HELD;
    mc_plan_rest(task->errand.request, reply, home->now_ms, home->front->max_value, &task->plan);

    uint8_t *place = place_value(task);
    if (task->phase == FINISHED)
        return;
    if (!place) {
        prepare_write(task);
    } else if (reply->payload.size == task->plan.outcome.size) {
        copy_small(place, reply->payload.data, reply->payload.size);
        prepare_write(task);
    } else if (task->holds_value) {
        start_moving(task, bytes_of(place, task->plan.outcome.size), FETCHING);
    } else {
        end_with(task, STATUS_LIMIT);
    }
}

static void take_written(struct mc_task *task, const struct wire_reply *reply)
{
    struct mc_home *home = task->errand.at;

    if (reply->status == STATUS_OK && task->op.code == OP_PUT)
        task->plan.outcome.version = reply->version;
    if (reply->status == STATUS_OK || mc_is_failure(reply->status) || !is_update(task)) {
        end_with(task, reply->status);
        return;
    }

    if (++task->conflicts == 1)
        task->give_up_ms = home->now_ms + GIVE_UP_MS;
    if (task->conflicts == CONFLICTS_BEFORE_HELP)
        home->contended++;
    if (home->now_ms < task->give_up_ms)
        prepare_attempt(task);
    else
        end_with(task, STATUS_CANCELLED);
}

static bool collect(struct mc_waiter *waiter)
{
    struct mc_task *task = CONTAINER_OF(waiter, struct mc_task, waiter);
    struct mc_home *home = task->errand.at;
    struct wire_reply reply;

    if (!mc_home_receive(home, home->worker->index, &reply))
        return false;
    if (task->phase == READING)
        take_read(task, &reply);
    else if (task->phase == WRITING)
        take_written(task, &reply);
    else if (reply.status == STATUS_OK)
        start_moving(task, task->plan.write.value, FILLING);
    else
        end_with(task, reply.status);
    return true;
}

void mc_task_moved(struct mc_home *home, const struct wire_reply *reply)
{
    struct mc_task *task = LIST_FIRST_OF(&home->tasks[reply->number], struct mc_task, queued);

    if (reply->status != STATUS_OK) {
        task->holds_value = !(task->op.options & OP_LAST);
        end_with(task, mc_is_failure(reply->status) ? reply->status : STATUS_TRANSFER_FAILED);
    } else if (task->moved < task->size) {
        prepare_move(task, task->phase);
    } else if (task->phase == FETCHING) {
        prepare_write(task);
    } else {
        prepare_commit(task);
    }
    mc_home_wake(home, &task->waiter);
}

static void answer(struct mc_task *task)
{
    struct mc_errand *errand = &task->errand;
    const struct mc_outcome *outcome = &task->plan.outcome;

    if (!task->answer_end || outcome->status != STATUS_OK)
        task->answer_end = mc_write_answer(mc_buffer_room(errand->out), errand->request, outcome,
                                           task->plan.write.value, errand->at->now_ms)
                               .end;
    mc_buffer_filled(errand->out, task->answer_end);
    mc_count(&errand->at->counts, errand->request, outcome);
    errand->status = outcome->status;
}

static void run_first(struct mc_home *home, const struct list *queue)
{
    struct mc_task *task = LIST_FIRST_OF(queue, struct mc_task, queued);

    prepare_attempt(task);
    mc_home_wake(home, &task->waiter);
}

static void finish(struct mc_task *task)
{
    struct mc_home *home = task->errand.at;

    if (task->errand.wanted == 0)
        answer(task);
    if (task->conflicts >= CONFLICTS_BEFORE_HELP)
        home->contended--;
    list_remove(&task->queued);
    if (!list_is_empty(&home->tasks[task->hold]))
        run_first(home, &home->tasks[task->hold]);
    mc_errand_return(&task->errand);
}

static bool resume(struct mc_waiter *waiter)
{
    struct mc_task *task = CONTAINER_OF(waiter, struct mc_task, waiter);
    struct mc_home *home = task->errand.at;
    uint32_t worker = home->worker->index;

    if (task->holds_value) {
        struct wire_op release = {.code = OP_RELEASE, .options = OP_HOLD, .hold = task->hold};

        if (!local_send(home->local, worker, &release))
            return false;
        task->holds_value = false;
    }
    if (task->phase == FINISHED)
        finish(task);
    else if (!local_send(home->local, worker, &task->op))
        return false;
    else if (task->op.code != OP_MOVE)
        mc_home_await(home, waiter);
    return true;
}

static void join_queue(struct mc_errand *errand)
{
    struct mc_task *task = CONTAINER_OF(errand, struct mc_task, errand);
    struct list *queue = &errand->at->tasks[task->hold];

    list_append(queue, &task->queued);
    if (queue->next == &task->queued)
        run_first(errand->at, queue);
}

void mc_task_start(struct mc_task *task)
{
    struct mc_front *front = task->errand.origin->front;

    task->key = mc_key(task->errand.request, task->decoded_key);
    task->waiter = (struct mc_waiter){.resume = resume, .collect = collect};
    task->holds_value = false;
    task->conflicts = 0;

    /* The worker comes from the hash's upper half, so the lower one spreads its keys evenly. */
    uint64_t hash = placement_hash(task->key);
    task->hold = (uint8_t)(hash % WIRE_HOLDS);
    mc_errand_go(&task->errand, &front->homes[placement_worker(hash, front->home_count)],
                 join_queue);
}
