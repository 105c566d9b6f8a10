/* Records what clients saw and what befell the nodes, and has each key's history judged. */
#include <stdio.h>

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
    sim_trace("#%u begins: line %u, key %u, action %d", event_count, line, key, action);
    return &timed->event;
}

void events_end(struct event *event, kvd_status status)
{
    event->status = status;
    event->ended = ++stamps;
    sim_trace("#%u ends: %s", event->id, kvd_strerror(status));
    CONTAINER_OF(event, struct timed_event, event)->ended_ns = sim.now_ns;
}

const struct event *events_find(uint64_t id)
{
    return id >= 1 && id <= event_count ? &events[id - 1].event : NULL;
}

uint32_t events_count(void)
{
    return event_count;
}

void events_befall_keys(const struct sim_node *node, enum action action)
{
    for (uint32_t key = 0; key < sim.key_count; key++)
        if (key_node(key) == node)
            events_end(events_begin(LINE_NODES, key, action), KVD_OK);
}

void events_befall_slot(uint32_t slot, enum action action)
{
    for (uint32_t key = 0; key < sim.key_count; key++)
        if (key_slot(key_bytes(key)) == slot)
            events_end(events_begin(LINE_NODES, key, action), KVD_OK);
}

void events_are_safe(const struct sim_node *node, uint64_t from_ns, uint64_t to_ns)
{
    for (struct timed_event *timed = events; timed < events + event_count; timed++)
        if (timed->event.status == KVD_OK && timed->began_ns >= from_ns &&
            timed->ended_ns <= to_ns && key_node(timed->event.key) == node)
            timed->event.safe = true;
}

/* In a managed cluster, any node's clock may be the one that decided. */
static void read_clocks(struct timed_event *timed)
{
    struct event *event = &timed->event;
    uint64_t last_ns = event_floats(event) ? sim.now_ns : timed->ended_ns;

    event->earliest_ms = UINT64_MAX;
    EACH_NODE (node) {
        if (!sim.managed && node != key_node(event->key))
            continue;
        struct wall_range range = clock_wall_range(&node->clock, timed->began_ns, last_ns);
        uint64_t peak_ms = clock_wall_range(&node->clock, 0, last_ns).most_ms;

        event->earliest_ms = MIN(event->earliest_ms, range.least_ms);
        event->latest_ms = MAX(event->latest_ms, range.most_ms);
        event->peak_ms = MAX(event->peak_ms, peak_ms);
    }
}

static void check_key(uint32_t key)
{
    static const struct event *own[HISTORY_MOST_EVENTS];
    struct key_history history = {.events = own,
                                  .counter = key < SIM_COUNTERS,
                                  .clock_goes_back = !sim.managed && key_node(key)->clock.went_back,
                                  .forgets = sim.managed && sim.evict};

    for (struct timed_event *timed = events; timed < events + event_count; timed++) {
        if (timed->event.key == key) {
            read_clocks(timed);
            own[history.count++] = &timed->event;
        }
    }
    const char *fault = !history_is_linearizable(&history)      ? "is not linearizable"
                        : !history_has_sound_versions(&history) ? "disagrees on a version"
                        : sim.managed && !history_has_rising_versions(&history)
                            ? "has a version that goes back"
                            : NULL;
    if (!fault)
        return;
    history_print(&history);
    if (sim.managed)
        printf("the key is in slot %u\n", key_slot(key_bytes(key)));
    sim_fail("the history of key %u %s", key, fault);
}

void events_check(void)
{
    for (uint32_t key = 0; key < sim.key_count; key++)
        check_key(key);
    event_count = 0;
}
