/*
 * Asks a managed cluster's nodes for its map.
 *
 * Each new session is asked first, which also shows that its node is of this cluster. After that,
 * the members are asked in turn for as long as anything waits. A lane that waits would hold up the
 * question too, so such a member gets a spare session. When no member answers, the question goes to
 * the router's own address, and the router takes what a new handle would find there.
 */
#include <stdlib.h>

#include "client/lib/router/managed_private.h"

/* For how long no member must have answered before the router's own address is asked. */
#define LOST_AFTER_NS (500 * NS_PER_MS)
/* The same while there is no map. */
#define MAPLESS_AFTER_NS (100 * NS_PER_MS)
/* After this long with no reason to ask, the trouble is over. */
#define CALM_AFTER_NS NS_PER_S

static void ask_for_page(struct node *node, uint32_t offset)
{
    struct inquiry *inquiry = &node->inquiry;
    const struct slot_map *map = node->router->follower->map;

    inquiry->state = INQUIRY_ASKED;
    inquiry->call =
        (struct call){.op = {.value = inquiry->page, .size = sizeof inquiry->page},
                      .request = {.code = OP_MAP,
                                  .options = OP_NUMBER | OP_IF_VERSION,
                                  .number = offset,
                                  .if_version = map && node->standing.trusted ? map->epoch : 0}};
    client_session_submit_call(node->session, &inquiry->call);
}

void inquiry_end(struct inquiry *inquiry)
{
    free(inquiry->bytes);
    inquiry->bytes = NULL;
    inquiry->state = INQUIRY_IDLE;
}

static enum status malformed(struct error *err)
{
    return FAIL(err, STATUS_PROTOCOL,
                "it sent a malformed map; see its log, and compare its version with the library's");
}

static void trust(struct node *node, uint64_t now_ns)
{
    node->standing.trusted = true;
    node->missed_ns = 0;
    node->router->follower->confirmed_ns = now_ns;
}

static bool trusts_any_session(const struct router *router)
{
    for (uint32_t i = 0; i < router->driven; i++)
        if (router->nodes[i]->state == NODE_UP && router->nodes[i]->standing.trusted)
            return true;
    return false;
}

/* STATUS_PENDING if the rest is wanted. */
static enum status take_first_page(struct node *node, uint64_t now_ns, struct error *err)
{
    struct inquiry *inquiry = &node->inquiry;
    const struct wire_reply *reply = &inquiry->call.reply;
    struct follower *follower = node->router->follower;
    const struct slot_map *map = follower->map;

    if (map && !node->standing.trusted && slot_map_peek_id(reply->payload) != map->cluster_id) {
        follower->replaced = node->index == NODE_AT_ORIGIN;
        return FAIL(err, STATUS_UNAVAILABLE,
                    "it has the map of another cluster; check its cluster.etcd and storage.dir");
    }
    if (map)
        trust(node, now_ns);
    if (map && reply->version <= map->epoch)
        return STATUS_OK;
    if (reply->size == 0 || reply->size > SLOT_MAP_MOST_BYTES)
        return malformed(err);
    free(inquiry->bytes);
    if (!(inquiry->bytes = malloc(reply->size)))
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for the cluster's map");
    inquiry->size = reply->size;
    inquiry->epoch = reply->version;
    return STATUS_PENDING;
}

/* STATUS_PENDING once it has asked for more. *map is set if the node has given a whole one. */
static enum status take_page(struct node *node, uint64_t now_ns, struct slot_map **map,
                             struct error *err)
{
    struct inquiry *inquiry = &node->inquiry;
    const struct wire_reply *reply = &inquiry->call.reply;
    const struct slot_map *ours = node->router->follower->map;
    uint32_t offset = (uint32_t)inquiry->call.request.number;
    enum status status = offset == 0 ? take_first_page(node, now_ns, err) : STATUS_PENDING;

    if (status != STATUS_PENDING)
        return status;
    if (ours && node->standing.trusted && reply->version <= ours->epoch)
        return STATUS_OK;
    if (reply->version != inquiry->epoch) {
        ask_for_page(node, 0);
        return STATUS_PENDING;
    }
    if (reply->payload.size == 0 || reply->payload.size > inquiry->size - offset)
        return malformed(err);
    memcpy(inquiry->bytes + offset, reply->payload.data, reply->payload.size);
    offset += (uint32_t)reply->payload.size;
    if (offset < inquiry->size) {
        ask_for_page(node, offset);
        return STATUS_PENDING;
    }
    status = slot_map_decode(bytes_of(inquiry->bytes, inquiry->size), map, err);
    if (status != STATUS_OK)
        error_prefix(err, "its map cannot be used");
    return status == STATUS_INVALID ? malformed(err) : status;
}

/* Returns a map to adopt, or NULL. */
static struct slot_map *take_answer(struct node *node, uint64_t now_ns)
{
    struct follower *follower = node->router->follower;
    enum status status = (enum status)node->inquiry.call.op.status;
    struct slot_map *map = NULL;
    struct error err;

    if (status == STATUS_UNAVAILABLE) {
        error_set(&follower->no_map, status, NO_MAP_FORMAT, node->standing.name);
        inquiry_end(&node->inquiry);
        /* The address may list other nodes, and the next dial starts with another. */
        if (node->index == NODE_AT_ORIGIN)
            client_session_fail(node->session, &follower->no_map);
        return NULL;
    }
    if (status == STATUS_OK)
        status = take_page(node, now_ns, &map, &err);
    else if (client_session_facts(node->session).refusal->status == status)
        err = *client_session_facts(node->session).refusal;
    else
        error_set(&err, status, "it did not give its map: %s; see its log", status_text(status));
    if (status == STATUS_PENDING)
        return NULL;

    inquiry_end(&node->inquiry);
    if (status != STATUS_OK) {
        client_session_fail(node->session, &err);
        node->error.status = status;
        node->failed_ns = now_ns;
    } else if (map && follower->map &&
               (map->cluster_id != follower->map->cluster_id ||
                map->epoch <= follower->map->epoch)) {
        free(map);
        return NULL;
    } else if (map) {
        trust(node, now_ns);
    }
    return map;
}

static bool can_be_asked(const struct node *node)
{
    return node->state == NODE_UP && node->inquiry.state == INQUIRY_IDLE;
}

static bool take_answers(struct router *router, uint64_t now_ns)
{
    bool acted = false;

    for (uint32_t i = 0; i < router->driven; i++) {
        struct node *node = router->nodes[i];
        struct standing *standing = &node->standing;
        if (node->inquiry.state == INQUIRY_ANSWERED) {
            struct slot_map *map = take_answer(node, now_ns);
            acted = true;
            standing->has_answered |= can_be_asked(node);
            if (map) {
                follower_adopt(router, map);
                router->stirred = true;
                break;
            }
        } else if (can_be_asked(node) && standing->knows_more) {
            standing->knows_more = false;
            ask_for_page(node, 0);
            acted = true;
        }
    }
    return acted;
}

/* The spare session for a member's index or NODE_AT_ORIGIN. NULL if there is no memory. */
static struct node *spare_for(struct router *router, uint32_t index, const struct target *target)
{
    for (uint32_t i = router->node_count; i < router->driven; i++)
        if (router->nodes[i]->index == index)
            return router->nodes[i];

    struct node *spare = node_create(router, index, target);
    if (spare) {
        spare->is_spare = true;
        router->nodes[router->driven++] = spare;
    }
    return spare;
}

void inquire_close_spares(struct router *router, bool forked)
{
    while (router->driven > router->node_count)
        node_destroy(router->nodes[--router->driven], forked, NULL);
}

/* Returns whether an answer is likely to come of it. */
static bool ask(struct node *node, uint64_t now_ns)
{
    if (!node)
        return false;
    if (!can_be_asked(node))
        return member_dial(node, now_ns) && node->failed_ns == 0;
    ask_for_page(node, 0);
    return true;
}

static void ask_next_member(struct router *router, uint64_t now_ns)
{
    for (uint32_t tries = 0; tries < router->node_count; tries++) {
        struct node *node = router->nodes[router->follower->turn++ % router->node_count];
        if (member_silence_ns(node, now_ns) >= ASK_EVERY_NS)
            node = spare_for(router, node->index, &node->target);
        if (ask(node, now_ns))
            return;
    }
}

static void ask_origin(struct router *router, uint64_t now_ns)
{
    struct node *spare =
        spare_for(router, NODE_AT_ORIGIN, &(struct target){.address = router->origin});

    if (spare && spare->state == NODE_DOWN)
        spare->target.first_host = ++router->follower->origin_dials;
    ask(spare, now_ns);
}

/* No backup takes a slot over this soon after its primary's last answer. */
static uint64_t overdue_ns(const struct follower *follower)
{
    return follower->map ? follower->map->lease_ms * NS_PER_MS / 4 : ASK_EVERY_NS;
}

/* When there is, or will be, a reason to ask for a newer map, if no reply comes first. */
static uint64_t trouble_ns(const struct router *router, uint64_t now_ns)
{
    const struct follower *follower = router->follower;
    uint64_t at_ns = NEVER;

    if (follower->waiting.head || follower->draining || now_ns < follower->curious_until_ns)
        return now_ns;
    EACH_MEMBER (member, follower->holders) {
        uint64_t silent_ns = router->nodes[member]->standing.silent_ns;
        if (silent_ns != NEVER)
            at_ns = MIN(at_ns, silent_ns + overdue_ns(follower));
    }
    return at_ns;
}

uint64_t inquire_due_ns(const struct router *router, uint64_t now_ns)
{
    uint64_t at_ns = trouble_ns(router, now_ns);

    return at_ns <= now_ns ? router->follower->next_round_ns : at_ns;
}

bool inquire_step(struct router *router, uint64_t now_ns)
{
    struct follower *follower = router->follower;
    bool acted = take_answers(router, now_ns);
    bool was_calm = now_ns - follower->troubled_ns >= CALM_AFTER_NS || follower->troubled_ns == 0;

    follower->replaced = follower->replaced && !trusts_any_session(router);
    if (trouble_ns(router, now_ns) > now_ns) {
        if (was_calm)
            inquire_close_spares(router, false);
        return acted;
    }
    follower->troubled_ns = now_ns;
    /* Most waits are for a first dial, and end before anybody need be asked. */
    if (was_calm) {
        follower->confirmed_ns = now_ns;
        follower->next_round_ns = now_ns + ASK_EVERY_NS;
    }
    if (now_ns < follower->next_round_ns)
        return acted;
    follower->next_round_ns = now_ns + ASK_EVERY_NS;
    ask_next_member(router, now_ns);
    if (now_ns - follower->confirmed_ns >= (follower->map ? LOST_AFTER_NS : MAPLESS_AFTER_NS))
        ask_origin(router, now_ns);
    return true;
}
