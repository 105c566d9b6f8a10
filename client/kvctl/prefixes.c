/* The commands on all keys that start with a prefix. */
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "client/kvctl/input.h"
#include "client/kvctl/listing.h"
#include "client/kvctl/output.h"
#include "client/kvctl/request.h"

struct printing {
    struct listing listing;
    bool escape;
    char end;
    uint64_t keys;
};

/* For a prefix that no key has. Other stores take patterns, so it may have been meant as one. */
static void hint_at_prefix(const struct request *request, struct bytes prefix)
{
    size_t plain = 0;

    while (plain < prefix.size && !memchr("*?[^", prefix.data[plain], 4))
        plain++;
    if (plain == prefix.size || request->options[OPTION_QUIET])
        return;
    if (plain == 0)
        report("no key starts with \"%s\"; %s takes a prefix and not a pattern, and without one "
               "it takes all keys",
               KEY_TEXT(prefix), request->command->name);
    else
        report("no key starts with \"%s\"; %s takes a prefix and not a pattern, such as \"%s\"",
               KEY_TEXT(prefix), request->command->name, KEY_TEXT(bytes_of(prefix.data, plain)));
}

static bool print_keys(struct listing *listing, kvd_scan *scan)
{
    struct printing *printing = CONTAINER_OF(listing, struct printing, listing);
    kvd_status status;
    kvd_key key;

    while ((status = kvd_scan_next(scan, &key)) == KVD_OK) {
        printing->keys++;
        (printing->escape ? output_escaped : output_bytes)(bytes_of(key.data, key.size));
        if (!output_bytes(bytes_of(&printing->end, 1)))
            return false;
    }
    if (status != KVD_NOT_FOUND)
        report("%s", kvd_last_error());
    return status == KVD_NOT_FOUND;
}

int command_keys(struct request *request)
{
    struct printing printing = {.listing = {.result = "list", .take = print_keys},
                                .escape = request->options[OPTION_ESCAPED] || isatty(STDOUT_FILENO),
                                .end = request->options[OPTION_NULL_ENDED] ? '\0' : '\n'};

    if (!request_prefix(request, &printing.listing.prefix))
        return EXIT_USAGE;
    int status = request_connect(request);
    if (status == EXIT_OK)
        status = listing_run(request, &printing.listing);
    if (status == EXIT_OK && printing.keys == 0)
        hint_at_prefix(request, printing.listing.prefix);
    return status;
}

static bool user_agrees(kvd_client *client, struct bytes prefix)
{
    kvd_node_info node = {.size = sizeof node, .name = "", .cluster = ""};
    size_t nodes = kvd_node_count(client);

    kvd_node_describe(client, 0, &node);
    if (prefix.size > 0)
        fprintf(stderr, "Delete every key that starts with \"%s\"", KEY_TEXT(prefix));
    else
        fputs("Delete ALL keys", stderr);
    if (nodes > 1)
        fprintf(stderr, " from the %zu nodes of the cluster \"%s\"? [y/N] ", nodes, node.cluster);
    else
        fprintf(stderr, " from the node \"%s\"? [y/N] ", node.name);
    return input_says_yes(stdin);
}

int command_clear(struct request *request)
{
    bool asks = !request->options[OPTION_YES];
    struct bytes prefix;
    uint64_t deleted = 0;

    if (!request_prefix(request, &prefix))
        return EXIT_USAGE;
    if (asks && !isatty(STDIN_FILENO)) {
        report("clear asks first, and standard input is not a terminal; add --yes to go ahead");
        return EXIT_USAGE;
    }
    int status = request_connect(request);
    if (status != EXIT_OK)
        return status;
    if (asks && !user_agrees(request->client, prefix)) {
        report("nothing was deleted");
        return EXIT_MISS;
    }
    if (kvd_clear(request->client, prefix.data, prefix.size, &deleted) != KVD_OK) {
        report("deleted %" PRIu64 " keys, but others may remain: %s", deleted, kvd_last_error());
        return EXIT_FAILED;
    }
    printf("%" PRIu64 "\n", deleted);
    if (deleted == 0)
        hint_at_prefix(request, prefix);
    return EXIT_OK;
}
