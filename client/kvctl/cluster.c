/* The commands that show each member: ping and cluster. */
#include "client/kvctl/cluster.h"

#include <inttypes.h>
#include <stdio.h>

#include "client/kvctl/output.h"
#include "proto/base/text.h"
#include "proto/base/units.h"

int command_ping(struct request *request)
{
    int status = request_connect(request);

    if (status != EXIT_OK)
        return status;
    for (size_t i = 0; i < kvd_node_count(request->client); i++) {
        struct node_report node;

        node_examine(request->client, i, &node);
        if (node.status == KVD_OK) {
            printf("%s answered over %s in %.1f us\n", node.name, node.transport,
                   node.round_trip_us);
        } else {
            report("%s", node.error);
            status = EXIT_FAILED;
        }
    }
    return status;
}

static const char *state_of(const struct node_report *node)
{
    switch (node->status) {
    case KVD_OK:
        return "up";
    case KVD_WRONG_OWNER:
        return "disagrees";
    case KVD_DENIED:
        return "denied";
    default:
        return "down";
    }
}

static const char *membership_of(const struct member *member)
{
    static const char *const words[] = {[KVD_MEMBER_ACTIVE] = "active",
                                        [KVD_MEMBER_STOPPING] = "stopping",
                                        [KVD_MEMBER_AWAY] = "away",
                                        [KVD_MEMBER_LEAVING] = "leaving"};

    return member->copies.state < COUNT_OF(words) ? words[member->copies.state] : "unknown";
}

static json_int_t counter_of(const struct member *member, const char *name)
{
    return counter_named(member->counters, name);
}

static json_t *member_as_json(const struct member *member)
{
    const struct node_report *node = &member->node;

    if (node->status != KVD_OK)
        return json_pack("{s:s,s:s,s:o}", "name", node->name, "state", state_of(node), "error",
                         json_text(node->error));
    return json_pack("{s:s,s:s,s:s,s:s,s:i,s:I,s:I,s:I,s:f}", "name", node->name, "state",
                     state_of(node), "transport", node->transport, "address", node->address,
                     "workers", (int)node->workers, "keys", counter_of(member, "keys"),
                     "memory_used", counter_of(member, "memory_used"), "memory_limit",
                     counter_of(member, "memory_limit"), "round_trip_us", node->round_trip_us);
}

static void add_copies(json_t *object, const struct member *member)
{
    const kvd_member_info *copies = &member->copies;

    json_object_update_new(
        object,
        json_pack("{s:s,s:o,s:i,s:i,s:i,s:i,s:i}", "zone", member->zone, "advertised",
                  json_text(member->advertised), "primaries", (int)copies->primaries, "backups",
                  (int)copies->backups, "copies", (int)(copies->primaries + copies->backups),
                  "learning", (int)copies->learning, "restarted", (int)copies->restarted));
    json_object_update_new(object, json_pack("{s:s,s:i}", "membership", membership_of(member),
                                             "sole_copies", (int)copies->sole_copies));
    if (member->counters)
        json_object_update_new(object, json_pack("{s:I,s:I,s:I,s:I}", "keys_to_copy",
                                                 counter_of(member, "replication_keys_to_copy"),
                                                 "backup_keys", counter_of(member, "backup_keys"),
                                                 "lag_ms", counter_of(member, "replication_lag_ms"),
                                                 "moving", counter_of(member, "cluster_plans")));
}

static void append_risk(void *list, enum risk risk, const char *text)
{
    (void)risk;
    json_array_append_new(list, json_text(text));
}

static json_t *map_as_json(const struct members_view *view)
{
    const kvd_cluster_info *map = &view->map;
    json_t *risks = json_array();

    members_visit_risks(view, append_risk, risks);
    return json_pack("{s:o,s:I,s:i,s:i,s:i,s:i,s:i,s:I}", "risks", risks, "epoch",
                     (json_int_t)map->epoch, "replicas", (int)map->replicas, "lease_ms",
                     (int)map->lease_ms, "slots", (int)map->slots, "slots_leaderless",
                     (int)map->slots_leaderless, "slots_degraded", (int)map->slots_degraded,
                     "slots_moving", members_moving(view));
}

static void print_json(const struct members_view *view)
{
    json_t *list = json_array();
    json_t *whole = json_pack("{s:s,s:b}", "cluster", view->members[0].node.cluster, "healthy",
                              members_are_healthy(view));

    for (size_t i = 0; i < view->count; i++) {
        json_t *object = member_as_json(&view->members[i]);
        if (view->managed)
            add_copies(object, &view->members[i]);
        json_array_append_new(list, object);
    }
    if (view->managed)
        json_object_update_new(whole, map_as_json(view));
    json_object_set_new(whole, "members", list);
    output_json(whole);
}

static int name_width(const struct members_view *view)
{
    int width = (int)strlen("NODE");

    for (size_t i = 0; i < view->count; i++)
        width = MAX(width, (int)strlen(view->members[i].node.name));
    return width;
}

#define SIZE_TEXT(member, name)                                                                    \
    units_format_bytes((char[UNITS_TEXT_SIZE]){0}, (uint64_t)counter_of(member, name))

static void print_table(const struct members_view *view)
{
    int width = name_width(view);

    printf("cluster %s: %zu of %zu up\n", view->members[0].node.cluster, view->up, view->count);
    printf("%-*s  %-9s  %-4s  %7s  %12s  %10s  %10s  %s\n", width, "NODE", "STATE", "LINK",
           "WORKERS", "KEYS", "USED", "LIMIT", "ADDRESS");
    for (const struct member *at = view->members; at < view->members + view->count; at++) {
        const struct node_report *node = &at->node;

        if (node->status != KVD_OK)
            printf("%-*s  %s\n", width, node->name, state_of(node));
        else
            printf("%-*s  %-9s  %-4s  %7" PRIu32 "  %12lld  %10s  %10s  %s\n", width, node->name,
                   state_of(node), node->transport, node->workers, counter_of(at, "keys"),
                   SIZE_TEXT(at, "memory_used"), SIZE_TEXT(at, "memory_limit"), node->address);
    }
}

static void print_risk(void *context, enum risk risk, const char *text)
{
    (void)context;
    (void)risk;
    printf("AT RISK: %s\n", text);
}

static void print_managed_row(const struct member *member, int width)
{
    const kvd_member_info *copies = &member->copies;

    printf("%-*s  %-6s  %9u  %7u  %8u  ", width, member->node.name, state_of(&member->node),
           copies->primaries, copies->backups, copies->learning);
    if (member->counters)
        printf("%10lld  %4lld ms  %9s  %9s", counter_of(member, "keys"),
               counter_of(member, "replication_lag_ms"), SIZE_TEXT(member, "memory_used"),
               SIZE_TEXT(member, "memory_limit"));
    else
        printf("%10s  %7s  %9s  %9s", "-", "-", "-", "-");
    printf("  %s%s%s", member->advertised, member->zone[0] ? " in " : "", member->zone);
    if (copies->state != KVD_MEMBER_ACTIVE)
        printf(" (%s)", membership_of(member));
    putchar('\n');
}

static void print_managed_table(const struct members_view *view)
{
    const kvd_cluster_info *map = &view->map;
    int width = name_width(view);

    members_visit_risks(view, print_risk, NULL);
    printf("cluster %s: %s, %zu of %zu up", view->members[0].node.cluster,
           members_are_healthy(view) ? "healthy" : "not healthy", view->up, view->count);
    if (map->epoch != 0)
        printf(", %u cop%s of each key, lease %u ms, epoch %" PRIu64, map->replicas,
               map->replicas == 1 ? "y" : "ies", map->lease_ms, map->epoch);
    putchar('\n');
    if (members_moving(view) > 0)
        printf("moving: %lld slots, of which %u are being copied now\n", members_moving(view),
               map->slots_learning);
    printf("%-*s  %-6s  %9s  %7s  %8s  %10s  %7s  %9s  %9s  %s\n", width, "NODE", "STATE",
           "PRIMARIES", "BACKUPS", "LEARNING", "KEYS", "LAG", "USED", "LIMIT", "ADDRESS");
    for (size_t i = 0; i < view->count; i++)
        print_managed_row(&view->members[i], width);
}

/* A cluster whose slots are moving is not healthy, but that alone does not fail the command. */
int cluster_show(const struct request *request, const struct members_view *view)
{
    const kvd_cluster_info *map = &view->map;

    if (request->options[OPTION_JSON])
        print_json(view);
    else
        (view->managed ? print_managed_table : print_table)(view);
    output_flush();
    for (size_t i = 0; i < view->count; i++)
        if (view->members[i].node.status != KVD_OK)
            report("%s", view->members[i].node.error);
    return members_are_healthy(view) ||
                   (view->up == view->count && map->slots_leaderless + map->slots_degraded == 0)
               ? EXIT_OK
               : EXIT_FAILED;
}

static int show_once(struct request *request)
{
    static struct members_view view;
    int status = request_connect(request);

    if (status != EXIT_OK)
        return status;
    members_look(request->client, &view);
    status = cluster_show(request, &view);
    members_release(&view);
    return status;
}

int command_cluster(struct request *request)
{
    static const struct {
        const char *word;
        int (*run)(struct request *request);
        int operands;
        const char *usage;
    } subcommands[] = {{"wait", cluster_wait, 1, "wait [--timeout TIME]"},
                       {"remove", cluster_remove, 2, "remove NODE [--force [--yes]]"},
                       {"replicas", cluster_replicas, 2, "replicas N"},
                       {"lease", cluster_lease, 2, "lease TIME"}};
    const char *word = request->operand_count > 0 ? request->operands[0] : NULL;

    if ((request->options[OPTION_FORCE] || request->options[OPTION_YES]) &&
        (!word || strcmp(word, "remove") != 0)) {
        report("--force and --yes go only with kvctl cluster remove NODE");
        return EXIT_USAGE;
    }
    if (!word)
        return show_once(request);
    for (size_t i = 0; i < COUNT_OF(subcommands); i++) {
        if (strcmp(word, subcommands[i].word) != 0)
            continue;
        if (request->operand_count == subcommands[i].operands)
            return subcommands[i].run(request);
        report("usage: kvctl cluster %s", subcommands[i].usage);
        return EXIT_USAGE;
    }
    if (strcmp(word, "add") == 0 || strcmp(word, "join") == 0)
        report("no command adds a node; it joins when it starts with the cluster's settings and an "
               "empty storage.dir");
    else
        report("unexpected argument \"%s\"; kvctl cluster shows the members, or takes wait, "
               "remove, replicas or lease",
               ESCAPED(word));
    return EXIT_USAGE;
}
