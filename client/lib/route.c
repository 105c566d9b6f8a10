#include "client/lib/route.h"

#include <stdlib.h>

#include "client/lib/request.h"
#include "client/lib/transfers.h"
#include "client/lib/value.h"

struct route *route_open(struct node *node, uint32_t worker)
{
    struct route *route = calloc(1, sizeof *route);

    if (route) {
        route->node = node;
        route->requests.worker = (uint8_t)worker;
        op_queue_init(&route->sent);
        op_queue_init(&route->backlog);
        list_init(&route->listed);
    }
    return route;
}

static void fail_backlog(struct route *route, enum status status)
{
    for (kvd_op *op; (op = op_queue_pop(&route->backlog));)
        handle_complete(route->node->client, op, status);
}

void route_close(struct route *route, enum status cause, bool lent)
{
    kvd_client *client = route->node->client;
    enum status harmless = cause == STATUS_TIMEOUT ? STATUS_TIMEOUT : STATUS_UNAVAILABLE;
    enum status unknown = cause == STATUS_TIMEOUT ? STATUS_TIMEOUT : STATUS_OUTCOME_UNKNOWN;

    for (kvd_op *op; (op = op_queue_pop(&route->sent));) {
        bool transferring = op->reserved[0] >= ROUTE_FIRST_HOLD;
        op->reserved[0] = 0;
        if (!transferring)
            handle_complete(client, op, request_writes(op) ? unknown : harmless);
    }
    transfers_close(route, harmless, unknown, lent);
    fail_backlog(route, harmless);
    if (client->only_route == route)
        client->only_route = NULL;
    list_remove(&route->listed);
    free(route);
}

static void publish(struct route *route)
{
    struct node *node = route->node;
    struct link *link = node->link;
    struct link_counters *counters = &node->client->counters;

    while (route->published != route->requests.sealed) {
        struct bytes frame = packer_publish(&route->requests, ++route->published);
        counters->frames_sent++;
        counters->bytes_sent += frame.size;
        if (link->ops->send_frame) {
            link->ops->send_frame(link, route->requests.worker, frame);
            node->unflushed = node->client->unflushed = true;
        }
    }
    if (link->ops->lossy)
        resend_note_sent(route);
}

void route_send(struct route *route)
{
    packer_seal(&route->requests, route->received);
    route->frame_ops = 0;
    if (route->published != route->requests.sealed)
        publish(route);
}

/* Making room for an operation may have sealed frames. */
static void send_sealed(struct route *route)
{
    if (route->published != route->requests.sealed) {
        route->frame_ops = 0;
        publish(route);
    }
}

bool route_write(struct route *route, const struct wire_op *wire, kvd_op *owner)
{
    if (!packer_append_op(&route->requests, wire, route->received))
        return false;
    if (owner) {
        owner->reserved[0] =
            wire->options & OP_HOLD ? (uint64_t)ROUTE_FIRST_HOLD + wire->hold : ROUTE_UNPLAIN;
        op_queue_push(&route->sent, owner);
        route->unplain++;
    }
    send_sealed(route);
    if (++route->frame_ops >= ROUTE_FRAME_OPS)
        route_send(route);
    return true;
}

static bool write_small(struct route *route, kvd_op *op)
{
    struct wire_op wire = request_encode(op);
    struct value value = value_of(op);
    uint8_t bytes[WIRE_MAX_INLINE];

    if (op->type != KVD_PUT)
        return route_write(route, &wire, op);
    wire.options |= OP_VALUE;
    wire.value = bytes_of(bytes, value_size(&value));
    if (!packer_fits(&route->requests, op_size(&wire)))
        return false;
    enum status status =
        value_copy(route->node->client, &value, 0, bytes, wire.value.size, VALUE_FROM_CALLER);
    if (status == STATUS_OK)
        return route_write(route, &wire, op);
    handle_complete(route->node->client, op, status);
    return true;
}

/* Returns false if the operation has to wait. */
static bool start(struct route *route, kvd_op *op)
{
    if (route->transfers && transfers_hold_back(route, op))
        return false;
    if (route_op_is_plain(op) && route->node->client->buffers.on_devices == 0) {
        size_t size = OP_HEAD_SIZE + op->key_size + (op->type == KVD_PUT ? 2 + op->size : 0);
        if (size <= packer_frame_payload(&route->requests)) {
            if (!packer_reserve(&route->requests, size, route->received))
                return false;
            send_sealed(route);
            return route_write_plain(route, op);
        }
    }
    return request_is_large(op) ? transfers_start(route, op) : write_small(route, op);
}

static void update_clear(struct route *route)
{
    route->clear = route->state == ROUTE_OPEN && !route->backlog.head &&
                   !(route->transfers && transfers_are_uploading(route));
}

static enum status ask_for_lane(struct route *route, struct error *err)
{
    struct link *link = route->node->link;
    uint8_t buffer[WIRE_MAX_CONTROL];
    struct control request = {.type = CONTROL_OPEN_LANE,
                              .open_lane = {route->requests.worker, link->reply_bytes}};

    route->state = ROUTE_ASKED;
    return link->ops->send_control(link, control_encode(buffer, &request), err);
}

void route_submit(struct route *route, kvd_op *op)
{
    struct node *node = route->node;
    struct error err;

    if (list_is_empty(&route->listed)) {
        list_append(&node->active, &route->listed);
        route->progressed = true;
    }
    if (route->state != ROUTE_OPEN || route->backlog.head || !start(route, op))
        op_queue_push(&route->backlog, op);
    update_clear(route);
    if (UNLIKELY(route->state == ROUTE_CLOSED) && ask_for_lane(route, &err) != STATUS_OK)
        node_fail(node, &err);
}

static bool ring_is_within(uint32_t slots, uint32_t frame_size, uint32_t least, uint32_t most)
{
    uint64_t size = (uint64_t)slots * frame_size;

    return size >= least && size <= most;
}

enum status route_take_grant(struct route *route, const struct lane_grant *grant, struct error *err)
{
    struct node *node = route->node;
    struct rings rings = {.requests = {NULL, grant->request_slots, node->frame_size},
                          .replies = {NULL, grant->reply_slots, node->frame_size}};

    if (route->state != ROUTE_ASKED)
        return FAIL(err, STATUS_PROTOCOL, "the server granted a lane that was not asked for");
    if (grant->refusal.status != STATUS_OK) {
        node->error = grant->refusal;
        route->state = ROUTE_CLOSED;
        fail_backlog(route, grant->refusal.status);
        return STATUS_OK;
    }
    if (!ring_is_within(grant->request_slots, node->frame_size, WIRE_MIN_REQUEST_RING,
                        WIRE_MAX_REQUEST_RING) ||
        !ring_is_within(grant->reply_slots, node->frame_size, WIRE_MIN_REPLY_RING,
                        WIRE_MAX_REPLY_RING))
        return FAIL(err, STATUS_PROTOCOL, "the server granted rings of a size that is not allowed");
    enum status status =
        node->link->ops->open_lane(node->link, grant, &route->received, &rings, err);
    if (status != STATUS_OK)
        return status;

    packer_init(&route->requests, &rings.requests, node->session, grant->worker,
                node->link->ops->lossy);
    route->replies = rings.replies;
    route->signals = node->link->ops->send_frame ? NULL : rings.signals;
    /* The grant may come during arming, after the lanes that were open have been marked. */
    if (route->signals && node->client->armed)
        atomic_store(&route->signals->client_asleep, node->client->sleeps | 1);
    route->ack_threshold = packer_ack_threshold(&rings.replies);
    route->state = ROUTE_OPEN;
    route->progressed = true;
    if (node->client->node_count == 1 && node->workers == 1)
        node->client->only_route = route;
    return STATUS_OK;
}

/* How far it is from the reply frame in hand to the next, or 0 if that has not come. */
static uintptr_t next_frame_offset(const struct route *route)
{
    const struct ring *ring = &route->replies;
    uint32_t next = route->received + 2;

    if (!route_is_awaited(route))
        return 0;
    __builtin_prefetch(ring_slot(ring, next + 1));
    return ring_has(ring, next) ? (uintptr_t)(ring_slot(ring, next) - ring_slot(ring, next - 1))
                                : 0;
}

/*
 * Takes replies to plain operations that went well, up to the first that is anything else. It
 * fetches the next frame at the same pace, because a burst of prefetches would stall it.
 */
static const uint8_t *take_plain_replies(struct route *route, const uint8_t *at, const uint8_t *end,
                                         uintptr_t ahead)
{
    kvd_client *client = route->node->client;
    kvd_op *op = route->sent.head;
    size_t taken = 0;

    for (; op && end - at >= PLAIN_REPLY_SIZE; taken++) {
        uint32_t head = load_u32(at);
        size_t size = head >> REPLY_PAYLOAD_SHIFT;
        size_t capacity = op->type == KVD_GET ? op->size : 0;
        if (UNLIKELY((uint16_t)head != reply_head(STATUS_OK, REPLY_VERSION, 0) || size > capacity ||
                     size > (size_t)(end - at) - PLAIN_REPLY_SIZE))
            break;
        __builtin_prefetch(pointer_to((uintptr_t)at + ahead));
        kvd_op *next = op->internal;
        op->version = load_u64(at + REPLY_HEAD_SIZE);
        op->value_size = size;
        copy_small(op->value, at + PLAIN_REPLY_SIZE, size);
        handle_complete(client, op, STATUS_OK);
        at += PLAIN_REPLY_SIZE + size;
        op = next;
    }
    client->wanted -= MIN(taken, client->wanted);
    route->sent.head = op;
    if (!op)
        op_queue_init(&route->sent);
    return at;
}

static bool take_reply(struct route *route, const struct wire_reply *reply)
{
    kvd_client *client = route->node->client;

    if (reply->fields & REPLY_MOVED)
        return transfers_take_move(route, reply);
    kvd_op *op = op_queue_pop(&route->sent);
    if (!op)
        return false;

    uint64_t kind = op->reserved[0];
    op->reserved[0] = 0;
    route->unplain -= kind != 0;
    if (kind >= ROUTE_FIRST_HOLD)
        transfers_take_reply(route, (uint32_t)(kind - ROUTE_FIRST_HOLD), reply);
    else
        handle_complete(client, op, request_take_reply(client, op, reply));
    return true;
}

static bool take_group(struct route *route, const struct group *group)
{
    const uint8_t *at = group->payload.data;
    const uint8_t *end = at + group->payload.size;
    uint32_t acked = route->requests.acked;

    if (!packer_take_ack(&route->requests, group->ack, route->published))
        return false;
    /* A frame that has run has told the worker its ack. One that waits behind a stall has not. */
    if (!route->signals && route->requests.acked != acked) {
        uint32_t told = load_u32(ring_slot(&route->requests.ring, group->ack) + FRAME_AT_ACK);
        route->known = seq_after(told, route->known) ? told : route->known;
    }

    uintptr_t ahead = next_frame_offset(route);
    while ((at = route->unplain == 0 ? take_plain_replies(route, at, end, ahead) : at) < end) {
        struct wire_reply reply;
        size_t size = reply_decode(bytes_of(at, (size_t)(end - at)), &reply);
        if (size == 0 || !take_reply(route, &reply))
            return false;
        at += size;
    }
    return true;
}

/* Unless `all`, it stops once the caller has enough, whose work then hides the next frame's trip.
 */
static enum status take_frames(struct route *route, bool all)
{
    kvd_client *client = route->node->client;
    enum status result = STATUS_AGAIN;

    while (result == STATUS_AGAIN || client->wanted > 0 || all) {
        struct group group;
        enum status status = ring_peek(&route->replies, route->received + 1,
                                       route->requests.session, client->copy, &group);
        if (status == STATUS_AGAIN)
            return result;
        if (status != STATUS_OK || !take_group(route, &group))
            return STATUS_PROTOCOL;
        client->counters.frames_received += group.last_seq - route->received;
        client->counters.bytes_received +=
            group.payload.size + (size_t)FRAME_HEADER_SIZE * (group.last_seq - route->received);
        route->received = group.last_seq;
        result = STATUS_OK;
    }
    return result;
}

void route_nudge(struct route *route, enum frame_kind kind)
{
    struct node *node = route->node;

    node->link->ops->send_nudge(node->link, &(struct frame_header){.ack = route->received,
                                                                   .size = FRAME_HEADER_SIZE,
                                                                   .kind = (uint8_t)kind,
                                                                   .worker = route->requests.worker,
                                                                   .session = node->session});
    route->known = route->received;
    node->client->counters.wakeups++;
    node->unflushed = node->client->unflushed = true;
}

/* Whether the worker owes us anything. */
static bool is_owed(const struct route *route)
{
    return route->sent.head || route_is_awaited(route) ||
           (route->transfers && transfers_are_moving(route));
}

/* Makes sure that the worker is not waiting for us, parked or for room to reply. */
static void prod(struct route *route)
{
    if (!route->signals) {
        if (UNLIKELY(route->received - route->known >= route->ack_threshold) && is_owed(route))
            route_nudge(route, FRAME_WAKE);
        return;
    }
    uint32_t park = atomic_load_explicit(&route->signals->parked, memory_order_relaxed);
    if (UNLIKELY(park != 0) && park != route->woken_park && is_owed(route)) {
        route->woken_park = park;
        route_nudge(route, FRAME_WAKE);
    }
}

static enum status start_waiting(struct route *route, struct error *err)
{
    bool was_owed = is_owed(route);
    enum status status = route->transfers ? transfers_advance(route, err) : STATUS_OK;

    for (kvd_op *op; status == STATUS_OK && (op = route->backlog.head);) {
        /* Starting it moves it to another queue. */
        struct op_queue before = route->backlog;
        void *next = op->internal;
        op_queue_pop(&route->backlog);
        if (!start(route, op)) {
            op->internal = next;
            route->backlog = before;
            break;
        }
    }
    /* The time spent waiting for a buffer is not the worker's to answer for. */
    route->progressed |= !was_owed && is_owed(route);
    update_clear(route);
    return status;
}

enum status route_receive(struct route *route, bool usable, struct error *err)
{
    if (UNLIKELY(route->state != ROUTE_OPEN)) {
        route->node->expects_control = true;
        if (route->state == ROUTE_CLOSED)
            list_remove(&route->listed);
        return STATUS_AGAIN;
    }

    enum status result = take_frames(route, !usable);
    if (UNLIKELY(result == STATUS_PROTOCOL))
        return FAIL(err, STATUS_PROTOCOL, "the server sent a malformed reply");
    if (result == STATUS_OK) {
        route->progressed = true;
        if (route->signals)
            atomic_store_explicit(&route->signals->ack, route->received, memory_order_release);
        else if (route->node->link->ops->lossy)
            resend_note_reply(route);
    }
    if (UNLIKELY(!usable))
        return result;
    if (UNLIKELY(!route->clear || route->transfers) && start_waiting(route, err) != STATUS_OK)
        return err->status;

    prod(route);
    if (!is_owed(route) && !route->backlog.head && !packer_is_open(&route->requests) &&
        !(route->transfers && transfers_are_open(route))) {
        list_remove(&route->listed);
        if (route->signals)
            atomic_store_explicit(&route->signals->client_asleep, 0, memory_order_relaxed);
    }
    return result;
}

uint64_t route_run_timers(struct route *route, uint64_t now_ns)
{
    struct node *node = route->node;

    if (route->progressed)
        node->progress_ns = route->progress_ns = now_ns;
    route->progressed = false;
    /* With nothing at the worker, it waits for what other lanes of the node are using. */
    if (!is_owed(route) && route->state == ROUTE_OPEN)
        route->progress_ns = MAX(route->progress_ns, node->progress_ns);

    uint64_t deadline_ns = route->progress_ns + node->client->timeout_ns;
    if (!node->link->ops->lossy || !is_owed(route))
        return deadline_ns;
    return resend_run_timer(route, now_ns, deadline_ns);
}
