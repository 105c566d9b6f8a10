/* Waiting for a cluster, with its progress and the time that is left. */
#include <inttypes.h>
#include <stdio.h>

#include "client/kvctl/cluster.h"
#include "client/kvctl/output.h"
#include "proto/base/clock.h"
#include "proto/base/units.h"

/* How often it looks, and when it first and then again says what it waits for. */
#define POLL_NS (50 * NS_PER_MS)
#define FIRST_TELL_NS NS_PER_S
#define TELL_NS (5 * NS_PER_S)

struct headway {
    uint64_t mark; /* changes for as long as the cluster gets on */
    uint64_t marked_ns;
    uint64_t tell_ns;
    json_int_t keys; /* that are left to copy */
    json_int_t copied;
    uint64_t began_ns; /* when the copying was first seen, or 0 */
};

static void take_headway(struct headway *progress, const struct members_view *view, uint64_t now_ns)
{
    uint64_t mark = view->map.epoch * MOST_MEMBERS + view->up +
                    (uint64_t)members_sum(view, "replication_copied_bytes") +
                    (uint64_t)members_sum(view, "slots_learning");
    json_int_t keys = members_sum(view, "replication_keys_to_copy");

    if (mark != progress->mark)
        progress->marked_ns = now_ns;
    progress->mark = mark;
    progress->copied += MAX(progress->keys - keys, 0);
    progress->keys = keys;
    if (progress->copied == 0)
        progress->began_ns = now_ns;
}

static void tell(const struct headway *progress, const struct members_view *view, uint64_t now_ns)
{
    char time[UNITS_TEXT_SIZE];
    char keys[96] = "";

    if (progress->keys > 0 && progress->copied > 0) {
        double left_s = (double)(now_ns - progress->began_ns) / (double)NS_PER_S *
                        (double)progress->keys / (double)progress->copied;
        uint64_t unit_s = left_s < 180 ? 1 : 60;

        snprintf(
            keys, sizeof keys, "; %lld keys to copy, about %s left", progress->keys,
            units_format_time(time, ((uint64_t)MIN(left_s, 1e9) / unit_s + 1) * unit_s * 1000));
    } else if (progress->keys > 0) {
        snprintf(keys, sizeof keys, "; %lld keys to copy", progress->keys);
    }
    if (!view->managed)
        report("waiting: %zu of %zu up", view->up, view->count);
    else
        report("waiting: %zu of %zu up, %u slots lack a copy, %lld are moving%s", view->up,
               view->count, view->map.slots_degraded, members_moving(view), keys);
}

static void pause_briefly(void)
{
    nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL);
}

static uint64_t timeout_ms_of(const kvd_options *options)
{
    return options->timeout_ms ? MIN(options->timeout_ms, UINT32_MAX) : KVD_DEFAULT_TIMEOUT_MS;
}

int cluster_await(struct request *request, const struct goal *goal)
{
    static struct members_view view;
    struct headway progress = {.marked_ns = clock_now_ns(),
                               .tell_ns = clock_now_ns() + FIRST_TELL_NS};
    kvd_options options;
    int status = EXIT_OK;

    if (!request_library_options(request, &options))
        return EXIT_USAGE;
    for (members_look(request->client, &view); !goal->is_reached(&view, goal->context);
         members_look(request->client, &view)) {
        uint64_t now_ns = clock_now_ns();

        take_headway(&progress, &view, now_ns);
        if (now_ns - progress.marked_ns >= timeout_ms_of(&options) * NS_PER_MS) {
            cluster_show(request, &view);
            report("%s, and there has been no progress for %" PRIu64
                   " ms; %s, or allow a longer --timeout",
                   goal->missed, timeout_ms_of(&options),
                   view.up < view.count ? "bring back the nodes that are down"
                                        : "see the nodes' logs");
            status = EXIT_FAILED;
            break;
        }
        if (now_ns >= progress.tell_ns && !request->options[OPTION_QUIET]) {
            tell(&progress, &view, now_ns);
            progress.tell_ns = now_ns + TELL_NS;
        }
        members_release(&view);
        pause_briefly();
    }
    if (status == EXIT_OK && request->options[OPTION_JSON])
        cluster_show(request, &view);
    members_release(&view);
    return status;
}

static bool is_healthy(const struct members_view *view, const void *context)
{
    (void)context;
    return members_are_healthy(view);
}

int cluster_wait(struct request *request)
{
    kvd_options options;
    kvd_status status;

    if (!request_library_options(request, &options))
        return EXIT_USAGE;

    /* The nodes may still be starting. */
    uint64_t deadline_ns = clock_now_ns() + timeout_ms_of(&options) * NS_PER_MS;
    while ((status = kvd_connect(request->options[OPTION_SERVER], &options, &request->client)) ==
               KVD_UNAVAILABLE &&
           clock_now_ns() < deadline_ns)
        pause_briefly();
    if (status == KVD_OK)
        return cluster_await(request,
                             &(struct goal){is_healthy, NULL, "the cluster is not healthy"});
    report("%s", kvd_last_error());
    return status == KVD_INVALID ? EXIT_USAGE : EXIT_FAILED;
}
