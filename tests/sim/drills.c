/*
 * One fault strikes a healthy cluster at the worst moment. Random faults seldom find such moments,
 * and cannot show that the cluster serves on, since among them any operation may fail.
 */
#include "tests/sim/sim.h"

enum { NOTICE_LEASES = 8, WRITER = 0, READER = 1 };

static void fail_somehow(struct sim_node *node, uint64_t until_ns)
{
    switch (sim_below(node->disk ? 7 : 6)) {
    case 0:
    case 1:
        /* Its last changes reach some of its backups and not others. */
        EACH_NODE (other)
            if (sim_below(2))
                network_block(node_index(node), node_index(other), sim.now_ns + sim.lease_ns * 2);
        clients_start_on_all(WRITER, ACT_PUT);
        sim_run(sim.now_ns + NS_PER_MS / 2, NULL);
        node_stop(node, false);
        break;
    case 2:
        sim.troubled_until_ns = until_ns;
        clock_suspend(&node->clock, until_ns);
        node_pause(node, until_ns);
        break;
    case 3:
        node_pause(node, NEVER);
        break;
    case 4:
        node_pause_workers(node, NEVER);
        break;
    case 5:
        /* It still reaches etcd, where it could drop all the others. */
        EACH_NODE (other)
            network_cut(node_index(node), node_index(other), until_ns);
        break;
    default:
        node_hang_disk(node, NEVER);
    }
}

static bool is_in_sync_anywhere(const struct sim_node *node)
{
    const struct slot_map *map = maps_newest();

    for (uint32_t slot = 0; slot < map->slot_count; slot++)
        for (uint32_t member = 0; member < map->member_count; member++)
            if (slot_is_in_sync(&map->slots[slot], member) && maps_node(member) == node)
                return true;
    return false;
}

static void await_others(const struct sim_node *node, uint64_t until_ns)
{
    while (is_in_sync_anywhere(node)) {
        if (sim.now_ns >= until_ns) {
            maps_print();
            sim_fail("the others do not go on without node %u", node_index(node));
        }
        sim_run(sim.now_ns + sim.lease_ns / 8, NULL);
    }
}

/* The others must soon do without the node, and it must serve nothing stale when it is back. */
static void lose_node(struct sim_node *node)
{
    uint64_t until_ns = sim.now_ns + NOTICE_LEASES * sim.lease_ns;

    fail_somehow(node, until_ns);
    await_others(node, until_ns);
    clients_drain();
    clients_read_all(WRITER);
    healing_compare_copies(WRITER);
    clients_write_all(WRITER);

    /* The reader still has the old map, so its requests wait at the node when that comes back. */
    sim_run(node->clock.wakes_ns - MIN(node->clock.wakes_ns, NS_PER_MS), NULL);
    clients_start_on_all(READER, ACT_GET);
    sim_run(sim.now_ns + NS_PER_MS, NULL);
    node_settle(node);
}

/* A node that returns takes its share back by planned moves alone. */
static void return_under_scan(struct sim_node *node)
{
    node_stop(node, false);
    await_others(node, sim.now_ns + NOTICE_LEASES * sim.lease_ns);
    scans_check_among_moves(clients_caught_up(WRITER), node_settle, node);
}

/* Sessions break with writes on their way, which arrive after the next sessions' later ones. */
static void deliver_late(uint32_t party)
{
    uint64_t until_ns = sim.now_ns + sim.lease_ns;

    wires_hold(party, true, until_ns);
    clients_start_on_all(WRITER, ACT_PUT);
    sim_run(sim.now_ns + NS_PER_MS, NULL);
    wires_reset_held();
    clients_drain();
    clients_write_all(WRITER);
    sim_run(until_ns + NS_PER_MS, NULL);
    clients_read_all(READER);
    healing_compare_copies(READER);
}

void drills_run_one(void)
{
    struct sim_node *node = sim_any_node();

    sim.tallies.drills++;
    clients_read_all(READER);
    clients_write_all(WRITER);
    /* A cache gets about as much as it holds, so that its copies drop different keys. */
    if (sim.evict && sim_below(2)) {
        clients_add_ballast(sim.memory * sim.members.count / sim.replicas * (3 + sim_below(4)) / 5);
        clients_read_all(WRITER);
        healing_compare_copies(WRITER);
    }
    if (sim.min_copies == sim.replicas || sim_below(6) == 0)
        deliver_late(sim_below(2) ? node_index(node) : PARTY_CLIENTS + WRITER);
    else if (sim_below(4) == 0)
        return_under_scan(node);
    else
        lose_node(node);
}
