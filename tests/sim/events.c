/* Records what clients saw and what befell the nodes, and has each key's history judged. */
#include "tests/sim/sim.h"

struct timed_event {
    struct event event;
    uint64_t began_ns;
    uint64_t ended_ns;
};

static struct timed_event events[HISTORY_MOST_EVENTS];
static uint32_t event_count;
static uint64_t stamps;

struct event *events_begin(uint32_t line, uint32_t key, enum action action)
{
    SIM_CHECK(event_count < HISTORY_MOST_EVENTS);
    struct timed_event *timed = &events[event_count++];

    *timed = (struct timed_event){.event = {.id = event_count,
                                            .line = line,
                                            .key = key,
                                            .action = action,
                                            .status = KVD_PENDING,
                                            .began = ++stamps},
                                  .began_ns = sim.now_ns};
    return &timed->event;
}

void events_end(struct event *event, kvd_status status)
{
    event->status = status;
    event->ended = ++stamps;
    CONTAINER_OF(event, struct timed_event, event)->ended_ns = sim.now_ns;
}

const struct event *events_find(uint64_t id)
{
    return id >= 1 && id <= event_count ? &events[id - 1].event : NULL;
}

void events_befall_keys(const struct sim_node *node, enum action action)
{
    for (uint32_t key = 0; key < sim.key_count; key++)
        if (key_node(key) == node)
            events_end(events_begin(LINE_NODES, key, action), KVD_OK);
}

void events_are_safe(const struct sim_node *node, uint64_t from_ns, uint64_t to_ns)
{
    for (struct timed_event *timed = events; timed < events + event_count; timed++)
        if (timed->event.status == KVD_OK && timed->began_ns >= from_ns &&
            timed->ended_ns <= to_ns && key_node(timed->event.key) == node)
            timed->event.safe = true;
}

static void read_clock(struct timed_event *timed, const struct node_clock *clock)
{
    uint64_t last_ns = event_floats(&timed->event) ? sim.now_ns : timed->ended_ns;
    struct wall_range range = clock_wall_range(clock, timed->began_ns, last_ns);

    timed->event.earliest_ms = range.least_ms;
    timed->event.latest_ms = range.most_ms;
    timed->event.peak_ms = clock_wall_range(clock, 0, last_ns).most_ms;
}

static void check_key(uint32_t key)
{
    static const struct event *own[HISTORY_MOST_EVENTS];
    const struct node_clock *clock = &key_node(key)->clock;
    struct key_history history = {
        .events = own, .counter = key < SIM_COUNTERS, .clock_goes_back = clock->went_back};

    for (struct timed_event *timed = events; timed < events + event_count; timed++) {
        if (timed->event.key == key) {
            read_clock(timed, clock);
            own[history.count++] = &timed->event;
        }
    }
    bool linearizable = history_is_linearizable(&history);
    if (linearizable && history_has_sound_versions(&history))
        return;
    history_print(&history);
    sim_fail("the history of key %u %s", key,
             linearizable ? "disagrees on a version" : "is not linearizable");
}

void events_check(void)
{
    for (uint32_t key = 0; key < sim.key_count; key++)
        check_key(key);
    event_count = 0;
}
