/* Samples of the keys that a worker's clients use, which are taken only while a lane asks. */
#pragma once

#include "daemon/serve/lane_private.h"

/* Runs OP_SAMPLE. */
enum status sampling_answer(struct lane_private *lane, const struct wire_op *op,
                            struct encoder *payload, struct wire_reply *reply);

/* Ends the sampling that nobody asks about any more. Returns whether any goes on. */
bool sampling_tend(struct worker_private *worker);

void sampling_note(struct worker_private *worker, struct bytes key);

/* For a lane that closes. */
void sampling_end(struct lane_private *lane);
