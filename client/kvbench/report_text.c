#include <inttypes.h>

#include "client/kvbench/figure.h"
#include "client/kvbench/report.h"

#define NOTABLE_PAUSE_NS (100 * NS_PER_MS)

enum { BAR_WIDTH = 40, OCTAVES = 63 };

static void print_workload(const struct options *o)
{
    if (o->trace)
        printf("workload    a trace%s", o->of_blocks ? " of blocks" : "");
    else
        printf("workload    %s keys of %" PRIu64 " B", COUNT_TEXT(o->keys),
               o->prefix.size + o->key_size);
    printf(", values of %s", BYTES_TEXT(o->value_min));
    if (o->value_min < o->value_max)
        printf(" to %s", BYTES_TEXT(o->value_max));
    if (o->buffers == BUFFERS_GPU)
        printf(" on GPU %" PRIu64, o->gpu_device);
    if (!o->trace) {
        static const char *const names[] = {"uniform", "zipf", "sequential", "latest"};
        printf(", %g%% GET%s, %s", o->reads, o->read_before_write ? ", else GET then PUT" : "",
               names[o->distribution]);
        if (o->distribution == DIST_ZIPF)
            printf(" %g", o->theta);
    }
    putchar('\n');
}

static void print_client(const struct runner_pool *pool)
{
    const struct options *o = &pool->plan.options;

    printf("client      %s, %" PRIu64 " thread%s, depth %" PRIu64, pool->transport, o->threads,
           o->threads == 1 ? "" : "s", o->depth);
    if (o->connections > 1)
        printf(" over %" PRIu64 " connections", o->connections);
    if (o->idle_sessions > 0)
        printf(", %s idle sessions", COUNT_TEXT(o->idle_sessions));
    if (o->rate > 0)
        printf(", asking for %s a second", RATE_TEXT((double)o->rate));
    putchar('\n');
}

static void print_histogram(const struct latency *latency)
{
    uint64_t counts[OCTAVES];
    uint64_t highest = 0;
    uint64_t seen = 0;

    for (int power = 0; power < OCTAVES; power++) {
        counts[power] = latency_octave(latency, power);
        highest = MAX(highest, counts[power]);
    }
    printf("\n%10s %15s %9s\n", "under", "operations", "so far");
    for (int power = 0; power < OCTAVES && seen < latency->count; power++) {
        seen += counts[power];
        if (seen == 0)
            continue;
        printf("%10s %15s %8.3f%%", TIME_TEXT(UINT64_C(2) << power), COUNT_TEXT(counts[power]),
               100 * (double)seen / (double)latency->count);
        int width = (int)((double)counts[power] / (double)highest * BAR_WIDTH + 0.5);
        printf("%.*s\n", width ? width + 2 : 0, "  ########################################");
    }
}

void report_summary(const struct runner_pool *pool, const struct result *r)
{
    const struct latency *latency = &r->latency;

    print_workload(&pool->plan.options);
    print_client(pool);
    if (latency->count == 0)
        return;
    printf("rate        %s operations a second, %.3f GB/s of values\n",
           RATE_TEXT(result_ops_per_s(r)), result_gb_per_s(r));
    printf("operations  %s in %s, %.1f a frame\n", COUNT_TEXT(latency->count),
           TIME_TEXT(r->elapsed_ns), result_ops_per_frame(r));
    printf("outcome     %s misses (%.2f%% of GETs), %s errors, %s retransmits",
           COUNT_TEXT(r->misses), 100 * result_miss_ratio(r), COUNT_TEXT(r->errors),
           COUNT_TEXT(result_counter(r, "retransmits")));
    if (pool->plan.options.verify)
        printf(", %s wrong", COUNT_TEXT(r->wrong));
    if (r->blocks > 0)
        printf("\nprefixes    %s leading hits (%.2f%% of %s blocks)", COUNT_TEXT(r->leading_hits),
               100 * result_leading_hit_ratio(r), COUNT_TEXT(r->blocks));
    printf("\nlatency     p50 %s, p99 %s, p99.9 %s, max %s\n",
           TIME_TEXT(latency_quantile(latency, 0.5)), TIME_TEXT(latency_quantile(latency, 0.99)),
           TIME_TEXT(latency_quantile(latency, 0.999)), TIME_TEXT(latency->max_ns));
    if (latency->max_ns >= NOTABLE_PAUSE_NS || r->unknown > 0)
        printf("pause       %s at the longest, and %s writes of unknown outcome\n",
               TIME_TEXT(latency->max_ns), COUNT_TEXT(r->unknown));
    print_histogram(latency);
}

void report_sweep_heading(const struct runner_pool *pool)
{
    printf("%-9s %10s %9s %9s   %10s %9s %9s\n", pool->transport, "GET op/s", "GB/s", "p50",
           "PUT op/s", "GB/s", "p50");
}

void report_sweep_row(uint64_t value_size, const struct result *get, const struct result *put)
{
    printf("%-9s %10s %9.3f %9s   %10s %9.3f %9s\n", BYTES_TEXT(value_size),
           RATE_TEXT(result_ops_per_s(get)), result_gb_per_s(get),
           TIME_TEXT(latency_quantile(&get->latency, 0.5)), RATE_TEXT(result_ops_per_s(put)),
           result_gb_per_s(put), TIME_TEXT(latency_quantile(&put->latency, 0.5)));
    fflush(stdout);
}
