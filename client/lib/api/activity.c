/* The calls that tell what a node's clients are doing. */
#include "client/lib/api/private.h"
#include "proto/wire/inquiry.h"

/* Connects if need be, since only a session knows how many workers the node has. */
static kvd_status count_workers(kvd_client *client, size_t node, uint32_t *workers)
{
    kvd_status status =
        router_session(client->router, (uint32_t)node).link ? KVD_OK : kvd_ping(client, node);

    if (status == KVD_OK && (status = handle_check_node(client, node)) == KVD_OK)
        *workers = router_session(client->router, (uint32_t)node).workers;
    return status;
}

static kvd_status visit_rows(struct bytes payload, kvd_session_fn *visit, void *context)
{
    for (struct decoder in = {.rest = payload}; in.rest.size > 0;) {
        struct session_row row;

        session_row_decode(&in, &row);
        if (in.failed)
            return REFUSE(STATUS_PROTOCOL, "the server sent a malformed list of sessions");
        visit(context, &(kvd_session_info){.size = sizeof(kvd_session_info),
                                           .address = row.address,
                                           .transport = row.link,
                                           .user = row.user,
                                           .age_ms = row.age_ms,
                                           .ops = row.ops,
                                           .bytes_in = row.bytes_in,
                                           .bytes_out = row.bytes_out,
                                           .is_member = row.is_member});
    }
    return KVD_OK;
}

static kvd_status list_rows(kvd_client *client, size_t node, uint32_t worker, uint16_t options,
                            kvd_session_fn *visit, void *context)
{
    uint8_t payload[WIRE_MAX_INLINE];
    struct call call = {.op = {.value = payload, .size = sizeof payload},
                        .worker = worker,
                        .request = {.code = OP_SESSIONS, .options = OP_NUMBER | options}};

    for (;; call.request.number = call.reply.number) {
        kvd_status status = handle_call(client, node, &call);
        if (status == KVD_OK)
            status = visit_rows(call.reply.payload, visit, context);
        if (status != KVD_OK || call.reply.number <= call.request.number)
            return status;
    }
}

kvd_status kvd_node_sessions(kvd_client *client, size_t node, kvd_session_fn *visit, void *context)
{
    uint32_t workers = 0;

    if (handle_check_node(client, node) != KVD_OK)
        return KVD_INVALID;
    if (!visit)
        return REFUSE(STATUS_INVALID, "kvd_node_sessions() needs a function to call");

    kvd_status status = count_workers(client, node, &workers);
    if (status == KVD_OK)
        status = list_rows(client, node, 0, 0, visit, context);
    for (uint32_t worker = 0; worker < workers && status == KVD_OK; worker++)
        status = list_rows(client, node, worker, OP_OF_FRONT, visit, context);
    return status;
}

static kvd_status visit_sample(const struct wire_reply *reply, kvd_sample_fn *visit, void *context)
{
    struct decoder in = {.rest = reply->payload};
    uint32_t count = 0;

    for (; in.rest.size > 0 && !in.failed; count++)
        handle_decode_key(&in);
    if (in.failed)
        return REFUSE(STATUS_PROTOCOL, "the server sent a malformed sample");
    for (in.rest = reply->payload; in.rest.size > 0;) {
        struct bytes key = handle_decode_key(&in);

        visit(context, key.data, key.size, (double)reply->number / count);
    }
    return KVD_OK;
}

kvd_status kvd_node_sample(kvd_client *client, size_t node, const void *prefix, size_t prefix_size,
                           kvd_sample_fn *visit, void *context)
{
    uint8_t payload[WIRE_MAX_INLINE];
    struct call call = {.op = {.value = payload, .size = sizeof payload},
                        .request = {.code = OP_SAMPLE, .key = bytes_of(prefix, prefix_size)}};
    uint32_t workers = 0;

    if (handle_check_node(client, node) != KVD_OK)
        return KVD_INVALID;
    if (!visit || prefix_size > WIRE_MAX_KEY || (prefix_size > 0 && !prefix))
        return REFUSE(
            STATUS_INVALID,
            "kvd_node_sample() needs a function to call, and a prefix of at most %d bytes",
            WIRE_MAX_KEY);

    kvd_status status = count_workers(client, node, &workers);
    for (; call.worker < workers && status == KVD_OK; call.worker++) {
        status = handle_call(client, node, &call);
        if (status == KVD_OK)
            status = visit_sample(&call.reply, visit, context);
    }
    return status == KVD_LIMIT
               ? REFUSE(
                     STATUS_LIMIT,
                     "too many others are sampling this node's keys; try again when they are done")
               : status;
}
