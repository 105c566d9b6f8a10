/* A router's life, and what it can tell of itself. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "client/lib/router/private.h"

unsigned router_generation;

static void note_fork(void)
{
    router_generation++;
}

static void watch_for_forks(void)
{
    pthread_atfork(NULL, NULL, note_fork);
}

enum status router_check_process(const struct router *router, struct error *err)
{
    if (router_is_inherited(router))
        return FAIL(err, STATUS_INVALID, "this handle is the parent's; connect again after fork()");
    return STATUS_OK;
}

static enum status open_descriptors(struct router *router, struct error *err)
{
    if (router->group.environment)
        return STATUS_OK;
    router->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    router->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (router->epoll_fd < 0 || router->timer_fd < 0 ||
        epoll_ctl(router->epoll_fd, EPOLL_CTL_ADD, router->timer_fd,
                  &(struct epoll_event){.events = EPOLLIN}) != 0)
        return FAIL(err, STATUS_SYSTEM, "cannot make a descriptor: %m; raise ulimit -n");
    return STATUS_OK;
}

/* Succeeds as soon as any member answers. Else the error is the most telling of theirs. */
static enum status connect_by_name(struct router *router, const struct address *address,
                                   struct error *err)
{
    struct whereabouts where = {.has_registry = true, .registry = *address};
    struct members members;

    if (credentials_are_a_users(&router->group.credentials))
        return FAIL(err, STATUS_INVALID,
                    "a user cannot check the registry's records, which are signed with the "
                    "cluster's secret; connect by the nodes' addresses, as in tls://a,b,c");
    enum status status = dial_read_members(address, &router->group.credentials, &members, err);

    /* A list that is not there is a cluster that is down, never a key that is missing. */
    if (status == STATUS_NOT_FOUND)
        status = err->status = STATUS_UNAVAILABLE;
    memcpy(where.cluster, address->cluster, WIRE_NAME_SIZE);
    if (status == STATUS_OK)
        status = router_set_members(router, &members, 0, &where, err);
    if (status != STATUS_OK)
        return status;

    for (uint32_t i = 0; i < router->node_count; i++)
        node_dial(router->nodes[i]);
    for (bool dialling = true; dialling;) {
        dialling = false;
        for (uint32_t i = 0; i < router->node_count; i++) {
            if (router->nodes[i]->state == NODE_UP)
                return STATUS_OK;
            dialling |= router->nodes[i]->state == NODE_DIALLING;
        }
        if (router->doubt.has_welcome) {
            /* The cluster is managed, and its nodes know the members better than the registry. */
            router->doubt.has_welcome = false;
            status = router_take_welcome(router, &router->doubt.welcome, true, err);
            if (status == STATUS_OK)
                node_dial(router->nodes[0]);
            return status;
        }
        if (dialling)
            router_sleep(router, NEVER);
    }
    for (uint32_t i = 0; i < router->node_count; i++)
        if (i == 0 || err->status == STATUS_UNAVAILABLE)
            *err = router->nodes[i]->error;
    return err->status;
}

static enum status connect_by_address(struct router *router, const struct address *address,
                                      struct error *err)
{
    const struct session_group *group = &router->group;
    struct target target = {.address = *address};
    struct dialed connection;
    const struct welcome *welcome = &connection.welcome;
    enum status status = dial_now(group->environment, &target, &group->credentials,
                                  router_now_ns(router) + group->timeout_ns, -1, &connection, err);
    if (status != STATUS_OK)
        return status;

    status = router_take_welcome(router, welcome, connection.managed, err);
    if (status != STATUS_OK) {
        connection.link->ops->close(connection.link, false);
        return status;
    }

    struct node *node = router->nodes[welcome->node];
    status = node_adopt(node, &connection);
    if (status != STATUS_OK)
        *err = node->error;
    return status;
}

/* A router that has no members yet. */
static enum status create(const struct router_config *config, const struct address *address,
                          struct router **result, struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct router *router = malloc(sizeof *router);
    struct buffers *buffers = buffers_open();

    if (!router || !buffers) {
        free(router);
        buffers_close(buffers, false);
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a handle");
    }
    pthread_once(&once, watch_for_forks);
    *router = (struct router){.generation = router_generation,
                              .epoll_fd = -1,
                              .timer_fd = -1,
                              .origin = *address,
                              .group = {.environment = config->environment,
                                        .timeout_ns = config->timeout_ns,
                                        .credentials = config->credentials,
                                        .buffers = buffers,
                                        .wanted = SIZE_MAX}};
    op_queue_init(&router->done);

    enum status status = open_descriptors(router, err);
    if (status == STATUS_OK)
        *result = router;
    else
        router_close(router);
    return status;
}

/* Gives the router to the caller, or closes it if `status` is a failure. */
static enum status conclude(struct router *router, enum status status, struct router **result)
{
    router->connected = status == STATUS_OK;
    if (status == STATUS_OK)
        *result = router;
    else
        router_close(router);
    return status;
}

enum status router_connect(const struct router_config *config, const struct address *address,
                           struct router **result, struct error *err)
{
    struct router *router;
    enum status status = create(config, address, &router, err);
    if (status != STATUS_OK)
        return status;

    uint64_t deadline_ns = router_now_ns(router) + config->timeout_ns;
    status = address->cluster[0] && !config->environment ? connect_by_name(router, address, err)
                                                         : connect_by_address(router, address, err);
    if (status == STATUS_OK)
        status = follower_await_map(router, deadline_ns, err);
    return conclude(router, status, result);
}

enum status router_open_at_member(const struct router_config *config, const struct address *address,
                                  const struct welcome *welcome, bool managed,
                                  struct router **result, struct error *err)
{
    struct router *router;
    enum status status = create(config, address, &router, err);
    if (status != STATUS_OK)
        return status;
    return conclude(router, router_take_welcome(router, welcome, managed, err), result);
}

/* A value becomes the caller's only when router_poll() hands its operation back. */
static void free_unclaimed_values(struct router *router)
{
    for (kvd_op *op; (op = op_queue_pop(&router->done));) {
        if (op->type == KVD_GET && (op->flags & KVD_ALLOCATE) && op->status == KVD_OK) {
            free(op->value);
            op->value = NULL;
            op->status = KVD_UNAVAILABLE;
        }
    }
}

void router_close(struct router *router)
{
    struct buffers *buffers = router->group.buffers;
    bool forked = router_is_inherited(router);
    struct op_queue unsent;

    if (!forked)
        router_withdraw_devices(router);
    op_queue_init(&unsent);
    router_drop_members(router, forked, &unsent);
    for (kvd_op *op; (op = op_queue_pop(&unsent));)
        op->status = op->status == KVD_PENDING ? KVD_UNAVAILABLE : op->status;
    router_end_lookup(router, forked);
    free_unclaimed_values(router);
    if (!forked && *buffers_on_devices(buffers) > 0)
        router_wait_for_loans(router, router->group.timeout_ns);
    buffers_close(buffers, forked);
    if (router->epoll_fd >= 0)
        close(router->epoll_fd);
    if (router->timer_fd >= 0)
        close(router->timer_fd);
    explicit_bzero(&router->group.credentials, sizeof router->group.credentials);
    free(router);
}

const struct placement_map *router_map(const struct router *router)
{
    return router->map;
}

uint32_t router_map_changes(const struct router *router)
{
    return router->map_changes;
}

const char *router_cluster(const struct router *router)
{
    return router->where.cluster;
}

enum transport router_transport(const struct router *router)
{
    return router->transport;
}

struct session_facts router_session(const struct router *router, uint32_t node)
{
    const struct client_session *session = router->nodes[node]->session;

    return session ? client_session_facts(session) : (struct session_facts){0};
}

const struct error *router_node_error(const struct router *router, uint32_t node)
{
    return &router->nodes[node]->error;
}

struct link_counters router_counters(const struct router *router)
{
    struct link_counters sum = router->group.counters;

    for (uint32_t i = 0; i < router->node_count; i++) {
        const struct link *link = router_session(router, i).link;
        sum.doorbells += link ? link->counters.doorbells : 0;
        sum.completions += link ? link->counters.completions : 0;
        sum.reroutes += link ? link->counters.reroutes : 0;
    }
    return sum;
}
