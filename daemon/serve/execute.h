/* Runs any one operation, and appends its reply. The pipeline does the plainest ones itself. */
#pragma once

#include "daemon/serve/lane_private.h"
#include "daemon/store/store.h"

/*
 * ack is the last request frame that is done once this operation is. Unless it returns
 * STALL_NONE, the operation has not run.
 */
enum stall execute_op(struct lane_private *lane, const struct wire_op *op,
                      const struct lookup *lookup, uint32_t ack);
