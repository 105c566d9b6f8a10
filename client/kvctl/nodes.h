/* What the commands ask of a single node. */
#pragma once

#include <jansson.h>

#include "kvd.h"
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

/* Pings a node and copies what the handle then knows of it. */
void node_examine(kvd_client *client, size_t node, struct node_report *report);

/*
 * A node's counters by name, which the caller releases. NULL on failure, with the cause in
 * kvd_last_error(). Each counter's kvd_counter_kind is added to `kinds`, unless that is NULL.
 */
json_t *node_counters(kvd_client *client, size_t node, json_t *kinds);

/* 0 for a counter that is missing. */
json_int_t counter_named(const json_t *counters, const char *name);
