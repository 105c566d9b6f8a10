/* Listing and clearing keys: one worker of one node at a time. */
#include <stdio.h>
#include <stdlib.h>

#include "client/lib/api/scan_private.h"

static kvd_status begin(kvd_scan *scan, kvd_client *client, uint8_t code, const void *prefix,
                        size_t prefix_size)
{
    if (!client || (!prefix && prefix_size > 0))
        return REFUSE(STATUS_INVALID, "the handle or the prefix is NULL");
    if (prefix_size > sizeof scan->prefix)
        return REFUSE(STATUS_TOO_LARGE, "the prefix has %zu bytes, and no key has more than %d",
                      prefix_size, WIRE_MAX_KEY);
    *scan = (kvd_scan){.client = client};
    copy_small(scan->prefix, prefix, prefix_size);
    scan->call.op = (kvd_op){.value = scan->payload, .size = sizeof scan->payload};
    scan->call.request = (struct wire_op){.code = code, .key = bytes_of(scan->prefix, prefix_size)};
    return KVD_OK;
}

/* Starts from the beginning of the present map. A failure leaves it to be tried again. */
static kvd_status rewind_scan(kvd_scan *scan)
{
    const struct placement_map *map = router_map(scan->client->router);
    int only = scan->only[0] ? placement_map_find(map, scan->only) : 0;

    if (only < 0)
        return REFUSE(STATUS_UNAVAILABLE, "node %s is no longer a member of the cluster",
                      scan->only);
    scan->map_changes = router_map_changes(scan->client->router);
    scan->has_stepped = false;
    scan->by_slots = router_is_managed(scan->client->router);
    scan_forget_slots(scan);
    scan->call.request.options = OP_NUMBER;
    scan->end = scan->only[0] ? (uint32_t)only + 1 : placement_map_node_count(map);
    scan_go_to_node(scan, (uint32_t)only);
    return KVD_OK;
}

/* Other members own other keys, so what has been listed so far says nothing of what is left. */
static kvd_status follow_map(kvd_scan *scan)
{
    bool had_stepped = scan->has_stepped;
    kvd_status status = rewind_scan(scan);

    if (status == KVD_OK && had_stepped)
        return REFUSE(STATUS_UNAVAILABLE,
                      "the cluster's members changed during the scan; going on starts it again");
    return status;
}

static bool is_complete(const kvd_scan *scan)
{
    return scan->by_slots ? scan->complete : scan->node == scan->end;
}

/* Runs one call, unless the map has changed. scan->call.reply is empty if it had none. */
static kvd_status step(kvd_scan *scan)
{
    struct router *router = scan->client->router;
    struct call *call = &scan->call;

    call->reply = (struct wire_reply){0};
    kvd_status status = KVD_OK;
    if (!scan_members_changed(scan) && scan->by_slots) {
        status = scan_step_by_slots(scan);
    } else if (!scan_members_changed(scan)) {
        status = handle_call(scan->client, scan->node, call);
        scan->deleted += call->reply.size;
    }
    if (scan_members_changed(scan)) {
        call->reply.payload.size = 0;
        return follow_map(scan);
    }
    if (status != KVD_OK || scan->by_slots)
        return status;

    /* After a restart the keys lie in another order, and perhaps with other workers. */
    struct session_facts session = router_session(router, scan->node);
    if ((call->worker > 0 || call->request.number > 0) && session.id != scan->session) {
        scan_go_to_node(scan, scan->node);
        return REFUSE(
            STATUS_UNAVAILABLE,
            "node %s: the connection broke during the scan; going on starts that node again",
            placement_map_name(router_map(router), scan->node));
    }
    scan->has_stepped = true;
    scan->session = session.id;
    call->request.number = call->reply.number;
    if (call->request.number == 0 && ++call->worker >= session.workers)
        scan_go_to_node(scan, scan->node + 1);
    return KVD_OK;
}

/* `node` is NULL for all the nodes. */
static kvd_status open_scan(kvd_client *client, const size_t *node, const void *prefix,
                            size_t prefix_size, kvd_scan **result)
{
    if (!result)
        return REFUSE(STATUS_INVALID, "opening a scan needs somewhere to put it");
    *result = NULL;
    if (node && handle_check_node(client, *node) != KVD_OK)
        return KVD_INVALID;
    kvd_scan *scan = malloc(sizeof *scan);
    if (!scan)
        return REFUSE(STATUS_NO_MEMORY, "out of memory for a scan");

    kvd_status status = begin(scan, client, OP_SCAN, prefix, prefix_size);
    if (status == KVD_OK && node)
        snprintf(scan->only, sizeof scan->only, "%s",
                 placement_map_name(router_map(client->router), (uint32_t)*node));
    if (status == KVD_OK)
        status = rewind_scan(scan);
    if (status == KVD_OK)
        *result = scan;
    else
        free(scan);
    return status;
}

kvd_status kvd_scan_open(kvd_client *client, const void *prefix, size_t prefix_size,
                         kvd_scan **scan)
{
    return open_scan(client, NULL, prefix, prefix_size, scan);
}

kvd_status kvd_scan_open_node(kvd_client *client, size_t node, const void *prefix,
                              size_t prefix_size, kvd_scan **scan)
{
    return open_scan(client, &node, prefix, prefix_size, scan);
}

kvd_status kvd_scan_next(kvd_scan *scan, kvd_key *key)
{
    if (!scan || !key)
        return REFUSE(STATUS_INVALID, "kvd_scan_next() needs a scan, and somewhere to put the key");
    while (scan->keys.rest.size == 0 && !scan->keys.failed) {
        if (is_complete(scan))
            return REFUSE(STATUS_NOT_FOUND, "there are no more keys");
        kvd_status status = step(scan);
        if (status != KVD_OK)
            return status;
        scan->keys = (struct decoder){.rest = scan->call.reply.payload};
    }

    /* What follows a malformed key means nothing, so every later call fails too. */
    struct bytes next = handle_decode_key(&scan->keys);
    if (scan->keys.failed)
        return REFUSE(STATUS_PROTOCOL, "the server sent a malformed list of keys");
    *key = (kvd_key){next.data, next.size};
    return KVD_OK;
}

void kvd_scan_close(kvd_scan *scan)
{
    if (scan)
        scan_forget_slots(scan);
    free(scan);
}

/* A node that fails is passed over, so that its keys are the only ones to stay. */
static kvd_status clear_all(kvd_scan *scan)
{
    /* An unknown outcome must not hide behind another node's error. */
    struct error worst = {STATUS_OK, ""};

    while (!is_complete(scan)) {
        uint32_t map_changes = scan->map_changes;
        kvd_status status = step(scan);

        /* Clearing a key twice does no harm, so under a new map it just starts again. */
        if (scan->map_changes != map_changes) {
            worst.status = STATUS_OK;
        } else if (status != KVD_OK) {
            if (worst.status == STATUS_OK || status == KVD_TIMEOUT || status == KVD_OUTCOME_UNKNOWN)
                worst = *handle_last_error();
            if (scan->by_slots)
                scan_pass_over_slots(scan);
            else
                scan_go_to_node(scan, scan->node + 1);
        }
    }
    if (worst.status != STATUS_OK)
        *handle_last_error() = worst;
    return (kvd_status)worst.status;
}

kvd_status kvd_clear(kvd_client *client, const void *prefix, size_t prefix_size, uint64_t *deleted)
{
    kvd_scan scan = {0};
    kvd_status status = begin(&scan, client, OP_CLEAR, prefix, prefix_size);

    if (status == KVD_OK)
        status = rewind_scan(&scan);
    if (status == KVD_OK)
        status = clear_all(&scan);
    scan_forget_slots(&scan);
    if (deleted)
        *deleted = scan.deleted;
    return status;
}
