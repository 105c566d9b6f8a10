/* The commands that show each member: ping and cluster. */
#include <inttypes.h>
#include <stdio.h>

#include "client/kvctl/members.h"
#include "client/kvctl/output.h"
#include "client/kvctl/request.h"
#include "proto/base/clock.h"
#include "proto/base/text.h"
#include "proto/base/units.h"

/* How often `cluster wait` looks, and how often it says what it waits for. */
#define WAIT_POLL_NS (50 * NS_PER_MS)
#define WAIT_TELL_NS (5 * NS_PER_S)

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
    if (member->counters)
        json_object_update_new(object, json_pack("{s:I,s:I,s:I}", "backup_keys",
                                                 counter_of(member, "backup_keys"), "lag_ms",
                                                 counter_of(member, "replication_lag_ms"), "moving",
                                                 counter_of(member, "cluster_plans")));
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
    printf("  %s%s%s\n", member->advertised, member->zone[0] ? " in " : "", member->zone);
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

/* Returns the exit status, for which slots that only move are no failure. */
static int show(const struct request *request, const struct members_view *view)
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

/* A number that changes for as long as the cluster gets on. */
static uint64_t progress_of(const struct members_view *view)
{
    return view->map.epoch * MOST_MEMBERS + view->up +
           (uint64_t)members_sum(view, "replication_copied_bytes");
}

static void pause_briefly(void)
{
    nanosleep(&(struct timespec){.tv_nsec = WAIT_POLL_NS}, NULL);
}

/* The nodes may still be starting. */
static int connect_patiently(struct request *request, const kvd_options *options,
                             uint64_t deadline_ns)
{
    const char *address = request->options[OPTION_SERVER];
    kvd_status status;

    while ((status = kvd_connect(address, options, &request->client)) == KVD_UNAVAILABLE &&
           clock_now_ns() < deadline_ns)
        pause_briefly();
    if (status == KVD_OK)
        return EXIT_OK;
    report("%s", kvd_last_error());
    return status == KVD_INVALID ? EXIT_USAGE : EXIT_FAILED;
}

static int wait_until_healthy(struct request *request, struct members_view *view)
{
    kvd_options options;
    uint64_t progress = 0;
    uint64_t told_ns = clock_now_ns();

    if (!request_library_options(request, &options))
        return EXIT_USAGE;
    uint64_t timeout_ms = options.timeout_ms ? options.timeout_ms : KVD_DEFAULT_TIMEOUT_MS;
    uint64_t timeout_ns = MIN(timeout_ms, UINT32_MAX) * NS_PER_MS;
    uint64_t deadline_ns = clock_now_ns() + timeout_ns;
    int status = connect_patiently(request, &options, deadline_ns);
    if (status != EXIT_OK)
        return status;

    for (members_look(request->client, view); !members_are_healthy(view);
         members_look(request->client, view)) {
        uint64_t now_ns = clock_now_ns();
        if (progress_of(view) != progress)
            deadline_ns = now_ns + timeout_ns;
        progress = progress_of(view);
        if (now_ns >= deadline_ns) {
            show(request, view);
            report("the cluster is not healthy, and has made no progress for %" PRIu64
                   " ms; see the nodes' logs, or allow a longer --timeout",
                   timeout_ms);
            return EXIT_FAILED;
        }
        if (now_ns - told_ns >= WAIT_TELL_NS && !request->options[OPTION_QUIET]) {
            report("waiting: %zu of %zu up, %u slots lack a copy, %lld are moving", view->up,
                   view->count, view->map.slots_degraded, members_moving(view));
            told_ns = now_ns;
        }
        members_release(view);
        pause_briefly();
    }
    return request->options[OPTION_JSON] ? show(request, view) : EXIT_OK;
}

int command_cluster(struct request *request)
{
    static struct members_view view;
    int status;

    if (request->operand_count > 0 && strcmp(request->operands[0], "wait") != 0) {
        report("unexpected argument \"%s\"; usage: kvctl cluster [wait]",
               ESCAPED(request->operands[0]));
        return EXIT_USAGE;
    }
    if (request->operand_count > 0) {
        status = wait_until_healthy(request, &view);
    } else if ((status = request_connect(request)) == EXIT_OK) {
        members_look(request->client, &view);
        status = show(request, &view);
    }
    members_release(&view);
    return status;
}
