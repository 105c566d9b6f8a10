/* An agent's life and steps, the map that it holds, and its orders to the workers. */
#include <stdio.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/cluster/agent_private.h"
#include "daemon/cluster/seal.h"

#define RETRY_NS (10 * NS_PER_MS)

static struct environment *environment_of(const struct agent *agent, uint32_t worker)
{
    struct agent_host *host = agent->config.host;

    return host->environment ? host->environment(host, worker) : NULL;
}

static enum status open_replicators(struct agent *agent, struct error *err)
{
    for (uint32_t i = 0; i < agent->server->config.workers; i++) {
        struct replicator_config config = {.worker = agent->server->workers[i],
                                           .exchange = agent->exchange,
                                           .agent = agent->config.loop,
                                           .environment = environment_of(agent, i),
                                           .credentials = &agent->config.credentials,
                                           .slot_count = agent->map ? agent->map->slot_count
                                                                    : agent->config.slot_count};

        agent->next_version =
            MAX(agent->next_version, store_next_version(partition_store(config.worker->partition)));
        if (replicator_open(&config, &agent->replicators[i], err) != STATUS_OK)
            return err->status;
    }
    return STATUS_OK;
}

enum status agent_open(const struct agent_config *config, struct agent **opened, struct error *err)
{
    const struct server_config *server = &config->server->config;
    struct agent *agent = calloc(1, sizeof *agent);

    if (!agent || !(agent->exchange = exchange_open(server->workers))) {
        free(agent);
        return FAIL(err, STATUS_NO_MEMORY, "no memory to join a cluster; free some");
    }
    agent->config = *config;
    agent->server = config->server;
    agent->self = HEARTBEAT_NO_MEMBER;
    agent->is_healthy = true;
    agent->now_ns = agent->awake_ns = agent->probe_ns = server->now_ns();
    agent->due_ns = agent->lonely_ns = agent->phase.finished_ns = NEVER;
    agent->identity.workers = server->workers;
    memcpy(agent->identity.name, server->members.names[server->node], WIRE_NAME_SIZE);
    snprintf(agent->identity.zone, sizeof agent->identity.zone, "%s", config->zone);
    snprintf(agent->identity.address, sizeof agent->identity.address, "%s", config->address);

    bool is_random = server->random(&agent->identity.incarnation, sizeof(uint64_t));
    agent->identity.incarnation |= 1;
    agent->desk = (struct desk){.server = agent->server,
                                .exchange = agent->exchange,
                                .agent = config->loop,
                                .incarnation = agent->identity.incarnation,
                                .has_disk = config->host->store_note != NULL};
    desk_open(&agent->desk);

    enum status status = is_random
                             ? peer_open_group(&agent->group, environment_of(agent, AGENT_THREAD),
                                               &config->credentials, err)
                             : FAIL(err, STATUS_SYSTEM, "cannot get random bytes: %m");
    if (status == STATUS_OK)
        status = joining_read_note(agent, err);
    if (status == STATUS_OK)
        status = open_replicators(agent, err);
    if (status != STATUS_OK) {
        agent_close(agent);
        return status;
    }
    *opened = agent;
    return STATUS_OK;
}

void agent_close(struct agent *agent)
{
    for (uint32_t i = 0; i < agent->server->config.workers; i++)
        replicator_close(agent->replicators[i]);
    contacts_close(agent);
    proposals_drop(agent);
    calls_close(agent);
    desk_close(&agent->desk);
    buffers_close(agent->group.buffers, false);
    view_release(agent->orders.view);
    exchange_close(agent->exchange);
    free((void *)agent->note.storing.data);
    free((void *)agent->sealed.data);
    free(agent->map);
    explicit_bzero(agent, sizeof *agent);
    free(agent);
}

const struct slot_map *agent_map(const struct agent *agent)
{
    return agent->map;
}

bool agent_hears(const struct agent *agent, uint32_t member)
{
    return member == agent->self || (agent->contacts[member] && !agent->contacts[member]->is_down);
}

struct bytes agent_seal(struct agent *agent, const struct slot_map *map)
{
    struct secret_pair secrets = keyring_read(&agent->server->keyring);

    return seal_map(&secrets.first, map);
}

void agent_set_disk_hangs(struct agent *agent, bool hangs)
{
    if (atomic_exchange(&agent->disk_hangs, hangs) != hangs)
        loop_wake(agent->config.loop);
}

bool agent_adopt(struct agent *agent, struct slot_map *map)
{
    struct bytes sealed = agent_seal(agent, map);
    struct bytes old_sealed = agent->sealed;
    struct slot_map *old = agent->map;

    if (!sealed.data) {
        free(map);
        return false;
    }
    bool is_own = agent->proposal.stage != PROPOSAL_NONE &&
                  bytes_equal(seal_content(sealed), seal_content(agent->proposal.sealed));
    if (is_own)
        proposals_announce(agent);
    if (agent->is_member)
        amendments_tell(old, map);
    agent->map = map;
    agent->sealed = sealed;
    joining_take_map(agent);
    phase_take_map(agent, old);
    desk_set_map(&agent->desk, map, seal_content(sealed),
                 agent_is_over(agent) ? HEARTBEAT_NO_MEMBER : agent->self);
    if (!old || old->lease_ms != map->lease_ms)
        agent->lease_changed_ns = agent->server->config.lease_ns();
    if (old && old->lease_ms != map->lease_ms)
        contacts_follow_lease(agent, map->lease_ms < old->lease_ms);
    /* Whoever made the map spreads the news of it. */
    if (is_own || !old || !agent->is_member || old->lease_ms != map->lease_ms)
        contacts_hurry(agent);
    else
        contacts_hurry_partners(agent, old);
    agent->newest_term = 0;
    for (const struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++)
        if (slot_copy_of(slot, agent->self))
            agent->newest_term = MAX(agent->newest_term, slot->term);
    free((void *)old_sealed.data);
    free(old);

    /* This lifts the proposal's ban on leases, which is safe only once they name the new map. */
    proposals_drop(agent);
    agent->needs_view = true;
    agent->is_planned = false;
    counter_set(&agent->server->counters.cluster_epoch, map->epoch);
    return true;
}

static void set_intents(struct view *view, const struct slot_map *next)
{
    for (uint32_t number = 0; number < next->slot_count; number++) {
        const struct slot *before = &view->map->slots[number];
        const struct slot *after = &next->slots[number];

        if (slot_primary(before) != view->self)
            continue;
        if (slot_primary(after) != view->self)
            view->intents[number] = INTENT_HAND_OVER;
        else if (slot_count_in(after, COPY_IN_SYNC) > slot_count_in(before, COPY_IN_SYNC))
            view->intents[number] = INTENT_PROMOTE;
        else if (after->has_witness && !before->has_witness)
            view->intents[number] = INTENT_WITNESS;
        view->witnesses[number] = after->witness;
    }
}

static bool make_view(struct agent *agent)
{
    struct view *view = view_make(agent->map);

    if (!view)
        return false;
    view->serial = ++agent->view_serial;
    view->self = agent->self;
    view->min_copies = agent_min_copies(agent);
    if (agent->proposal.stage != PROPOSAL_NONE && plan_asks_of_workers(&agent->proposal.plan))
        set_intents(view, agent->proposal.map);
    view_release(agent->orders.view);
    agent->orders.view = view;
    agent->needs_view = false;
    agent->orders_changed = agent->orders_urgent = true;
    return true;
}

static void measure_own_room(struct agent *agent)
{
    struct standing *own = &agent->orders.members[agent->self];

    desk_measure(&agent->desk, own);
    own->room_serial++;
    agent->measured_ns = agent->now_ns;
    agent->orders_changed = agent->orders_urgent = true;
}

/* Every worker must take new orders a few times a lease, which also shows that it is running. */
static void give_orders(struct agent *agent, bool all_have_taken)
{
    bool probes =
        all_have_taken && agent_is_time(agent, agent->probe_ns + agent_lease_ns(agent) / 4);

    /* The leases in the orders may rely on the newest map, so they must not go out without it. */
    if (agent->is_member && agent->needs_view && !make_view(agent)) {
        agent_is_time(agent, agent->now_ns + RETRY_NS);
        return;
    }
    if (agent->is_member &&
        (probes || agent->measured_ns == 0 ||
         (agent->report.wants_room && agent_is_time(agent, agent->measured_ns + NS_PER_MS))))
        measure_own_room(agent);
    if (!probes && !agent->orders_changed)
        return;

    uint64_t version = exchange_give(agent->exchange, &agent->orders);
    if (probes) {
        agent->probe_version = version;
        agent->probe_ns = agent->now_ns;
        agent_is_time(agent, agent->now_ns + agent_lease_ns(agent) / 4);
    }
    for (uint32_t i = 0; i < agent->server->config.workers && (probes || agent->orders_urgent); i++)
        loop_wake(&agent->server->workers[i]->loop);
    agent->orders_changed = agent->orders_urgent = false;
}

/* The newest map may have another member at this node's index, so the workers must not get it. */
static uint64_t give_last_orders(struct agent *agent)
{
    struct view *old = agent->orders.view;

    if (!old || old->is_last)
        return NEVER;

    struct view *view = view_make(old->map);
    if (!view)
        return agent->now_ns + RETRY_NS;
    view->serial = ++agent->view_serial;
    view->self = old->self;
    view->is_last = true;
    view_release(old);
    agent->orders.view = view;
    exchange_give(agent->exchange, &agent->orders);
    for (uint32_t i = 0; i < agent->server->config.workers; i++)
        loop_wake(&agent->server->workers[i]->loop);
    return NEVER;
}

static void check_health(struct agent *agent, bool all_have_taken)
{
    uint64_t lease_ns = agent_lease_ns(agent);
    bool workers_run =
        all_have_taken || agent->now_ns < MAX(agent->probe_ns, agent->awake_ns) + lease_ns;
    bool is_healthy = workers_run && !atomic_load(&agent->disk_hangs) && !agent_is_over(agent);

    if (!all_have_taken)
        agent_is_time(agent, agent->now_ns + lease_ns / 4);
    if (is_healthy == agent->is_healthy)
        return;
    agent->is_healthy = is_healthy;
    agent->awake_ns = is_healthy ? agent->now_ns : agent->awake_ns;
    desk_set_health(&agent->desk, is_healthy);
    if (is_healthy)
        log_info("this node takes part in the cluster again");
    else if (!agent_is_over(agent))
        log_warning("%s hangs, so this node lets others take its slots",
                    workers_run ? "the disk" : "a worker");
}

uint64_t agent_step(struct agent *agent)
{
    uint64_t now_ns = agent->server->config.now_ns();

    /* After a pause of its own, the others' silence means nothing. */
    if (now_ns > agent->due_ns && now_ns - agent->due_ns > agent_lease_ns(agent) / 2)
        agent->awake_ns = now_ns;
    agent->now_ns = now_ns;
    agent->due_ns = NEVER;

    bool all_have_taken = exchange_read(agent->exchange, &agent->report) >= agent->probe_version;
    check_health(agent, all_have_taken);
    if (!agent_is_over(agent))
        contacts_step(agent);
    if (agent_is_over(agent))
        return give_last_orders(agent);
    joining_step(agent);
    proposals_step(agent);
    joining_step(agent);
    calls_step(agent);
    give_orders(agent, all_have_taken);
    contacts_arm(agent);
    return agent->due_ns = MAX(agent->due_ns, now_ns);
}
