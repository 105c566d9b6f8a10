#include "client/kvctl/members.h"

#include <stdio.h>

#include "proto/base/bytes.h"
#include "proto/base/text.h"

static void take_member(void *context, size_t index, const kvd_member_info *info)
{
    struct members_view *view = context;
    if (index >= COUNT_OF(view->members))
        return;

    struct member *member = &view->members[index];
    view->count = index + 1;
    member->copies = *info;
    member->node.status = info->status;
    snprintf(member->node.name, sizeof member->node.name, "%s", info->name);
    snprintf(member->node.error, sizeof member->node.error, "%s", info->error);
    snprintf(member->zone, sizeof member->zone, "%s", info->zone);
    text_escape(member->advertised, sizeof member->advertised, info->address,
                strlen(info->address));
}

static void examine(kvd_client *client, size_t index, struct member *member)
{
    node_examine(client, index, &member->node);
    if (member->node.status != KVD_OK)
        return;
    member->counters = node_counters(client, index, NULL);
    if (!member->counters) {
        member->node.status = KVD_UNAVAILABLE;
        snprintf(member->node.error, sizeof member->node.error, "%s", kvd_last_error());
    }
}

void members_look(kvd_client *client, struct members_view *view)
{
    *view = (struct members_view){.map.size = sizeof view->map};
    view->managed = kvd_cluster_describe(client, &view->map, take_member, view) == KVD_OK;
    if (!view->managed)
        view->count = MIN(kvd_node_count(client), COUNT_OF(view->members));
    for (size_t i = 0; i < view->count; i++) {
        struct member *member = &view->members[i];
        kvd_node_info info = {.size = sizeof info, .cluster = ""};

        /* A member that was silent just now would cost a whole timeout. */
        if (member->node.status == KVD_OK) {
            examine(client, i, member);
        } else {
            kvd_node_describe(client, i, &info);
            snprintf(member->node.cluster, sizeof member->node.cluster, "%s", info.cluster);
        }
        view->up += member->node.status == KVD_OK;
    }
}

void members_release(struct members_view *view)
{
    for (size_t i = 0; i < view->count; i++)
        json_decref(view->members[i].counters);
}

json_int_t members_sum(const struct members_view *view, const char *counter)
{
    json_int_t sum = 0;

    for (size_t i = 0; i < view->count; i++)
        sum += MIN(counter_named(view->members[i].counters, counter), INT64_MAX - sum);
    return sum;
}

json_int_t members_moving(const struct members_view *view)
{
    json_int_t planned = members_sum(view, "cluster_plans");

    /* While a member is down and keeps its share, the plans wait for it and do not move. */
    for (const struct member *at = view->members; at < view->members + view->count; at++)
        if (at->node.status != KVD_OK && at->copies.state <= KVD_MEMBER_STOPPING)
            return view->map.slots_learning;
    return MAX(planned, (json_int_t)view->map.slots_misplaced);
}

static bool lacks_etcd(const struct members_view *view, const struct member *member)
{
    (void)view;
    return counter_named(member->counters, "etcd_down") > 0;
}

/* Whether the member counts more peers as down than this handle does. */
static bool lacks_peers(const struct members_view *view, const struct member *member)
{
    return counter_named(member->counters, "cluster_peers_down") >
           (json_int_t)(view->count - view->up);
}

static bool is_down(const struct members_view *view, const struct member *member)
{
    (void)view;
    return member->node.status != KVD_OK;
}

static bool is_behind(const struct members_view *view, const struct member *member)
{
    return member->counters &&
           counter_named(member->counters, "cluster_epoch") != (json_int_t)view->map.epoch;
}

enum { NAMES_SIZE = 256 };

/* The members of which the test holds, as "a, b", cut to fit. Returns whether there are any. */
static bool name_members(const struct members_view *view,
                         bool (*test)(const struct members_view *, const struct member *),
                         char names[NAMES_SIZE])
{
    names[0] = '\0';
    for (const struct member *at = view->members; at < view->members + view->count; at++) {
        size_t used = strlen(names);
        if (test(view, at))
            snprintf(names + used, NAMES_SIZE - used, "%s%s", used ? ", " : "", at->node.name);
    }
    return names[0] != '\0';
}

bool members_are_healthy(const struct members_view *view)
{
    const kvd_cluster_info *map = &view->map;
    char names[NAMES_SIZE];

    if (!view->managed)
        return view->up == view->count;
    for (const struct member *at = view->members; at < view->members + view->count; at++)
        if (at->copies.state != (is_down(view, at) ? KVD_MEMBER_AWAY : KVD_MEMBER_ACTIVE))
            return false;
    return map->epoch != 0 && map->slots_leaderless == 0 && map->slots_degraded == 0 &&
           map->slots_misplaced == 0 && members_sum(view, "cluster_plans") == 0 &&
           members_sum(view, "slots_leaderless") == 0 && !name_members(view, is_behind, names) &&
           !name_members(view, lacks_peers, names);
}

void members_visit_risks(const struct members_view *view,
                         void (*visit)(void *context, enum risk risk, const char *text),
                         void *context)
{
    const kvd_cluster_info *map = &view->map;
    char names[NAMES_SIZE];
    char remedy[NAMES_SIZE + 64] = "wait for the members to copy them, or see their logs";
    char text[ERROR_TEXT_SIZE];

#define VISIT(risk, ...) (snprintf(text, sizeof text, __VA_ARGS__), visit(context, risk, text))
    if (name_members(view, is_down, names))
        snprintf(remedy, sizeof remedy, "bring back node%s %s",
                 view->count - view->up > 1 ? "s" : "", names);
    if (map->epoch == 0)
        VISIT(RISK_NO_PRIMARY, "no node has given the cluster's map, so no key can be reached; see "
                               "the nodes' logs, and check that they reach etcd");
    if (map->slots_leaderless > 0)
        VISIT(RISK_NO_PRIMARY,
              "%u of %u slots have no primary, so their keys cannot be reached; unless a backup "
              "takes over, %s",
              map->slots_leaderless, map->slots, remedy);
    if (map->slots_degraded > 0)
        VISIT(RISK_FEW_COPIES,
              "%u of %u slots lack a copy, so one more failure may lose their keys; %s",
              map->slots_degraded, map->slots, remedy);
    if (name_members(view, lacks_etcd, names))
        VISIT(RISK_ETCD,
              "etcd fails for %s, so the cluster cannot route around a failure; start etcd, or "
              "see the log there",
              names);
    if (name_members(view, lacks_peers, names))
        VISIT(RISK_LINKS,
              "%s cannot hear members that are up; check that the nodes reach each other's "
              "advertised addresses, and have one secret",
              names);
    if (map->replicas > view->count)
        VISIT(RISK_FEW_MEMBERS,
              "each key is to have %u copies, and the cluster has %zu member%s; start another node",
              map->replicas, view->count, view->count == 1 ? "" : "s");
#undef VISIT
}
