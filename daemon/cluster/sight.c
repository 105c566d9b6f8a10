/* Turns the times of heartbeats into what the planner needs to know, and tells the operator. */
#include "daemon/base/log.h"
#include "daemon/cluster/agent_private.h"

/* A member that has answered for a lease, or for this long, is given things to do. */
#define MOST_TRIAL_NS (500 * NS_PER_MS)

enum { LEAST_ROOM_SHARE = 64 }; /* of this node's memory, for another to begin a copy */

/*
 * When this node may begin to blame others. It must have been running long enough to hear them. If
 * it hears fewer than half, the fault is likely its own, and they get the time to act first.
 */
static uint64_t may_blame_ns(struct agent *agent)
{
    uint64_t lease_ns = agent_lease_ns(agent);
    member_set members = slot_map_members(agent->map, MEMBER_LEAVING);
    uint32_t heard = 1;

    EACH_MEMBER (member, members)
        member_put(&members, member,
                   member == agent->self || agent->map->members[member].status != MEMBER_AWAY);
    EACH_MEMBER (member, members) {
        const struct contact *contact = agent->contacts[member];

        if (contact && member != agent->self && contact->heard_ns != 0)
            heard += !agent_is_time(agent, contact->heard_ns + lease_ns / 8 * 5);
    }
    if (2 * heard >= member_total(&members))
        agent->lonely_ns = NEVER;
    else
        agent->lonely_ns = MIN(agent->lonely_ns, agent->now_ns);
    return MAX(agent->awake_ns + lease_ns / 2,
               agent->lonely_ns == NEVER ? 0 : agent->lonely_ns + lease_ns / 2 * 5);
}

/* Whether a lease that was granted at that time, on the lease clock, ran out so long ago. */
static bool has_lapsed(struct agent *agent, uint64_t granted_ns, uint64_t for_ns)
{
    uint64_t end_ns = granted_ns + agent_wait_ns(agent) + for_ns;

    return agent_is_time(agent, agent->now_ns + end_ns - MIN(end_ns, agent->lease_now_ns));
}

static void tell_of(struct contact *contact, bool is_silent, bool is_heard)
{
    const struct slot_member *member = &contact->agent->map->members[contact->member];

    if (is_silent && !contact->is_down && !member->is_stopping)
        log_warning("node %s does not answer%s%s", member->name,
                    contact->peer.cause.status ? ": " : "",
                    contact->peer.cause.status ? contact->peer.cause.text : "");
    else if (is_heard && contact->is_down)
        log_info("node %s answers again", member->name);
    contact->is_down = is_silent || (contact->is_down && !is_heard);
    if (is_heard)
        contact->peer.cause.status = STATUS_OK;
}

static void look_at(struct contact *contact, bool may_blame, struct sight *sight)
{
    struct agent *agent = contact->agent;
    uint32_t member = contact->member;
    const struct standing *standing = &agent->orders.members[member];
    const struct visitor *visitor = &agent->visitors[member];
    uint64_t lease_ns = agent_lease_ns(agent);
    uint64_t silent_ns = MAX(contact->heard_ns, contact->known_ns);
    bool is_silent = agent_is_time(agent, silent_ns + lease_ns);
    bool is_shunned = !agent_is_time(agent, contact->shunned_ns);
    bool is_heard = !is_silent && contact->heard_ns != 0 &&
                    !(contact->is_down && contact->heard_ns < contact->known_ns);

    if (agent->map->members[member].status != MEMBER_FORCED)
        tell_of(contact, is_silent && agent->is_healthy, is_heard);
    member_put(&sight->heard, member, is_heard);
    member_put(&sight->steady, member,
               is_heard && !is_shunned &&
                   agent_is_time(agent, contact->steady_ns + MIN(lease_ns, MOST_TRIAL_NS)));
    member_put(&sight->roomy, member,
               !is_shunned && MIN(standing->memory_room, standing->disk_room) >
                                  agent->server->config.memory / LEAST_ROOM_SHARE);
    /* Later epochs would only have the node plan again after each heartbeat. */
    sight->doubts_epochs[member] = MIN(standing->doubts_epoch, agent->newest_term);
    if (visitor->incarnation != contact->incarnation)
        return;
    member_put(&sight->lapsed_before_restart, member,
               has_lapsed(agent, visitor->granted_earlier_ns, 0));
    if (!may_blame)
        return;
    member_put(&sight->away, member,
               is_silent && agent_is_time(agent, silent_ns + agent->config.replace_after_ns));
    member_put(&sight->failed, member, is_silent || member_has(&agent->report.stuck, member));
    for (size_t i = 0; i < COUNT_OF(sight->lapsed); i++)
        member_put(&sight->lapsed[i], member,
                   has_lapsed(agent, visitor->granted_ns, i * lease_ns / 2));
}

void sight_take(struct agent *agent, struct sight *sight)
{
    bool may_blame = agent_is_time(agent, may_blame_ns(agent));
    member_set members = slot_map_members(agent->map, MEMBER_FORCED);
    uint64_t down = 0;

    agent->lease_now_ns = agent->server->config.lease_ns();
    *sight = (struct sight){
        .spoilt = agent->report.spoilt,
        .learnt = agent->report.learnt,
        .self = (uint16_t)agent->self,
        .min_copies = (uint16_t)agent_min_copies(agent),
        .is_cache = counter_read(&agent->server->workers[0]->counters.evicts_when_full) != 0,
        .has_emptied = agent->report.emptied_epoch >= agent->map->epoch,
        .is_stopping = atomic_load(&agent->phase.wants_stop),
        .old_leases_over = agent->map->members[agent->self].lease_ms > agent->map->lease_ms &&
                           has_lapsed(agent, agent->lease_changed_ns, 0)};
    member_add(&sight->heard, agent->self);
    EACH_MEMBER (member, members) {
        struct contact *contact = agent->contacts[member];

        if (member == agent->self || !contact ||
            contact->incarnation != agent->map->members[member].incarnation)
            continue;
        look_at(contact, may_blame, sight);
        down += contact->is_down;
    }
    counter_set(&agent->server->counters.cluster_peers_down, down);
}

void sight_count_slots(struct agent *agent, const struct sight *sight)
{
    const struct slot_map *map = agent->map;
    struct counters *counters = &agent->server->counters;
    member_set members = slot_map_members(map, MEMBER_AWAY);
    uint32_t wanted = MIN(map->replicas, member_total(&members));
    uint64_t primary = 0, backup = 0, learning = 0, degraded = 0, leaderless = 0;

    for (const struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++) {
        const struct slot_copy *own = slot_copy_of(slot, agent->self);
        uint32_t live = 0;

        for (const struct slot_copy *copy = slot->copies; copy < slot->copies + slot->count;
             copy++) {
            bool is_live = copy->state == COPY_IN_SYNC && member_has(&sight->heard, copy->member);

            live += is_live;
            leaderless += copy == slot->copies && !is_live;
        }
        primary += own == slot->copies && own->state == COPY_IN_SYNC;
        backup += own && own != slot->copies && own->state == COPY_IN_SYNC;
        learning += own && own->state == COPY_LEARNING;
        degraded += live < wanted;
    }
    counter_set(&counters->slots_primary, primary);
    counter_set(&counters->slots_backup, backup);
    counter_set(&counters->slots_learning, learning);
    counter_set(&counters->slots_degraded, degraded);
    counter_set(&counters->slots_leaderless, leaderless);
}
