/* Proposes what an operator has asked this node for, and to replace members that stay away. */
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/cluster/agent_private.h"

/* After a replacement has been found not to fit. */
enum { RETRY_LEASES = 10 };

/* The next map, or NULL with *err. */
static struct slot_map *amend(struct agent *agent, const struct amendment *amendment,
                              const struct sight *sight, struct error *err)
{
    struct rooms rooms = {sight->heard, agent->orders.members};
    struct slot_map *map = slot_map_clone(agent->map);

    if (!map)
        error_set(err, STATUS_NO_MEMORY, "node %s is out of memory; try again",
                  agent->identity.name);
    else if (roster_amend(map, amendment, &rooms, err) == STATUS_OK)
        return map;
    free(map);
    return NULL;
}

/* Whether each member has said how much room it has since the amendment came, or is surely down. */
static bool has_fresh_figures(struct agent *agent, const struct sight *sight)
{
    member_set others = slot_map_members(agent->map, MEMBER_LEAVING);

    member_put(&others, agent->self, false);
    EACH_MEMBER (member, others) {
        const struct contact *contact = agent->contacts[member];

        if (!contact ||
            !(member_has(&sight->heard, member) ? contact->figures_ns >= agent->amendments.seen_ns
                                                : contact->is_down))
            return false;
    }
    desk_measure(&agent->desk, &agent->orders.members[agent->self]);
    return true;
}

static bool has_come_about(const struct agent *agent, const struct amendment *amendment)
{
    bool removes = amendment->kind == AMEND_REMOVE || amendment->kind == AMEND_FORCE;

    return roster_has(agent->map, amendment) ||
           (removes && amendment->id == agent->amendments.proposed_id &&
            slot_map_find(agent->map, amendment->name) < 0);
}

static struct slot_map *serve_operator(struct agent *agent, const struct amendment *amendment,
                                       const struct sight *sight, bool may_propose)
{
    bool was_proposed = amendment->id == agent->amendments.proposed_id;
    struct error verdict = {STATUS_PENDING, "the node waits to hear from the other members"};
    struct slot_map *map = NULL;

    if (amendment->id != agent->amendments.seen_id) {
        agent->amendments.seen_id = amendment->id;
        agent->amendments.seen_ns = agent->now_ns;
        contacts_hurry(agent);
    }
    if ((was_proposed || may_propose) && has_come_about(agent, amendment))
        verdict = (struct error){STATUS_OK, ""};
    else if (agent->etcd.trouble.status != STATUS_OK)
        error_set(&verdict, was_proposed ? STATUS_PENDING : STATUS_UNAVAILABLE, "%s",
                  agent->etcd.trouble.text);
    else if (may_propose && has_fresh_figures(agent, sight) &&
             (map = amend(agent, amendment, sight, &verdict)))
        agent->amendments.proposed_id = amendment->id;
    desk_give_verdict(&agent->desk, amendment->id, &verdict);
    return map;
}

static struct slot_map *replace_absent(struct agent *agent, const struct sight *sight)
{
    member_set absent = member_common(sight->away, slot_map_members(agent->map, MEMBER_ACTIVE));
    struct amendment amendment = {.kind = AMEND_AWAY};
    struct error err;

    /* A node that hears few others may be the one that is away. */
    if (agent->lonely_ns != NEVER)
        return NULL;
    /* With one copy, a store has none from which to make another. */
    if (!member_any(&absent) || agent->map->members[agent->self].status != MEMBER_ACTIVE ||
        (agent->map->replicas == 1 && !sight->is_cache) ||
        !agent_is_time(agent, agent->amendments.retry_ns))
        return NULL;

    memcpy(amendment.name, agent->map->members[member_next(&absent, 0)].name, WIRE_NAME_SIZE);
    struct slot_map *map = amend(agent, &amendment, sight, &err);
    if (!map && !agent->amendments.said_no_room)
        log_warning("cannot make node %s's copies elsewhere: %s", amendment.name, err.text);
    agent->amendments.said_no_room = !map;
    if (!map)
        agent_is_time(agent, agent->amendments.retry_ns =
                                 agent->now_ns + RETRY_LEASES * agent_lease_ns(agent));
    return map;
}

struct slot_map *amendments_step(struct agent *agent, const struct sight *sight, bool may_propose)
{
    struct amendment amendment;
    struct slot_map *map = desk_read_amendment(&agent->desk, &amendment)
                               ? serve_operator(agent, &amendment, sight, may_propose)
                               : NULL;

    return map || !may_propose ? map : replace_absent(agent, sight);
}

static void tell_of_member(const struct slot_member *old, const struct slot_member *now)
{
    if (old->status != MEMBER_GONE && old->joined != now->joined)
        log_info("node %s has been removed", old->name);
    else if (old->joined != now->joined)
        log_info("node %s has joined", now->name);
    else if (old->status != now->status && now->status == MEMBER_AWAY)
        log_warning(
            "node %s has been away for cluster.replace_after, so its copies are made elsewhere",
            now->name);
    else if (old->status != now->status && now->status == MEMBER_ACTIVE)
        log_info("node %s is back, and gets a share again", now->name);
    else if (old->status != now->status)
        log_info("node %s is being removed%s", now->name,
                 now->status == MEMBER_FORCED ? " by force" : "");
    else if (now->is_stopping && !old->is_stopping)
        log_info("node %s is stopping", now->name);
}

void amendments_tell(const struct slot_map *old, const struct slot_map *map)
{
    static const struct slot_member nobody = {.status = MEMBER_GONE};

    if (map->replicas != old->replicas)
        log_info("the cluster now keeps %u cop%s of each key", map->replicas,
                 map->replicas == 1 ? "y" : "ies");
    if (map->lease_ms != old->lease_ms)
        log_info("the cluster's lease is now %u ms", map->lease_ms);
    for (uint32_t i = 0; i < map->member_count; i++)
        tell_of_member(i < old->member_count ? &old->members[i] : &nobody, &map->members[i]);
}
