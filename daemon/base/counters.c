#include "daemon/base/counters.h"

const struct counter_row counter_table[] = {
#define AS_ROW(name, kind, help) {#name, COUNTER_##kind, help, offsetof(struct counters, name)},
    COUNTERS(AS_ROW)
#undef AS_ROW
};

const size_t counter_count = COUNT_OF(counter_table);

static void accumulate(_Atomic uint64_t *sum, const _Atomic uint64_t *more, enum counter_kind kind)
{
    uint64_t a = counter_read(sum);
    uint64_t b = counter_read(more);

    counter_set(sum, kind == COUNTER_PEAK ? MAX(a, b) : a + b);
}

static void accumulate_histogram(struct histogram *sum, const struct histogram *more)
{
    for (int i = 0; i < HISTOGRAM_BUCKETS; i++)
        accumulate(&sum->buckets[i], &more->buckets[i], COUNTER_TOTAL);
    accumulate(&sum->sum_ns, &more->sum_ns, COUNTER_TOTAL);
}

void counters_accumulate(struct counters *sum, const struct counters *more)
{
#define AS_STEP(name, kind, help) accumulate(&sum->name, &more->name, COUNTER_##kind);
    COUNTERS(AS_STEP)
#undef AS_STEP
#define AS_STEP(kind) accumulate(&sum->requests.kind, &more->requests.kind, COUNTER_TOTAL);
    REQUEST_KINDS(AS_STEP)
#undef AS_STEP
#define AS_STEP(name, help) accumulate_histogram(&sum->name##_time, &more->name##_time);
    HISTOGRAMS(AS_STEP)
#undef AS_STEP
}
