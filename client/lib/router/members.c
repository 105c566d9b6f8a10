/*
 * The map and its nodes, and how a router follows a fixed cluster whose members have changed.
 *
 * Such a change restarts every node. So the list stands for as long as any session that was
 * admitted under it is open, and one node with wrong settings cannot move a handle's keys. When a
 * dial fails and no session is open, the router asks what a new handle would be told: by the
 * registry, or if that has no list, by the node at the address that it was given.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "client/lib/router/private.h"

#define PROBE_EVERY_NS NS_PER_S

static struct node **create_nodes(struct router *router, const struct members *members,
                                  const struct whereabouts *where)
{
    struct node **nodes = calloc(where->managed ? MOST_DRIVEN : members->count, sizeof(void *));

    for (uint32_t i = 0; nodes && i < members->count; i++) {
        bool is_seed = strcmp(members->names[i], where->seed) == 0;
        struct target target = {.address = is_seed || !where->has_registry ? router->origin
                                                                           : where->registry};
        target.must_match = where->managed || target.address.host_count > 1;
        memcpy(target.name, members->names[i], WIRE_NAME_SIZE);
        if (!(nodes[i] = node_create(router, i, &target))) {
            while (i-- > 0)
                node_destroy(nodes[i], false, NULL);
            free(nodes);
            return NULL;
        }
    }
    return nodes;
}

void router_drop_members(struct router *router, bool forked, struct op_queue *unsent)
{
    inquire_close_spares(router, forked);
    for (uint32_t i = 0; i < router->node_count; i++)
        node_destroy(router->nodes[i], forked, unsent);
    free(router->nodes);
    follower_destroy(router->follower, unsent);
    placement_map_free(router->map);
    router->nodes = NULL;
    router->follower = NULL;
    router->map = NULL;
    router->node_count = router->driven = 0;
    router->stirred = false;
}

enum status router_set_members(struct router *router, const struct members *members, uint64_t epoch,
                               const struct whereabouts *where, struct error *err)
{
    struct placement_map *map;
    struct op_queue unsent;
    enum status status = placement_map_of_members(members, epoch, &map, err);
    if (status != STATUS_OK)
        return status;
    struct follower *follower = where->managed ? follower_create(router->group.environment) : NULL;
    struct node **nodes = follower || !where->managed ? create_nodes(router, members, where) : NULL;
    op_queue_init(&unsent);
    if (!nodes) {
        follower_destroy(follower, &unsent);
        placement_map_free(map);
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a handle");
    }

    router_drop_members(router, false, &unsent);
    router->follower = follower;
    router->map = map;
    router->nodes = nodes;
    router->node_count = router->driven = members->count;
    router->where = *where;
    router->map_changes++;
    /* Each key's operations were all at one node, so they are still in order. */
    for (kvd_op *op; (op = op_queue_pop(&unsent));) {
        if (call_of(op))
            router_complete(router, op, STATUS_UNAVAILABLE);
        else
            router_start(router, &op, 1);
    }
    return STATUS_OK;
}

enum status router_take_welcome(struct router *router, const struct welcome *welcome, bool managed,
                                struct error *err)
{
    char text[WIRE_ADDRESS_SIZE + WIRE_NAME_SIZE + sizeof "registry:///"];
    /* An environment finds each node by its name alone. */
    struct whereabouts where = {.managed = managed,
                                .has_registry =
                                    welcome->members.count > 1 && !router->group.environment};

    if (managed && welcome->members.count != 1)
        return FAIL(err, STATUS_PROTOCOL, "a managed node listed other members; see its log");
    memcpy(where.cluster, welcome->cluster, WIRE_NAME_SIZE);
    memcpy(where.seed, welcome->members.names[welcome->node], WIRE_NAME_SIZE);
    snprintf(text, sizeof text, "registry://%s/%s", welcome->registry, welcome->cluster);
    if (where.has_registry && address_parse(text, &where.registry, err) != STATUS_OK)
        return FAIL(err, STATUS_INVALID,
                    "that kvd is one member of a cluster; connect to registry://HOST[:PORT]/%s",
                    welcome->cluster);
    where.registry.transport =
        router->origin.transport == TRANSPORT_SHM ? TRANSPORT_ANY : router->origin.transport;
    return router_set_members(router, &welcome->members, welcome->epoch, &where, err);
}

static bool any_node_is_up(const struct router *router)
{
    for (uint32_t i = 0; i < router->node_count; i++)
        if (router->nodes[i]->state == NODE_UP)
            return true;
    return false;
}

void router_end_lookup(struct router *router, bool forked)
{
    struct doubt *doubt = &router->doubt;

    if (!doubt->lookup)
        return;
    if (!forked)
        epoll_ctl(router->epoll_fd, EPOLL_CTL_DEL, doubt->lookup_fd, NULL);
    dialer_close(doubt->lookup, forked);
    doubt->lookup = NULL;
}

static void end_doubt(struct router *router)
{
    router_end_lookup(router, false);
    router->doubt.active = router->doubt.has_welcome = false;
}

static void keep_members(struct router *router)
{
    end_doubt(router);
    for (uint32_t i = 0; i < router->node_count; i++)
        node_release_held(router->nodes[i]);
}

static void start_lookup(struct router *router)
{
    struct doubt *doubt = &router->doubt;
    struct error ignored; /* the operations get the error of their own dial */

    doubt->deadline_ns = router_now_ns(router) + router->group.timeout_ns;
    if (dialer_start_lookup(&router->where.registry, &router->group.credentials, &doubt->lookup,
                            &doubt->lookup_fd, &ignored) == STATUS_OK &&
        epoll_ctl(router->epoll_fd, EPOLL_CTL_ADD, doubt->lookup_fd,
                  &(struct epoll_event){.events = EPOLLIN}) != 0)
        router_end_lookup(router, false);
}

/* Over RDMA, a session may still look open long after its node was killed. */
static void probe_open_sessions(struct router *router)
{
    uint64_t now_ns = router_now_ns(router);

    if (now_ns < router->doubt.next_probe_ns)
        return;
    router->doubt.next_probe_ns = now_ns + PROBE_EVERY_NS;
    for (uint32_t i = 0; i < router->node_count; i++)
        if (router->nodes[i]->state == NODE_UP)
            client_session_probe(router->nodes[i]->session);
}

/* STATUS_NOT_FOUND if there is no registry, or it has no list. STATUS_PENDING while we ask. */
static enum status ask_registry(struct router *router, struct dialed *answer)
{
    struct doubt *doubt = &router->doubt;
    struct error ignored;

    if (!router->where.has_registry)
        return STATUS_NOT_FOUND;
    if (!doubt->lookup)
        start_lookup(router);
    if (!doubt->lookup)
        return STATUS_SYSTEM;
    enum status status = dialer_result(doubt->lookup, answer, &ignored);
    if (status == STATUS_PENDING)
        return router_now_ns(router) < doubt->deadline_ns ? STATUS_PENDING : STATUS_UNAVAILABLE;
    if (answer->new_secret.present)
        router->group.credentials.secrets.first = answer->new_secret;
    return status;
}

/* Returns whether the router now has other members. `listed` is the registry's list, or NULL. */
static bool change_members(struct router *router, const struct members *listed)
{
    struct doubt *doubt = &router->doubt;
    bool by_welcome = doubt->has_welcome &&
                      (!listed || doubt->managed || members_equal(listed, &doubt->welcome.members));
    struct error ignored;

    if (!by_welcome && (!listed || placement_map_matches(router->map, listed)))
        return false;

    /* Starting the operations again may raise a new doubt, which overwrites these. */
    struct welcome welcome = doubt->welcome;
    struct whereabouts where = router->where;
    end_doubt(router);
    return (by_welcome ? router_take_welcome(router, &welcome, doubt->managed, &ignored)
                       : router_set_members(router, listed, 0, &where, &ignored)) == STATUS_OK;
}

bool router_settle_doubt(struct router *router)
{
    struct dialed answer;

    if (any_node_is_up(router)) {
        probe_open_sessions(router);
        keep_members(router);
        return true;
    }
    enum status status = ask_registry(router, &answer);
    if (status == STATUS_PENDING)
        return false;
    if ((status != STATUS_OK && status != STATUS_NOT_FOUND) ||
        !change_members(router, status == STATUS_OK ? &answer.welcome.members : NULL))
        keep_members(router);
    return true;
}
