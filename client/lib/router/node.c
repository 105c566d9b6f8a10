/* Keeps a session with one node, and takes what that hands back. */
#include <stdlib.h>
#include <sys/epoll.h>

#include "client/lib/router/private.h"

/* For this long after a failure, operations fail at once. */
#define KNOWN_DOWN_NS (250 * NS_PER_MS)
/* The pause after which take_second_look() dials afresh, and how long it waits for that. */
#define IDLE_NS NS_PER_S
#define SECOND_LOOK_NS (500 * NS_PER_MS)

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

static void complete_managed(struct session_sink *sink, struct op_queue *ops, size_t count)
{
    struct node *node = node_of_sink(sink);
    struct session_group *group = &node->router->group;

    if (UNLIKELY(group->notable)) {
        group->notable = false;
        count = member_sift(node, ops);
    }
    complete(sink, ops, count);
}

/* An operation whose dial has failed may belong to another node by now. No other is kept. */
static void abandon(struct session_sink *sink, kvd_op *op, enum op_reach reach)
{
    struct node *node = node_of_sink(sink);

    if (node->router->follower)
        member_abandon(node, op, reach);
    else if (node->state == NODE_DIALLING && reach == REACH_NOWHERE)
        op_queue_push(&node->held, op);
    else
        router_hand_back(node->router, op);
}

void node_release_held(struct node *node)
{
    for (kvd_op *op; (op = op_queue_pop(&node->held));)
        router_hand_back(node->router, op);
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
                "same cluster.members",
                welcome->members.names[welcome->node],
                members_format(its_list, sizeof its_list, &welcome->members),
                placement_map_format(our_list, sizeof our_list, router->map));
}

/* A node that disagrees may tell of a change that the router has to follow. See members.c. */
static enum status admit_fixed(const struct node *node, const struct dialed *connection,
                               struct error *err)
{
    struct router *router = node->router;
    bool by_name = router->origin.cluster[0];
    enum status status =
        connection->managed
            ? FAIL(err, STATUS_WRONG_OWNER,
                   "it is in a managed cluster, and the other members are not; give every node the "
                   "same cluster settings")
            : check_members(node, &connection->welcome, err);

    if (status != STATUS_OK &&
        (by_name ? connection->managed : strcmp(node->target.name, router->where.seed) == 0)) {
        router->doubt.welcome = connection->welcome;
        router->doubt.managed = connection->managed;
        router->doubt.has_welcome = true;
    }
    return status;
}

static enum status admit(struct session_sink *sink, const struct dialed *connection,
                         struct error *err)
{
    struct node *node = node_of_sink(sink);
    struct router *router = node->router;
    enum status status =
        router->follower ? member_admit(node, connection, err) : admit_fixed(node, connection, err);
    if (status != STATUS_OK)
        return status;

    sink->complete = router->follower ? complete_managed : complete;
    node->state = NODE_UP;
    node->target.has_answered = true;
    node->target.last_seen = connection->published;
    node->failed_ns = 0;
    if (node->is_spare)
        return STATUS_OK;
    router->group.counters.reconnects += node->was_up;
    node->was_up = true;
    if (router->transport == TRANSPORT_ANY || router->node_count == 1)
        router->transport = connection->link->ops->transport;
    if (router->node_count == 1 && !router->follower)
        router->only_session = node->session;
    return STATUS_OK;
}

static void ended(struct session_sink *sink, const struct session_end *end)
{
    struct node *node = node_of_sink(sink);
    struct router *router = node->router;
    enum status status = end->cause.status;
    bool was_up = node->state == NODE_UP;

    node->error = end->cause;
    error_prefix(&node->error, "node %s%s", node->target.name,
                 status != STATUS_UNAVAILABLE ? ""
                 : end->unlocated             ? " cannot be found"
                                              : " is down");
    if (!was_up || status == STATUS_TIMEOUT)
        node->failed_ns = end->at_ns;
    if (was_up)
        node->error.status = STATUS_UNAVAILABLE;
    node->state = NODE_DOWN;
    router->only_session = NULL;
    if (router->follower) {
        member_ended(node);
        return;
    }
    /* A registry that could not locate the node will not tell of other members either. */
    if (!was_up && router->connected && !end->unlocated)
        router->doubt.active = true;
    else
        node_release_held(node);
}

static void fail_to_open(struct node *node, const struct error *cause)
{
    ended(&node->sink, &(struct session_end){*cause, .at_ns = router_now_ns(node->router)});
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

    if (!node)
        return NULL;
    *node = (struct node){.sink = {complete, abandon, admit, ended, watch},
                          .standing.silent_ns = NEVER,
                          .router = router,
                          .index = index,
                          .error = {STATUS_UNAVAILABLE, "not connected yet"},
                          .target = *target};
    op_queue_init(&node->held);
    return node;
}

void node_destroy(struct node *node, bool forked, struct op_queue *unsent)
{
    client_session_close(node->session, forked);
    if (node->router->follower)
        member_ended(node);
    if (unsent)
        op_queue_join(unsent, &node->held);
    node_release_held(node);
    free(node);
}

void node_dial(struct node *node)
{
    struct error err;

    client_session_close(node->session, false);
    node->session = NULL;
    node->state = NODE_DIALLING;
    node->dialled_ns = router_now_ns(node->router);
    if (client_session_open(&node->router->group, &node->sink, &node->target, &node->session, &err))
        fail_to_open(node, &err);
}

enum status node_adopt(struct node *node, const struct dialed *connection)
{
    struct router *router = node->router;
    struct error err;
    enum status status =
        client_session_adopt(&router->group, &node->sink, connection, &node->session, &err);

    if (status != STATUS_OK)
        fail_to_open(node, &err);
    else if (router->node_count == 1 && !router->follower)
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

/*
 * A dial that gets no answer repeats itself ever more slowly, so an old one may not know that the
 * node is back. The first operation after a pause therefore waits, briefly, for a fresh one.
 */
static bool take_second_look(struct node *node, uint64_t now_ns)
{
    if (node->state != NODE_DIALLING || now_ns - node->wanted_ns < IDLE_NS)
        return false;
    node->target.patience_ns = SECOND_LOOK_NS;
    node_dial(node);
    node->target.patience_ns = 0;
    return true;
}

bool node_prepare(struct node *node, kvd_op *op)
{
    if (node->state == NODE_DIALLING)
        client_session_receive(node->session, false);
    if (node->state == NODE_UP)
        return true;

    uint64_t now_ns = router_now_ns(node->router);
    uint64_t since_failure_ns = now_ns - node->failed_ns;
    bool waits = call_of(op) || node->held.head || !is_known_down(node, since_failure_ns) ||
                 take_second_look(node, now_ns);
    node->wanted_ns = now_ns;
    /* An operation that went to a new session could overtake those that are held. */
    if (node->state == NODE_DOWN && !node->held.head &&
        (waits || since_failure_ns >= REDIAL_AFTER_NS))
        node_dial(node);
    if (waits && node->state == NODE_DIALLING)
        return true;
    op->status = (int32_t)node->error.status;
    if (waits && node->router->doubt.active)
        op_queue_push(&node->held, op);
    else
        router_hand_back(node->router, op);
    return false;
}
