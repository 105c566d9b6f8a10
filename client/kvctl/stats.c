/* The counters of all nodes as one set, once or as live rates. */
#include <stdio.h>
#include <time.h>

#include "client/kvctl/nodes.h"
#include "client/kvctl/output.h"
#include "client/kvctl/request.h"
#include "proto/base/clock.h"
#include "proto/base/units.h"
#include "proto/placement/member_set.h"

enum { DEFAULT_INTERVAL_MS = 1000, LINES_A_HEADING = 20 };

/* Each node's counters at one moment, or NULL for a node that gave none. */
struct sample {
    uint64_t taken_ns;
    struct node_choice choice;
    size_t node_count;
    size_t missing;
    json_t *nodes[MOST_MEMBERS];
};

/* Makes an empty sample of all the nodes, or of the one that --node names. */
static bool choose_nodes(const struct request *request, struct sample *sample)
{
    *sample = (struct sample){0};
    if (!nodes_choose(request, &sample->choice))
        return false;
    sample->node_count = MIN(sample->choice.count, COUNT_OF(sample->nodes));
    return true;
}

/* Samples the same nodes anew. One that was missing from `before` too is not reported again. */
static void sample_take(kvd_client *client, json_t *kinds, const struct sample *before,
                        struct sample *sample)
{
    sample->taken_ns = clock_now_ns();
    sample->missing = 0;
    for (size_t i = 0; i < sample->node_count; i++) {
        sample->nodes[i] = node_counters(client, sample->choice.first + i, kinds);
        sample->missing += !sample->nodes[i];
        if (!sample->nodes[i] && (!before || before->nodes[i]))
            report("the figures leave out a node: %s", kvd_last_error());
    }
}

static void sample_release(struct sample *sample)
{
    for (size_t i = 0; i < sample->node_count; i++)
        json_decref(sample->nodes[i]);
}

static json_int_t combine(const struct sample *sample, const char *name, json_int_t kind)
{
    json_int_t result = 0;

    for (size_t i = 0; i < sample->node_count; i++) {
        json_int_t value = counter_named(sample->nodes[i], name);

        result =
            kind == KVD_COUNTER_PEAK ? MAX(result, value) : result + MIN(value, INT64_MAX - result);
    }
    return result;
}

/* Node by node, so that one that leaves, returns or restarts makes no spike. */
static double rate_of(const struct sample *before, const struct sample *now, const char *name)
{
    double grown = 0;

    for (size_t i = 0; i < now->node_count; i++) {
        json_int_t step =
            counter_named(now->nodes[i], name) - counter_named(before->nodes[i], name);

        if (before->nodes[i] && step > 0)
            grown += (double)step;
    }
    return grown * NS_PER_S / (double)(now->taken_ns - before->taken_ns);
}

/* With `before`, each total is joined by its rate, as NAME_per_s. */
static json_t *summarize(json_t *kinds, const struct sample *before, const struct sample *now)
{
    json_t *figures = json_object();

    for (void *at = json_object_iter(kinds); at; at = json_object_iter_next(kinds, at)) {
        const char *name = json_object_iter_key(at);
        json_int_t kind = json_integer_value(json_object_iter_value(at));
        char rate_name[256];

        json_object_set_new(figures, name, json_integer(combine(now, name, kind)));
        snprintf(rate_name, sizeof rate_name, "%s_per_s", name);
        if (before && kind == KVD_COUNTER_TOTAL)
            json_object_set_new(figures, rate_name, json_real(rate_of(before, now, name)));
    }
    json_object_set_new(figures, "nodes", json_integer((json_int_t)now->node_count));
    json_object_set_new(figures, "nodes_down", json_integer((json_int_t)now->missing));
    return figures;
}

static bool counts_bytes(const char *name)
{
    return strstr(name, "memory") || strstr(name, "bytes") || strstr(name, "gpu_") == name ||
           strcmp(name, "disk_used") == 0 || strcmp(name, "disk_limit") == 0;
}

static void print_figures(json_t *figures)
{
    for (void *at = json_object_iter(figures); at; at = json_object_iter_next(figures, at)) {
        const char *name = json_object_iter_key(at);
        json_int_t value = json_integer_value(json_object_iter_value(at));
        char size[UNITS_TEXT_SIZE];

        if (value >= 1024 && counts_bytes(name))
            printf("%-20s %lld (%s)\n", name, value, units_format_bytes(size, (uint64_t)value));
        else
            printf("%-20s %lld\n", name, value);
    }
}

static double rate_named(const json_t *figures, const char *name)
{
    return json_real_value(json_object_get(figures, name));
}

static void print_rates(const json_t *figures, uint64_t line)
{
    double hits = rate_named(figures, "hits_per_s");
    double lookups = hits + rate_named(figures, "misses_per_s");
    double bulk =
        rate_named(figures, "bulk_bytes_in_per_s") + rate_named(figures, "bulk_bytes_out_per_s");
    char hit_share[16] = "-";
    char bulk_text[UNITS_TEXT_SIZE];
    char memory[UNITS_TEXT_SIZE];

    if (line % LINES_A_HEADING == 0)
        printf("%10s %10s %10s %6s %8s %10s %11s %10s %8s\n", "ops/s", "gets/s", "puts/s", "hits",
               "evict/s", "bulk/s", "keys", "memory", "sessions");
    if (lookups > 0)
        snprintf(hit_share, sizeof hit_share, "%.1f%%", 100 * hits / lookups);
    printf("%10.0f %10.0f %10.0f %6s %8.0f %10s %11lld %10s %8lld\n",
           rate_named(figures, "ops_per_s"), rate_named(figures, "gets_per_s"),
           rate_named(figures, "puts_per_s"), hit_share, rate_named(figures, "evictions_per_s"),
           units_format_bytes(bulk_text, (uint64_t)bulk), counter_named(figures, "keys"),
           units_format_bytes(memory, (uint64_t)counter_named(figures, "memory_used")),
           counter_named(figures, "sessions"));
}

struct watch_plan {
    uint64_t interval_ms;
    uint64_t lines;
};

static bool read_plan(const struct request *request, struct watch_plan *plan)
{
    const char *interval = request->options[OPTION_INTERVAL];
    const char *count = request->options[OPTION_COUNT];
    struct error err;

    *plan = (struct watch_plan){DEFAULT_INTERVAL_MS, UINT64_MAX};
    if (interval && !request_parse_time("--interval", interval, &plan->interval_ms))
        return false;
    if (count && units_parse_size(count, &plan->lines, &err) != STATUS_OK)
        report("--count: %s", err.text);
    else if ((interval || count) && !request->options[OPTION_WATCH])
        report("--interval and --count belong to --watch; add it");
    else if (plan->interval_ms == 0 || plan->lines == 0)
        report("--interval and --count must be above 0");
    else
        return true;
    return false;
}

/* Leaves the last sample in *sample. Returns false if the chosen node has left the cluster. */
static bool watch(const struct request *request, const struct watch_plan *plan, json_t *kinds,
                  struct sample *sample)
{
    struct timespec pause = {.tv_sec = (time_t)(plan->interval_ms / 1000),
                             .tv_nsec = (long)(plan->interval_ms % 1000 * NS_PER_MS)};

    for (uint64_t line = 0; line < plan->lines && output_flush(); line++) {
        if (nodes_have_changed(request->client, &sample->choice)) {
            sample_release(sample);
            if (!choose_nodes(request, sample))
                return false;
        }
        struct sample before = *sample;

        nanosleep(&pause, NULL);
        sample_take(request->client, kinds, &before, sample);
        json_t *figures = summarize(kinds, &before, sample);
        if (request->options[OPTION_JSON])
            output_json(json_incref(figures));
        else
            print_rates(figures, line);
        json_decref(figures);
        sample_release(&before);
    }
    return true;
}

int command_stats(struct request *request)
{
    struct watch_plan plan;
    struct sample sample;

    if (!read_plan(request, &plan))
        return EXIT_USAGE;
    int status = request_connect(request);
    if (status != EXIT_OK)
        return status;
    if (!choose_nodes(request, &sample))
        return EXIT_USAGE;

    json_t *kinds = json_object();
    sample_take(request->client, kinds, NULL, &sample);
    if (request->options[OPTION_WATCH]) {
        status = watch(request, &plan, kinds, &sample) ? EXIT_OK : EXIT_FAILED;
    } else if (sample.missing < sample.node_count) {
        json_t *figures = summarize(kinds, NULL, &sample);
        if (request->options[OPTION_JSON])
            output_json(json_incref(figures));
        else
            print_figures(figures);
        json_decref(figures);
    }
    json_decref(kinds);
    sample_release(&sample);
    return sample.missing == 0 ? status : EXIT_FAILED;
}
