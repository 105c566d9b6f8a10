/* What runs a managed node's agent: its thread, its dials, and its notes on the virtual disk. */
#include <stdio.h>
#include <stdlib.h>

#include "daemon/cluster/note.h"
#include "tests/sim/sim.h"

static struct sim_node *node_of(struct agent_host *host)
{
    return CONTAINER_OF(host, struct sim_node, host.host);
}

static struct caller *caller_of(struct environment *environment)
{
    return CONTAINER_OF(environment, struct caller, environment);
}

static uint64_t read_clock(struct environment *environment)
{
    return clock_local_ns(&sim.nodes[caller_of(environment)->party].clock);
}

static bool fill(struct environment *environment, void *out, size_t size)
{
    (void)environment;
    return sim_fill(out, size);
}

static void refuse_to_wait(struct environment *environment, uint64_t until_ns)
{
    (void)until_ns;
    sim_fail("a thread of node %u blocks on a peer", caller_of(environment)->party);
}

static enum status dial(struct environment *environment, const struct target *target,
                        struct link **link, struct error *err)
{
    int node = members_find(&sim.members, target->name);

    SIM_CHECK(node >= 0);
    return wire_dial(&sim.nodes[node], sim_chance(sim.lossy_peers) ? WIRE_LOSSY : WIRE_STREAM,
                     caller_of(environment), link, err);
}

static struct environment *give_environment(struct agent_host *host, uint32_t worker)
{
    return &node_of(host)->host.callers[MIN(worker, (uint32_t)SIM_WORKERS)].environment;
}

static void call_etcd(struct agent_host *host, const struct etcd_call *call)
{
    etcd_call(node_of(host), call);
}

static void start_storing_note(struct agent_host *host, struct bytes note)
{
    struct sim_node *node = node_of(host);

    SIM_CHECK(node->host.note_ns == NEVER);
    node->host.note = note;
    node->host.note_ns = sim.now_ns + sim_below(4 * node->disk_slowness_ns);
}

void host_begin(struct sim_node *node)
{
    struct sim_host *host = &node->host;
    uint32_t index = node_index(node);
    uint64_t zones = sim.seed % 5; /* so that all nodes agree on it */

    host->host =
        (struct agent_host){call_etcd, node->disk ? start_storing_note : NULL, give_environment};
    for (size_t i = 0; i < COUNT_OF(host->callers); i++)
        host->callers[i] =
            (struct caller){{read_clock, fill, refuse_to_wait, dial}, .party = index};
    snprintf(host->address, sizeof host->address, "tcp://127.0.0.%u", index + 1);
    if (zones >= 2)
        snprintf(host->zone, sizeof host->zone, "z%lu", sim_below(zones));
}

enum status host_load_note(struct sim_node *node, struct bytes *note, struct error *err)
{
    return node->disk ? note_load(&node->disk->disk, note, err) : STATUS_OK;
}

enum status host_start(struct sim_node *node, struct bytes note, struct error *err)
{
    struct sim_host *host = &node->host;
    struct agent_config config = {.host = &host->host,
                                  .server = node->server,
                                  .loop = &host->loop,
                                  .credentials.secrets.first = sim.secret,
                                  .zone = host->zone,
                                  .address = host->address,
                                  .map_name = "the simulated map",
                                  .min_copies = sim.min_copies,
                                  .replace_after_ns = sim.replace_after_ns,
                                  .hand_over_ns = 20 * sim.lease_ns,
                                  .replicas = sim.replicas,
                                  .lease_ms = (uint32_t)(sim.lease_ns / NS_PER_MS),
                                  .slot_count = sim.slot_count,
                                  .note = note,
                                  .syncs_always = node->disk && sim.mode == STORAGE_ALWAYS};

    host->step_ns = sim.now_ns;
    host->note_ns = NEVER;
    host->told_of_hang = host->is_stopping = false;
    host->failed_allocations = sim.tallies.failed_allocations;
    if (loop_open(&host->loop, err) != STATUS_OK)
        return err->status;
    if (agent_open(&config, &host->agent, err) == STATUS_OK)
        return STATUS_OK;
    host->agent = NULL;
    etcd_forget(node);
    loop_close(&host->loop);
    return err->status;
}

struct bytes host_stop(struct sim_node *node)
{
    struct sim_host *host = &node->host;
    struct error err;

    if (host->note_ns != NEVER && sim_below(2))
        note_store(&node->disk->disk, host->note, &err);
    etcd_forget(node);
    changes_forget(node);
    struct bytes last = agent_last_note(host->agent);
    agent_close(host->agent);
    host->agent = NULL;
    loop_close(&host->loop);
    return last;
}

/* The daemon calls a disk hung after seconds. Here that takes a lease. */
static uint64_t watch_disk(struct sim_node *node)
{
    uint64_t noticed_ns = node->disk_hung_since_ns + sim.lease_ns;
    bool hangs = noticed_ns <= sim.now_ns && sim.now_ns < node->disk_hung_until_ns;

    if (hangs != node->host.told_of_hang)
        agent_set_disk_hangs(node->host.agent, hangs);
    node->host.told_of_hang = hangs;
    return sim.now_ns + sim.lease_ns;
}

void host_run_agent(struct sim_node *node, uint32_t unused)
{
    struct sim_host *host = &node->host;
    uint64_t watch_ns = watch_disk(node);
    struct error err;

    (void)unused;
    loop_run_jobs(&host->loop);
    etcd_give_answer(node);
    uint64_t due_ns = clock_true_ns(&node->clock, agent_step(host->agent));
    host->step_ns = MIN(watch_ns, MAX(due_ns, sim.now_ns + NS_PER_US));

    enum status status = agent_status(host->agent, &err);
    if (status == STATUS_OK || status == STATUS_PENDING) {
        if (agent_phase(host->agent, &(uint32_t){0}) == AGENT_MAY_STOP)
            node_stop(node, true);
        return;
    }
    /* Its directory is then refused, and the operator empties it. */
    if (host->is_removed && (status == STATUS_CANCELLED || status == STATUS_WRONG_OWNER)) {
        node_stop(node, true);
        if (status == STATUS_WRONG_OWNER || sim_below(2))
            node_wipe_disk(node);
        return;
    }
    if (host->is_stranger && status == STATUS_WRONG_OWNER) {
        node_stop(node, true);
        return;
    }
    if (!node_disk_is_troubled(node) &&
        (status != STATUS_NO_MEMORY || host->failed_allocations == sim.tallies.failed_allocations))
        sim_fail("node %u gives up: %s", node_index(node), err.text);
    node_stop(node, false);
}

void host_store_note(struct sim_node *node, uint32_t unused)
{
    struct sim_host *host = &node->host;
    struct error err;
    bool stored = note_store(&node->disk->disk, host->note, &err) == STATUS_OK;

    (void)unused;
    host->note_ns = NEVER;
    agent_note_stored(host->agent, stored ? NULL : &err);
    host->step_ns = sim.now_ns;
}

const struct slot_map *host_map(const struct sim_node *node)
{
    struct error err;

    return node->host.agent && agent_status(node->host.agent, &err) == STATUS_OK
               ? agent_map(node->host.agent)
               : NULL;
}
