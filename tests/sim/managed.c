/* The story of a managed cluster of three to five nodes. */
#include "tests/sim/sim.h"

enum { STEPS = 120 };

static void choose_cluster(void)
{
    static const uint32_t sizes[] = {3, 3, 3, 3, 4, 4, 5};
    static const uint32_t replicas[] = {1, 2, 2, 2, 3, 3, 3};
    static const uint64_t leases_ms[] = {100, 100, 150, 250, 400, 1000};
    struct error err;

    sim.replicas = replicas[sim_below(COUNT_OF(replicas))];
    sim.min_copies = sim_below(2) ? 0 : 1 + (uint32_t)sim_below(sim.replicas);
    sim.slot_count = 8U << sim_below(4);
    sim.lease_ns = leases_ms[sim_below(COUNT_OF(leases_ms))] * NS_PER_MS;
    sim.replace_after_ns = sim.lease_ns << sim_below(6);
    sim.lossy_peers = (uint32_t)sim_below(3) * (uint32_t)sim_below(2) * 512;
    secret_from_bytes(&sim.secret, bytes_of("the simulated secret", 20), &err);
    world_choose(sizes[sim_below(COUNT_OF(sizes))]);
    sim.has_operator = sim_below(4);
    sim.faults.etcd = sim_rate_up_to(300);
    if (sim_below(2))
        sim.faults.allocation = 0;
}

/* Most faults last about as long as it takes to notice them. */
static uint64_t some_time_hence(void)
{
    return sim.now_ns + sim_below(sim.lease_ns << sim_below(4));
}

static void partition(void)
{
    uint64_t until_ns = some_time_hence();
    uint32_t one = node_index(sim_any_node());
    uint64_t side = 1U << one | (sim_below(3) ? 0 : sim_below(1U << PARTIES));
    uint64_t others = sim_below(2) ? UINT64_MAX : sim_below(1U << PARTIES);
    uint64_t ways = sim_below(2) ? 3 : 1 + sim_below(2);

    sim.tallies.partitions++;
    for (uint32_t from = 0; from < PARTIES; from++) {
        for (uint32_t to = 0; to < PARTIES; to++) {
            if (!(side >> from & 1) || !((others & ~side) >> to & 1))
                continue;
            if (ways & 1)
                network_block(from, to, until_ns);
            if (ways & 2)
                network_block(to, from, until_ns);
        }
    }
}

static void cause_trouble(void)
{
    struct sim_node *node = sim_any_node();
    uint64_t until_ns = some_time_hence();

    switch (sim_below(sim.has_operator ? 36 : 24)) {
    case 0 ... 4:
        partition();
        break;
    case 5:
        node_pause_workers(node, until_ns);
        break;
    case 6:
        sim.tallies.suspends++;
        sim.troubled_until_ns = MAX(sim.troubled_until_ns, until_ns);
        clock_suspend(&node->clock, until_ns);
        node_pause(node, until_ns);
        break;
    case 7:
        node_hang_disk(node, until_ns);
        break;
    case 8:
        if (node->server)
            node_stop(node, false);
        node_wipe_disk(node);
        break;
    case 9 ... 11:
        wires_hold(sim_below(2) ? node_index(node) : PARTY_CLIENTS + sim_below(SIM_CLIENTS), false,
                   until_ns);
        clients_act();
        if (sim_below(2))
            wires_reset_held();
        break;
    case 12:
        etcd_go_down(until_ns);
        break;
    case 13:
        restores_try_one();
        break;
    case 14:
        if (sim_below(2))
            world_stop_all(sim_below(4) == 0);
        break;
    case 24 ... 31:
        changes_make_one(node);
        break;
    case 32 ... 35:
        changes_kill_in_mid_copy();
        break;
    default:
        world_cause_trouble(node);
    }
}

static void play_faults(uint64_t steps)
{
    uint64_t ballast_step = sim_below(sim.evict ? 6 : 24) ? STEPS : sim_below(STEPS / 2);
    uint64_t crowd_step = sim.evict && sim_below(12) == 0 ? sim_below(STEPS) : STEPS;
    uint32_t trouble = sim_rate_up_to(100) + 30;
    uint64_t absence = 2 << sim_below(5);

    for (uint64_t step = 0; step < steps; step++) {
        const struct slot_map *map = maps_newest();

        EACH_NODE (node)
            if (!node->server && sim_below(absence) == 0)
                node_start(node);
        if (step == ballast_step)
            clients_add_ballast(sim.memory * sim.members.count / sim.replicas);
        if (step == crowd_step)
            clients_crowd();
        clients_act();
        sim_tier_act();
        sim_run(sim.now_ns + (sim_below(6) ? NS_PER_US << sim_below(sim_below(2) ? 7 : 12)
                                           : sim_below(sim.lease_ns / 2)),
                NULL);
        changes_poll();
        /* Faults matter most while the cluster is changing. */
        if (sim_chance(map == maps_newest() ? trouble : 2 * trouble))
            cause_trouble();
    }
}

static void calm_down(void)
{
    /* A writer that has found no memory counts its disk as full until it looks again. */
    if (sim.faults.allocation > 0 && sim.persistent && maps_newest())
        sim.troubled_until_ns = MAX(sim.troubled_until_ns, sim.now_ns + NOTICE_ROOM_NS);
    sim.faults = (struct faults){0};
    EACH_NODE (node)
        node_settle(node);
    while (sim.now_ns < sim.troubled_until_ns)
        sim_run(sim.troubled_until_ns, NULL);
    /* A lease may yet run out whose renewal they have delayed. */
    if (maps_newest())
        sim_run(sim.now_ns + 2 * sim.lease_ns, NULL);
    changes_finish();
    clients_drain();
    healing_await_primaries();
    clients_remove_ballast();
    healing_await_targets();
}

void managed_play(void)
{
    choose_cluster();
    sim_trace("%u nodes, %u replicas, min_copies %u, %u slots, lease %lu ms, evict %d, disks %d, "
              "mode %d",
              sim.members.count, sim.replicas, sim.min_copies, sim.slot_count,
              sim.lease_ns / NS_PER_MS, sim.evict, sim.persistent, sim.mode);

    uint64_t steps = STEPS;
    /* In the other seeds, faults strike while the cluster forms. */
    if (sim_below(8)) {
        struct faults faults = sim.faults;

        calm_down();
        if (sim_below(6) == 0) {
            changes_run_drill();
            steps /= 3;
        } else if (sim.replicas > 1 && sim_below(12) == 0) {
            changes_outrun_lease();
            steps /= 3;
        } else if (sim_below(24) == 0) {
            restores_run_drill();
            steps /= 3;
        } else if (sim.replicas > 1 && sim_below(2)) {
            drills_run_one();
            steps /= 3;
        }
        sim.faults = faults;
    }
    play_faults(steps);
    calm_down();
    clients_check_all_works();
    world_check_loss_is_mended(false);
    healing_await_targets();
    healing_compare_copies(0);
    healing_count_keys();
    if (sim.persistent && sim_below(4) == 0)
        strangers_try_one(sim_any_node());
    else if (!maps_have_dead_slots())
        healing_clear_all();
}
