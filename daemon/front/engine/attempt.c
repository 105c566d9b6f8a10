#include "daemon/front/engine/attempt_private.h"

enum { GIVE_UP_MS = 10000 }; /* on a key that other clients rewrite without a pause */

void front_attempt_begin(struct front_transaction *transaction)
{
    const struct front_slow_run *run = run_of(transaction);

    transaction->answer_end = NULL;
    transaction->plan = (struct front_plan){0};
    run->protocol->plan_first(run->slow.request, transaction->key, run->slow.context->unix_ms,
                              &transaction->plan.write);
}

uint8_t *front_attempt_reserve(struct front_transaction *transaction, size_t value_size)
{
    struct front_slow_run *run = run_of(transaction);
    uint8_t *room = front_slow_reserve(&run->slow, FRONT_MAX_ANSWER + value_size);

    if (!room)
        run->room_wanted = FRONT_MAX_ANSWER + value_size;
    return room;
}

/* Writes the answer around the place of the value that was read, and returns that place. */
static uint8_t *place_in_answer(struct front_transaction *transaction)
{
    const struct front_slow_run *run = run_of(transaction);
    const struct front_outcome *outcome = &transaction->plan.outcome;
    uint8_t *room = front_attempt_reserve(transaction, outcome->size);

    if (!room)
        return NULL;
    struct front_answer answer = run->protocol->answer(
        room, run->slow.request, outcome, bytes_of(NULL, 0), run->slow.context->unix_ms);
    transaction->answer_end = answer.end;
    return answer.value;
}

/* Lays out the value to write around the place of the one that was read, and returns that place. */
static uint8_t *place_in_new_value(struct front_transaction *transaction)
{
    struct front_plan *plan = &transaction->plan;
    size_t size = plan->before.size + plan->outcome.size + plan->after.size;
    uint8_t *whole = front_attempt_reserve(transaction, size);

    ASSERT(front_has(run_of(transaction)->slow.request, FRONT_REWRITES_VALUE));
    if (!whole)
        return NULL;
    copy_small(whole, plan->before.data, plan->before.size);
    copy_small(whole + size - plan->after.size, plan->after.data, plan->after.size);
    plan->write.value = bytes_of(whole, size);
    return whole + plan->before.size;
}

/* Returns where the value that was read must go, or NULL if it is not wanted. */
static uint8_t *place_value(struct front_transaction *transaction)
{
    const struct front_plan *plan = &transaction->plan;

    if (plan->outcome.status != STATUS_OK || plan->outcome.created)
        return NULL;
    if (front_has(run_of(transaction)->slow.request, FRONT_RETURNS_VALUE))
        return place_in_answer(transaction);
    return plan->keeps_value ? place_in_new_value(transaction) : NULL;
}

uint8_t *front_attempt_take_read(struct front_transaction *transaction,
                                 const struct wire_reply *reply)
{
    const struct front_slow_run *run = run_of(transaction);
    struct front_plan *plan = &transaction->plan;

    run->protocol->plan_rest(run->slow.context, run->slow.request, reply, plan);

    uint8_t *place = place_value(transaction);
    if (!place || reply->payload.size != plan->outcome.size)
        return place;
    copy_small(place, reply->payload.data, reply->payload.size);
    return NULL;
}

bool front_attempt_take_written(struct front_transaction *transaction,
                                const struct wire_reply *reply)
{
    struct front_outcome *outcome = &transaction->plan.outcome;
    uint64_t now_ns = front_now_ns(worker_of(transaction));

    if (reply->status == STATUS_OK && transaction->plan.write.code == OP_PUT)
        outcome->version = reply->version;
    if (reply->status == STATUS_OK || front_is_failure(reply->status) ||
        !starts_with_read(transaction)) {
        outcome->status = reply->status;
        return false;
    }

    /* The write's condition failed, so someone has changed the key since it was read. */
    if (transaction->conflicts == 0) {
        transaction->give_up_ns = now_ns + GIVE_UP_MS * NS_PER_MS;
    } else if (now_ns >= transaction->give_up_ns) {
        outcome->status = STATUS_CANCELLED;
        return false;
    }
    transaction->conflicts++;
    return true;
}

void front_attempt_answer(struct front_transaction *transaction)
{
    struct front_slow_run *run = run_of(transaction);
    struct front_slow *slow = &run->slow;
    const struct front_plan *plan = &transaction->plan;
    uint8_t *end = transaction->answer_end;

    if (!end || plan->outcome.status != STATUS_OK)
        end = run->protocol
                  ->answer(front_buffer_room(run->out), slow->request, &plan->outcome,
                           plan->write.value, slow->context->unix_ms)
                  .end;
    front_slow_commit(slow, end);
    run->protocol->count(slow->context, slow->request, &plan->outcome);
    slow->status = plan->outcome.status;
}
