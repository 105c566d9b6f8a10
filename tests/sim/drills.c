/*
 * One node of a healthy cluster fails, and the others must soon serve all keys without it. Random
 * faults cannot show that, since among them any operation may fail.
 */
#include "tests/sim/sim.h"

enum { NOTICE_LEASES = 8, WRITER = 0, READER = 1 };

static void fail_somehow(struct sim_node *node, uint64_t until_ns)
{
    switch (sim_below(node->disk ? 5 : 4)) {
    case 0:
        node_stop(node, false);
        break;
    case 1:
        node_pause(node, NEVER);
        break;
    case 2:
        node_pause_workers(node, NEVER);
        break;
    case 3:
        /* It still reaches etcd, where it could drop all the others. */
        EACH_NODE (other) {
            network_block(node_index(node), node_index(other), until_ns);
            network_block(node_index(other), node_index(node), until_ns);
        }
        break;
    default:
        node_hang_disk(node, NEVER);
    }
}

static bool is_in_sync_anywhere(const struct sim_node *node)
{
    const struct slot_map *map = maps_newest();

    for (uint32_t slot = 0; slot < map->slot_count; slot++)
        for (member_set left = slot_members_in(&map->slots[slot], COPY_IN_SYNC); left != 0;)
            if (maps_node(member_pop(&left)) == node)
                return true;
    return false;
}

void drills_run_one(void)
{
    struct sim_node *node = &sim.nodes[sim_below(sim.members.count)];

    if (sim.replicas == 1 || sim.min_copies == sim.replicas)
        return;
    sim.tallies.drills++;
    clients_write_all(READER);
    /* Backups take over only from a primary that they have heard from. */
    sim_run(sim.now_ns + sim.lease_ns, NULL);

    uint64_t until_ns = sim.now_ns + NOTICE_LEASES * sim.lease_ns;
    fail_somehow(node, until_ns);
    while (is_in_sync_anywhere(node)) {
        if (sim.now_ns >= until_ns) {
            maps_print();
            sim_fail("the others do not go on without node %u", node_index(node));
        }
        sim_run(sim.now_ns + sim.lease_ns / 8, NULL);
    }
    clients_write_all(WRITER);

    /* The reader still has the old map, so its requests wait at the node when that comes back. */
    clients_start_reading_all(READER);
    sim_run(sim.now_ns + NS_PER_MS, NULL);
    node_settle(node);
}
