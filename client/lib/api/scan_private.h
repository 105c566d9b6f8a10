/* A scan or a clear, as scan.c and scan_slots.c see it. */
#pragma once

#include "client/lib/api/private.h"

/*
 * In a managed cluster a scan covers slots and not nodes. A *pass* goes through one member's
 * workers, and covers the slots that the member has led from its first call to its last.
 */
struct slot_scan {
    struct slot_set done;
    struct slot_set in_pass;
    struct slot_set given; /* the slots of the pass from which the caller has had keys */
    uint32_t epoch;        /* of the map when the pass began, or 0 between passes */
    member_set passed;     /* the members that have had a whole pass */
    member_set failed;     /* those that a clear has given up on */
    bool complete;
};

struct kvd_scan {
    kvd_client *client;
    char only[WIRE_NAME_SIZE]; /* the one node to scan, or "" for all */
    uint32_t map_changes;      /* the router's count when `node` and `end` were set */
    bool has_stepped;          /* since then */
    bool by_slots;
    uint32_t node;
    uint32_t end;     /* the index after the last node to scan */
    uint64_t session; /* that gave out the cursor */
    struct decoder keys;
    uint8_t prefix[WIRE_MAX_KEY];
    struct call call;
    uint8_t payload[WIRE_MAX_INLINE];
    struct slot_scan slots;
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
 * Runs one call, or finds that the scan is complete or that the members were replaced. Afterwards
 * scan->call.reply has only the keys that are for the caller.
 */
kvd_status scan_step_by_slots(kvd_scan *scan);
