/* What a runner's next operations are. */
#pragma once

#include "client/kvbench/runner.h"

/*
 * Gives up to count idle operations their type, key, size and start time, and returns how many
 * it did. A trace gives fewer where its next key is still in flight, and at its end.
 */
size_t workload_fill(struct runner *runner, struct connection *connection, kvd_op **ops,
                     size_t count, uint64_t now_ns);

/* Whether a completed operation may need workload_follow(). */
bool workload_has_sequels(const struct runner *runner);

/* Turns a completed GET into the PUT that follows it, or returns false if none does. */
bool workload_follow(struct runner *runner, kvd_op *op);

/*
 * How many keys there are to delete, as far as this runner knows. They are a trace's remembered
 * keys, or else those with a lower number, which takes in the ones that workload d has added.
 */
uint64_t workload_keys_used(const struct runner *runner);
