/* Takes each operation to its node's session. */
#include "client/lib/router/managed_private.h"

uint32_t router_node_of(const struct router *router, struct bytes key)
{
    return router->node_count == 1 ? 0 : placement_map_owner(router->map, placement_hash(key));
}

static struct node *owner_of(const struct router *router, uint64_t hash)
{
    return router->nodes[placement_map_owner(router->map, hash)];
}

/* For an operation that no open session can take. One that is not valid must cause no dial. */
__attribute__((noinline)) static void start_unconnected(struct router *router, kvd_op *op)
{
    enum status status = request_prepare(op);
    if (status != STATUS_OK) {
        router_complete(router, op, status);
        return;
    }

    uint64_t hash = placement_hash(request_key(op));
    struct node *node = owner_of(router, hash);
    if (node_prepare(node, op))
        client_session_submit_hashed(node->session, op, hash);
}

void router_start_by_key(struct router *router, kvd_op *const *ops, size_t count)
{
    if (router->follower) {
        router_start_by_slot(router, ops, count);
        return;
    }
    for (kvd_op *const *end = ops + count; ops < end; ops++) {
        kvd_op *op = *ops;
        if (LIKELY(request_has_key(op))) {
            uint64_t hash = placement_hash(request_key(op));
            const struct node *node = owner_of(router, hash);
            if (LIKELY(node->state == NODE_UP)) {
                client_session_submit_hashed(node->session, op, hash);
                continue;
            }
        }
        start_unconnected(router, op);
    }
}

void router_start_call(struct router *router, uint32_t index, struct call *call)
{
    struct node *node = router->nodes[index];

    call->op.type = CALL_TYPE;
    if (router->follower && call_covers_slots(call) &&
        !(member_is_ready(node) && member_tell_epoch(node, call->worker % node->standing.workers)))
        router_complete(router, &call->op, STATUS_WRONG_OWNER);
    else if (node->state == NODE_UP || node_prepare(node, &call->op))
        client_session_submit_call(node->session, call);
}
