/* Listing and clearing keys: one worker of one node at a time. */
#include <stdlib.h>

#include "client/lib/api/private.h"

struct kvd_scan {
    kvd_client *client;
    uint32_t node;
    uint64_t session; /* that gave out the cursor */
    struct decoder keys;
    uint8_t prefix[WIRE_MAX_KEY];
    struct call call;
    uint8_t payload[WIRE_MAX_INLINE];
};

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
    scan->call.request = (struct wire_op){
        .code = code, .options = OP_NUMBER, .key = bytes_of(scan->prefix, prefix_size)};
    return KVD_OK;
}

static bool is_complete(const kvd_scan *scan)
{
    return scan->node == kvd_node_count(scan->client);
}

static kvd_status step(kvd_scan *scan)
{
    struct call *call = &scan->call;
    kvd_status status = handle_call(scan->client, scan->node, call);
    if (status != KVD_OK)
        return status;

    struct session_facts session = router_session(scan->client->router, scan->node);
    /* After a restart the keys lie in another order, and perhaps with other workers. */
    if ((call->worker > 0 || call->request.number > 0) && session.id != scan->session) {
        call->worker = 0;
        call->request.number = 0;
        return REFUSE(STATUS_UNAVAILABLE,
                      "the connection broke during the scan; going on starts that node again");
    }
    scan->session = session.id;
    call->request.number = call->reply.number;
    if (call->request.number == 0 && ++call->worker >= session.workers) {
        call->worker = 0;
        scan->node++;
    }
    return KVD_OK;
}

kvd_status kvd_scan_open(kvd_client *client, const void *prefix, size_t prefix_size,
                         kvd_scan **scan)
{
    if (!scan)
        return REFUSE(STATUS_INVALID, "kvd_scan_open() needs somewhere to put the scan");
    *scan = malloc(sizeof **scan);
    kvd_status status = *scan ? begin(*scan, client, OP_SCAN, prefix, prefix_size)
                              : REFUSE(STATUS_NO_MEMORY, "out of memory for a scan");
    if (status != KVD_OK) {
        free(*scan);
        *scan = NULL;
    }
    return status;
}

kvd_status kvd_scan_next(kvd_scan *scan, kvd_key *key)
{
    if (!scan || !key)
        return REFUSE(STATUS_INVALID, "kvd_scan_next() needs a scan, and somewhere to put the key");
    while (scan->keys.rest.size == 0) {
        if (is_complete(scan))
            return REFUSE(STATUS_NOT_FOUND, "there are no more keys");
        kvd_status status = step(scan);
        if (status != KVD_OK)
            return status;
        scan->keys = (struct decoder){.rest = scan->call.reply.payload};
    }

    size_t size = decode_u16(&scan->keys);
    struct bytes rest = scan->keys.rest;
    if (scan->keys.failed || size > rest.size)
        return REFUSE(STATUS_PROTOCOL, "the server sent a malformed list of keys");
    *key = (kvd_key){rest.data, size};
    scan->keys.rest = bytes_of(rest.data + size, rest.size - size);
    return KVD_OK;
}

void kvd_scan_close(kvd_scan *scan)
{
    free(scan);
}

kvd_status kvd_clear(kvd_client *client, const void *prefix, size_t prefix_size, uint64_t *deleted)
{
    kvd_scan scan;
    uint64_t count = 0;
    kvd_status status = begin(&scan, client, OP_CLEAR, prefix, prefix_size);

    while (status == KVD_OK && !is_complete(&scan)) {
        status = step(&scan);
        count += status == KVD_OK ? scan.call.reply.size : 0;
    }
    if (deleted)
        *deleted = count;
    return status;
}
