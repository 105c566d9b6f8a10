#include "client/kvbench/result.h"

#include <stdio.h>

#include "proto/base/clock.h"

static size_t find_counter(const struct result *result, const char *name)
{
    size_t i = 0;

    while (i < result->counter_count && strcmp(result->counters[i].name, name) != 0)
        i++;
    return i;
}

void result_add_counter(struct result *result, const char *name, uint64_t value)
{
    size_t i = find_counter(result, name);

    if (i == RESULT_MAX_COUNTERS)
        return;
    if (i == result->counter_count)
        snprintf(result->counters[result->counter_count++].name, RESULT_NAME_SIZE, "%s", name);
    result->counters[i].value += value;
}

uint64_t result_counter(const struct result *result, const char *name)
{
    size_t i = find_counter(result, name);

    return i < result->counter_count ? result->counters[i].value : 0;
}

void result_merge(struct result *sum, const struct result *more)
{
    if (sum->errors == 0)
        sum->first_error = more->first_error;
    if (sum->wrong == 0)
        sum->first_wrong = more->first_wrong;
    sum->requests += more->requests;
    sum->gets += more->gets;
    sum->bytes += more->bytes;
    sum->misses += more->misses;
    sum->blocks += more->blocks;
    sum->leading_hits += more->leading_hits;
    sum->errors += more->errors;
    sum->unknown += more->unknown;
    sum->wrong += more->wrong;
    for (size_t i = 0; i < more->counter_count; i++)
        result_add_counter(sum, more->counters[i].name, more->counters[i].value);
    latency_merge(&sum->latency, &more->latency);
}

static double ratio(double amount, uint64_t per)
{
    return per > 0 ? amount / (double)per : 0;
}

double result_seconds(const struct result *result)
{
    return ratio((double)result->elapsed_ns, NS_PER_S);
}

double result_ops_per_s(const struct result *result)
{
    return ratio((double)result->latency.count * NS_PER_S, result->elapsed_ns);
}

double result_gb_per_s(const struct result *result)
{
    return ratio((double)result->bytes, result->elapsed_ns);
}

double result_ops_per_frame(const struct result *result)
{
    return ratio((double)result->requests, result_counter(result, "frames_sent"));
}

double result_miss_ratio(const struct result *result)
{
    return ratio((double)result->misses, result->gets);
}

double result_leading_hit_ratio(const struct result *result)
{
    return result->blocks ? (double)result->leading_hits / (double)result->blocks : 0;
}

double result_mean_ns(const struct result *result)
{
    return ratio(result->latency.sum_ns, result->latency.count);
}
