/* One proposal at a time: from the planner, past the workers, until a newer map resolves it. */
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/cluster/agent_private.h"

#define RETRY_NS (10 * NS_PER_MS)
#define LEAST_SHUN_NS NS_PER_S
#define MOST_LISTENING_NS NS_PER_S

enum { MOST_STRIKES = 5 }; /* each doubles the time for which a member is shunned */

void proposals_drop(struct agent *agent)
{
    struct proposal *proposal = &agent->proposal;

    if (proposal->stage == PROPOSAL_NONE)
        return;
    desk_refuse(&agent->desk, NO_MEMBERS, 0);
    agent->needs_view |= plan_asks_of_workers(&proposal->plan);
    agent->is_planned = false;
    free(proposal->map);
    free((void *)proposal->sealed.data);
    *proposal = (struct proposal){0};
}

static const char *first_name(const struct agent *agent, member_set members)
{
    return agent->map->members[member_next(&members, 0)].name;
}

/* A member that answers, and yet could not keep up, would only fail again at once. */
static void shun(struct agent *agent, member_set members)
{
    EACH_MEMBER (member, members) {
        struct contact *contact = agent->contacts[member];

        if (contact) {
            contact->shunned_ns = agent->now_ns + (LEAST_SHUN_NS << contact->strikes);
            contact->strikes = MIN(contact->strikes + 1, (uint32_t)MOST_STRIKES);
        }
    }
}

void proposals_announce(struct agent *agent)
{
    const struct plan *plan = &agent->proposal.plan;
    bool blames = member_any(&plan->blamed);
    const char *more = member_total(&plan->blamed) > 1 ? " and others" : "";

    if (plan->taken_over > 0) {
        log_warning("took %u slots over from node %s%s", plan->taken_over,
                    first_name(agent, plan->blamed), more);
        counter_add(&agent->server->counters.cluster_failovers, 1);
    }
    if (plan->dropped > 0)
        log_warning("dropped %u copies of this node's slots, since %s%s%s has %s", plan->dropped,
                    blames ? "node " : "their node", blames ? first_name(agent, plan->blamed) : "",
                    more, blames ? "failed" : "restarted");
    if (plan->resumed > plan->emptied)
        log_info("leads %u slots with its own data", plan->resumed - plan->emptied);
    if (plan->emptied > 0)
        log_warning("leads %u slots of which no complete copy is left, so %s", plan->emptied,
                    agent->sight.is_cache || !agent->desk.has_disk || member_any(&plan->deposed)
                        ? "they start empty"
                        : "their last writes may be lost");
    if (plan->learners > 0)
        log_info("copies %u slots to other nodes", plan->learners);
    if (plan->promoted > 0)
        log_info("%u new copies are in sync", plan->promoted);
    if (plan->handed_over > 0)
        log_info("handed %u slots over", plan->handed_over);
    shun(agent, member_common(plan->blamed, agent->sight.heard));
}

/* Takes over the map. */
static void begin(struct agent *agent, struct slot_map *map, const struct plan *plan)
{
    struct bytes sealed = agent_seal(agent, map);
    uint64_t granted_by_ns = agent->lease_now_ns - MIN(agent->lease_now_ns, agent_wait_ns(agent));

    /* A lease may have been granted since the planner looked. */
    if (!sealed.data || !desk_refuse(&agent->desk, plan->deposed, granted_by_ns)) {
        free((void *)sealed.data);
        free(map);
        agent->is_planned = false;
        agent_is_time(agent, agent->now_ns + RETRY_NS);
        return;
    }
    agent->proposal =
        (struct proposal){.stage = plan_asks_of_workers(plan) ? PROPOSAL_PREPARING : PROPOSAL_READY,
                          .map = map,
                          .sealed = sealed,
                          .plan = *plan,
                          .made_ns = agent->now_ns};
    agent->needs_view |= plan_asks_of_workers(plan);
}

static bool workers_obey(const struct agent *agent)
{
    return !agent->needs_view && agent->report.view_serial == agent->view_serial;
}

/* A worker may have given a learner up just before it saw the proposal. */
static bool all_are_still_learnt(const struct agent *agent)
{
    const struct view *view = agent->orders.view;

    for (uint32_t slot = 0; slot < view->map->slot_count; slot++)
        if (view->intents[slot] == INTENT_PROMOTE && !slot_set_has(&agent->report.learnt, slot))
            return false;
    return true;
}

/* For a proposal that the workers obey, or are about to, and that has not been sent. */
static void prepare(struct agent *agent, const struct sight *sight)
{
    struct proposal *proposal = &agent->proposal;
    bool is_overtaken = !member_same(&sight->failed, &agent->sight.failed) ||
                        !member_same(&sight->lapsed[0], &agent->sight.lapsed[0]);

    if (is_overtaken || !proposals_may_go(agent) ||
        (workers_obey(agent) && !all_are_still_learnt(agent))) {
        proposals_drop(agent);
    } else if (proposal->stage == PROPOSAL_PREPARING && workers_obey(agent) &&
               (agent->report.drained || proposal->plan.handed_over == 0)) {
        proposal->stage = PROPOSAL_READY;
    } else if (agent_is_time(agent, proposal->made_ns + agent_lease_ns(agent) / 2)) {
        /* Clients wait meanwhile, so it tries again later. */
        proposals_drop(agent);
        agent->calm_ns = agent->now_ns + 2 * agent_lease_ns(agent);
    }
}

/*
 * A node may have been paused, and etcd restored meanwhile to the very map that its proposal
 * expects. So it first gives the others time to tell of a newer one.
 */
static bool has_listened(struct agent *agent)
{
    return !agent->is_member ||
           agent_is_time(agent,
                         agent->awake_ns + MIN(agent_lease_ns(agent) / 2, MOST_LISTENING_NS));
}

bool proposals_may_go(struct agent *agent)
{
    return agent->is_healthy && agent->etcd.is_current && !agent->etcd.is_behind &&
           calls_waited_for_write_back(agent) && has_listened(agent) &&
           (!agent->map || (agent->rumoured_epoch <= agent->map->epoch &&
                            (agent->etcd.withheld_epoch <= agent->map->epoch ||
                             agent_is_time(agent, agent->etcd.withheld_ns))));
}

static void plan_next(struct agent *agent, const struct sight *sight)
{
    bool may = proposals_may_go(agent);

    if (agent->is_planned && may == agent->could_propose &&
        memcmp(sight, &agent->sight, sizeof *sight) == 0)
        return;

    struct slot_map *map = slot_map_clone(agent->map);
    if (!map) {
        agent_is_time(agent, agent->now_ns + RETRY_NS);
        return;
    }
    struct plan plan = planner_next(map, sight, agent->next_version);
    agent->sight = *sight;
    agent->is_planned = true;
    agent->could_propose = may;
    sight_count_slots(agent, sight);
    counter_set(&agent->server->counters.cluster_plans, plan.unsettled);
    if (plan.stranded > 0 && !agent->said_stranded)
        log_error("every copy of %u slots has come back with an empty storage.dir, so they stay "
                  "unavailable; put the data back, or give it up and start a new cluster",
                  plan.stranded);
    agent->said_stranded = plan.stranded > 0;

    if (may && plan_changes_map(&plan))
        begin(agent, map, &plan);
    else
        free(map);
}

void proposals_step(struct agent *agent)
{
    struct sight sight;

    if (!agent->is_member) {
        struct slot_map *map = agent->self == HEARTBEAT_NO_MEMBER &&
                                       agent->proposal.stage == PROPOSAL_NONE &&
                                       proposals_may_go(agent)
                                   ? joining_propose(agent)
                                   : NULL;
        if (map)
            begin(agent, map, &(struct plan){0});
        return;
    }

    sight_take(agent, &sight);
    if (!agent_is_time(agent, agent->calm_ns))
        sight.steady = NO_MEMBERS;
    if (agent->proposal.stage != PROPOSAL_UNRESOLVED && plan_asks_of_workers(&agent->proposal.plan))
        prepare(agent, &sight);
    /* The reports that it goes by must be about the current map. */
    if (agent->proposal.stage == PROPOSAL_NONE && workers_obey(agent))
        plan_next(agent, &sight);

    bool may_amend =
        agent->proposal.stage == PROPOSAL_NONE && workers_obey(agent) && proposals_may_go(agent);
    struct slot_map *amended = amendments_step(agent, &sight, may_amend);
    if (amended)
        begin(agent, amended, &(struct plan){0});
    phase_step(agent, &sight);
}
