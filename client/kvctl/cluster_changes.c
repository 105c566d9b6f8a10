/* The subcommands that change a managed cluster: remove, replicas and lease. */
#include <unistd.h>

#include "client/kvctl/cluster.h"
#include "client/kvctl/input.h"
#include "client/kvctl/output.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/placement/slots.h"

static const struct member *member_named(const struct members_view *view, const char *name)
{
    for (const struct member *at = view->members; at < view->members + view->count; at++)
        if (strcmp(at->node.name, name) == 0)
            return at;
    return NULL;
}

static bool is_gone(const struct members_view *view, const void *name)
{
    return view->map.epoch != 0 && view->up > 0 && !member_named(view, name) &&
           members_moving(view) == 0;
}

static int refused(kvd_status status)
{
    report("%s%s", status == KVD_TIMEOUT ? "" : "nothing was changed: ", kvd_last_error());
    return EXIT_FAILED;
}

/* Says what would be lost, and asks. If no such member is down, the cluster gives the refusal. */
static int confirm_force(const struct request *request, const char *name, uint32_t *lost)
{
    static struct members_view view;
    int status = EXIT_OK;

    members_look(request->client, &view);
    const struct member *member = member_named(&view, name);
    if (view.managed && member && member->node.status != KVD_OK) {
        *lost = member->copies.sole_copies;
        if (*lost == 0)
            report("node %s has no copy that other members lack, so no key will be lost", name);
        else
            report("node %s has the only whole copy of %u of the %u slots, so about %.1f%% of the "
                   "keys will be LOST; bring it back if you can",
                   name, *lost, view.map.slots, 100.0 * *lost / view.map.slots);
        if (!request->options[OPTION_YES] && !isatty(STDIN_FILENO)) {
            report(
                "--force asks first, and standard input is not a terminal; add --yes to go ahead");
            status = EXIT_USAGE;
        } else if (!request->options[OPTION_YES]) {
            fprintf(stderr, "Remove node %s for good? It must not be running. [y/N] ", name);
            status = input_says_yes(stdin) ? EXIT_OK : EXIT_MISS;
        }
    }
    if (status == EXIT_MISS)
        report("nothing was changed");
    members_release(&view);
    return status;
}

int cluster_remove(struct request *request)
{
    const char *name = request->operands[1];
    bool forces = request->options[OPTION_FORCE] != NULL;
    uint32_t lost = 0;
    int status = request_connect(request);

    if (status == EXIT_OK && forces)
        status = confirm_force(request, name, &lost);
    if (status != EXIT_OK)
        return status;

    kvd_status verdict = forces ? kvd_cluster_remove_dead(request->client, name, lost)
                                : kvd_cluster_remove(request->client, name);
    if (verdict != KVD_OK)
        return refused(verdict);
    if (!request->options[OPTION_QUIET])
        report(
            "removing node %s; the cluster goes on with that even if this command is interrupted",
            name);
    status = cluster_await(request, &(struct goal){is_gone, name, "the removal has not finished"});
    if (status == EXIT_OK && !request->options[OPTION_QUIET])
        report("node %s has been removed", name);
    return status;
}

static bool has_replicas(const struct members_view *view, const void *replicas)
{
    return view->map.replicas == *(const uint32_t *)replicas && members_are_healthy(view);
}

int cluster_replicas(struct request *request)
{
    const char *text = request->operands[1];
    uint32_t replicas = (uint32_t)(text[0] - '0');

    if (replicas < 1 || replicas > SLOT_MOST_REPLICAS || text[1] != '\0') {
        report("the number of copies must be from 1 to %d, the primary included, and not \"%s\"",
               SLOT_MOST_REPLICAS, ESCAPED(text));
        return EXIT_USAGE;
    }

    int status = request_connect(request);
    if (status != EXIT_OK)
        return status;
    kvd_status verdict = kvd_cluster_set_replicas(request->client, replicas);
    if (verdict != KVD_OK)
        return refused(verdict);
    if (!request->options[OPTION_QUIET])
        report("the cluster now keeps %u cop%s of each key, and gets there even if this command is "
               "interrupted",
               replicas, replicas == 1 ? "y" : "ies");
    return cluster_await(request,
                         &(struct goal){has_replicas, &replicas, "the cluster is not healthy"});
}

static bool has_lease(const struct members_view *view, const void *lease_ms)
{
    return view->map.lease_ms == *(const uint32_t *)lease_ms;
}

int cluster_lease(struct request *request)
{
    uint64_t ms;

    if (!request_parse_time("TIME", request->operands[1], &ms))
        return EXIT_USAGE;
    if (ms < SLOT_MAP_LEAST_LEASE_MS || ms > SLOT_MAP_MOST_LEASE_MS) {
        report("the lease must be from %dms to %ds; a bare number is seconds",
               SLOT_MAP_LEAST_LEASE_MS, SLOT_MAP_MOST_LEASE_MS / 1000);
        return EXIT_USAGE;
    }

    int status = request_connect(request);
    if (status != EXIT_OK)
        return status;
    uint32_t lease_ms = (uint32_t)ms;
    kvd_status verdict = kvd_cluster_set_lease(request->client, lease_ms);
    if (verdict != KVD_OK)
        return refused(verdict);
    status = cluster_await(
        request, &(struct goal){has_lease, &lease_ms, "the new lease has not reached the members"});
    if (status == EXIT_OK && !request->options[OPTION_QUIET])
        report("the lease is now %u ms", lease_ms);
    return status;
}
