/* What a phase measured. */
#pragma once

#include "client/kvbench/latency.h"
#include "proto/base/error.h"

enum { RESULT_MAX_COUNTERS = 32, RESULT_NAME_SIZE = 32 };

struct named_count {
    char name[RESULT_NAME_SIZE];
    uint64_t value;
};

/* The operations are the latency's samples. */
struct result {
    uint64_t elapsed_ns;
    uint64_t requests; /* more than the operations where a PUT follows a GET */
    uint64_t gets;
    uint64_t bytes; /* of values */
    uint64_t misses;
    uint64_t blocks;       /* of a trace of blocks */
    uint64_t leading_hits; /* among those: the ones before their request's first miss */
    uint64_t errors;
    uint64_t unknown; /* measured writes with KVD_OUTCOME_UNKNOWN, which are not among the errors */
    uint64_t wrong;
    struct error first_error;
    struct error first_wrong;
    size_t counter_count;
    struct named_count counters[RESULT_MAX_COUNTERS]; /* the handles' own */
    struct latency latency;
};

/* Adds all but the time. */
void result_merge(struct result *sum, const struct result *more);

void result_add_counter(struct result *result, const char *name, uint64_t value);
uint64_t result_counter(const struct result *result, const char *name);

double result_seconds(const struct result *result);
double result_ops_per_s(const struct result *result);
double result_gb_per_s(const struct result *result);
double result_ops_per_frame(const struct result *result);
double result_miss_ratio(const struct result *result);
double result_leading_hit_ratio(const struct result *result);
double result_mean_ns(const struct result *result);
