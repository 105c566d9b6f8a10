/* Runs any one operation, and appends its reply. The pipeline does the plainest ones itself. */
#pragma once

#include "daemon/serve/lane_private.h"
#include "daemon/store/store.h"

/* Whether the operation may make a change, or see changes to other keys than its own. */
static inline bool execute_may_see_news(uint32_t code)
{
    return code == OP_PUT || code == OP_DELETE || (code >= OP_TOUCH && code <= OP_CLEAR) ||
           code == OP_RESERVE; /* which may evict */
}

/*
 * ack is the last request frame that is done once this operation is. Unless it returns
 * STALL_NONE, the operation has not run.
 */
enum stall execute_op(struct lane_private *lane, const struct wire_op *op,
                      const struct lookup *lookup, uint32_t ack);

/* What a write stores, if it runs at this Unix time. */
static inline struct item execute_item_of(const struct wire_op *op, uint64_t now_ms)
{
    uint64_t latest_ms = INT64_MAX;

    return (struct item){.value = op->value.data,
                         .size = (uint32_t)op->value.size,
                         .flags = op->flags,
                         .marks = op->marks,
                         .expires_at_ms = op->ttl_ms ? now_ms + MIN(op->ttl_ms, latest_ms - now_ms)
                                                     : MIN(op->expires_at_ms, latest_ms)};
}
