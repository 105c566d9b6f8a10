/* What the commands ask of a single node. */
#pragma once

#include <jansson.h>

#include "client/kvctl/command.h"
#include "proto/base/error.h"
#include "proto/base/limits.h"

struct node_report {
    char name[WIRE_NAME_SIZE];
    char cluster[WIRE_NAME_SIZE];
    char address[WIRE_ADDRESS_SIZE];
    char transport[8];
    uint32_t workers;
    kvd_status status;
    char error[ERROR_TEXT_SIZE];
    double round_trip_us;
};

/* The nodes that a command is about. */
struct node_choice {
    size_t first;
    size_t count;
    uint64_t names_hash; /* of all the members, when the choice was made */
};

/* Chooses all the nodes, or the one that --node names. Reports a name that no member has. */
bool nodes_choose(const struct request *request, struct node_choice *choice);

/* Whether the cluster has other members by now, so that the choice means other nodes. */
bool nodes_have_changed(kvd_client *client, const struct node_choice *choice);

/* Whether the handle has a managed cluster's map. */
bool nodes_are_managed(kvd_client *client);

/* Valid until the handle's next call. */
const char *node_name(kvd_client *client, size_t node);

/* Pings a node and copies what the handle then knows of it. */
void node_examine(kvd_client *client, size_t node, struct node_report *report);

/*
 * A node's counters by name, which the caller releases. NULL on failure, with the cause in
 * kvd_last_error(). Each counter's kvd_counter_kind is added to `kinds`, unless that is NULL.
 */
json_t *node_counters(kvd_client *client, size_t node, json_t *kinds);

/* 0 for a counter that is missing. */
json_int_t counter_named(const json_t *counters, const char *name);
