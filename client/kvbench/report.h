/* Results on standard output, for people and as JSON. */
#pragma once

#include <jansson.h>

#include "client/kvbench/runner_pool.h"

void report_summary(const struct runner_pool *pool, const struct result *result);

void report_sweep_heading(const struct runner_pool *pool);
void report_sweep_row(uint64_t value_size, const struct result *get, const struct result *put);

/* Each returns a new reference, or NULL if memory is short. */
json_t *report_json(const char *transport, const struct result *result);
json_t *report_json_settings(const struct options *options);
