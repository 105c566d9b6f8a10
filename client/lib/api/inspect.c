/* The calls that tell of nodes and counters. */
#include "client/lib/api/private.h"

enum { COUNTER_NAME_SIZE = 128 };

const char *kvd_transport(const kvd_client *client)
{
    return transport_name(router_transport(client->router));
}

size_t kvd_node_count(const kvd_client *client)
{
    return placement_map_node_count(router_map(client->router));
}

size_t kvd_node_of(const kvd_client *client, const void *key, size_t key_size)
{
    return router_node_of(client->router, bytes_of(key, key_size));
}

kvd_status kvd_node_describe(kvd_client *client, size_t index, kvd_node_info *info)
{
    if (handle_check_node(client, index) != KVD_OK)
        return KVD_INVALID;
    if (!info || info->size < sizeof info->size)
        return REFUSE(STATUS_INVALID, "set the info's size to sizeof(kvd_node_info)");

    const struct router *router = client->router;
    const struct error *error = router_node_error(router, (uint32_t)index);
    struct session_facts session = router_session(router, (uint32_t)index);
    const struct link *link = session.link;
    kvd_node_info whole = {.name = placement_map_name(router_map(router), (uint32_t)index),
                           .cluster = router_cluster(router),
                           .address = link ? link->address : "",
                           .transport = link ? transport_name(link->ops->transport) : "",
                           .error = link ? "" : error->text,
                           .status = link ? KVD_OK : (kvd_status)error->status,
                           .workers = link ? session.workers : 0,
                           .epoch = router_slots(router) ? router_slots(router)->epoch : 0,
                           .fallback = link ? link->fallback : "",
                           .rails = link ? link->rails : 0};
    handle_copy_sized(info, info->size, &whole, sizeof whole);
    return KVD_OK;
}

kvd_status kvd_ping(kvd_client *client, size_t node)
{
    struct call call = {.request = {.code = OP_PING}};

    return handle_call(client, node, &call);
}

static kvd_status visit_counters(struct bytes payload, kvd_counter_fn *visit, void *context)
{
    for (struct decoder in = {.rest = payload}; in.rest.size > 0;) {
        char name[COUNTER_NAME_SIZE];
        uint8_t kind = decode_u8(&in);
        uint64_t value = decode_u64(&in);

        decode_text(&in, name, sizeof name);
        if (in.failed || !placement_name_is_valid(name))
            return REFUSE(STATUS_PROTOCOL, "the server sent malformed counters");
        visit(context, name, kind <= KVD_COUNTER_PEAK ? (kvd_counter_kind)kind : KVD_COUNTER_GAUGE,
              value);
    }
    return KVD_OK;
}

kvd_status kvd_node_stats(kvd_client *client, size_t node, kvd_counter_fn *visit, void *context)
{
    uint8_t payload[WIRE_MAX_INLINE];
    struct call call = {.op = {.value = payload, .size = sizeof payload},
                        .request = {.code = OP_STATS, .options = OP_NUMBER}};

    if (handle_check_node(client, node) != KVD_OK)
        return KVD_INVALID;
    if (!visit)
        return REFUSE(STATUS_INVALID, "kvd_node_stats() needs a function to call");
    for (;; call.request.number = call.reply.number) {
        kvd_status status = handle_call(client, node, &call);
        if (status == KVD_OK)
            status = visit_counters(call.reply.payload, visit, context);
        if (status != KVD_OK || call.reply.number <= call.request.number)
            return status;
    }
}

void kvd_client_stats(const kvd_client *client, kvd_counter_fn *visit, void *context)
{
    struct link_counters sum = router_counters(client->router);

#define AS_VISIT(name) visit(context, #name, KVD_COUNTER_TOTAL, sum.name);
    LINK_COUNTERS(AS_VISIT)
#undef AS_VISIT
}
