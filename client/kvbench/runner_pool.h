/* All the runners of one plan, and the threads that run them. Only the main thread calls it. */
#pragma once

#include "client/kvbench/runner.h"

struct runner_pool {
    struct plan plan;
    struct runner *runners;
    void **idle_handles;
    size_t idle_count;
    char transport[RESULT_NAME_SIZE];
};

/* Connects everything. Call runner_pool_close() whatever this returns. */
enum status runner_pool_open(struct runner_pool *pool, const struct options *options,
                             struct error *err);
void runner_pool_close(struct runner_pool *pool);

/* Runs a phase and shows its progress. Failed operations are in the result, not in the status. */
enum status runner_pool_run(struct runner_pool *pool, enum phase phase, struct result *result,
                            struct error *err);

/*
 * After this, the first SIGINT or SIGTERM ends any phase early, except one that deletes keys.
 * The second ends the process.
 */
void catch_interrupts(void);
bool was_interrupted(void);
