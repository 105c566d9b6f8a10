/* Each node's two clocks. Both drift from true time, and the wall clock is also stepped. */
#include "tests/sim/sim.h"

#define UNIX_START_MS UINT64_C(1800000000000)

/* A lease's margin of a tenth covers two clocks that are each off by WILD_DRIFT_PPM. */
enum { MOST_DRIFT_PPM = 2000, WILD_DRIFT_PPM = 40000, MILLION = 1000000 };

void clock_begin(struct node_clock *clock)
{
    /* The judge can tell little of expiry where copies' clocks differ, so often none does. */
    bool is_set = (sim.managed && sim.seed % 2 == 0) || sim_below(2);
    uint64_t drift_ppm = sim.managed && !is_set ? WILD_DRIFT_PPM : MOST_DRIFT_PPM;

    *clock = (struct node_clock){.boot_ns = sim_below(1000 * NS_PER_S), .step_count = 1};
    clock->rate_ppm = MILLION - drift_ppm + sim_below(2 * drift_ppm + 1);
    clock->steps[0].offset_ms = UNIX_START_MS + sim_below(is_set ? 10 : 100000);
}

static uint64_t drifted_ns(const struct node_clock *clock, uint64_t true_ns)
{
    return true_ns / MILLION * clock->rate_ppm + true_ns % MILLION * clock->rate_ppm / MILLION;
}

uint64_t clock_local_ns(const struct node_clock *clock)
{
    return clock->boot_ns + drifted_ns(clock, MAX(sim.now_ns, clock->wakes_ns) - clock->slept_ns);
}

uint64_t clock_lease_ns(const struct node_clock *clock)
{
    return 2 * clock->boot_ns + drifted_ns(clock, sim.now_ns);
}

void clock_suspend(struct node_clock *clock, uint64_t until_ns)
{
    uint64_t from_ns = MAX(sim.now_ns, clock->wakes_ns);

    clock->wakes_ns = MAX(from_ns, until_ns);
    clock->slept_ns += clock->wakes_ns - from_ns;
}

uint64_t clock_true_ns(const struct node_clock *clock, uint64_t local_ns)
{
    uint64_t now_ns = clock_local_ns(clock);

    if (local_ns == NEVER)
        return NEVER;
    if (local_ns <= now_ns)
        return sim.now_ns;
    /* Two more make up for rounding down twice. */
    return sim.now_ns + (uint64_t)((double)(local_ns - now_ns) * MILLION / clock->rate_ppm) + 2;
}

static uint64_t wall_ms(const struct node_clock *clock, uint32_t step, uint64_t true_ns)
{
    return clock->steps[step].offset_ms + drifted_ns(clock, true_ns) / NS_PER_MS;
}

uint64_t clock_wall_ms(const struct node_clock *clock)
{
    return wall_ms(clock, clock->step_count - 1, sim.now_ns);
}

void clock_step(struct node_clock *clock, int64_t by_ms)
{
    SIM_CHECK(clock->step_count < CLOCK_MOST_STEPS);
    clock->steps[clock->step_count].at_ns = sim.now_ns;
    clock->steps[clock->step_count].offset_ms =
        clock->steps[clock->step_count - 1].offset_ms + by_ms;
    clock->step_count++;
    clock->went_back |= by_ms < 0;
}

struct wall_range clock_wall_range(const struct node_clock *clock, uint64_t from_ns, uint64_t to_ns)
{
    struct wall_range range = {UINT64_MAX, 0};

    for (uint32_t i = 0; i < clock->step_count; i++) {
        uint64_t first_ns = MAX(from_ns, clock->steps[i].at_ns);
        uint64_t last_ns =
            i + 1 < clock->step_count ? MIN(to_ns, clock->steps[i + 1].at_ns) : to_ns;

        if (first_ns > last_ns)
            continue;
        range.least_ms = MIN(range.least_ms, wall_ms(clock, i, first_ns));
        range.most_ms = MAX(range.most_ms, wall_ms(clock, i, last_ns));
    }
    return range;
}
