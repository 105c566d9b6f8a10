/* Who is connected, to every node. */
#include <stdio.h>

#include "client/kvctl/nodes.h"
#include "client/kvctl/output.h"
#include "client/kvctl/request.h"
#include "proto/base/text.h"
#include "proto/base/units.h"

#define ROW "%-*s  %-*s  %-9s  %-*s  %8s  %12s  %10s  %10s\n"

struct client_list {
    char node[WIRE_NAME_SIZE];
    json_t *clients;
};

static json_int_t clamped(uint64_t number)
{
    return (json_int_t)MIN(number, INT64_MAX);
}

static void take_session(void *context, const kvd_session_info *info)
{
    struct client_list *list = context;

    json_array_append_new(list->clients,
                          json_pack("{ss ss ss ss? sb sf sI sI sI}", "node", list->node, "address",
                                    ESCAPED(info->address), "link", ESCAPED(info->transport),
                                    "user", info->user[0] ? ESCAPED(info->user) : NULL, "member",
                                    info->is_member != 0, "age_s", (double)info->age_ms / 1000,
                                    "ops", clamped(info->ops), "bytes_in", clamped(info->bytes_in),
                                    "bytes_out", clamped(info->bytes_out)));
}

static const char *text_of(const json_t *client, const char *field)
{
    const char *text = json_string_value(json_object_get(client, field));

    return text ? text : json_is_true(json_object_get(client, "member")) ? "(member)" : "(admin)";
}

static int widest(const json_t *clients, const char *field)
{
    size_t width = strlen(field);

    for (size_t i = 0; i < json_array_size(clients); i++)
        width = MAX(width, strlen(text_of(json_array_get(clients, i), field)));
    return (int)width;
}

static char *format_age(char out[UNITS_TEXT_SIZE], double seconds)
{
    uint64_t ms = (uint64_t)seconds * 1000;
    uint64_t unit_ms = seconds < 600 ? 1000 : seconds < 36000 ? 60000 : 3600000;

    return units_format_time(out, ms - ms % unit_ms);
}

static void print_table(const json_t *clients)
{
    int node = widest(clients, "node");
    int address = widest(clients, "address");
    int user = widest(clients, "user");

    printf(ROW, node, "NODE", address, "ADDRESS", "LINK", user, "USER", "AGE", "OPS", "IN", "OUT");
    for (size_t i = 0; i < json_array_size(clients); i++) {
        const json_t *client = json_array_get(clients, i);
        char texts[4][UNITS_TEXT_SIZE];

        snprintf(texts[0], sizeof texts[0], "%lld", counter_named(client, "ops"));
        printf(ROW, node, text_of(client, "node"), address, text_of(client, "address"),
               text_of(client, "link"), user, text_of(client, "user"),
               format_age(texts[1], json_real_value(json_object_get(client, "age_s"))), texts[0],
               units_format_bytes(texts[2], (uint64_t)counter_named(client, "bytes_in")),
               units_format_bytes(texts[3], (uint64_t)counter_named(client, "bytes_out")));
    }
}

int command_clients(struct request *request)
{
    struct node_choice choice;
    int status = request_connect(request);

    if (status != EXIT_OK)
        return status;
    if (!nodes_choose(request, &choice))
        return EXIT_USAGE;

    struct client_list list = {.clients = json_array()};
    for (size_t node = choice.first; node < choice.first + choice.count; node++) {
        snprintf(list.node, sizeof list.node, "%s", node_name(request->client, node));
        if (kvd_node_sessions(request->client, node, take_session, &list) != KVD_OK)
            status = request_failed("the list leaves out a node");
    }
    if (request->options[OPTION_JSON])
        return output_json(list.clients) ? status : EXIT_FAILED;
    print_table(list.clients);
    json_decref(list.clients);
    return status;
}
