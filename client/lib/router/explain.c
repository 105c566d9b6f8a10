/* Cause and remedy for an operation that has failed. */
#include "client/lib/router/managed_private.h"

/* For the statuses that tell of the node, and not of one key. NULL for the others. */
static const char *remedy_at_node(enum status status)
{
    switch (status) {
    case STATUS_FULL:
        return "delete keys, raise kvd's memory, or, unless it is a cache already, set when_full = "
               "\"evict\"";
    case STATUS_STORAGE:
        return "delete keys or free space in its storage.dir, and writes resume";
    case STATUS_LIMIT:
        return "raise kvd's sessions.memory, or close idle clients";
    case STATUS_WRONG_OWNER:
        return "give every node the same cluster.members; `kvctl cluster` shows them";
    case STATUS_TRANSFER_FAILED:
        return "check that the buffer is mapped, and see kvd's log";
    case STATUS_UNSUPPORTED:
    case STATUS_PROTOCOL:
        return "see kvd's log, and compare its version with the library's";
    default:
        return NULL;
    }
}

/* For an operation that the end of its session or dial has failed. */
static void explain_loss(const struct node *node, const kvd_op *op, struct error *err)
{
    enum status status = (enum status)op->status;
    const char *outcome = "";

    if (status == STATUS_BUFFER_LENT)
        outcome = ". The buffer is still lent; see kvd_buffer_wait()";
    else if (status == STATUS_OUTCOME_UNKNOWN || (status == STATUS_TIMEOUT && request_writes(op)))
        outcome = ". The write may or may not have taken effect";
    error_set(err, status, "%s%s", node->error.text, outcome);
}

static void explain_denial(const struct node *node, const kvd_op *op, struct error *err)
{
    const struct call *call = call_of(op);
    bool has_key = !call || call->request.code == OP_SCAN || call->request.code == OP_CLEAR;

    error_set(err, STATUS_DENIED, "access denied: %s; see the user \"%s\" in auth.users_file",
              !has_key ? "only the administrator may do that"
              : request_writes(op)
                  ? "the key is outside the user's prefix, or the user is read-only"
                  : "the key is outside the user's prefix",
              node->router->group.credentials.user);
}

void node_explain(const struct node *node, const kvd_op *op, struct error *err)
{
    enum status status = (enum status)op->status;
    const struct error *refusal = router_session(node->router, node->index).refusal;
    const struct error *memory = buffers_error(node->router->group.buffers);
    const char *name = node->target.name;

    if (status == STATUS_UNAVAILABLE || status == STATUS_TIMEOUT ||
        status == STATUS_OUTCOME_UNKNOWN || status == STATUS_BUFFER_LENT)
        explain_loss(node, op, err);
    else if (status != STATUS_OK && refusal && status == refusal->status)
        error_set(err, status, "node %s: %s", name, refusal->text);
    else if (status == STATUS_DENIED && node->state == NODE_UP)
        explain_denial(node, op, err);
    else if (status == node->error.status)
        *err = node->error;
    else if (status != STATUS_OK && status == memory->status)
        *err = *memory;
    else if (status == STATUS_BUFFER_TOO_SMALL)
        error_set(err, status, "the value has %zu bytes; give a buffer that holds them",
                  op->value_size);
    else if (status == STATUS_NOT_A_NUMBER)
        error_set(err, status, "%s; incr needs a value that is a decimal integer",
                  status_text(status));
    else if (remedy_at_node(status))
        error_set(err, status, "node %s: %s%s; %s", name, status_text(status),
                  status == STATUS_FULL && request_is_large(op) ? ", or too small for this value"
                                                                : "",
                  remedy_at_node(status));
    else
        error_set(err, status, "%s", status_text(status));
}

/* For an operation that found no primary to take it for the whole timeout. */
static void explain_wait(const struct node *node, const kvd_op *op, struct error *err)
{
    const struct follower *follower = node->router->follower;
    enum status status = (enum status)op->status;

    if (node->state != NODE_UP)
        error_set(err, status, "%s. No other node has taken the key over; see `kvctl cluster`",
                  node->error.text);
    else if (!node->standing.trusted && follower->no_map.status != STATUS_OK)
        error_set(err, status, "%s", follower->no_map.text);
    else
        error_set(err, status,
                  "the key's slot has no primary that serves it: node %s has restarted or given it "
                  "up, and no copy has taken over; see `kvctl cluster`",
                  node->target.name);
}

static void explain_refusal(const struct node *node, const kvd_op *op, struct error *err)
{
    error_set(
        err, STATUS_UNAVAILABLE,
        "node %s cannot serve the key: %sit has waited for a lease or for the slot's other "
        "copies for 3 seconds and two leases; see `kvctl cluster`, and start the nodes or the "
        "etcd that are down",
        node->target.name,
        request_writes(op) ? "its slot has fewer copies in sync than cluster.min_copies, or " : "");
}

static void explain_managed(const struct router *router, const struct node *owner, const kvd_op *op,
                            struct error *err)
{
    uint32_t index;
    enum op_fate fate = repeat_fate(op, &index);
    const struct node *node =
        fate != FATE_NONE && index < router->node_count ? router->nodes[index] : owner;

    if (fate == FATE_WAITED)
        explain_wait(node, op, err);
    else if (fate == FATE_OVERTAKEN)
        error_set(err, STATUS_UNAVAILABLE,
                  "%s. The read was not repeated, since a later operation on its key may have run; "
                  "read again",
                  node->error.text);
    else if (fate == FATE_NODE_BEHIND)
        error_set(err, STATUS_UNAVAILABLE,
                  "node %s cannot get the cluster's newest map; check that it reaches etcd",
                  node->target.name);
    else if (fate == FATE_NONE && op->status == KVD_UNAVAILABLE)
        explain_refusal(node, op, err);
    else
        node_explain(node, op, err);
}

bool router_was_overtaken(const struct router *router, const kvd_op *op)
{
    uint32_t node;

    return router->follower && repeat_fate(op, &node) == FATE_OVERTAKEN;
}

void router_explain(struct router *router, const kvd_op *op, struct error *err)
{
    if (request_check(op, err) != STATUS_OK || router_check_process(router, err) != STATUS_OK)
        return;

    const struct node *owner = router->nodes[router_node_of(router, request_key(op))];
    if (router->follower)
        explain_managed(router, owner, op, err);
    else
        node_explain(owner, op, err);
}
