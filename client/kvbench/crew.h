/* All the runners of one plan, and the threads that run them. Threads: the main one. */
#pragma once

#include "client/kvbench/runner.h"

struct crew {
    struct plan plan;
    struct runner *runners;
    void **idle_handles;
    size_t idle_count;
    char transport[RESULT_NAME_SIZE];
};

/* Connects everything. Call crew_close() whatever this returns. */
enum status crew_open(struct crew *crew, const struct options *options, struct error *err);
void crew_close(struct crew *crew);

/* Runs a phase and shows its progress. Failed operations are in the result, not in the status. */
enum status crew_run(struct crew *crew, enum phase phase, struct result *result, struct error *err);

/* Makes the first SIGINT or SIGTERM cut short all but deleting, and the second end the process. */
void crew_catch_interrupts(void);
bool crew_interrupted(void);
