/* What a managed cluster must come to once the faults have stopped. */
#include "tests/sim/sim.h"

enum { MOST_TRIES = 8 };

static bool all_have_newest_map(void)
{
    EACH_NODE (node)
        if (!host_map(node) || host_map(node)->epoch != maps_newest()->epoch ||
            node->host.is_stopping)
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

    /* A member cannot leave while it has a copy of a dead slot. */
    for (const struct slot_member *at = map->members; at < map->members + map->member_count; at++)
        if (at->status == MEMBER_AWAY ||
            (at->status != MEMBER_GONE && at->lease_ms != map->lease_ms) ||
            (at->status != MEMBER_ACTIVE && at->status != MEMBER_GONE && !maps_have_dead_slots()))
            return false;
    return slot_is_settled(slot) &&
           (maps_have_dead_slots() || (map->whole_replicas == map->replicas &&
                                       slot->has_witness == (sim.evict && map->replicas == 1)));
}

static uint32_t first_ill_slot(bool (*is_well)(uint32_t slot))
{
    uint32_t slot = 0;

    if (all_have_newest_map())
        while (slot < sim.slot_count && (maps_slot_is_dead(slot) || is_well(slot)))
            slot++;
    return slot;
}

bool healing_is_complete(void)
{
    return first_ill_slot(is_at_targets) == sim.slot_count;
}

static void await_all_slots(bool (*is_well)(uint32_t slot), const char *goal)
{
    for (uint64_t until_ns = sim.now_ns + HEALING_NS;;) {
        uint32_t slot = first_ill_slot(is_well);

        if (slot == sim.slot_count)
            return;
        if (sim.now_ns > until_ns) {
            maps_print();
            sim_fail("slot %u does not %s%s", slot, goal,
                     all_have_newest_map() ? "" : ", or a node does not get the newest map");
        }
        /* It has finished a stop, or has been removed and joins again. */
        EACH_NODE (node)
            if (!node->server)
                node_start(node);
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
           (one->size > STORE_MAX_SMALL || memcmp(one->value, other->value, one->size) == 0);
}

/* Returns a node whose copy of the key differs from the primary's, or NULL. */
static struct sim_node *find_odd_copy(struct bytes key)
{
    const struct slot *slot = &maps_newest()->slots[key_slot(key)];
    struct item first;
    struct item item;
    bool present = peek(maps_node(slot_primary(slot)), key, &first);
    member_set in_sync = slot_members_in(slot, COPY_IN_SYNC);

    EACH_MEMBER (member, in_sync) {
        struct sim_node *node = maps_node(member);
        bool has = peek(node, key, &item);

        sim.tallies.compared_copies += has;
        /* A cache's backup may drop a key, but not keep one that a read has missed. */
        if (has ? !present || !are_equal(&first, &item) : present && !sim.evict)
            return node;
    }
    return NULL;
}

void healing_compare_copies(uint32_t reader)
{
    /* An expiry or an eviction may be on its way at any one moment. */
    for (uint32_t key = 0, tries = 0; key < sim.key_count; key++) {
        for (struct sim_node *odd; (odd = find_odd_copy(key_bytes(key)));) {
            if (++tries > MOST_TRIES)
                sim_fail("node %u's copy of key %u, in slot %u, differs from the primary's",
                         node_index(odd), key, key_slot(key_bytes(key)));
            if (sim.evict)
                clients_read_all(reader);
            sim_run(sim.now_ns + 5 * NS_PER_MS, NULL);
        }
    }
}

struct census {
    struct sim_node *node;
    uint64_t held;
    uint64_t led;
    uint64_t lasting; /* of those that it leads, the ones that never expire */
    uint64_t strays;
};

static bool count_key(void *context, struct bytes key, const struct item *item)
{
    struct census *census = context;
    const struct slot *slot = &maps_newest()->slots[key_slot(key)];
    bool is_led = maps_node(slot_primary(slot)) == census->node && has_primary(key_slot(key));
    bool is_held = false;

    for (uint32_t i = 0; i < slot->count; i++)
        is_held |= maps_node(slot->copies[i].member) == census->node;
    census->held++;
    census->led += is_led;
    census->lasting += is_led && item->expires_at_ms == 0;
    census->strays += !is_held;
    return true;
}

static struct census take_census(struct sim_node *node)
{
    struct census census = {.node = node};

    for (uint32_t i = 0; i < node->server->config.workers; i++)
        partition_scan_all(node->server->workers[i]->partition, &(uint64_t){0}, UINT32_MAX,
                           count_key, &census);
    return census;
}

/* libkvd sifts what a scan gives it, so only the partition can show that it lists too much. */
static void check_listing(struct sim_node *node)
{
    struct census census = {.node = node};

    for (uint32_t i = 0; i < node->server->config.workers; i++) {
        struct partition *partition = node->server->workers[i]->partition;
        struct listing_head head;

        memset(&head.slots, 0xff, sizeof head.slots);
        partition_lead(partition)->caller_epoch = maps_newest()->epoch;
        partition_cover(partition, false, &head);
        partition_scan(partition, &head.slots, &(uint64_t){0}, UINT32_MAX, count_key, &census);
    }
    if (census.held != census.led)
        sim_fail("a scan at node %u sees %lu keys that it does not lead", node_index(node),
                 census.held - census.led);
}

void healing_count_keys(void)
{
    sim.tallies.dead_slots += maps_have_dead_slots();
    EACH_NODE (node) {
        struct census census = take_census(node);
        struct counters sum;

        for (uint32_t i = 0; i < node->server->config.workers; i++)
            partition_publish_stats(node->server->workers[i]->partition);
        server_read_counters(node->server, &sum);
        if (sum.keys != census.led || census.strays > 0)
            sim_fail("node %u counts %lu keys, leads %lu, and has %lu of slots that it has lost",
                     node_index(node), sum.keys, census.led, census.strays);
        check_listing(node);
    }
}

void healing_clear_all(void)
{
    uint64_t least = 0;
    uint64_t most = 0;

    EACH_NODE (node) {
        struct census census = take_census(node);

        least += sim.evict ? 0 : census.lasting;
        most += census.led;
    }
    uint64_t deleted = clients_clear_all();
    if (deleted < least || deleted > most)
        sim_fail("a clear counts %lu keys, where there were %lu to %lu", deleted, least, most);
    sim.tallies.counted_clears++;
    /* An expiry or an eviction may be on its way. */
    sim_run(sim.now_ns + 5 * NS_PER_MS, NULL);
    EACH_NODE (node)
        if (take_census(node).held > 0)
            sim_fail("node %u still has keys after a clear", node_index(node));
}
