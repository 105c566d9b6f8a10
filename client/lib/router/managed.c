/* A managed cluster's members, and the router's sessions with them. */
#include <stdlib.h>

#include "client/lib/router/managed_private.h"

/* A dial that gets no answer repeats itself ever more slowly, so a new map ends one this old. */
#define STALE_DIAL_NS (3 * NS_PER_S)

struct follower *follower_create(struct environment *environment)
{
    struct follower *follower = calloc(1, sizeof *follower);
    if (!follower)
        return NULL;

    uint64_t *id = &follower->handle_id;
    if (!(environment ? environment->random(environment, id, sizeof *id)
                      : secret_random(id, sizeof *id))) {
        free(follower);
        return NULL;
    }
    *id += *id == 0;
    memset(follower->routes, (uint8_t)ROUTE_PAUSED, sizeof follower->routes);
    op_queue_init(&follower->waiting);
    op_queue_init(&follower->lost_reads);
    op_queue_init(&follower->lost_writes);
    return follower;
}

void follower_destroy(struct follower *follower, struct op_queue *unsent)
{
    if (!follower)
        return;
    repeat_take_waiting(follower, unsent);
    free(follower->map);
    free(follower);
}

bool follower_uses(const struct follower *follower, const struct buffer *buffer)
{
    return follower && request_queue_touches(&follower->waiting, buffer_region(buffer));
}

const struct slot_map *router_slots(const struct router *router)
{
    return router->follower ? router->follower->map : NULL;
}

bool router_is_managed(const struct router *router)
{
    return router->follower != NULL;
}

/*
 * The router's own address, for dialling this node again. If that is a list of hosts, only the one
 * that has answered is kept, since the others would get a connection that is of no use.
 */
static struct address own_way_to(const struct node *node)
{
    struct address address = node->router->origin;

    if (address.host_count > 1 && node->target.last_seen.port != 0) {
        address.host_count = 1;
        address.endpoint = node->target.last_seen;
    }
    return address;
}

static bool is_same_host(const struct address *a, const struct address *b)
{
    return a->host_count == 1 && b->host_count == 1 && endpoint_equal(&a->endpoint, &b->endpoint);
}

/* A node that the router found by its own address is dialled there first, and then by the map's. */
static struct target target_of(const struct node *node, const struct slot_member *member)
{
    const struct router *router = node->router;
    struct target target = {
        .must_match = true, .has_answered = true, .last_seen = node->target.last_seen};
    enum transport chosen = router->origin.transport;
    struct error ignored; /* with no address, the dial says so */

    memcpy(target.name, member->name, sizeof target.name);
    bool parsed = address_parse(member->address, &target.address, &ignored) == STATUS_OK &&
                  target.address.host_count > 0;
    if (!parsed)
        target.address = (struct address){0};
    else if (chosen != TRANSPORT_ANY && chosen != TRANSPORT_SHM)
        target.address.transport = chosen;
    if (router->origin.cluster[0] || strcmp(member->name, router->where.seed) == 0) {
        target.fallback = target.address;
        target.address = own_way_to(node);
        target.has_fallback = parsed && !is_same_host(&target.address, &target.fallback);
    }
    return target;
}

static struct node *node_named(const struct router *router, const char *name)
{
    int index = placement_map_find(router->map, name);

    return index >= 0 ? router->nodes[index] : NULL;
}

/* Finds or makes a node for each member. A failure changes nothing. */
static bool match_members(struct router *router, const struct slot_map *map, struct node **nodes)
{
    for (uint32_t i = 0; i < map->member_count; i++) {
        nodes[i] = node_named(router, map->members[i].name);
        if (nodes[i] || (nodes[i] = node_create(router, i, &(struct target){0})))
            continue;
        while (i-- > 0)
            if (!node_named(router, map->members[i].name))
                node_destroy(nodes[i], false, NULL);
        return false;
    }
    return true;
}

static void replace_nodes(struct router *router, const struct slot_map *map, struct node **nodes)
{
    bool same = map->member_count == router->node_count;

    for (uint32_t i = 0; same && i < map->member_count; i++)
        same = nodes[i] == router->nodes[i];
    if (same)
        return;
    inquire_close_spares(router, false);
    for (uint32_t i = 0; i < router->node_count; i++)
        if (slot_map_find(map, placement_map_name(router->map, i)) < 0)
            node_destroy(router->nodes[i], false, NULL);
    for (uint32_t i = 0; i < map->member_count; i++) {
        router->nodes[i] = nodes[i];
        nodes[i]->index = i;
    }
    router->node_count = router->driven = map->member_count;
}

static void update_node(struct node *node, const struct slot_member *member, uint64_t now_ns)
{
    static const struct error stale = {STATUS_UNAVAILABLE,
                                       "no answer in time; check that kvd runs there"};

    node->target = target_of(node, member);
    memset(node->standing.told, 0, sizeof node->standing.told);
    if (node->state == NODE_DIALLING && now_ns - node->dialled_ns >= STALE_DIAL_NS &&
        !client_session_is_busy(node->session))
        client_session_fail(node->session, &stale);
}

static void note_callers_op(void *context, const kvd_op *op)
{
    const struct call *call = call_of((kvd_op *)op);

    *(bool *)context |= !call || (call->request.code != OP_MAP && call->request.code != OP_EPOCH);
}

/*
 * Operations that waited for a member before it restarted must not count against it now. A session
 * from before may have died in silence, which the next write would have to sit out.
 */
static void take_restart(struct node *node)
{
    static const struct error restarted = {STATUS_UNAVAILABLE, "it has restarted"};
    bool is_in_use = false;

    node->missed_ns = 0;
    if (node->state != NODE_UP)
        return;
    client_session_visit(node->session, note_callers_op, &is_in_use);
    if (is_in_use)
        return;
    client_session_fail(node->session, &restarted);
    node_dial(node);
}

static bool is_busy(const struct node *node)
{
    return node->state == NODE_UP && client_session_is_busy(node->session);
}

/*
 * A member that has been removed soon refuses what it was sent. To end its session before that
 * would leave those writes' outcome unknown. Returns how many it has put back into the map.
 */
static uint32_t keep_departed(const struct router *router, struct slot_map *map)
{
    const struct slot_map *old = router->follower->map;
    uint32_t before = map->member_count;

    for (uint32_t i = 0; old && i < old->member_count && map->member_count < MOST_MEMBERS; i++) {
        if (slot_map_find(map, old->members[i].name) >= 0 || !is_busy(router->nodes[i]))
            continue;
        map->members[map->member_count] = old->members[i];
        map->members[map->member_count++].status = MEMBER_LEAVING;
    }
    return map->member_count - before;
}

static bool forget_departed(struct router *router)
{
    const struct follower *follower = router->follower;
    bool any_is_idle = false;

    for (uint32_t i = router->node_count - follower->departed; i < router->node_count; i++)
        any_is_idle |= !is_busy(router->nodes[i]);

    struct slot_map *map = any_is_idle ? slot_map_clone(follower->map) : NULL;
    if (!map)
        return false;
    map->member_count -= follower->departed;
    follower_adopt(router, map);
    router->stirred = true;
    return true;
}

void follower_adopt(struct router *router, struct slot_map *map)
{
    struct follower *follower = router->follower;
    struct slot_map *old = follower->map;
    struct node *nodes[MOST_MEMBERS];
    struct placement_map *names = NULL;

    slot_map_close_gaps(map);
    uint32_t departed = keep_departed(router, map);

    /* Without memory the old map stays, and the nodes are asked again. */
    if ((old && old->slot_count != map->slot_count) ||
        placement_map_of_slots(map, &names, &follower->no_map) != STATUS_OK ||
        !match_members(router, map, nodes)) {
        placement_map_free(names);
        free(map);
        return;
    }
    replace_nodes(router, map, nodes);
    placement_map_free(router->map);
    router->map = names;
    follower->map = map;
    follower->departed = departed;
    follower->slot_mask = map->slot_count - 1;
    follower->refused = (struct slot_set){0};
    follower->holders = follower->awaited = NO_MEMBERS;
    for (uint32_t i = 0; i < map->slot_count; i++) {
        const struct slot *slot = &map->slots[i];
        for (uint32_t j = 0; j < slot->count; j++)
            if (j == 0 || slot->copies[j].state <= COPY_LEARNING)
                member_add(&follower->holders, slot->copies[j].member);
        if (!old || slot->term != old->slots[i].term || slot_primary(slot) != follower->routes[i] ||
            slot->copies[0].state != COPY_IN_SYNC)
            follower->routes[i] = ROUTE_PAUSED;
    }

    uint64_t now_ns = router_now_ns(router);
    for (uint32_t i = 0; i < router->node_count; i++) {
        int before = old ? slot_map_find(old, map->members[i].name) : -1;

        update_node(router->nodes[i], &map->members[i], now_ns);
        if (before >= 0 && old->members[before].incarnation != map->members[i].incarnation)
            take_restart(router->nodes[i]);
    }
    free(old);
}

bool member_tell_epoch(struct node *node, uint32_t worker)
{
    const struct follower *follower = node->router->follower;
    struct standing *standing = &node->standing;
    if (standing->told[worker])
        return true;

    struct call *call = malloc(sizeof *call);
    if (!call)
        return false;
    *call = (struct call){.worker = worker,
                          .request = {.code = OP_EPOCH,
                                      .options = OP_NUMBER | OP_IF_VERSION | OP_RANGE,
                                      .number = follower->map->epoch,
                                      .if_version = follower->handle_id,
                                      .offset = standing->session_number}};
    standing->told[worker] = true;
    client_session_submit_call(node->session, call);
    return standing->told[worker];
}

bool member_dial(struct node *node, uint64_t now_ns)
{
    if (node->state != NODE_DOWN ||
        (node->dialled_ns && now_ns - node->dialled_ns < REDIAL_AFTER_NS))
        return false;
    node_dial(node);
    return true;
}

uint64_t member_silence_ns(const struct node *node, uint64_t now_ns)
{
    return node->state == NODE_UP ? now_ns - MIN(now_ns, node->standing.silent_ns) : 0;
}

static void take_epoch_reply(struct node *node, struct call *call)
{
    struct standing *standing = &node->standing;

    if (call->op.status != KVD_OK) {
        standing->told[call->worker] = false;
        /* A lane that the node could not open has had nothing, and is told when it is next used. */
        if (call->op.status != KVD_LIMIT && call->op.status != KVD_NO_MEMORY) {
            standing->behind = true;
            memset(standing->told, 0, sizeof standing->told);
        }
    }
    free(call);
}

/* Returns false for a caller's operation. */
static bool take_own_call(struct node *node, kvd_op *op)
{
    struct call *call = call_of(op);

    if (call == &node->inquiry.call) {
        node->inquiry.state = INQUIRY_ANSWERED;
        node->router->stirred = true;
        return true;
    }
    if (!call || call->request.code != OP_EPOCH)
        return false;
    take_epoch_reply(node, call);
    return true;
}

size_t member_sift(struct node *node, struct op_queue *ops)
{
    struct op_queue all;
    size_t count = 0;

    op_queue_init(&all);
    op_queue_join(&all, ops);
    for (kvd_op *op; (op = op_queue_pop(&all));) {
        if (take_own_call(node, op))
            continue;
        if (op->status == KVD_WRONG_OWNER)
            node->standing.knows_more = node->router->stirred = true;
        if (op->status == KVD_WRONG_OWNER && !call_of(op)) {
            repeat_refused(node, op);
        } else {
            op_queue_push(ops, op);
            count++;
        }
    }
    return count;
}

void member_abandon(struct node *node, kvd_op *op, enum op_reach reach)
{
    if (take_own_call(node, op))
        return;
    if (call_of(op))
        router_hand_back(node->router, op);
    else
        repeat_abandoned(node, op, reach);
}

enum status member_admit(struct node *node, const struct dialed *connection, struct error *err)
{
    struct router *router = node->router;
    const struct welcome *welcome = &connection->welcome;

    if (node->index == NODE_AT_ORIGIN) {
        router->doubt.welcome = *welcome;
        router->doubt.managed = connection->managed;
        router->follower->replaced = !connection->managed;
    }
    router->stirred = true;
    if (!connection->managed)
        return FAIL(err, STATUS_UNAVAILABLE,
                    "it is no longer in a managed cluster; check its cluster.etcd");
    node->standing = (struct standing){.workers = welcome->workers,
                                       .session_number = ++router->follower->sessions,
                                       .silent_ns = NEVER,
                                       .knows_more = true};
    memcpy(node->standing.name, welcome->members.names[welcome->node], WIRE_NAME_SIZE);
    return STATUS_OK;
}

void member_ended(struct node *node)
{
    repeat_sort_out(node);
    node->standing = (struct standing){.silent_ns = NEVER};
    inquiry_end(&node->inquiry);
    node->router->stirred = true;
}

static bool look_at_sessions(struct router *router)
{
    static const struct error behind = {
        STATUS_UNAVAILABLE, "it cannot get the cluster's newest map; check that it reaches etcd"};
    bool acted = false;

    for (uint32_t i = 0; i < router->node_count; i++) {
        struct node *node = router->nodes[i];
        if (node->state != NODE_UP)
            continue;
        node->standing.silent_ns = client_session_silent_since(node->session);
        if (node->standing.behind && !client_session_is_busy(node->session)) {
            client_session_fail(node->session, &behind);
            acted = true;
        }
    }
    return acted;
}

static bool has_work_for_pass(const struct follower *follower, uint64_t now_ns)
{
    return follower->waiting.head || follower->draining || member_any(&follower->awaited) ||
           now_ns < follower->curious_until_ns;
}

bool follower_step(struct router *router)
{
    struct follower *follower = router->follower;
    uint64_t now_ns = router_now_ns(router);
    bool stirred = router->stirred;
    struct error ignored;

    router->stirred = false;
    bool acted = look_at_sessions(router);
    acted |= inquire_step(router, now_ns);
    acted |= forget_departed(router);
    if (follower->replaced) {
        follower->replaced = false;
        router_take_welcome(router, &router->doubt.welcome, router->doubt.managed, &ignored);
        return true;
    }
    if (stirred || router->stirred ||
        (now_ns >= follower->next_pass_ns && has_work_for_pass(follower, now_ns)))
        acted |= repeat_pass(router, now_ns);
    return acted;
}

uint64_t follower_due_ns(const struct router *router)
{
    const struct follower *follower = router->follower;
    uint64_t now_ns = router_now_ns(router);
    uint64_t due_ns = inquire_due_ns(router, now_ns);

    if (router->stirred)
        return 0;
    return has_work_for_pass(follower, now_ns) ? MIN(due_ns, follower->next_pass_ns) : due_ns;
}
