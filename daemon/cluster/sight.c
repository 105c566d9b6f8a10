/* Turns the times of heartbeats into what the planner needs to know, and tells the operator. */
#include "daemon/base/log.h"
#include "daemon/cluster/agent_private.h"

enum { LEAST_ROOM_SHARE = 64 }; /* of this node's memory, for another to begin a copy */

/*
 * When this node may begin to blame others. It must have been running long enough to hear them. If
 * it hears fewer than half, the fault is likely its own, and they get the time to act first.
 */
static uint64_t may_blame_ns(struct agent *agent)
{
    uint64_t lease_ns = agent_lease_ns(agent);
    uint32_t heard = 1;

    for (uint32_t member = 0; member < agent->map->member_count; member++) {
        const struct contact *contact = agent->contacts[member];

        if (contact && member != agent->self && contact->heard_ns != 0)
            heard += !agent_is_time(agent, contact->heard_ns + lease_ns / 8 * 5);
    }
    if (2 * heard >= agent->map->member_count)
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
    const char *name = contact->agent->map->members[contact->member].name;

    if (is_silent && !contact->is_down)
        log_warning("node %s does not answer%s%s", name, contact->peer.cause.status ? ": " : "",
                    contact->peer.cause.status ? contact->peer.cause.text : "");
    else if (is_heard && contact->is_down)
        log_info("node %s answers again", name);
    contact->is_down = is_silent || (contact->is_down && !is_heard);
    if (is_heard)
        contact->peer.cause.status = STATUS_OK;
}

static void look_at(struct contact *contact, bool may_blame, struct sight *sight)
{
    struct agent *agent = contact->agent;
    const struct standing *standing = &agent->orders.members[contact->member];
    const struct visitor *visitor = &agent->visitors[contact->member];
    member_set bit = member_bit(contact->member);
    uint64_t lease_ns = agent_lease_ns(agent);
    uint64_t silent_ns = MAX(contact->heard_ns, contact->known_ns);
    bool is_silent = agent_is_time(agent, silent_ns + lease_ns);
    bool is_heard = !is_silent && contact->heard_ns != 0;

    tell_of(contact, is_silent && agent->is_healthy, is_heard);
    sight->heard |= is_heard ? bit : 0;
    if (is_heard && agent_is_time(agent, MAX(contact->steady_ns + lease_ns, contact->shunned_ns)))
        sight->steady |= bit;
    if (MIN(standing->memory_room, standing->disk_room) >
        agent->server->config.memory / LEAST_ROOM_SHARE)
        sight->roomy |= bit;
    if (is_silent && agent_is_time(agent, silent_ns + agent->config.replace_after_ns))
        sight->away |= bit;
    sight->doubts_epochs[contact->member] = standing->doubts_epoch;
    if (visitor->incarnation != contact->incarnation)
        return;
    if (has_lapsed(agent, visitor->granted_earlier_ns, 0))
        sight->lapsed_before_restart |= bit;
    if (!may_blame)
        return;
    sight->failed |= is_silent ? bit : agent->report.stuck & bit;
    for (size_t i = 0; i < COUNT_OF(sight->lapsed); i++)
        sight->lapsed[i] |= has_lapsed(agent, visitor->granted_ns, i * lease_ns / 2) ? bit : 0;
}

void sight_take(struct agent *agent, struct sight *sight)
{
    bool may_blame = agent_is_time(agent, may_blame_ns(agent));
    uint64_t down = 0;

    agent->lease_now_ns = agent->server->config.lease_ns();
    *sight = (struct sight){
        .heard = member_bit(agent->self),
        .spoilt = agent->report.spoilt,
        .learnt = agent->report.learnt,
        .self = agent->self,
        .is_cache = counter_read(&agent->server->workers[0]->counters.evicts_when_full) != 0,
        .has_emptied = agent->report.emptied_epoch >= agent->map->epoch};
    for (uint32_t member = 0; member < agent->map->member_count; member++) {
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
    uint64_t primary = 0, backup = 0, learning = 0, degraded = 0, leaderless = 0;

    for (const struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++) {
        member_set in_sync = slot_members_in(slot, COPY_IN_SYNC);
        member_set own = member_bit(agent->self);
        member_set leader = in_sync & member_bit(slot_primary(slot));

        primary += leader == own;
        backup += (in_sync & own) && leader != own;
        learning += (slot_members_in(slot, COPY_LEARNING) & own) != 0;
        degraded += (uint32_t)__builtin_popcountll(in_sync & sight->heard) < map->replicas;
        leaderless += !(leader & sight->heard);
    }
    counter_set(&counters->slots_primary, primary);
    counter_set(&counters->slots_backup, backup);
    counter_set(&counters->slots_learning, learning);
    counter_set(&counters->slots_degraded, degraded);
    counter_set(&counters->slots_leaderless, leaderless);
}
