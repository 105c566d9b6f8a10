/* The operator: stops nodes, removes them, and changes the number of copies and the lease. */
#include "proto/wire/cluster.h"
#include "tests/sim/sim.h"

enum { DRILL_LEASES = 40, WRITER = 0, READER = 1 };

/* The amendment that waits for its verdict, if `at` is not NULL. */
static struct {
    struct sim_node *at;
    struct sim_node *kept_down;
    struct amendment amendment;
} asked;

bool changes_keep_down(const struct sim_node *node)
{
    return asked.at && asked.kept_down == node;
}

void changes_forget(const struct sim_node *node)
{
    if (asked.at == node)
        asked.at = NULL;
}

enum status changes_poll(void)
{
    uint8_t request[AMENDMENT_MOST_BYTES];
    uint8_t answer[WIRE_MAX_INLINE];
    struct encoder out = {.data = request, .capacity = sizeof request};
    struct wire_reply reply = {0};
    struct error verdict;

    if (!asked.at)
        return STATUS_CANCELLED;
    sim.running = asked.at;
    amendment_encode(&out, &asked.amendment);

    struct server_desk *desk = asked.at->server->desk;
    SIM_CHECK(desk->answer(desk, &(struct wire_op){.code = OP_AMEND, .value = encoded(&out)},
                           &(struct encoder){.data = answer, .capacity = sizeof answer},
                           &reply) == STATUS_OK);
    SIM_CHECK(verdict_decode(reply.payload, &verdict));
    if (verdict.status != STATUS_PENDING) {
        sim_trace("the operator is told: %s", verdict.status == STATUS_OK ? "done" : verdict.text);
        asked.at = NULL;
    }
    return verdict.status;
}

static void ask(struct sim_node *at, enum amendment_kind kind, struct sim_node *about,
                uint32_t number)
{
    if (asked.at || !host_map(at))
        return;
    asked.at = at;
    asked.kept_down = kind == AMEND_FORCE && number > 0 ? about : NULL;
    asked.amendment =
        (struct amendment){.id = 1 + sim_below(UINT64_MAX), .kind = kind, .number = number};
    memcpy(asked.amendment.name, sim.members.names[node_index(about)], WIRE_NAME_SIZE);
    sim_trace("the operator asks node %u for change %d, about node %u, with %u", node_index(at),
              kind, node_index(about), number);
    changes_poll();
}

static void stop_gently(struct sim_node *node)
{
    if (!node->server)
        return;
    sim_trace("node %u gets SIGTERM", node_index(node));
    sim.tallies.gentle_stops++;
    node->host.is_stopping = true;
    agent_begin_stop(node->host.agent);
}

static uint32_t other_lease_ms(void)
{
    uint32_t lease_ms = (uint32_t)(sim.lease_ns / NS_PER_MS);

    lease_ms = sim_below(3) ? lease_ms >> (1 + sim_below(3)) : lease_ms << (1 + sim_below(2));
    return MIN(MAX(lease_ms, (uint32_t)SLOT_MAP_LEAST_LEASE_MS), 1000U);
}

static void ask_for_harmless_change(struct sim_node *at, struct sim_node *node)
{
    uint64_t kind = sim_below(4);

    if (kind == 0)
        ask(at, AMEND_LEASE, node, other_lease_ms());
    else if (kind == 1)
        ask(at, AMEND_REPLICAS, node, 1 + (uint32_t)sim_below(SLOT_MOST_REPLICAS));
    else
        ask(at, AMEND_REMOVE, node, 0);
}

/* A running node serves its sole copies with no lease, so the operator gives none of those up. */
void changes_make_one(struct sim_node *node)
{
    struct sim_node *at = sim_any_node();
    uint64_t kind = sim_below(4);

    if (kind == 0 && node->server && sim_below(2))
        node_stop(node, false);
    if (!node->server || kind == 0)
        ask(at, AMEND_FORCE, node, node->server ? 0 : sim.slot_count);
    else if (kind == 1)
        stop_gently(node);
    else
        ask_for_harmless_change(at, node);
}

static const struct slot *find_lesson(void)
{
    const struct slot_map *map = maps_newest();
    uint32_t first = (uint32_t)sim_below(map->slot_count);

    for (uint32_t i = 0; i < map->slot_count; i++) {
        const struct slot *slot = &map->slots[(first + i) % map->slot_count];

        if (slot->copies[slot->count - 1].state == COPY_LEARNING)
            return slot;
    }
    return NULL;
}

/* A copy takes only milliseconds here, so it has to be waited for. */
void changes_kill_in_mid_copy(void)
{
    const struct slot *slot;

    if (!maps_newest() || healing_is_complete())
        return;
    for (uint64_t until_ns = sim.now_ns + MIN(sim.lease_ns, 200 * NS_PER_MS);
         !(slot = find_lesson());) {
        if (sim.now_ns >= until_ns)
            return;
        sim_run(sim.now_ns + NS_PER_MS, NULL);
    }
    clients_act();
    sim_run(sim.now_ns + sim_below(NS_PER_MS), NULL);
    if (!(slot = find_lesson()))
        return;

    bool is_source = sim_below(2);
    struct sim_node *node = maps_node(slot->copies[is_source ? 0 : slot->count - 1].member);
    if (!node->server)
        return;
    *(is_source ? &sim.tallies.killed_sources : &sim.tallies.killed_learners) += 1;
    node_stop(node, false);
}

void changes_finish(void)
{
    for (uint64_t until_ns = sim.now_ns + HEALING_NS; changes_poll() == STATUS_PENDING;) {
        if (sim.now_ns > until_ns)
            sim_fail("the operator gets no verdict");
        sim_run(sim.now_ns + sim.lease_ns / 4, NULL);
    }
}

/*
 * Each worker has a fixed cost, so a full node's keys may not fit into one that has more workers.
 * The manual then says to restart that node with more memory.
 */
bool changes_add_memory(void)
{
    uint64_t memory = sim.memory;
    uint32_t fewest = SIM_WORKERS;

    EACH_NODE (node)
        fewest = MIN(fewest, node->last_workers);
    EACH_NODE (node) {
        if (!node->server || node->last_workers == fewest ||
            node->server->config.memory > SIM_MEMORY ||
            counter_read(&node->server->counters.slots_primary) > 0)
            continue;
        sim.memory = 2 * (uint64_t)SIM_MEMORY;
        node_stop(node, false);
        node_start(node);
    }
    return sim.memory != memory;
}

static void begin_unseen_change(struct sim_node *node)
{
    uint32_t min_copies = sim.min_copies ? sim.min_copies : MAX(sim.replicas - 1, 1U);

    if (sim.replicas > min_copies && sim_below(2))
        stop_gently(node);
    else
        ask_for_harmless_change(sim_any_node(), node);
}

void changes_run_drill(void)
{
    struct sim_node *node = sim_any_node();

    sim.tallies.planned_drills++;
    for (uint32_t client = 0; client < SIM_CLIENTS; client++)
        clients_write_all(client);
    if (sim_below(3) == 0)
        scans_check_among_moves(clients_caught_up(READER), begin_unseen_change, node);
    else
        begin_unseen_change(node);

    for (uint64_t until_ns = sim.now_ns + DRILL_LEASES * sim.lease_ns;
         changes_poll() == STATUS_PENDING || !healing_is_complete();) {
        if (sim.now_ns > until_ns) {
            maps_print();
            sim_fail("a planned change does not come to its end");
        }
        clients_check_a_few();
        sim_run(sim.now_ns + (sim_below(3) ? NS_PER_US << sim_below(13) : sim.lease_ns / 4), NULL);
        if (!node->server && sim_below(4) == 0)
            node_start(node);
    }
}

/*
 * A primary that still has its leases loses touch with all but the reader, just as it is removed by
 * force or the lease gets shorter. Nobody may take its slots before those leases have run out.
 */
void changes_outrun_lease(void)
{
    uint32_t victim = (uint32_t)sim_below(sim.members.count);
    uint32_t asker = (victim + 1 + (uint32_t)sim_below(sim.members.count - 1)) % sim.members.count;
    uint64_t until_ns = sim.now_ns + 4 * sim.lease_ns;
    const struct slot_map *map = maps_newest();
    bool forces = sim.lease_ns < 400 * NS_PER_MS || sim_below(2);

    clients_read_all(READER);
    network_cut(victim, PARTY_ETCD, until_ns);
    network_cut(victim, PARTY_CLIENTS + WRITER, until_ns);
    if (forces) {
        network_cut(victim, asker, until_ns);
        sim_run(sim.now_ns + 2 * sim.lease_ns, NULL);
        map = maps_newest();
    }
    ask(&sim.nodes[asker], forces ? AMEND_FORCE : AMEND_LEASE, &sim.nodes[victim],
        forces ? 0 : SLOT_MAP_LEAST_LEASE_MS);
    while (maps_newest() == map && changes_poll() == STATUS_PENDING && sim.now_ns < until_ns)
        sim_run(sim.now_ns + NS_PER_MS / 10, NULL);
    for (uint32_t other = 0; other < sim.members.count; other++) {
        network_cut(victim, other, until_ns);
        network_cut(other == victim ? PARTY_ETCD : other, PARTY_CLIENTS + READER, until_ns);
    }

    sim_run(sim.now_ns + (forces ? 20 : 170) * NS_PER_MS, NULL);
    clients_reconnect(WRITER);
    clients_start_on_all(WRITER, ACT_PUT);
    clients_drain();
    clients_start_on_all(READER, ACT_GET);
    clients_drain();
}
