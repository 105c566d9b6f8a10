#include "client/kvctl/nodes.h"

#include <stdio.h>

#include "client/kvctl/output.h"
#include "proto/base/clock.h"
#include "proto/base/text.h"
#include "proto/placement/placement.h"

enum { TIMED_PINGS = 3 };

#define COPY_TEXT(to, from) snprintf((to), sizeof(to), "%s", (from))

const char *node_name(kvd_client *client, size_t node)
{
    kvd_node_info info = {.size = sizeof info, .name = ""};

    kvd_node_describe(client, node, &info);
    return info.name;
}

bool nodes_are_managed(kvd_client *client)
{
    kvd_node_info info = {.size = sizeof info};

    return kvd_node_describe(client, 0, &info) == KVD_OK && info.epoch != 0;
}

static uint64_t hash_names(kvd_client *client)
{
    uint64_t sum = 0;

    for (size_t i = 0; i < kvd_node_count(client); i++) {
        const char *name = node_name(client, i);
        sum += placement_hash(bytes_of(name, strlen(name)));
    }
    return sum;
}

bool nodes_choose(const struct request *request, struct node_choice *choice)
{
    const char *name = request->options[OPTION_NODE];
    size_t count = kvd_node_count(request->client);

    *choice = (struct node_choice){0, name ? 1 : count, hash_names(request->client)};
    if (!name)
        return true;
    while (choice->first < count && strcmp(node_name(request->client, choice->first), name) != 0)
        choice->first++;
    if (choice->first < count)
        return true;
    report("no member is named \"%s\"; kvctl cluster lists them", ESCAPED(name));
    return false;
}

bool nodes_have_changed(kvd_client *client, const struct node_choice *choice)
{
    return hash_names(client) != choice->names_hash;
}

/* The first ping also opens a lane and wakes a worker, so it is not timed. */
static kvd_status time_round_trip(kvd_client *client, size_t node, double *best_us)
{
    kvd_status status = kvd_ping(client, node);

    for (int i = 0; i < TIMED_PINGS && status == KVD_OK; i++) {
        uint64_t started_ns = clock_now_ns();

        status = kvd_ping(client, node);
        double us = (double)(clock_now_ns() - started_ns) / NS_PER_US;
        *best_us = i == 0 ? us : MIN(*best_us, us);
    }
    return status;
}

void node_examine(kvd_client *client, size_t node, struct node_report *report)
{
    kvd_node_info info = {.size = sizeof info};

    *report = (struct node_report){0};
    report->status = time_round_trip(client, node, &report->round_trip_us);
    if (report->status != KVD_OK)
        COPY_TEXT(report->error, kvd_last_error());
    if (kvd_node_describe(client, node, &info) != KVD_OK)
        return;
    COPY_TEXT(report->name, info.name);
    COPY_TEXT(report->cluster, info.cluster);
    COPY_TEXT(report->transport, info.transport);
    text_escape(report->address, sizeof report->address, info.address, strlen(info.address));
    report->workers = info.workers;
    if (report->status != KVD_OK && info.status != KVD_OK && info.error[0] != '\0') {
        report->status = info.status;
        COPY_TEXT(report->error, info.error);
    }
}

struct collection {
    json_t *values;
    json_t *kinds;
};

static void collect(void *context, const char *name, kvd_counter_kind kind, uint64_t value)
{
    struct collection *collection = context;
    const char *safe_name = ESCAPED(name);

    json_object_set_new(collection->values, safe_name,
                        json_integer((json_int_t)MIN(value, INT64_MAX)));
    if (collection->kinds)
        json_object_set_new(collection->kinds, safe_name, json_integer(kind));
}

json_t *node_counters(kvd_client *client, size_t node, json_t *kinds)
{
    struct collection collection = {json_object(), kinds};

    if (kvd_node_stats(client, node, collect, &collection) == KVD_OK)
        return collection.values;
    json_decref(collection.values);
    return NULL;
}

json_int_t counter_named(const json_t *counters, const char *name)
{
    return json_integer_value(json_object_get(counters, name));
}
