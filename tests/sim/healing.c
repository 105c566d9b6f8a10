/* What a managed cluster must come to once the faults have stopped. */
#include "tests/sim/sim.h"

static bool all_have_newest_map(void)
{
    EACH_NODE (node)
        if (!host_map(node) || host_map(node)->epoch != maps_newest()->epoch)
            return false;
    return etcd_is_quiet() && maps_etcd_is_current();
}

static bool has_primary(uint32_t number)
{
    return maps_newest()->slots[number].copies[0].state == COPY_IN_SYNC;
}

static bool is_at_targets(uint32_t number)
{
    const struct slot_map *map = maps_newest();
    const struct slot *slot = &map->slots[number];
    uint16_t targets[SLOT_MOST_REPLICAS];
    uint32_t count = slot_map_targets(map, number, slot_map_everyone(map), targets);
    member_set wanted = 0;

    for (uint32_t i = 0; i < count; i++)
        wanted |= member_bit(targets[i]);
    return slot->count == count && slot_primary(slot) == targets[0] &&
           slot_members_in(slot, COPY_IN_SYNC) == wanted;
}

static void await_all_slots(bool (*is_well)(uint32_t slot), const char *goal)
{
    for (uint64_t until_ns = sim.now_ns + HEALING_NS;;) {
        uint32_t slot = 0;

        if (all_have_newest_map())
            while (slot < sim.slot_count && (maps_slot_is_dead(slot) || is_well(slot)))
                slot++;
        if (slot == sim.slot_count)
            return;
        if (sim.now_ns > until_ns) {
            maps_print();
            sim_fail("slot %u does not %s%s", slot, goal,
                     all_have_newest_map() ? "" : ", or a node does not get the newest map");
        }
        sim_run(sim.now_ns + sim.lease_ns / 4, NULL);
    }
}

void healing_await_primaries(void)
{
    await_all_slots(has_primary, "get a primary");
}

void healing_await_targets(void)
{
    await_all_slots(is_at_targets, "get to its targets");
}

/* Finds a key that is past its time too, since only a primary acts on that. */
static bool peek(struct sim_node *node, struct bytes key, struct item *item)
{
    uint32_t index = placement_worker(placement_hash(key), node->server->config.workers);
    struct worker *worker = node->server->workers[index];
    struct store *store = (struct store *)partition_store(worker->partition);
    struct lookup lookup;

    store_prefetch_bucket(store, key, &lookup);
    return store_peek(store, &lookup, item);
}

static bool are_equal(const struct item *one, const struct item *other)
{
    return one->version == other->version && one->size == other->size &&
           one->flags == other->flags && one->expires_at_ms == other->expires_at_ms &&
           (one->extent || memcmp(one->value, other->value, one->size) == 0);
}

/* Returns the node whose copy of the key differs from the primary's, or NULL. */
static struct sim_node *find_odd_copy(struct bytes key)
{
    const struct slot *slot = &maps_newest()->slots[key_slot(key)];
    struct item first;
    struct item item;
    bool present = peek(maps_node(slot_primary(slot)), key, &first);

    for (uint32_t i = 1; i < slot->count; i++) {
        struct sim_node *node = maps_node(slot->copies[i].member);
        bool has = peek(node, key, &item);
        bool expires = (present && first.expires_at_ms != 0) || (has && item.expires_at_ms != 0);

        sim.tallies.compared_copies += has && present;
        /* Any copy in a cache may drop a key. One that has expired may not be swept up yet. */
        if (has && present ? !are_equal(&first, &item) : has != present && !sim.evict && !expires)
            return node;
    }
    return NULL;
}

void healing_compare_copies(void)
{
    /* Nothing is in flight that a client waits for, but evictions and expiries may be. */
    sim_run(sim.now_ns + 5 * NS_PER_MS, NULL);
    sim.tallies.dead_slots += maps_have_dead_slots();
    for (uint32_t key = 0; key < sim.key_count; key++) {
        uint32_t slot = key_slot(key_bytes(key));
        struct sim_node *odd = maps_slot_is_dead(slot) ? NULL : find_odd_copy(key_bytes(key));

        if (odd)
            sim_fail("node %u's copy of key %u, in slot %u, differs from the primary's",
                     node_index(odd), key, slot);
    }
}
