/* The operator: stops nodes, removes them, and changes the number of copies and the lease. */
#include "proto/wire/cluster.h"
#include "tests/sim/sim.h"

enum { DRILL_LEASES = 40 };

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

/* A node that runs may serve its sole copies with no lease, so the operator gives none of those up.
 */
void changes_make_one(struct sim_node *node)
{
    struct sim_node *at = &sim.nodes[sim_below(sim.members.count)];
    uint64_t kind = sim_below(4);

    if (!node->server || kind == 0)
        ask(at, AMEND_FORCE, node, node->server ? 0 : sim.slot_count);
    else if (kind == 1)
        stop_gently(node);
    else
        ask_for_harmless_change(at, node);
}

void changes_kill_in_mid_copy(void)
{
    const struct slot_map *map = maps_newest();
    const struct slot *slot = map ? &map->slots[sim_below(map->slot_count)] : NULL;

    if (!slot || slot->copies[slot->count - 1].state != COPY_LEARNING)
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

void changes_run_drill(void)
{
    struct sim_node *node = &sim.nodes[sim_below(sim.members.count)];
    uint32_t min_copies = sim.min_copies ? sim.min_copies : MAX(sim.replicas - 1, 1U);

    sim.tallies.planned_drills++;
    for (uint32_t client = 0; client < SIM_CLIENTS; client++)
        clients_write_all(client);
    if (sim.replicas > min_copies && sim_below(2))
        stop_gently(node);
    else
        ask_for_harmless_change(&sim.nodes[sim_below(sim.members.count)], node);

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
