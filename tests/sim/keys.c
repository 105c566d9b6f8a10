/* The keys whose histories are checked. The first SIM_COUNTERS of them hold counts. */
#include <stdio.h>

#include "tests/sim/sim.h"

static char keys[SIM_KEYS][KVD_MAX_KEY_SIZE + 1];

void keys_begin(uint32_t count)
{
    sim.key_count = count;
    for (uint32_t key = 0; key < count; key++)
        snprintf(keys[key], sizeof keys[key], "k%c%0*u", (int)('a' + sim_below(3)),
                 sim_below(8) ? 3 + (int)sim_below(30) : (int)sim_below(510), key);
}

struct bytes key_bytes(uint32_t key)
{
    return bytes_of(keys[key], strlen(keys[key]));
}

int key_find(struct bytes bytes)
{
    for (uint32_t key = 0; key < sim.key_count; key++)
        if (bytes_equal(key_bytes(key), bytes))
            return (int)key;
    return -1;
}

struct sim_node *key_node(uint32_t key)
{
    return &sim.nodes[placement_node(&sim.members, placement_hash(key_bytes(key)))];
}

uint32_t key_slot(struct bytes key)
{
    return (uint32_t)placement_hash(key) & (sim.slot_count - 1);
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
bool __real_readers_add_eviction(struct partition *partition, struct bytes bytes);

/* The linker's --wrap sends every eviction through here, so no other loss can pass for one. */
bool __wrap_readers_add_eviction(struct partition *partition, struct bytes bytes)
{
    bool evicted = __real_readers_add_eviction(partition, bytes);
    int key = key_find(bytes);

    if (evicted && key >= 0 && !sim.managed)
        events_end(events_begin(LINE_NODES, (uint32_t)key, ACT_EVICT), KVD_OK);
    return evicted;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
