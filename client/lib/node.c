#include "client/lib/node.h"

#include <stdlib.h>
#include <sys/epoll.h>

#include "client/lib/request.h"
#include "client/lib/route.h"
#include "client/lib/transfers.h"
#include "client/lib/value.h"

#define REDIAL_AFTER_NS (50 * NS_PER_MS)
#define KNOWN_DOWN_NS (250 * NS_PER_MS) /* how long a failed dial speaks for a cluster's node */

void node_init(struct node *node, kvd_client *client, uint32_t index)
{
    node->client = client;
    node->index = index;
    list_init(&node->active);
    op_queue_init(&node->waiting);
    error_set(&node->error, STATUS_UNAVAILABLE, "not connected yet");
}

static bool watch(const struct node *node, int change, int fd, uint32_t events)
{
    return fd < 0 || epoll_ctl(node->client->epoll_fd, change, fd,
                               &(struct epoll_event){.events = events}) == 0;
}

static void set_error(struct node *node, const struct error *cause)
{
    node->error = *cause;
    if (node->client->node_count > 1)
        error_prefix(&node->error, "node %s", node->client->members.names[node->index]);
}

static void end_dial(struct node *node, bool forked)
{
    if (!forked)
        watch(node, EPOLL_CTL_DEL, node->dialer_fd, 0);
    dialer_close(node->dialer, forked);
    node->dialer = NULL;
}

static void dial_failed(struct node *node)
{
    node->failed_ns = environment_now_ns(node->client->environment);
    for (kvd_op *op; (op = op_queue_pop(&node->waiting));)
        handle_complete(node->client, op, node->error.status);
}

void node_dial(struct node *node)
{
    kvd_client *client = node->client;
    struct error err;

    node->dial_deadline_ns = environment_now_ns(client->environment) + client->timeout_ns;
    enum status status =
        dialer_start(client->environment, &node->target, &client->credentials,
                     node->dial_deadline_ns, &node->dialer, &node->dialer_fd, &err);
    if (status == STATUS_OK && !watch(node, EPOLL_CTL_ADD, node->dialer_fd, EPOLLIN)) {
        status = FAIL(&err, STATUS_SYSTEM, "cannot watch a descriptor: %m");
        end_dial(node, false);
    }
    if (status != STATUS_OK) {
        set_error(node, &err);
        dial_failed(node);
    }
}

static enum status check_members(const struct node *node, const struct welcome *welcome,
                                 struct error *err)
{
    const struct members *ours = &node->client->members;
    char our_list[ERROR_TEXT_SIZE / 4];
    char its_list[ERROR_TEXT_SIZE / 4];

    if ((ours->count == 1 && welcome->members.count == 1) ||
        (members_equal(ours, &welcome->members) && welcome->node == node->index))
        return STATUS_OK;
    return FAIL(err, STATUS_WRONG_OWNER,
                "%s lists the members as %s, but this client was told %s; give every node the "
                "same cluster.members, then connect again",
                welcome->members.names[welcome->node],
                members_format(its_list, sizeof its_list, &welcome->members),
                members_format(our_list, sizeof our_list, ours));
}

enum status node_adopt(struct node *node, const struct dialed *connection)
{
    const struct welcome *welcome = &connection->welcome;
    struct error err;
    enum status status = check_members(node, welcome, &err);

    if (status == STATUS_OK && !(node->routes = calloc(welcome->workers, sizeof(void *))))
        status = FAIL(&err, STATUS_NO_MEMORY, "out of memory for a session");
    if (status == STATUS_OK && !watch(node, EPOLL_CTL_ADD, connection->link->fd, EPOLLIN))
        status = FAIL(&err, STATUS_SYSTEM, "cannot watch a descriptor: %m");
    if (status != STATUS_OK) {
        free(node->routes);
        node->routes = NULL;
        connection->link->ops->close(connection->link, false);
        set_error(node, &err);
        return status;
    }

    node->link = connection->link;
    node->target.last_seen = connection->published;
    node->watched = EPOLLIN;
    node->session = welcome->session;
    node->workers = welcome->workers;
    node->frame_size = welcome->frame_size;
    node->park_ns = welcome->park_us * NS_PER_US;
    node->failed_ns = 0;
    node->client->counters.reconnects += node->was_connected;
    node->was_connected = true;
    if (node->client->transport == TRANSPORT_ANY || node->client->node_count == 1)
        node->client->transport = node->link->ops->transport;
    return STATUS_OK;
}

static bool take_dial(struct node *node)
{
    struct dialed connection;
    struct error err;
    enum status status = dialer_result(node->dialer, &connection, &err);
    if (status == STATUS_PENDING)
        return false;

    end_dial(node, false);
    if (status != STATUS_OK)
        set_error(node, &err);
    if (status != STATUS_OK || node_adopt(node, &connection) != STATUS_OK)
        dial_failed(node);
    for (kvd_op *op; node->link && (op = op_queue_pop(&node->waiting));)
        node_submit(node, op);
    return true;
}

/* In a cluster, a node that is known to be down must not hold up the caller's other keys. */
static void submit_unconnected(struct node *node, kvd_op *op)
{
    uint64_t since_ns = environment_now_ns(node->client->environment) - node->failed_ns;
    bool known_down = node->client->node_count > 1 && node->failed_ns != 0 && !node->waiting.head &&
                      op->type != REQUEST_CALL && (node->dialer || since_ns < KNOWN_DOWN_NS);

    if (known_down)
        handle_complete(node->client, op, node->error.status);
    else
        op_queue_push(&node->waiting, op);
    if (!node->dialer && (!known_down || since_ns >= REDIAL_AFTER_NS))
        node_dial(node);
}

void node_submit(struct node *node, kvd_op *op)
{
    if (node->dialer)
        take_dial(node);
    if (!node->link) {
        submit_unconnected(node, op);
        return;
    }

    uint32_t worker = request_worker(op, node->workers);
    if (!node->routes[worker])
        node->routes[worker] = route_open(node, worker);
    if (node->routes[worker])
        route_submit(node->routes[worker], op);
    else
        handle_complete(node->client, op, STATUS_NO_MEMORY);
}

static void end_session(struct node *node, enum status cause, bool forked)
{
    kvd_client *client = node->client;
    struct link *link = node->link;
    bool lent = !forked && link->ops->revoke && !link->ops->revoke(link);

    if (!forked)
        watch(node, EPOLL_CTL_DEL, link->fd, 0);
    for (uint32_t i = 0; i < node->workers; i++)
        if (node->routes[i])
            route_close(node->routes[i], cause, lent);
    free(node->routes);
    client->counters.doorbells += link->counters.doorbells;
    client->counters.completions += link->counters.completions;
    buffers_end_session(node, lent, forked);
    node->routes = NULL;
    node->link = NULL;
    node->unflushed = node->expects_control = false;
}

void node_fail(struct node *node, const struct error *cause)
{
    struct error named = *cause;

    error_prefix(&named, "%s", node->link->address);
    set_error(node, &named);
    end_session(node, cause->status, false);
    /* What was waiting behind the dial that made this session. */
    for (kvd_op *op; (op = op_queue_pop(&node->waiting));)
        handle_complete(node->client, op, STATUS_UNAVAILABLE);
    if (cause->status == STATUS_TIMEOUT)
        node->failed_ns = environment_now_ns(node->client->environment);
    node->error.status = STATUS_UNAVAILABLE;
}

void node_close(struct node *node, bool forked)
{
    if (node->dialer)
        end_dial(node, forked);
    if (node->link)
        end_session(node, STATUS_UNAVAILABLE, forked);
}

static enum status take_control(struct node *node, struct bytes bytes, struct error *err)
{
    struct control message;

    if (control_decode(bytes, &message)) {
        if (message.type == CONTROL_REFUSAL) {
            *err = message.refusal;
            return err->status;
        }
        if (message.type == CONTROL_LANE && message.lane.worker < node->workers &&
            node->routes[message.lane.worker])
            return route_take_grant(node->routes[message.lane.worker], &message.lane, err);
    }
    return FAIL(err, STATUS_PROTOCOL, "the server sent a malformed control message");
}

static enum status receive_link(struct node *node, bool thorough, struct error *err)
{
    struct link *link = node->link;

    /* A link may hold back what follows a control message until that has been taken. */
    for (;;) {
        struct bytes message;
        enum status status = link->ops->receive(link, thorough, err);
        if (status != STATUS_OK || !thorough)
            return status;
        status = link->ops->receive_control(link, &message, err);
        if (status == STATUS_AGAIN)
            return STATUS_OK;
        if (status == STATUS_OK)
            status = take_control(node, message, err);
        if (status != STATUS_OK)
            return status;
    }
}

bool node_receive(struct node *node, bool thorough)
{
    bool arrived = UNLIKELY(node->dialer) && take_dial(node);
    if (!node->link || (!thorough && list_is_empty(&node->active)))
        return arrived;

    /* What arrived before a link broke still counts. */
    struct error cause;
    struct error err;
    thorough |= node->expects_control;
    node->expects_control = false;
    enum status link_status = receive_link(node, thorough, &cause);
    LIST_EACH (at, &node->active) {
        enum status status =
            route_receive(CONTAINER_OF(at, struct route, listed), link_status == STATUS_OK, &err);
        if (UNLIKELY(status != STATUS_OK && status != STATUS_AGAIN)) {
            node_fail(node, &err);
            return true;
        }
        arrived |= status == STATUS_OK;
    }
    if (UNLIKELY(link_status != STATUS_OK))
        node_fail(node, &cause);
    return arrived || link_status != STATUS_OK;
}

void node_flush(struct node *node)
{
    struct error err;

    if (!node->unflushed)
        return;
    node->unflushed = false;
    if (node->link->ops->flush(node->link, &err) != STATUS_OK)
        node_fail(node, &err);
}

static uint64_t run_dial_timer(struct node *node, uint64_t now_ns)
{
    /* The thread keeps the deadline itself and has the better message, unless it is stuck. */
    uint64_t stuck_ns = node->dial_deadline_ns + KNOWN_DOWN_NS;

    if (now_ns < stuck_ns)
        return stuck_ns;
    end_dial(node, false);
    set_error(node, &(struct error){STATUS_UNAVAILABLE,
                                    "connecting took too long; run kvctl doctor with the address"});
    dial_failed(node);
    return NEVER;
}

uint64_t node_run_timers(struct node *node, uint64_t now_ns)
{
    uint64_t next_ns = node->dialer ? run_dial_timer(node, now_ns) : NEVER;

    LIST_EACH (at, &node->active) {
        uint64_t due_ns = route_run_timers(CONTAINER_OF(at, struct route, listed), now_ns);
        if (due_ns <= now_ns) {
            struct error err;
            error_set(&err, STATUS_TIMEOUT,
                      "no answer for %llu ms, so a write may or may not have taken effect; check "
                      "that kvd is running, or allow a longer timeout",
                      (unsigned long long)(node->client->timeout_ns / NS_PER_MS));
            node_fail(node, &err);
            return NEVER;
        }
        next_ns = MIN(next_ns, due_ns);
    }
    return next_ns;
}

static void mark_asleep(struct node *node, uint32_t sleep)
{
    LIST_EACH (at, &node->active) {
        struct lane_signals *signals = CONTAINER_OF(at, struct route, listed)->signals;
        if (signals)
            atomic_store_explicit(&signals->client_asleep, sleep, memory_order_release);
    }
}

void node_arm(struct node *node, uint32_t sleep)
{
    struct error err;

    if (!node->link)
        return;
    mark_asleep(node, sleep);
    if (node->link->ops->arm && node->link->ops->arm(node->link, &err) != STATUS_OK)
        node_fail(node, &err);
}

void node_watch_output(struct node *node)
{
    uint32_t events = node->link && node->link->blocked ? EPOLLIN | EPOLLOUT : EPOLLIN;

    if (node->link && events != node->watched && watch(node, EPOLL_CTL_MOD, node->link->fd, events))
        node->watched = events;
}

void node_disarm(struct node *node)
{
    mark_asleep(node, 0);
}

static bool queue_uses(const struct op_queue *queue, const struct region *region)
{
    for (const kvd_op *op = queue->head; op; op = op->internal)
        if (value_touches(op, region))
            return true;
    return false;
}

bool node_uses(const struct node *node, const struct region *region)
{
    LIST_EACH (at, &node->active) {
        const struct route *route = CONTAINER_OF(at, struct route, listed);
        if (queue_uses(&route->sent, region) || queue_uses(&route->backlog, region) ||
            (route->transfers && transfers_use(route, region)))
            return true;
    }
    return queue_uses(&node->waiting, region);
}
