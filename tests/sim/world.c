/* The settings and the troubles that fixed and managed clusters share. */
#include "tests/sim/sim.h"

void world_choose(uint32_t nodes)
{
    static const enum storage_mode modes[] = {STORAGE_ALWAYS, STORAGE_ALWAYS, STORAGE_ALWAYS,
                                              STORAGE_SECOND, STORAGE_SECOND, STORAGE_SHUTDOWN};
    struct error err;

    sim.now_ns = sim.troubled_until_ns = NS_PER_S;
    memset(sim.blocked_until_ns, 0, sizeof sim.blocked_until_ns);
    sim.members.count = 0;
    for (uint32_t i = 0; i < nodes; i++)
        members_add(&sim.members, (char[]){(char)('a' + i), '\0'}, &err);
    sim.memory = SIM_MEMORY;
    sim.tier = sim.seed % 7 == 3;
    sim.evict = sim_below(4) == 0 || sim.tier;
    sim.persistent = sim_below(sim.managed ? 4 : 2);
    sim.mode = modes[sim_below(COUNT_OF(modes))];
    sim.frame_size = WIRE_MIN_FRAME << sim_below(5);
    sim.faults = (struct faults){.drop = sim_rate_up_to(200)};
    sim.faults.duplicate = sim_rate_up_to(200);
    sim.faults.delay = sim_rate_up_to(300);
    sim.faults.tear = sim_rate_up_to(400);
    sim.faults.move = sim_rate_up_to(30);
    sim.faults.allocation = sim_rate_up_to(20);
    EACH_NODE (node)
        node_begin(node);
    clients_begin();
}

/* A managed cluster's heartbeats make its time dear, and its versions allow for an hour's error. */
void world_cause_trouble(struct sim_node *node)
{
    int64_t step_ms;

    switch (sim_below(9)) {
    case 0:
        clients_kill_one();
        break;
    case 1:
        node_pause(node, sim.now_ns + sim_below(2 * NS_PER_MS * SIM_TIMEOUT_MS));
        break;
    case 2:
        node_trouble_disk(node);
        break;
    case 3:
        node_mend_disk(node);
        break;
    case 4:
        sim_run(sim.now_ns + (NS_PER_MS << sim_below(sim.managed ? 10 : 18)), NULL);
        break;
    case 5:
        sim.tallies.clock_steps++;
        step_ms = 1 << sim_below(sim.managed ? 19 : 22);
        step_ms *= sim_below(2) ? 1 : -1;
        sim_trace("node %u's clock steps by %ld ms", node_index(node), step_ms);
        clock_step(&node->clock, step_ms);
        break;
    default:
        if (node->server)
            node_stop(node, sim_below(4) == 0);
    }
}

void world_stop_all(bool cleanly)
{
    EACH_NODE (node)
        if (node->server)
            node_stop(node, cleanly);
}

/* While other faults strike, a timeout is a fair answer. On a link that only loses, it is not. */
void world_check_loss_is_mended(bool crowded)
{
    sim.faults = (struct faults){.drop = 30, .duplicate = 30, .tear = 30};
    clients_check_all_works();
    if (crowded)
        clients_check_crowd_is_served();
    sim.faults = (struct faults){0};
}
