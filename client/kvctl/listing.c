#include "client/kvctl/listing.h"

#include <stdio.h>

#include "client/kvctl/nodes.h"
#include "client/kvctl/output.h"
#include "client/kvctl/request.h"

static bool list_node(kvd_client *client, size_t node, struct listing *listing)
{
    kvd_scan *scan;

    if (kvd_scan_open_node(client, node, listing->prefix.data, listing->prefix.size, &scan)) {
        request_failed("cannot list the keys");
        return false;
    }
    bool whole = listing->take(listing, scan);
    kvd_scan_close(scan);
    return whole;
}

/*
 * Slots may move between the scans of single nodes, so only one scan of all is exact. A scan
 * follows its slots, and it does not matter to it who joins or leaves.
 */
static int list_managed(const struct request *request, size_t node, struct listing *listing)
{
    struct bytes prefix = listing->prefix;
    kvd_scan *scan;

    if (request->options[OPTION_NODE]
            ? kvd_scan_open_node(request->client, node, prefix.data, prefix.size, &scan)
            : kvd_scan_open(request->client, prefix.data, prefix.size, &scan))
        return request_failed("cannot list the keys");
    bool whole = listing->take(listing, scan);
    kvd_scan_close(scan);
    if (!output_flush())
        return EXIT_FAILED;
    if (!whole)
        report("the %s is incomplete; run it again", listing->result);
    return whole ? EXIT_OK : EXIT_FAILED;
}

int listing_run(const struct request *request, struct listing *listing)
{
    struct node_choice choice;
    char missing[ERROR_TEXT_SIZE] = "";
    size_t missing_count = 0;

    if (!nodes_choose(request, &choice))
        return EXIT_USAGE;
    if (nodes_are_managed(request->client))
        return list_managed(request, choice.first, listing);
    for (size_t node = choice.first; node < choice.first + choice.count; node++) {
        bool whole = list_node(request->client, node, listing);
        if (!output_flush())
            return EXIT_FAILED;
        if (nodes_have_changed(request->client, &choice)) {
            report("the %s is incomplete, because the cluster's members changed; run it again",
                   listing->result);
            return EXIT_FAILED;
        }
        size_t used = strlen(missing);
        if (!whole)
            snprintf(missing + used, sizeof missing - used, "%s%s", missing_count++ ? ", " : "",
                     node_name(request->client, node));
    }
    if (missing_count == 0)
        return EXIT_OK;
    report("the %s is incomplete: it lacks keys of node%s %s", listing->result,
           missing_count > 1 ? "s" : "", missing);
    return EXIT_FAILED;
}
