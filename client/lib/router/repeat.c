/* Takes operations to a managed cluster's primaries, and keeps and repeats those that must wait. */
#include "client/lib/router/managed_private.h"

/* How often we look whether a paused slot's last operations have come back. */
#define DRAIN_EVERY_NS NS_PER_MS
/* A slot that was refused is tried again after this, even if no newer map has come. */
#define REFUSED_FOR_NS (250 * NS_PER_MS)
/* What was known of a primary counts for nothing after so long without an operation for it. */
#define FORGET_AFTER_NS NS_PER_S

/*
 * An operation's reserved[1] has its serial, and above that the tick at which it began to wait, or
 * 0. Once the router has failed it, it has FAILED, its fate and its node.
 */
enum { SERIAL_BITS = 43, TICK_BITS = 20, TICKS_A_TIMEOUT = 1024, FATE_SHIFT = 8 };
#define SERIAL_MASK ((UINT64_C(1) << SERIAL_BITS) - 1)
#define TICK_MASK ((UINT64_C(1) << TICK_BITS) - 1)
#define FAILED (UINT64_C(1) << 63)

enum { WRITE_BUCKETS = 1024 };

static bool is_older(const kvd_op *a, const kvd_op *b)
{
    return ((a->reserved[1] - b->reserved[1]) & SERIAL_MASK) > SERIAL_MASK / 2;
}

static uint64_t tick_at(const struct router *router, uint64_t at_ns)
{
    return at_ns / (router->group.timeout_ns / TICKS_A_TIMEOUT + 1) & TICK_MASK;
}

static bool has_expired(const kvd_op *op, uint64_t tick)
{
    return ((tick - (op->reserved[1] >> SERIAL_BITS)) & TICK_MASK) >= TICKS_A_TIMEOUT &&
           ((tick + 1 - (op->reserved[1] >> SERIAL_BITS)) & TICK_MASK) != 0;
}

static uint64_t hash_of(const kvd_op *op)
{
    return placement_hash(request_key(op));
}

static struct node *primary_of(const struct router *router, uint32_t slot)
{
    const struct slot_map *map = router->follower->map;

    return router->nodes[map ? slot_primary(&map->slots[slot]) : 0];
}

static void fail(const struct node *node, kvd_op *op, enum status status, enum op_fate fate)
{
    op->reserved[1] = FAILED | (uint64_t)fate << FATE_SHIFT | (uint8_t)node->index;
    router_complete(node->router, op, status);
}

enum op_fate repeat_fate(const kvd_op *op, uint32_t *node)
{
    *node = (uint8_t)op->reserved[1];
    return op->reserved[1] & FAILED ? (enum op_fate)(uint8_t)(op->reserved[1] >> FATE_SHIFT)
                                    : FATE_NONE;
}

/* The search for the primary goes on for a while, since later operations may fail at once. */
static void give_up(const struct node *node, kvd_op *op, uint64_t now_ns)
{
    node->router->follower->curious_until_ns = now_ns + FORGET_AFTER_NS;
    fail(node, op, node->state == NODE_UP ? STATUS_UNAVAILABLE : node->error.status, FATE_WAITED);
}

/* The operation's time runs from since_ns, unless it has waited before. */
static void keep(struct router *router, kvd_op *op, uint64_t since_ns)
{
    struct follower *follower = router->follower;

    if (op->reserved[1] >> SERIAL_BITS == 0)
        op->reserved[1] |= MAX(tick_at(router, since_ns), 1) << SERIAL_BITS;
    op->status = KVD_PENDING;
    follower->routes[hash_of(op) & follower->slot_mask] = ROUTE_PAUSED;
    op_queue_push(&follower->waiting, op);
}

static void keep_again(struct node *node, kvd_op *op)
{
    struct router *router = node->router;
    uint64_t now_ns = router_now_ns(router);

    keep(router, op, MIN(now_ns, node->standing.silent_ns));
    router->follower->shuffled = router->stirred = true;
}

static inline void start(struct follower *follower, const struct node *node, kvd_op *op,
                         uint64_t hash)
{
    follower->last_started[hash & follower->slot_mask] = (uint32_t)op->reserved[1];
    client_session_submit_hashed(node->session, op, hash);
}

static bool try_to_start(struct router *router, kvd_op *op, uint64_t hash)
{
    struct follower *follower = router->follower;
    uint16_t route = follower->routes[hash & follower->slot_mask];
    if (route == ROUTE_PAUSED)
        return false;

    struct node *node = router->nodes[route];
    if (!member_is_ready(node) ||
        !member_tell_epoch(node, placement_worker(hash, node->standing.workers)))
        return false;
    start(follower, node, op, hash);
    return true;
}

/*
 * Notes that an operation waits for this primary. Returns whether operations have done so for a
 * whole timeout, after which it should no longer hold up the caller's other keys.
 */
static bool is_hopeless(struct node *node, uint64_t now_ns)
{
    if (member_is_ready(node))
        return false;
    if (node->missed_ns == 0 || now_ns - node->wanted_ns > FORGET_AFTER_NS)
        node->missed_ns = now_ns;
    node->wanted_ns = now_ns;
    return now_ns - node->missed_ns >= node->router->group.timeout_ns;
}

__attribute__((noinline)) static void start_slowly(struct router *router, kvd_op *op)
{
    struct follower *follower = router->follower;
    enum status status = request_prepare(op);
    if (status != STATUS_OK) {
        router_complete(router, op, status);
        return;
    }

    uint64_t hash = hash_of(op);
    if (try_to_start(router, op, hash))
        return;
    struct node *node = primary_of(router, (uint32_t)hash & follower->slot_mask);
    uint64_t now_ns = router_now_ns(router);
    router->stirred |= !member_has(&follower->awaited, node->index);
    member_add(&follower->awaited, node->index);
    if (is_hopeless(node, now_ns))
        give_up(node, op, now_ns);
    else
        keep(router, op, now_ns);
}

void router_start_by_slot(struct router *router, kvd_op *const *ops, size_t count)
{
    struct follower *follower = router->follower;

    for (kvd_op *const *end = ops + count; ops < end; ops++) {
        kvd_op *op = *ops;
        op->reserved[1] = ++follower->serial & SERIAL_MASK;
        if (LIKELY(request_has_key(op))) {
            uint64_t hash = hash_of(op);
            uint16_t route = follower->routes[hash & follower->slot_mask];
            if (LIKELY(route != ROUTE_PAUSED)) {
                const struct node *node = router->nodes[route];
                if (LIKELY(node->standing.told[placement_worker(hash, node->standing.workers)])) {
                    start(follower, node, op, hash);
                    continue;
                }
            }
        }
        start_slowly(router, op);
    }
}

void repeat_refused(struct node *node, kvd_op *op)
{
    struct follower *follower = node->router->follower;
    uint32_t slot = (uint32_t)hash_of(op) & follower->slot_mask;

    /* A lane that has missed one epoch may take the next, and so run a later operation. */
    if (node->standing.behind) {
        fail(node, op, STATUS_UNAVAILABLE, FATE_NODE_BEHIND);
        return;
    }
    /* A paused slot has been refused before, or has moved in a map that came before this reply. */
    if (follower->routes[slot] != ROUTE_PAUSED) {
        slot_set_put(&follower->refused, slot, true);
        follower->refused_ns = router_now_ns(node->router);
    }
    keep_again(node, op);
}

void repeat_abandoned(struct node *node, kvd_op *op, enum op_reach reach)
{
    struct follower *follower = node->router->follower;

    if (reach == REACH_NODE && request_writes(op))
        op_queue_push(&follower->lost_writes, op);
    else if (op->status != KVD_UNAVAILABLE)
        fail(node, op, (enum status)op->status, FATE_SESSION_ENDED);
    else if (reach == REACH_NOWHERE)
        keep_again(node, op);
    else if (reach == REACH_NODE ||
             follower->last_started[hash_of(op) & follower->slot_mask] == (uint32_t)op->reserved[1])
        op_queue_push(&follower->lost_reads, op);
    else
        fail(node, op, STATUS_UNAVAILABLE, FATE_OVERTAKEN);
}

static bool is_followed_by_any(const kvd_op *read, const kvd_op *writes)
{
    for (; writes; writes = writes->internal)
        if (is_older(read, writes) && bytes_equal(request_key(read), request_key(writes)))
            return true;
    return false;
}

/* A read that was repeated could see a write that came after it, if that one has landed. */
void repeat_sort_out(struct node *node)
{
    struct follower *follower = node->router->follower;
    kvd_op *writes[WRITE_BUCKETS] = {0};

    for (kvd_op *op; (op = op_queue_pop(&follower->lost_writes));) {
        kvd_op **bucket = &writes[hash_of(op) % WRITE_BUCKETS];
        op->internal = *bucket;
        *bucket = op;
    }
    for (kvd_op *op; (op = op_queue_pop(&follower->lost_reads));) {
        if (is_followed_by_any(op, writes[hash_of(op) % WRITE_BUCKETS]))
            fail(node, op, STATUS_UNAVAILABLE, FATE_OVERTAKEN);
        else
            keep_again(node, op);
    }
    for (size_t i = 0; i < WRITE_BUCKETS; i++) {
        for (kvd_op *op; (op = writes[i]);) {
            writes[i] = op->internal;
            fail(node, op, (enum status)op->status, FATE_SESSION_ENDED);
        }
    }
}

/* A merge sort, whose depth is the logarithm of the queue's length. */
static void sort(struct op_queue *queue) /* NOLINT(misc-no-recursion) */
{
    struct op_queue halves[2];
    size_t count = 0;

    op_queue_init(&halves[0]);
    op_queue_init(&halves[1]);
    for (kvd_op *op; (op = op_queue_pop(queue));)
        op_queue_push(&halves[count++ % 2], op);
    if (count > 1) {
        sort(&halves[0]);
        sort(&halves[1]);
    }
    while (halves[0].head && halves[1].head)
        op_queue_push(queue, op_queue_pop(&halves[is_older(halves[1].head, halves[0].head)]));
    op_queue_join(queue, &halves[0]);
    op_queue_join(queue, &halves[1]);
}

void repeat_take_waiting(struct follower *follower, struct op_queue *to)
{
    if (follower->shuffled)
        sort(&follower->waiting);
    follower->shuffled = false;
    op_queue_join(to, &follower->waiting);
}

/* What is found among the operations that one node has. */
struct findings {
    const struct node *node;
    struct slot_set *busy; /* the paused slots that have any */
    bool deposed;          /* one is for a slot that has gone on without the node */
};

static void note_op_in_flight(void *context, const kvd_op *op)
{
    struct findings *findings = context;
    struct follower *follower = findings->node->router->follower;
    if (call_of(op)) {
        bool deposed = call_covers_slots(call_of(op)) &&
                       !member_has(&follower->holders, findings->node->index);
        findings->deposed |= deposed;
        follower->draining |= deposed;
        return;
    }

    uint32_t slot = (uint32_t)hash_of(op) & follower->slot_mask;
    if (follower->routes[slot] != ROUTE_PAUSED)
        return;
    slot_set_put(findings->busy, slot, true);
    follower->draining = true;
    findings->deposed |= !slot_is_in_sync(&follower->map->slots[slot], findings->node->index);
}

/*
 * A primary that hands a slot over stays in sync, and soon refuses what it was sent. One that has
 * been dropped, and is silent too, has hung. Returns whether it has ended such a node's session.
 */
static bool find_busy_slots(struct router *router, struct slot_set *busy, uint64_t now_ns)
{
    static const struct error hung = {
        STATUS_UNAVAILABLE, "it fell silent, and other nodes have taken its slots; see its log"};
    struct follower *follower = router->follower;
    bool left = false;

    follower->draining = false;
    for (uint32_t i = 0; i < router->node_count; i++) {
        struct node *node = router->nodes[i];
        struct findings findings = {node, busy, false};
        if (node->state != NODE_UP)
            continue;
        client_session_visit(node->session, note_op_in_flight, &findings);
        if (findings.deposed &&
            member_silence_ns(node, now_ns) >= follower->map->lease_ms * NS_PER_MS / 2) {
            client_session_fail(node->session, &hung);
            left = true;
        }
    }
    return left;
}

static bool resume_slots(struct router *router, uint64_t now_ns)
{
    struct follower *follower = router->follower;
    struct slot_set busy = {0};
    bool left = find_busy_slots(router, &busy, now_ns);

    if (now_ns - follower->refused_ns >= REFUSED_FOR_NS)
        follower->refused = (struct slot_set){0};
    for (uint32_t i = 0; i <= follower->slot_mask; i++) {
        const struct slot *slot = &follower->map->slots[i];
        /* A primary that has restarted would stall the lane, and other slots' operations in it. */
        if (follower->routes[i] == ROUTE_PAUSED && !slot_set_has(&busy, i) &&
            !slot_set_has(&follower->refused, i) && slot->copies[0].state == COPY_IN_SYNC)
            follower->routes[i] = (uint16_t)slot_primary(slot);
    }
    return left;
}

bool repeat_pass(struct router *router, uint64_t now_ns)
{
    struct follower *follower = router->follower;
    bool acted = follower->map && resume_slots(router, now_ns);
    uint64_t tick = tick_at(router, now_ns);
    struct op_queue ops;

    op_queue_init(&ops);
    repeat_take_waiting(follower, &ops);
    follower->awaited = NO_MEMBERS;
    for (kvd_op *op; (op = op_queue_pop(&ops));) {
        uint64_t hash = hash_of(op);
        struct node *node = primary_of(router, (uint32_t)hash & follower->slot_mask);
        if (has_expired(op, tick) || is_hopeless(node, now_ns)) {
            give_up(node, op, now_ns);
            acted = true;
        } else if (try_to_start(router, op, hash)) {
            acted = true;
        } else {
            member_add(&follower->awaited, node->index);
            keep(router, op, now_ns);
        }
    }
    EACH_MEMBER (member, follower->awaited)
        acted |= member_dial(router->nodes[member], now_ns);
    follower->next_pass_ns = now_ns + (follower->draining ? DRAIN_EVERY_NS : ASK_EVERY_NS);
    return acted;
}
