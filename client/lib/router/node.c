/* Keeps a session with one node, and takes what that hands back. */
#include <stdlib.h>
#include <sys/epoll.h>

#include "client/lib/router/private.h"

#define REDIAL_AFTER_NS (50 * NS_PER_MS)
#define KNOWN_DOWN_NS                                                                              \
    (250 * NS_PER_MS) /* for this long after a failure, operations fail at once                    \
                       */

static struct node *node_of_sink(struct session_sink *sink)
{
    return CONTAINER_OF(sink, struct node, sink);
}

static void complete(struct session_sink *sink, struct op_queue *ops, size_t count)
{
    struct router *router = node_of_sink(sink)->router;

    if (LIKELY(router->batch_bytes == 0)) {
        op_queue_join(&router->done, ops);
    } else if (router->pending == 0) {
        router->batch_left -= count;
        op_queue_init(ops);
    } else {
        for (kvd_op *op; (op = op_queue_pop(ops));)
            router_hand_back(router, op);
    }
}

/* No operation is tried again, however far it had come. */
static void abandon(struct session_sink *sink, kvd_op *op, enum op_reach reach)
{
    (void)reach;
    router_hand_back(node_of_sink(sink)->router, op);
}

static enum status check_members(const struct node *node, const struct welcome *welcome,
                                 struct error *err)
{
    const struct router *router = node->router;
    char our_list[ERROR_TEXT_SIZE / 4];
    char its_list[ERROR_TEXT_SIZE / 4];

    if ((router->node_count == 1 && welcome->members.count == 1) ||
        (placement_map_matches(router->map, &welcome->members) && welcome->node == node->index))
        return STATUS_OK;
    return FAIL(err, STATUS_WRONG_OWNER,
                "%s lists the members as %s, but this client was told %s; give every node the "
                "same cluster.members, then connect again",
                welcome->members.names[welcome->node],
                members_format(its_list, sizeof its_list, &welcome->members),
                placement_map_format(our_list, sizeof our_list, router->map));
}

static enum status admit(struct session_sink *sink, const struct dialed *connection,
                         struct error *err)
{
    struct node *node = node_of_sink(sink);
    struct router *router = node->router;
    enum status status = check_members(node, &connection->welcome, err);
    if (status != STATUS_OK)
        return status;

    node->state = NODE_UP;
    node->target.last_seen = connection->published;
    node->failed_ns = 0;
    router->group.counters.reconnects += node->was_up;
    node->was_up = true;
    if (router->transport == TRANSPORT_ANY || router->node_count == 1)
        router->transport = connection->link->ops->transport;
    if (router->node_count == 1)
        router->only_session = node->session;
    return STATUS_OK;
}

static void ended(struct session_sink *sink, const struct error *cause)
{
    struct node *node = node_of_sink(sink);
    struct router *router = node->router;

    node->error = *cause;
    if (router->node_count > 1)
        error_prefix(&node->error, "node %s", node->target.name);
    if (node->state != NODE_UP || cause->status == STATUS_TIMEOUT)
        node->failed_ns = router_now_ns(router);
    if (node->state == NODE_UP)
        node->error.status = STATUS_UNAVAILABLE;
    node->state = NODE_DOWN;
    router->only_session = NULL;
}

static bool watch(struct session_sink *sink, int fd, uint32_t before, uint32_t events)
{
    int change = before == 0 ? EPOLL_CTL_ADD : events == 0 ? EPOLL_CTL_DEL : EPOLL_CTL_MOD;

    return epoll_ctl(node_of_sink(sink)->router->epoll_fd, change, fd,
                     &(struct epoll_event){.events = events}) == 0;
}

struct node *node_create(struct router *router, uint32_t index, const struct target *target)
{
    struct node *node = malloc(sizeof *node);

    if (node)
        *node = (struct node){.sink = {complete, abandon, admit, ended, watch},
                              .router = router,
                              .index = index,
                              .error = {STATUS_UNAVAILABLE, "not connected yet"},
                              .target = *target};
    return node;
}

void node_destroy(struct node *node, bool forked)
{
    if (node)
        client_session_close(node->session, forked);
    free(node);
}

void node_dial(struct node *node)
{
    struct error err;

    client_session_close(node->session, false);
    node->session = NULL;
    node->state = NODE_DIALLING;
    if (client_session_open(&node->router->group, &node->sink, &node->target, &node->session, &err))
        ended(&node->sink, &err);
}

enum status node_adopt(struct node *node, const struct dialed *connection)
{
    struct router *router = node->router;
    struct error err;
    enum status status =
        client_session_adopt(&router->group, &node->sink, connection, &node->session, &err);

    if (status != STATUS_OK)
        ended(&node->sink, &err);
    else if (router->node_count == 1)
        router->only_session = node->session;
    return status;
}

/* In a cluster, a node that is known to be down must not hold up the caller's other keys. */
static bool is_known_down(const struct node *node, uint64_t since_failure_ns)
{
    if (node->router->node_count == 1 || node->failed_ns == 0)
        return false;
    if (node->state == NODE_DIALLING)
        return !client_session_is_busy(node->session);
    return since_failure_ns < KNOWN_DOWN_NS;
}

bool node_prepare(struct node *node, kvd_op *op)
{
    if (node->state == NODE_DIALLING)
        client_session_receive(node->session, false);
    if (node->state == NODE_UP)
        return true;

    uint64_t since_failure_ns = router_now_ns(node->router) - node->failed_ns;
    bool waits = call_of(op) || !is_known_down(node, since_failure_ns);
    if (node->state == NODE_DOWN && (waits || since_failure_ns >= REDIAL_AFTER_NS))
        node_dial(node);
    if (waits && node->state == NODE_DIALLING)
        return true;
    router_complete(node->router, op, node->error.status);
    return false;
}
