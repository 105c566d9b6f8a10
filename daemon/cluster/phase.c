/* How far a member has come: whether it is in sync after its start, and whether it may stop. */
#include "daemon/base/log.h"
#include "daemon/cluster/agent_private.h"

/* Busy clients get this long to move to the new primaries, before their sessions end. */
#define LINGER_NS (100 * NS_PER_MS)

void agent_begin_stop(struct agent *agent)
{
    atomic_store(&agent->phase.wants_stop, true);
    loop_wake(agent->config.loop);
}

static bool lacks_copy(const struct slot *slot, uint32_t self)
{
    return (slot_has_target(slot, self) || slot_copy_of(slot, self)) &&
           !slot_is_in_sync(slot, self);
}

/*
 * A node that is in sync stays so while it learns a slot that it has newly been given. It falls out
 * of sync only if it loses a copy that it should have.
 */
void phase_take_map(struct agent *agent, const struct slot_map *old)
{
    const struct slot_map *map = agent->map;
    uint32_t self = agent->self;

    if (self == HEARTBEAT_NO_MEMBER || agent_is_over(agent))
        return;
    agent->phase.lacking = 0;
    for (uint32_t number = 0; number < map->slot_count; number++) {
        bool lacks = lacks_copy(&map->slots[number], self);

        agent->phase.lacking += lacks;
        if (lacks && old && slot_is_in_sync(&old->slots[number], self))
            agent->phase.is_in_sync = false;
    }
    if (map->members[self].status == MEMBER_AWAY)
        agent->phase.is_in_sync = false;
    else if (agent->phase.lacking == 0)
        agent->phase.is_in_sync = true;
}

/* Returns why it stops although others may need it, or "" if they do not. NULL while it waits. */
static const char *reason_to_stop(struct agent *agent, const struct sight *sight)
{
    if (agent->etcd.trouble.status != STATUS_OK)
        return "etcd does not answer";
    if (!agent->is_healthy)
        return "a worker or the disk hangs";
    if (agent_is_time(agent, agent->phase.stopping_ns + agent->config.hand_over_ns))
        return "the others have not taken them in time";
    if (agent->proposal.stage != PROPOSAL_NONE || planner_can_give_away(agent->map, sight))
        return NULL;
    return "";
}

static void tell_of_stop(const struct agent *agent, const char *reason)
{
    uint32_t kept = 0;

    for (uint32_t number = 0; number < agent->map->slot_count; number++)
        kept += slot_is_in_sync(&agent->map->slots[number], agent->self);
    if (kept == 0)
        log_info("the other nodes have all of this node's slots");
    else
        log_info("stops with its copies of %u slots still listed, since %s", kept,
                 reason[0] ? reason : "no other node can take them");
}

void phase_step(struct agent *agent, const struct sight *sight)
{
    if (!sight->is_stopping || agent->phase.may_stop)
        return;
    if (agent->phase.stopping_ns == 0) {
        agent->phase.stopping_ns = agent->now_ns;
        agent->phase.stopping_epoch = agent->map->epoch;
    }

    const char *reason = reason_to_stop(agent, sight);
    agent->phase.finished_ns = reason ? MIN(agent->phase.finished_ns, agent->now_ns) : NEVER;
    if (reason && (agent->map->epoch == agent->phase.stopping_epoch ||
                   agent_is_time(agent, agent->phase.finished_ns + LINGER_NS))) {
        agent->phase.may_stop = true;
        tell_of_stop(agent, reason);
    }
}

enum agent_phase agent_phase(const struct agent *agent, uint32_t *lacking)
{
    *lacking = agent->phase.lacking;
    if (atomic_load(&agent->phase.wants_stop))
        return agent->phase.may_stop || !agent->is_member || agent_is_over(agent)
                   ? AGENT_MAY_STOP
                   : AGENT_HANDS_OVER;
    return agent->is_member && agent->phase.is_in_sync ? AGENT_IN_SYNC : AGENT_CATCHES_UP;
}
