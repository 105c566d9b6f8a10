/* Operations in order, linked through their `internal` field. Each is in one queue at a time. */
#pragma once

#include <stdbool.h>

#include "client/lib/include/kvd.h"

struct op_queue {
    void *head;
    void **tail;
};

static inline void op_queue_init(struct op_queue *queue)
{
    queue->head = NULL;
    queue->tail = &queue->head;
}

static inline void op_queue_push(struct op_queue *queue, kvd_op *op)
{
    op->internal = NULL;
    *queue->tail = op;
    queue->tail = &op->internal;
}

/* Moves all of `from` to the end of `to`. */
static inline void op_queue_join(struct op_queue *to, struct op_queue *from)
{
    if (!from->head)
        return;
    *to->tail = from->head;
    to->tail = from->tail;
    op_queue_init(from);
}

/* NULL if it is empty. */
static inline kvd_op *op_queue_pop(struct op_queue *queue)
{
    kvd_op *op = queue->head;

    if (op) {
        queue->head = op->internal;
        if (!queue->head)
            queue->tail = &queue->head;
    }
    return op;
}

typedef void op_visitor(void *context, const kvd_op *op);

static inline void op_queue_visit(const struct op_queue *queue, op_visitor *visit, void *context)
{
    for (const kvd_op *op = queue->head; op; op = op->internal)
        visit(context, op);
}
