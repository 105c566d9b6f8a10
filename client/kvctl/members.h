/* A look at all of a cluster's members, for `kvctl cluster` and the doctor. */
#pragma once

#include "client/kvctl/nodes.h"
#include "proto/placement/member_set.h"

struct member {
    struct node_report node;
    json_t *counters; /* NULL unless it is up */

    /* Of a managed cluster's member. Its strings are in the fields after it. */
    kvd_member_info copies;
    char zone[WIRE_NAME_SIZE];
    char advertised[WIRE_ADDRESS_SIZE];
};

struct members_view {
    bool managed;
    kvd_cluster_info map; /* if it is managed */
    size_t count;
    size_t up;
    struct member members[MOST_MEMBERS];
};

/* Asks every member. The view goes to members_release(). */
void members_look(kvd_client *client, struct members_view *view);
void members_release(struct members_view *view);

/* The sum of a counter over the members that are up. */
json_int_t members_sum(const struct members_view *view, const char *counter);

/* The slots that are being copied or handed over, or that soon will be. */
json_int_t members_moving(const struct members_view *view);

/* Whether all members are up; or in a managed cluster, whether all slots are whole and settled. */
bool members_are_healthy(const struct members_view *view);

enum risk {
    RISK_NO_PRIMARY, /* keys cannot be reached */
    RISK_FEW_COPIES,
    RISK_ETCD,
    RISK_LINKS,
    RISK_FEW_MEMBERS
};

/* Calls visit with "CAUSE; REMEDY" for what is at risk in a managed cluster, the gravest first. */
void members_visit_risks(const struct members_view *view,
                         void (*visit)(void *context, enum risk risk, const char *text),
                         void *context);
