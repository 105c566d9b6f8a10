#include "client/lib/transfers.h"

#include <stdlib.h>

#include "client/lib/request.h"
#include "client/lib/value.h"

enum { MOVES_A_TRANSFER = 8, DIRECT = -1 };

enum phase { PHASE_ASKED, PHASE_MOVING, PHASE_COMMITTING };

struct transfer {
    kvd_op *op; /* NULL while its hold is free */
    struct list listed;
    enum phase phase;
    enum status status;
    bool held;      /* the worker holds something for it */
    bool released;  /* or has been told to let go */
    uint32_t start; /* where in the stored value the caller's memory begins */
    uint32_t size;  /* to move; until a get is answered, the most that it could be */
    uint32_t asked;
    uint32_t moves;
};

struct motion {
    struct transfer *transfer; /* NULL while its id is free */
    uint32_t offset;
    uint32_t size;
    int slot; /* of the node's staging buffer, or DIRECT */
};

struct transfers {
    struct list open; /* oldest first */
    uint32_t uploads; /* whose commit has not been sent */
    uint32_t moves;
    struct transfer transfers[WIRE_HOLDS];
    struct motion motions[WIRE_MOVES];
};

static bool is_upload(const struct transfer *transfer)
{
    return transfer->op->type == KVD_PUT;
}

static uint8_t hold_of(const struct route *route, const struct transfer *transfer)
{
    return (uint8_t)(transfer - route->transfers->transfers);
}

bool transfers_are_open(const struct route *route)
{
    return !list_is_empty(&route->transfers->open);
}

bool transfers_are_uploading(const struct route *route)
{
    return route->transfers->uploads > 0;
}

bool transfers_are_moving(const struct route *route)
{
    return route->transfers->moves > 0;
}

bool transfers_hold_back(const struct route *route, const kvd_op *op)
{
    if (!transfers_are_uploading(route))
        return false;
    LIST_EACH (at, &route->transfers->open) {
        const struct transfer *transfer = CONTAINER_OF(at, struct transfer, listed);
        if (is_upload(transfer) && transfer->phase != PHASE_COMMITTING &&
            (op->type == REQUEST_CALL || bytes_equal(request_key(transfer->op), request_key(op))))
            return true;
    }
    return false;
}

static void finish(struct route *route, struct transfer *transfer, enum status status)
{
    kvd_op *op = transfer->op;

    if (is_upload(transfer) && transfer->phase != PHASE_COMMITTING)
        route->transfers->uploads--;
    if (status != STATUS_OK && (op->flags & KVD_ALLOCATE)) {
        free(op->value);
        op->value = NULL;
    }
    list_remove(&transfer->listed);
    transfer->op = NULL;
    handle_complete(route->node->client, op, status);
}

static struct transfer *free_transfer(const struct route *route)
{
    for (int i = 0; i < WIRE_HOLDS; i++)
        if (!route->transfers->transfers[i].op)
            return &route->transfers->transfers[i];
    return NULL;
}

bool transfers_start(struct route *route, kvd_op *op)
{
    if (!route->transfers) {
        route->transfers = calloc(1, sizeof *route->transfers);
        if (!route->transfers) {
            handle_complete(route->node->client, op, STATUS_NO_MEMORY);
            return true;
        }
        list_init(&route->transfers->open);
    }
    struct transfer *transfer = free_transfer(route);
    if (!transfer)
        return false;

    struct value value = value_of(op);
    size_t size = op->flags & KVD_ALLOCATE ? KVD_MAX_VALUE_SIZE : value_size(&value);
    struct wire_op wire =
        op->type == KVD_PUT ? (struct wire_op){.code = OP_RESERVE} : request_encode(op);
    wire.options |= OP_HOLD | OP_NUMBER;
    wire.hold = hold_of(route, transfer);
    wire.number = op->flags & KVD_RANGE ? KVD_MAX_VALUE_SIZE : size;
    if (!route_write(route, &wire, op))
        return false;

    *transfer = (struct transfer){
        .op = op, .start = wire.offset, .size = (uint32_t)MIN(size, KVD_MAX_VALUE_SIZE)};
    list_append(&route->transfers->open, &transfer->listed);
    route->transfers->uploads += is_upload(transfer);
    return true;
}

void transfers_take_reply(struct route *route, uint32_t hold, const struct wire_reply *reply)
{
    struct transfer *transfer = &route->transfers->transfers[hold];
    kvd_op *op = transfer->op;

    if (transfer->phase == PHASE_COMMITTING) {
        finish(route, transfer, request_take_reply(route->node->client, op, reply));
        return;
    }
    enum status status =
        is_upload(transfer) ? reply->status : request_take_reply(route->node->client, op, reply);
    transfer->phase = PHASE_MOVING;
    transfer->status = transfer->status == STATUS_OK ? status : transfer->status;
    transfer->held = is_upload(transfer) ? status == STATUS_OK : (reply->fields & REPLY_HELD) != 0;
    if (!transfer->held)
        transfer->size = 0;
    else if (!is_upload(transfer))
        transfer->size = MIN(transfer->size, reply->size - MIN(transfer->start, reply->size));
}

static uint8_t *staging_slot(const struct node *node, int slot)
{
    return pointer_to(node->staging->region.address) + (size_t)slot * NODE_STAGING_SLOT_SIZE;
}

static enum status copy_staged(const struct node *node, const struct motion *motion)
{
    struct value value = value_of(motion->transfer->op);

    value.ask_driver = true;
    buffers_pin_staging(node, value_piece(&value, 0).data);
    node->client->counters.bytes_staged += motion->size;
    return value_copy(node->client, &value, motion->offset, staging_slot(node, motion->slot),
                      motion->size,
                      is_upload(motion->transfer) ? VALUE_FROM_CALLER : VALUE_TO_CALLER);
}

bool transfers_take_move(struct route *route, const struct wire_reply *reply)
{
    struct node *node = route->node;

    if (!route->transfers || reply->number >= WIRE_MOVES)
        return false;
    struct motion *motion = &route->transfers->motions[reply->number];
    struct transfer *transfer = motion->transfer;
    if (!transfer || transfer->phase == PHASE_ASKED)
        return false;

    /* A move that was sent along with a get finds nothing to do if the value is small. */
    if (transfer->held && transfer->status == STATUS_OK) {
        if (reply->status != STATUS_OK)
            transfer->status =
                reply->status == STATUS_LIMIT ? STATUS_LIMIT : STATUS_TRANSFER_FAILED;
        else if (motion->slot == DIRECT)
            node->client->counters.bytes_direct +=
                MIN(motion->size, transfer->size - motion->offset);
        else if (!is_upload(transfer))
            transfer->status = copy_staged(node, motion);
    }
    /* The server's closing READ reaches only the last piece, which may lie on another device. */
    if (motion->slot == DIRECT && !is_upload(transfer) && node->link->ops->lossy)
        buffers_flush_devices(&node->client->buffers);
    if (motion->slot != DIRECT)
        node->staging_used &= ~(1U << motion->slot);
    motion->transfer = NULL;
    transfer->moves--;
    route->transfers->moves--;
    return true;
}

/* Lists the caller's own memory. STATUS_UNSUPPORTED if the server cannot reach all of it. */
static enum status plan_direct(struct node *node, struct motion *motion, struct encoder *list,
                               struct error *err)
{
    struct value value = value_of(motion->transfer->op);
    struct value_walk walk = value_walk(&value, motion->offset, motion->size);

    if (motion->transfer->op->flags & KVD_ALLOCATE)
        return STATUS_UNSUPPORTED;
    for (kvd_piece part; value_next(&walk, &part); list->size += PIECE_SIZE) {
        struct buffer *buffer = buffers_find(&node->client->buffers, part.data, part.size);
        struct piece piece;
        enum status status =
            buffer ? buffers_reach(node, buffer, part, &piece, err) : STATUS_UNSUPPORTED;
        if (status != STATUS_OK)
            return status;
        piece_encode(list->data + list->size, &piece);
    }
    return STATUS_OK;
}

static enum status plan_staged(struct node *node, struct motion *motion, struct encoder *list,
                               struct error *err)
{
    struct piece piece;

    motion->slot = __builtin_ctz(~node->staging_used);
    motion->size = MIN(motion->size, (uint32_t)NODE_STAGING_SLOT_SIZE);
    if (motion->slot >= NODE_STAGING_SLOTS)
        return STATUS_AGAIN;
    enum status status = buffers_open_staging(node);
    if (status == STATUS_OK)
        status =
            buffers_reach(node, node->staging,
                          (kvd_piece){staging_slot(node, motion->slot), motion->size}, &piece, err);
    if (status == STATUS_OK) {
        piece_encode(list->data, &piece);
        list->size = PIECE_SIZE;
    }
    return status;
}

/* STATUS_AGAIN: not now. STATUS_UNSUPPORTED: never, and buffers.error says why. */
static enum status plan_move(struct node *node, struct motion *motion, struct encoder *list,
                             struct error *err)
{
    const struct transfer *transfer = motion->transfer;
    enum status status = plan_direct(node, motion, list, err);

    if (status != STATUS_UNSUPPORTED)
        return status;
    /* Most gets into ordinary memory find a small value, and need no staging. */
    if (transfer->phase == PHASE_ASKED && !is_upload(transfer))
        return STATUS_AGAIN;
    return plan_staged(node, motion, list, err);
}

static enum status send_move(struct route *route, struct transfer *transfer, struct error *err)
{
    struct node *node = route->node;
    uint8_t pieces[WIRE_MAX_PIECES * PIECE_SIZE];
    struct encoder list = {.data = pieces, .capacity = sizeof pieces};
    struct motion motion = {transfer, transfer->asked,
                            MIN(transfer->size - transfer->asked, (uint32_t)WIRE_MAX_MOVE), DIRECT};
    enum status status = plan_move(node, &motion, &list, err);
    if (status == STATUS_UNSUPPORTED) {
        transfer->status = node->client->buffers.error.status;
        return STATUS_AGAIN;
    }
    if (status != STATUS_OK)
        return status;

    uint32_t id = 0;
    while (route->transfers->motions[id].transfer)
        id++;
    bool last = !is_upload(transfer) && motion.offset + motion.size == transfer->size;
    struct wire_op wire = {.code = OP_MOVE,
                           .options =
                               OP_HOLD | OP_RANGE | OP_NUMBER | OP_VALUE | (last ? OP_LAST : 0),
                           .value = encoded(&list),
                           .number = id,
                           .offset = transfer->start + motion.offset,
                           .length = motion.size,
                           .hold = hold_of(route, transfer)};
    if (!packer_fits(&route->requests, op_size(&wire)))
        return STATUS_AGAIN;
    if (motion.slot != DIRECT && is_upload(transfer) &&
        (transfer->status = copy_staged(node, &motion)) != STATUS_OK)
        return STATUS_AGAIN;

    route_write(route, &wire, NULL);
    if (motion.slot != DIRECT) {
        node->staging_used |= 1U << motion.slot;
        /* The worker can start on this slot while we fill the next. */
        route_send(route);
    }
    route->transfers->motions[id] = motion;
    route->transfers->moves++;
    transfer->moves++;
    transfer->asked += motion.size;
    transfer->released = last;
    return STATUS_OK;
}

static bool may_move(const struct route *route, const struct transfer *transfer)
{
    bool size_is_known = is_upload(transfer) || transfer->phase != PHASE_ASKED;

    return transfer->status == STATUS_OK && transfer->asked < transfer->size &&
           transfer->moves < (size_is_known ? MOVES_A_TRANSFER : 1) &&
           route->transfers->moves < WIRE_MOVES;
}

/* Once every move is back. Without room in the ring, it is tried again on the next pass. */
static void conclude(struct route *route, struct transfer *transfer)
{
    if (is_upload(transfer) && transfer->status == STATUS_OK) {
        struct wire_op commit = request_encode(transfer->op);
        commit.options |= OP_HOLD;
        commit.hold = hold_of(route, transfer);
        if (route_write(route, &commit, transfer->op)) {
            transfer->phase = PHASE_COMMITTING;
            route->transfers->uploads--;
        }
        return;
    }
    struct wire_op release = {
        .code = OP_RELEASE, .options = OP_HOLD, .hold = hold_of(route, transfer)};
    if (!transfer->held || transfer->released || route_write(route, &release, NULL))
        finish(route, transfer, transfer->status);
}

enum status transfers_advance(struct route *route, struct error *err)
{
    uint8_t *before = route->requests.at;

    LIST_EACH (at, &route->transfers->open) {
        struct transfer *transfer = CONTAINER_OF(at, struct transfer, listed);
        enum status status = STATUS_OK;

        while (status == STATUS_OK && may_move(route, transfer))
            status = send_move(route, transfer, err);
        if (status != STATUS_OK && status != STATUS_AGAIN)
            return status;
        if (transfer->phase == PHASE_MOVING && transfer->moves == 0 &&
            (transfer->asked >= transfer->size || transfer->status != STATUS_OK))
            conclude(route, transfer);
    }
    /* The caller did not write these, and may have no reason to flush them. */
    if (route->requests.at != before)
        route_send(route);
    return STATUS_OK;
}

static bool lend_buffers(struct route *route, const struct transfer *transfer)
{
    struct value value = value_of(transfer->op);
    bool lent = false;

    for (int i = 0; i < WIRE_MOVES; i++) {
        const struct motion *motion = &route->transfers->motions[i];
        if (motion->transfer != transfer || motion->slot != DIRECT)
            continue;
        struct value_walk walk = value_walk(&value, motion->offset, motion->size);
        for (kvd_piece part; value_next(&walk, &part); lent = true)
            buffers_lend(&route->node->client->buffers, part);
    }
    return lent;
}

void transfers_close(struct route *route, enum status harmless, enum status unknown, bool lent)
{
    if (!route->transfers)
        return;
    LIST_EACH (at, &route->transfers->open) {
        struct transfer *transfer = CONTAINER_OF(at, struct transfer, listed);
        finish(route, transfer,
               lent && lend_buffers(route, transfer) ? STATUS_BUFFER_LENT
               : transfer->phase == PHASE_COMMITTING ? unknown
                                                     : harmless);
    }
    free(route->transfers);
}

bool transfers_use(const struct route *route, const struct region *region)
{
    LIST_EACH (at, &route->transfers->open)
        if (value_touches(CONTAINER_OF(at, struct transfer, listed)->op, region))
            return true;
    return false;
}
