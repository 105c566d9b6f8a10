#include "client/kvbench/report.h"

static void set_count(json_t *object, const char *name, uint64_t count)
{
    json_object_set_new(object, name, json_integer((json_int_t)count));
}

static void set_real(json_t *object, const char *name, double number)
{
    json_object_set_new(object, name, json_real(number));
}

static json_t *describe_latency(const struct result *result)
{
    json_t *object = json_object();

    set_count(object, "mean", (uint64_t)result_mean_ns(result));
    set_count(object, "p50", latency_quantile(&result->latency, 0.5));
    set_count(object, "p90", latency_quantile(&result->latency, 0.9));
    set_count(object, "p99", latency_quantile(&result->latency, 0.99));
    set_count(object, "p999", latency_quantile(&result->latency, 0.999));
    set_count(object, "max", result->latency.max_ns);
    return object;
}

json_t *report_json(const char *transport, const struct result *result)
{
    json_t *object = json_pack("{ss}", "transport", transport);
    json_t *counters = json_object();

    set_count(object, "ops", result->latency.count);
    set_real(object, "seconds", result_seconds(result));
    set_real(object, "ops_per_s", result_ops_per_s(result));
    set_real(object, "gb_per_s", result_gb_per_s(result));
    set_count(object, "gets", result->gets);
    set_count(object, "puts", result->requests - result->gets);
    set_count(object, "misses", result->misses);
    set_real(object, "miss_ratio", result_miss_ratio(result));
    if (result->blocks > 0) {
        set_count(object, "blocks", result->blocks);
        set_count(object, "leading_hits", result->leading_hits);
        set_real(object, "leading_hit_ratio", result_leading_hit_ratio(result));
    }
    set_count(object, "errors", result->errors);
    set_count(object, "unknown", result->unknown);
    set_count(object, "wrong", result->wrong);
    set_real(object, "longest_pause_ms", (double)result->latency.max_ns / NS_PER_MS);
    set_count(object, "retransmits", result_counter(result, "retransmits"));
    set_real(object, "ops_per_frame", result_ops_per_frame(result));
    json_object_set_new(object, "latency_ns", describe_latency(result));
    for (size_t i = 0; i < result->counter_count; i++)
        set_count(counters, result->counters[i].name, result->counters[i].value);
    json_object_set_new(object, "counters", counters);
    if (result->errors > 0)
        json_object_set_new(object, "first_error", json_string(result->first_error.text));
    if (result->wrong > 0)
        json_object_set_new(object, "first_wrong", json_string(result->first_wrong.text));
    return object;
}

json_t *report_json_settings(const struct options *options)
{
    json_t *object = json_object();

    if (!options->trace) {
        set_count(object, "keys", options->keys);
        set_count(object, "key_size", options->key_size);
    }
    set_count(object, "value_min", options->value_min);
    set_count(object, "value_max", options->value_max);
    set_count(object, "threads", options->threads);
    set_count(object, "connections", options->connections);
    set_count(object, "depth", options->depth);
    set_count(object, "seed", options->seed);
    return object;
}
