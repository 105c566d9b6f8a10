/* A phase's progress on standard error: one line on a terminal, and a line a second elsewhere. */
#pragma once

#include "client/kvbench/runner.h"

struct progress {
    const struct options *options;
    enum phase phase;
    uint64_t keys;
    bool terminal;
    uint64_t began_ns;
    uint64_t shown_ns;
    uint64_t shown_ops;
};

struct progress progress_begin(const struct plan *plan);
void progress_show(struct progress *progress, uint64_t ops);
void progress_end(const struct progress *progress, const struct result *result);
