/* The agent's calls to etcd, one at a time, and what it makes of the answers. */
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/cluster/agent_private.h"
#include "daemon/cluster/seal.h"

/* Heartbeats bring news of the map. Reading it is only to notice what has happened to etcd. */
#define READ_INTERVAL_NS NS_PER_S
/* Members whose first secrets differ each sign the map in turn, so they must not do it often. */
#define RESEAL_INTERVAL_NS (10 * NS_PER_S)
#define LEAST_PAUSE_NS (20 * NS_PER_MS)
#define MOST_PAUSE_NS (500 * NS_PER_MS)
/* Within this every member has read etcd, however long the lease is. */
#define MOST_WRITE_BACK_NS (READ_INTERVAL_NS + 200 * NS_PER_MS)

static bool copy_bytes(struct bytes *copy, struct bytes bytes)
{
    uint8_t *data = malloc(bytes.size + 1);

    if (data && bytes.size > 0)
        memcpy(data, bytes.data, bytes.size);
    *copy = bytes_of(data, data ? bytes.size : 0);
    return data != NULL;
}

static void free_bytes(struct bytes *bytes)
{
    free((void *)bytes->data);
    *bytes = bytes_of(NULL, 0);
}

static void end_call(struct agent *agent)
{
    free_bytes(&agent->etcd.call.wanted);
    free_bytes(&agent->etcd.call.expected);
    agent->etcd.purpose = PURPOSE_NONE;
}

void calls_close(struct agent *agent)
{
    end_call(agent);
    free_bytes(&agent->etcd.stale);
}

/* The others wait only a lease for this node to write its map back, so it must call sooner. */
static uint64_t longest_pause_ns(const struct agent *agent)
{
    return MIN(agent_lease_ns(agent) / 2, MOST_PAUSE_NS);
}

static void pause_calls(struct agent *agent)
{
    agent->etcd.pause_ns = MIN(2 * agent->etcd.pause_ns + LEAST_PAUSE_NS, longest_pause_ns(agent));
    agent->etcd.read_ns = agent->now_ns + agent->etcd.pause_ns;
}

static void start(struct agent *agent, enum purpose purpose, struct bytes expected,
                  struct bytes wanted)
{
    struct etcd_call *call = &agent->etcd.call;

    if (!copy_bytes(&call->expected, expected) || !copy_bytes(&call->wanted, wanted)) {
        end_call(agent);
        pause_calls(agent);
        agent_is_time(agent, agent->etcd.read_ns);
        return;
    }
    agent->etcd.purpose = purpose;
    agent->etcd.called_epoch = agent->map ? agent->map->epoch : 0;
    if (purpose == PURPOSE_PROPOSE)
        agent->proposal.stage = PROPOSAL_UNRESOLVED;
    agent->config.host->call_etcd(agent->config.host, call);
}

/* The map in etcd follows the cluster's first secret, so that the second can be dropped. */
static bool start_reseal(struct agent *agent)
{
    struct secret first = keyring_read(&agent->server->keyring).first;

    if (!agent->is_member || !agent->etcd.is_current ||
        (secret_equal(&first, &agent->etcd.first_secret) && agent->now_ns < agent->etcd.reseal_ns))
        return false;
    agent->etcd.first_secret = first;
    agent->etcd.reseal_ns = agent->now_ns + RESEAL_INTERVAL_NS;

    struct bytes fresh = seal_map(&first, agent->map);
    bool differs = fresh.data && !bytes_equal(fresh, agent->sealed);
    if (differs)
        start(agent, PURPOSE_RESEAL, agent->sealed, fresh);
    free_bytes(&fresh);
    return differs;
}

/* A proposal may have waited for etcd since before the secret changed. */
static void start_proposal(struct agent *agent)
{
    struct secret first = keyring_read(&agent->server->keyring).first;

    seal_again(&first, agent->proposal.sealed);
    start(agent, PURPOSE_PROPOSE, agent->sealed, agent->proposal.sealed);
}

/*
 * While a member is silent or behind, it and this node may have different maps, and only etcd keeps
 * the older from being changed a second time. So both must soon notice if etcd is restored.
 */
static uint64_t next_read_ns(const struct agent *agent)
{
    uint64_t recent_ns = agent->now_ns - MIN(agent->now_ns, agent_lease_ns(agent) / 2);

    if (!agent->map || agent->etcd.pause_ns > 0 || contacts_all_have_map(agent, recent_ns))
        return agent->etcd.read_ns;
    return MIN(agent->etcd.read_ns, agent->etcd.answered_ns + longest_pause_ns(agent));
}

bool calls_waited_for_write_back(struct agent *agent)
{
    if (!agent_is_time(agent, agent->etcd.quiet_ns))
        return false;
    if (!agent->map ||
        agent_is_time(agent, agent->etcd.found_ns + MIN(agent_lease_ns(agent), MOST_WRITE_BACK_NS)))
        return true;

    /* The map may be so old that it lacks all the others, and a node that starts cannot know. */
    member_set members = slot_map_members(agent->map, MEMBER_LEAVING);
    bool starts_alone = agent->self == HEARTBEAT_NO_MEMBER && member_total(&members) == 1 &&
                        slot_map_find(agent->map, agent->identity.name) >= 0;
    return !starts_alone && contacts_all_have_map(agent, agent->etcd.found_ns);
}

void calls_step(struct agent *agent)
{
    struct bytes none = bytes_of(NULL, 0);
    bool has_work = agent->etcd.is_behind ||
                    (agent->proposal.stage >= PROPOSAL_READY && proposals_may_go(agent));

    if (agent->etcd.purpose != PURPOSE_NONE || agent_is_over(agent) ||
        (!(has_work && agent->etcd.pause_ns == 0) && !agent_is_time(agent, next_read_ns(agent))))
        return;
    if (agent->etcd.is_behind)
        start(agent, PURPOSE_WRITE_BACK, agent->etcd.stale, agent->sealed);
    else if (has_work)
        start_proposal(agent);
    else if (!start_reseal(agent))
        start(agent, PURPOSE_READ, none, none);
}

static void note_trouble(struct agent *agent, const struct error *why)
{
    if (agent->is_member && agent->etcd.trouble.status == STATUS_OK)
        log_warning("the cluster serves on, but cannot route around a failure: %s", why->text);
    agent->etcd.trouble = *why;
    agent->etcd.is_current = false;
    counter_set(&agent->server->counters.etcd_down, 1);
    counter_add(&agent->server->counters.etcd_failures, 1);
    pause_calls(agent);
}

static void note_answer(struct agent *agent)
{
    /* This node cannot tell an etcd that was only out of reach from one that was restored. */
    if (agent->map && (agent->etcd.found_ns == 0 || agent->etcd.trouble.status != STATUS_OK)) {
        agent->etcd.found_ns = agent->now_ns;
        contacts_hurry(agent);
    }
    if (agent->etcd.trouble.status != STATUS_OK && agent->is_member) {
        log_info("etcd answers again");
        /* A node that hears few others has likely missed a map, so it waits for longer. */
        if (agent->lonely_ns != NEVER)
            agent->etcd.quiet_ns = agent->now_ns + 2 * agent_lease_ns(agent) + MOST_PAUSE_NS;
    }
    agent->etcd.trouble.status = STATUS_OK;
    agent->etcd.is_current = true;
    agent->etcd.pause_ns = 0;
    agent->etcd.answered_ns = agent->now_ns;
    agent->etcd.read_ns = agent->map && agent->rumoured_epoch > agent->map->epoch
                              ? agent->now_ns + LEAST_PAUSE_NS
                              : agent->now_ns + READ_INTERVAL_NS;
    counter_set(&agent->server->counters.etcd_down, 0);
}

static void note_behind(struct agent *agent, struct bytes value)
{
    free_bytes(&agent->etcd.stale);
    /* The call may just have been slower than the map that came from a member. */
    if (agent->etcd.called_epoch < agent->map->epoch) {
        agent->etcd.read_ns = 0;
        return;
    }
    agent->etcd.is_behind = copy_bytes(&agent->etcd.stale, value);
    agent->etcd.is_current = false;
    agent->etcd.quiet_ns = agent->now_ns + 2 * agent_lease_ns(agent);
}

/*
 * A swap must expect the very bytes that etcd has. A map that this node has already needs no proof,
 * so it takes any seal there, and replaces one that is not its own later.
 */
static bool take_seal(struct agent *agent, struct bytes value)
{
    struct bytes content = seal_content(agent->sealed);
    bool is_ours = agent->map && bytes_equal(seal_content(value), content);

    if (is_ours)
        memcpy((uint8_t *)content.data + content.size, value.data + content.size, SECRET_MAC_SIZE);
    return is_ours;
}

/* Its own proposal needs no proof either, and may have landed under a secret that is gone. */
static enum status open_value(struct agent *agent, struct bytes value, struct slot_map **map,
                              struct error *err)
{
    struct secret_pair secrets = keyring_read(&agent->server->keyring);

    if (agent->proposal.stage == PROPOSAL_UNRESOLVED &&
        bytes_equal(seal_content(value), seal_content(agent->proposal.sealed)))
        return slot_map_decode(seal_content(value), map, err);
    return seal_open(&secrets, agent->config.map_name,
                     agent->note.is_tentative ? 0 : agent->note.cluster_id, value, map, err);
}

static void take_value(struct agent *agent, struct bytes value)
{
    struct slot_map *map = NULL;
    struct error err;
    enum status status = STATUS_OK;

    agent->etcd.is_behind = false;
    if (value.size > 0 && !bytes_equal(value, agent->sealed) &&
        !(agent->is_member && take_seal(agent, value)))
        status = open_value(agent, value, &map, &err);
    if (status == STATUS_OK && map && agent->map && map->epoch >= agent->map->epoch &&
        !agent_map_may_become(agent, map)) {
        free(map);
        status = FAIL(&err, STATUS_INVALID,
                      "%s does not follow from this node's map; delete it, and a member will write "
                      "its own map back",
                      agent->config.map_name);
    }
    if (status != STATUS_OK) {
        note_trouble(agent, &err);
        if (agent->self == HEARTBEAT_NO_MEMBER && status != STATUS_NO_MEMORY)
            agent->end = err;
        return;
    }

    bool is_behind = agent->map && (map ? map->epoch < agent->map->epoch : value.size == 0);
    bool is_adopted = !map || is_behind || agent_adopt(agent, map);
    if (is_behind)
        free(map);
    else
        take_seal(agent, value);
    note_answer(agent);
    agent->etcd.is_current = is_adopted;
    if (is_behind)
        note_behind(agent, value);
}

void agent_take_etcd(struct agent *agent, enum etcd_outcome outcome, struct bytes value,
                     const struct error *why)
{
    struct proposal *proposal = &agent->proposal;
    bool is_about_proposal = agent->etcd.purpose == PURPOSE_PROPOSE &&
                             proposal->stage == PROPOSAL_UNRESOLVED &&
                             bytes_equal(agent->etcd.call.wanted, proposal->sealed);

    agent->now_ns = agent->server->config.now_ns();
    if (outcome == ETCD_SWAPPED && agent->etcd.purpose == PURPOSE_WRITE_BACK)
        log_warning("%s was gone or out of date, as after a restore; wrote this node's map back",
                    agent->config.map_name);
    if (outcome == ETCD_SWAPPED && agent->etcd.purpose == PURPOSE_RESEAL)
        log_info("%s is now signed with this node's auth.secret_file", agent->config.map_name);
    /* The node stops obeying a proposal that has certainly not landed, and never will. */
    if (is_about_proposal && outcome != ETCD_SWAPPED) {
        proposal->was_in_doubt |= outcome == ETCD_UNKNOWN;
        if (!proposal->was_in_doubt)
            proposals_drop(agent);
    }
    if (outcome == ETCD_SWAPPED || outcome == ETCD_READ)
        take_value(agent, outcome == ETCD_SWAPPED ? agent->etcd.call.wanted : value);
    else
        note_trouble(agent, why);
    end_call(agent);
}
