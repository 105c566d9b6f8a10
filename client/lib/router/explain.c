/* Cause and remedy for an operation that has failed. */
#include "client/lib/router/private.h"
#include "client/lib/session/request.h"

static const char *remedy_for(enum status status)
{
    switch (status) {
    case STATUS_FULL:
        return "delete keys, raise kvd's memory, or set when_full = \"evict\"";
    case STATUS_STORAGE:
        return "free space in its storage.dir, and writes resume";
    case STATUS_NOT_A_NUMBER:
        return "incr needs a value that is a decimal integer";
    case STATUS_LIMIT:
        return "raise kvd's sessions.memory, or close idle clients";
    case STATUS_WRONG_OWNER:
        return "give every node the same cluster.members; `kvctl cluster` shows them";
    case STATUS_TRANSFER_FAILED:
        return "check that the buffer is mapped, and see kvd's log";
    default:
        return NULL;
    }
}

void node_explain(const struct node *node, const kvd_op *op, struct error *err)
{
    enum status status = (enum status)op->status;
    const struct error *cause = &node->error;
    const struct error *refusal = router_session(node->router, node->index).refusal;
    const struct error *memory = buffers_error(node->router->group.buffers);

    if (status == STATUS_OUTCOME_UNKNOWN || status == STATUS_BUFFER_LENT)
        error_set(err, status, "%s (%s)", status_text(status), cause->text);
    else if (refusal && status == refusal->status && status != STATUS_OK)
        *err = *refusal;
    else if (status == cause->status || status == STATUS_UNAVAILABLE || status == STATUS_TIMEOUT)
        error_set(err, status, "%s", cause->text);
    else if (status == memory->status)
        *err = *memory;
    else if (status == STATUS_BUFFER_TOO_SMALL)
        error_set(err, status, "the value has %zu bytes; give a buffer that holds them",
                  op->value_size);
    else if (status == STATUS_FULL && (op->pieces || op->size > WIRE_MAX_INLINE))
        error_set(err, status, "%s; %s; in a cache, have fewer large values under way at once",
                  status_text(status), remedy_for(status));
    else if (remedy_for(status))
        error_set(err, status, "%s; %s", status_text(status), remedy_for(status));
    else
        error_set(err, status, "%s", status_text(status));
}

void router_explain(struct router *router, const kvd_op *op, struct error *err)
{
    if (request_check(op, err) == STATUS_OK && router_check_process(router, err) == STATUS_OK)
        node_explain(router->nodes[router_node_of(router, request_key(op))], op, err);
}
