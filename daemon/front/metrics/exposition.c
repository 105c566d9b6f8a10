#include "daemon/front/metrics/exposition.h"

#include <inttypes.h>

#include "daemon/base/process.h"
#include "proto/base/clock.h"
#include "proto/base/version.h"

enum { NAME_SIZE = 96 };

static void write_heading(const char *name, const char *type, const char *help, FILE *out)
{
    fprintf(out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void write_seconds(uint64_t ns, FILE *out)
{
    fprintf(out, "%" PRIu64 ".%09" PRIu64, ns / NS_PER_S, ns % NS_PER_S);
}

/* Prometheus wants times in seconds, and _total after what only grows. */
static void write_counter(const struct counter_row *row, uint64_t value, FILE *out)
{
    const char *unit = strrchr(row->name, '_');
    bool in_ms = unit && strcmp(unit, "_ms") == 0;
    bool grows = row->kind == COUNTER_TOTAL;
    int length = (int)(in_ms ? (size_t)(unit - row->name) : strlen(row->name));
    char name[NAME_SIZE];

    snprintf(name, sizeof name, "kvd_%.*s%s%s", length, row->name, in_ms ? "_seconds" : "",
             grows ? "_total" : "");
    write_heading(name, grows ? "counter" : "gauge", row->help, out);
    fprintf(out, "%s ", name);
    if (in_ms)
        write_seconds(value * NS_PER_MS, out);
    else
        fprintf(out, "%" PRIu64, value);
    fputc('\n', out);
}

static void write_histogram(const char *name, const char *help, const struct histogram *histogram,
                            FILE *out)
{
    uint64_t count = 0;

    write_heading(name, "histogram", help, out);
    for (int i = 0; i < HISTOGRAM_BUCKETS; i++) {
        count += counter_read(&histogram->buckets[i]);
        fprintf(out, "%s_bucket{le=\"", name);
        if (i < HISTOGRAM_BUCKETS - 1)
            write_seconds(UINT64_C(1) << (i + HISTOGRAM_FIRST_SHIFT), out);
        else
            fputs("+Inf", out);
        fprintf(out, "\"} %" PRIu64 "\n", count);
    }
    fprintf(out, "%s_sum ", name);
    write_seconds(counter_read(&histogram->sum_ns), out);
    fprintf(out, "\n%s_count %" PRIu64 "\n", name, count);
}

static void write_kinds(const struct counters *counters, FILE *out)
{
    write_heading("kvd_requests_total", "counter",
                  "Operations of each kind, whatever their outcome.", out);
    fprintf(out, "kvd_requests_total{kind=\"get\"} %" PRIu64 "\n", counter_read(&counters->gets));
#define AS_LINE(kind)                                                                              \
    fprintf(out, "kvd_requests_total{kind=\"" #kind "\"} %" PRIu64 "\n",                           \
            counter_read(&counters->requests.kind));
    REQUEST_KINDS(AS_LINE)
#undef AS_LINE
}

static void write_users(const struct exposition *exposition, FILE *out)
{
    const struct user_totals *end = exposition->users + exposition->user_count;

    write_heading("kvd_user_ops_total", "counter",
                  "Operations on keys, by user. The administrator's have the name \"(admin)\".",
                  out);
    for (const struct user_totals *at = exposition->users; at < end; at++)
        fprintf(out, "kvd_user_ops_total{user=\"%s\"} %" PRIu64 "\n",
                at->name[0] ? at->name : "(admin)", at->ops);
    write_heading("kvd_user_denied_total", "counter", "Operations that a user's rule has denied.",
                  out);
    for (const struct user_totals *at = exposition->users; at < end; at++)
        fprintf(out, "kvd_user_denied_total{user=\"%s\"} %" PRIu64 "\n",
                at->name[0] ? at->name : "(admin)", at->denials);
}

static void write_members(const struct exposition *exposition, FILE *out)
{
    write_heading("kvd_member_up", "gauge", "1 while this node hears from that member.", out);
    for (uint32_t i = 0; i < exposition->members.count; i++)
        fprintf(out, "kvd_member_up{member=\"%s\"} %d\n", exposition->members.names[i],
                !(exposition->silent_members >> i & 1));
}

/* These have the names that Prometheus's own libraries give them. */
static void write_process(FILE *out)
{
    struct process_usage usage = process_measure();

    write_heading("process_cpu_seconds_total", "counter", "User and system CPU time.", out);
    fputs("process_cpu_seconds_total ", out);
    write_seconds(usage.cpu_ns, out);
    fputc('\n', out);
    write_heading("process_resident_memory_bytes", "gauge", "Memory that is in RAM.", out);
    fprintf(out, "process_resident_memory_bytes %" PRIu64 "\n", usage.resident_bytes);
    write_heading("process_virtual_memory_bytes", "gauge", "Memory that is mapped.", out);
    fprintf(out, "process_virtual_memory_bytes %" PRIu64 "\n", usage.virtual_bytes);
}

void exposition_write(const struct exposition *exposition, FILE *out)
{
    const struct counters *counters = exposition->counters;

    write_heading("kvd_info", "gauge", "The version and the names of this node.", out);
    fprintf(out, "kvd_info{version=\"%s\",cluster=\"%s\",node=\"%s\"} 1\n", KVD_VERSION,
            exposition->cluster, exposition->node);
    write_heading("kvd_stalled", "gauge", "1 while some worker makes no progress.", out);
    fprintf(out, "kvd_stalled %d\n", exposition->stalled);

    for (size_t i = 0; i < counter_count; i++)
        write_counter(&counter_table[i], counter_of(counters, &counter_table[i]), out);
    write_kinds(counters, out);
    write_users(exposition, out);
    write_members(exposition, out);
    write_process(out);
#define AS_CALL(name, help)                                                                        \
    write_histogram("kvd_" #name "_seconds", help, &counters->name##_time, out);
    HISTOGRAMS(AS_CALL)
#undef AS_CALL
}
