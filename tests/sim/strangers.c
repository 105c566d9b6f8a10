/* A node is started with a directory that is not this cluster's, and must leave it as it is. */
#include <stdlib.h>

#include "daemon/cluster/note.h"
#include "daemon/cluster/seal.h"
#include "tests/sim/sim.h"

enum { REFUSAL_LEASES = 4 };

static uint64_t count_keys(const struct sim_node *node)
{
    uint64_t keys = 0;

    for (uint32_t i = 0; i < node->server->config.workers; i++) {
        struct store_stats stats;

        store_read_stats(partition_store(node->server->workers[i]->partition), &stats);
        keys += stats.keys;
    }
    return keys;
}

/* The other cluster differs in nothing but its id: it has the same secret, names and addresses. */
static struct bytes make_foreign_note(struct bytes own)
{
    struct slot_map *map = slot_map_clone(maps_newest());
    struct note note;
    struct error err;

    SIM_CHECK(note_decode(own, &note, &err) == STATUS_OK);
    note.cluster_id = map->cluster_id ^= 2;
    note.sealed_map = seal_map(&sim.secret, map);

    struct bytes foreign = note_encode(&note);
    free((void *)note.sealed_map.data);
    free(map);
    return foreign;
}

static void check_early_refusal(struct bytes note, bool has_files)
{
    struct error err;

    if (agent_check_start(&(struct secret_pair){.first = sim.secret}, "the simulated map",
                          "stranger", note, has_files, etcd_value(), &err) != STATUS_WRONG_OWNER)
        sim_fail("a node would open a directory that is not this cluster's");
}

/* etcd may have had no map at that first check, so the agent must refuse the directory too. */
static void check_late_refusal(struct sim_node *node)
{
    node->host.is_stranger = true;
    node_start(node);
    for (uint64_t until_ns = sim.now_ns + REFUSAL_LEASES * sim.lease_ns; node->server;) {
        if (sim.now_ns > until_ns || host_map(node))
            sim_fail("node %u runs with a directory that is not this cluster's", node_index(node));
        sim_run(sim.now_ns + NS_PER_MS, NULL);
    }
    node->host.is_stranger = false;
}

void strangers_try_one(struct sim_node *node)
{
    struct disk *disk = &node->disk->disk;
    struct bytes own;
    struct error err;

    /* A key may expire while a member stops, but not before it has joined again. */
    node_stop(node, true);
    node_start(node);
    /* A cache leaves out what does not fit when it starts. */
    uint64_t keys = sim.evict ? 0 : count_keys(node);

    sim.tallies.strangers++;
    node_stop(node, true);
    SIM_CHECK(note_load(disk, &own, &err) == STATUS_OK);
    if (keys > 0 && sim_below(2)) {
        sim_trace("node %u gets the directory of a single node", node_index(node));
        SIM_CHECK(disk->remove(disk, NOTE_NAME) == 0);
        check_early_refusal(bytes_of(NULL, 0), true);
    } else {
        struct bytes foreign = make_foreign_note(own);

        sim_trace("node %u gets the directory of another cluster", node_index(node));
        SIM_CHECK(note_store(disk, foreign, &err) == STATUS_OK);
        check_early_refusal(foreign, sim_below(2));
        free((void *)foreign.data);
    }
    check_late_refusal(node);

    SIM_CHECK(note_store(disk, own, &err) == STATUS_OK);
    free((void *)own.data);
    node_start(node);
    if (!sim.evict && count_keys(node) != keys)
        sim_fail("node %u had %lu keys before it was refused, and now has %lu", node_index(node),
                 keys, count_keys(node));
}
