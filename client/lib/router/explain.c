/* Cause and remedy for an operation that has failed. */
#include "client/lib/router/private.h"
#include "client/lib/session/request.h"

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

void router_explain(struct router *router, const kvd_op *op, struct error *err)
{
    if (request_check(op, err) == STATUS_OK && router_check_process(router, err) == STATUS_OK)
        node_explain(router->nodes[router_node_of(router, request_key(op))], op, err);
}
