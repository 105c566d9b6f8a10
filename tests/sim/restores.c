/*
 * etcd goes back to an older map, or to none. That is safe only if a node with the newest map, the
 * keeper, can soon reach etcd or the other nodes. So no new fault strikes until etcd has that map
 * again.
 */
#include "tests/sim/sim.h"

enum { RESTORE_LEASES = 30 };

static bool has_newest_map(const struct sim_node *node)
{
    return host_map(node) && host_map(node)->epoch == maps_newest()->epoch;
}

/* One that is stopping would take the map with it, and one whose call hangs cannot reach etcd. */
static bool can_keep_map(const struct sim_node *node)
{
    return has_newest_map(node) && !node->host.is_stopping && !node_disk_is_troubled(node) &&
           !etcd_has_call_of(node);
}

static void await_write_back(void)
{
    for (uint64_t until_ns = sim.now_ns + RESTORE_LEASES * sim.lease_ns + 5 * NS_PER_S;
         !maps_etcd_is_current();) {
        if (sim.now_ns > until_ns)
            sim_fail("nobody writes the newest map back");
        clients_act();
        sim_run(sim.now_ns + sim.lease_ns / 4, NULL);
    }
}

/* A node may stop or start meanwhile, unless it would find no sign of the cluster and found
 * another. */
static void restore(struct sim_node *keeper, struct bytes value)
{
    struct sim_node *victim = sim_any_node();

    /* The key can be deleted at once, but going back to a backup takes a restart. */
    etcd_restore(value, sim.now_ns + (value.size > 0 ? sim.lease_ns : 0));
    if (victim != keeper && victim->server && (value.size > 0 || victim->disk) && sim_below(2))
        node_stop(victim, sim_below(2));
    if (keeper->disk && sim_below(3) == 0) {
        world_stop_all(true);
        node_start(keeper);
    }
    EACH_NODE (node)
        if (!node->server && sim_below(2))
            node_start(node);
    await_write_back();
}

void restores_try_one(void)
{
    struct sim_node *keeper = sim_any_node();
    struct bytes value = maps_recent_value();
    struct faults faults = sim.faults;

    if (sim.troubled_until_ns > sim.now_ns || !etcd_is_quiet() || !can_keep_map(keeper))
        return;
    EACH_NODE (node)
        if (value.size == 0 && (!host_map(node) || node_disk_is_troubled(node)))
            return;
    sim.faults = (struct faults){0};
    keeper->paused_until_ns = keeper->workers_paused_until_ns = keeper->disk_hung_until_ns = 0;
    restore(keeper, value);
    sim.faults = faults;
}

/* Nothing passes between the keeper and the other nodes. */
static void cut_from_nodes(const struct sim_node *keeper, uint64_t until_ns)
{
    EACH_NODE (other)
        network_cut(node_index(keeper), node_index(other), until_ns);
}

/*
 * The others will hear of the keeper's next map, but cannot get it: etcd is out of their reach, and
 * their sessions with the keeper hang until they time out, which is soon after the restore.
 */
static void cut_others_from_etcd(const struct sim_node *keeper)
{
    sim_run(sim.now_ns + NS_PER_S + sim_below(NS_PER_S / 2), NULL);
    EACH_NODE (other)
        if (other != keeper)
            network_cut(node_index(other), PARTY_ETCD, sim.now_ns + sim.lease_ns);
}

/*
 * A node restarts, and so makes a map that only it and etcd have. etcd then goes back to the map
 * that all the others have, so any proposal of theirs would succeed.
 */
void restores_run_drill(void)
{
    struct sim_node *keeper = sim_any_node();
    uint64_t until_ns = sim.now_ns + 4 * sim.lease_ns + 2 * NS_PER_S;

    node_stop(keeper, false);
    if (sim_below(2))
        cut_others_from_etcd(keeper);
    else
        cut_from_nodes(keeper, until_ns);
    node_start(keeper);
    while (!has_newest_map(keeper) || !etcd_is_quiet()) {
        if (sim.now_ns >= until_ns)
            return;
        sim_run(sim.now_ns + NS_PER_MS, NULL);
    }
    sim.tallies.restore_drills++;
    restore(keeper, maps_previous_value());
}
