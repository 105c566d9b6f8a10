/* The calls that wait for a managed cluster's nodes themselves, and not for operations. */
#include "client/lib/router/managed_private.h"

/* How long connecting waits for a map, once a node has said that it has none. */
#define MAPLESS_WAIT_NS NS_PER_S
/* How long a survey waits for members that are silent. */
#define SURVEY_NS (3 * NS_PER_S)

uint64_t router_deadline_ns(const struct router *router)
{
    return router_now_ns(router) + router->group.timeout_ns;
}

bool router_is_past(const struct router *router, uint64_t deadline_ns)
{
    return router_now_ns(router) >= deadline_ns;
}

void router_await_news(struct router *router)
{
    uint64_t now_ns = router_now_ns(router);

    if (router->follower)
        router->follower->curious_until_ns = now_ns + 2 * ASK_EVERY_NS;
    router_sleep(router, now_ns + ASK_EVERY_NS);
}

/* A node that has no map can still be pinged, and asked for its counters. */
enum status follower_await_map(struct router *router, uint64_t deadline_ns, struct error *err)
{
    uint64_t enough_ns = MIN(deadline_ns, router_now_ns(router) + MAPLESS_WAIT_NS);

    while (router->follower && !router->follower->map) {
        const struct node *node = router->nodes[0];
        uint64_t now_ns = router_now_ns(router);
        bool has_none = router->follower->no_map.status != STATUS_OK;

        if (has_none && now_ns >= enough_ns && node->state == NODE_UP)
            return STATUS_OK;
        if (node->state == NODE_DOWN &&
            (now_ns >= enough_ns || node->error.status != STATUS_UNAVAILABLE)) {
            *err = node->error;
            return err->status;
        }
        if (now_ns >= deadline_ns)
            return FAIL(err, STATUS_UNAVAILABLE,
                        "node %s did not give the cluster's map in time; see its log, or allow a "
                        "longer timeout",
                        node->target.name);
        router_await_news(router);
    }
    if (router->follower)
        router->follower->curious_until_ns = 0;
    return STATUS_OK;
}

bool router_reach(struct router *router, uint32_t member)
{
    member_dial(router->nodes[member], router_now_ns(router));
    return member_is_ready(router->nodes[member]);
}

/* Starts to ask each member that this survey has not asked yet. A newer map may bring more. */
static void ask_members(struct router *router, uint32_t survey)
{
    for (uint32_t i = 0; i < router->node_count; i++) {
        struct node *node = router->nodes[i];
        if (node->surveyed == survey)
            continue;
        node->surveyed = survey;
        node->standing.knows_more = router->stirred = true;
        node->standing.has_answered = false;
        if (node->state == NODE_DOWN)
            node_dial(node);
    }
}

/* A member that has failed since the survey began does not hold it up by being dialled again. */
static bool is_awaited(const struct node *node, uint64_t began_ns)
{
    if (node->state == NODE_UP)
        return !node->standing.has_answered;
    return node->state == NODE_DIALLING && node->failed_ns < began_ns;
}

member_set router_survey(struct router *router)
{
    uint64_t began_ns = router_now_ns(router);
    uint64_t deadline_ns = began_ns + MIN(SURVEY_NS, router->group.timeout_ns);
    uint32_t survey = ++router->surveys;

    while (router->follower) {
        member_set up = NO_MEMBERS;
        bool waits = false;

        ask_members(router, survey);
        for (uint32_t i = 0; i < router->node_count; i++) {
            const struct standing *standing = &router->nodes[i]->standing;
            waits |= is_awaited(router->nodes[i], began_ns);
            member_put(&up, i, standing->has_answered && standing->trusted);
        }
        if (!waits || router_is_past(router, deadline_ns))
            return up;
        router_sleep(router, deadline_ns);
    }
    return NO_MEMBERS;
}

void router_explain_absence(const struct router *router, uint32_t member, struct error *err)
{
    const struct node *node = router->nodes[member];

    if (node->state == NODE_UP && node->standing.has_answered)
        error_set(err, STATUS_UNAVAILABLE, NO_MAP_FORMAT, node->target.name);
    else if (node->state == NODE_DOWN || node->failed_ns != 0)
        *err = node->error;
    else
        error_set(err, STATUS_TIMEOUT,
                  "node %s does not answer; check that its kvd runs and is not stopped, and that "
                  "this host reaches its address",
                  node->target.name);
}
