/* A scan or a clear, as scan.c and scan_slots.c see it. */
#pragma once

#include "client/lib/api/private.h"

struct slot_scan;

struct kvd_scan {
    kvd_client *client;
    char only[WIRE_NAME_SIZE]; /* the one node to scan, or "" for all */
    uint32_t map_changes;      /* the router's count when `node` and `end` were set */
    bool has_stepped;          /* since then */
    bool by_slots;
    bool complete; /* this and the next are for a scan by slots */
    struct slot_scan *slots;
    uint32_t node;
    uint32_t end;     /* the index after the last node to scan */
    uint64_t session; /* that gave out the cursor */
    uint64_t deleted;
    struct decoder keys;
    uint8_t prefix[WIRE_MAX_KEY];
    struct call call;
    uint8_t payload[WIRE_MAX_INLINE];
};

static inline void scan_go_to_node(kvd_scan *scan, uint32_t node)
{
    scan->node = node;
    scan->call.worker = 0;
    scan->call.request.number = 0;
}

static inline bool scan_members_changed(const kvd_scan *scan)
{
    return scan->map_changes != router_map_changes(scan->client->router);
}

/*
 * Runs one call, or finds that the scan is complete or that the members were replaced. After
 * KVD_OK, scan->call.reply has only the keys that are for the caller.
 */
kvd_status scan_step_by_slots(kvd_scan *scan);

/* After a step has failed: gives up the slots that are waiting for scan->node. */
void scan_pass_over_slots(kvd_scan *scan);

/* Frees what the steps have allocated, so that the next one starts from the beginning. */
void scan_forget_slots(kvd_scan *scan);
