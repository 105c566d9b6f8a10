/*
 * The steps of a transaction that do not depend on how its operations travel. One *attempt* reads,
 * plans, and writes if the key is still as it was read. A request that is one write only writes.
 *
 * A step that finds no room in the output sets the run's room_wanted. Nothing has happened then,
 * and the transaction must end without an answer.
 *
 * Threads: that of the worker where the transaction is.
 */
#pragma once

#include "daemon/front/engine/slow_private.h"

static inline struct front_slow_run *run_of(struct front_transaction *transaction)
{
    return CONTAINER_OF(transaction, struct front_slow_run, transaction);
}

static inline struct front_worker *worker_of(struct front_transaction *transaction)
{
    return front_worker_of(run_of(transaction)->slow.context);
}

static inline bool starts_with_read(struct front_transaction *transaction)
{
    return run_of(transaction)->slow.request->kind != FRONT_WRITE;
}

/* Leaves the attempt's first operation in plan.write, even if that is a read. */
void front_attempt_begin(struct front_transaction *transaction);

/* Returns room in the output for an answer and this many bytes more, or NULL. */
uint8_t *front_attempt_reserve(struct front_transaction *transaction, size_t value_size);

/*
 * Plans what follows the read, and copies its value to where the plan wants it. If the reply lacks
 * a value that is wanted, the result is the place for it, and otherwise NULL.
 */
uint8_t *front_attempt_take_read(struct front_transaction *transaction,
                                 const struct wire_reply *reply);

/* Whether plan.write is to be sent. */
static inline bool front_attempt_writes(const struct front_transaction *transaction)
{
    return transaction->plan.write.code != 0 && transaction->plan.outcome.status == STATUS_OK;
}

/*
 * Whether plan.write is a touch. A touch leaves the version as it is, so its condition cannot show
 * that another one has changed the marks since the read. It may therefore be sent only from the
 * queue of the key's updates, or two clients could both be told that they were the first.
 */
static inline bool front_attempt_touches(const struct front_transaction *transaction)
{
    return front_attempt_writes(transaction) && transaction->plan.write.code == OP_TOUCH;
}

/* Returns whether another attempt is needed. If not, plan.outcome is final. */
bool front_attempt_take_written(struct front_transaction *transaction,
                                const struct wire_reply *reply);

/* Adds the answer for plan.outcome to the output. */
void front_attempt_answer(struct front_transaction *transaction);
