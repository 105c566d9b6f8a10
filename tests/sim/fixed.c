/* The story of a single node, or of a fixed cluster of two or three. */
#include "tests/sim/sim.h"

enum { STEPS = 120 };

static void calm_down(void)
{
    sim.faults = (struct faults){0};
    EACH_NODE (node) {
        if (node->server && node->disk && sim_below(2))
            node_stop(node, false);
        node_settle(node);
    }
    clients_drain();
    sim_run(sim.now_ns + 3 * NS_PER_S, NULL);
}

void fixed_play(void)
{
    world_choose(sim_below(2) ? 1 : 2 + (uint32_t)sim_below(2));

    uint64_t ballast_step = sim_below(8) ? STEPS : sim_below(STEPS / 2);
    uint64_t crowd_step = sim.evict && sim_below(4) == 0 ? sim_below(STEPS) : STEPS;
    uint32_t trouble = sim_rate_up_to(100) + 10;
    for (uint64_t step = 0; step < STEPS; step++) {
        EACH_NODE (node)
            if (!node->server && (step == 0 || sim_below(3) == 0))
                node_start(node);
        if (step == ballast_step)
            clients_add_ballast(sim.memory * sim.members.count);
        if (step == crowd_step)
            clients_crowd();
        clients_act();
        sim_tier_act();
        sim_run(sim.now_ns + (NS_PER_US << sim_below(sim_below(4) ? 7 : 13)), NULL);
        if (sim_chance(trouble))
            world_cause_trouble(sim_any_node());
    }

    calm_down();
    clients_check_all_works();
    world_check_loss_is_mended(crowd_step < STEPS);
}
