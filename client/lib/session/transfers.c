#include "client/lib/session/transfers_private.h"

#include <stdlib.h>

#include "client/lib/buffers/value.h"
#include "client/lib/session/moves_private.h"

enum { LEAST_PAUSE_MS = 1, MOST_PAUSE_MS = 16 };

bool transfers_are_open(const struct client_lane *lane)
{
    return !list_is_empty(&lane->transfers->open);
}

bool transfers_are_uploading(const struct client_lane *lane)
{
    return lane->transfers->uploads > 0;
}

bool transfers_are_moving(const struct client_lane *lane)
{
    return lane->transfers->moves > 0;
}

bool transfers_hold_back(const struct client_lane *lane, const kvd_op *op)
{
    if (!transfers_are_uploading(lane))
        return false;

    bool follows_all = call_of(op) && call_of(op)->worker != CALL_OWNER_OF_KEY;
    LIST_EACH (at, &lane->transfers->open) {
        const struct transfer *transfer = CONTAINER_OF(at, struct transfer, listed);
        if (is_upload(transfer) && transfer->phase != PHASE_COMMITTING &&
            (follows_all || bytes_equal(request_key(transfer->op), request_key(op))))
            return true;
    }
    return false;
}

/* Frees the transfer, and returns its operation. */
static kvd_op *detach(struct client_lane *lane, struct transfer *transfer, bool failed)
{
    kvd_op *op = transfer->op;

    if (is_upload(transfer) && transfer->phase != PHASE_COMMITTING)
        lane->transfers->uploads--;
    if (failed && (op->flags & KVD_ALLOCATE)) {
        free(op->value);
        op->value = NULL;
    }
    list_remove(&transfer->listed);
    transfer->op = NULL;
    return op;
}

static void finish(struct client_lane *lane, struct transfer *transfer, enum status status)
{
    client_session_complete(lane->session, detach(lane, transfer, status != STATUS_OK), status);
}

static struct transfer *free_transfer(const struct client_lane *lane)
{
    for (int i = 0; i < WIRE_HOLDS; i++)
        if (!lane->transfers->transfers[i].op)
            return &lane->transfers->transfers[i];
    return NULL;
}

static struct wire_op reserve_op(uint8_t hold, size_t size)
{
    return (struct wire_op){.code = OP_RESERVE,
                            .options = OP_HOLD | OP_NUMBER | OP_MAY_WAIT,
                            .hold = hold,
                            .number = size};
}

static struct wire_op holding_get_op(const kvd_op *op, uint8_t hold, size_t size)
{
    struct wire_op wire = request_encode(op);

    wire.options |= OP_HOLD | OP_NUMBER;
    wire.hold = hold;
    wire.number = op->flags & KVD_RANGE ? KVD_MAX_VALUE_SIZE : size;
    return wire;
}

bool transfers_start(struct client_lane *lane, kvd_op *op, bool carries)
{
    if (!lane->transfers) {
        lane->transfers = calloc(1, sizeof *lane->transfers);
        if (!lane->transfers) {
            client_session_complete(lane->session, op, STATUS_NO_MEMORY);
            return true;
        }
        list_init(&lane->transfers->open);
    }
    struct transfer *transfer = free_transfer(lane);
    if (!transfer)
        return false;

    struct value value = value_of(op);
    size_t size = op->flags & KVD_ALLOCATE ? KVD_MAX_VALUE_SIZE : value_size(&value);
    uint8_t hold = hold_of(lane, transfer);
    struct wire_op wire =
        op->type == KVD_GET ? holding_get_op(op, hold, size) : reserve_op(hold, size);
    wire.options |= carries ? OP_CARRY : 0;
    if (!client_lane_write(lane, &wire, op))
        return false;

    *transfer = (struct transfer){
        .op = op, .start = wire.offset, .size = (uint32_t)MIN(size, KVD_MAX_VALUE_SIZE)};
    list_append(&lane->transfers->open, &transfer->listed);
    lane->transfers->uploads += is_upload(transfer);
    return true;
}

enum status transfers_follow(struct client_lane *lane, const kvd_op *op, struct error *err)
{
    if (!transfers_are_open(lane))
        return STATUS_OK;

    struct transfer *newest = CONTAINER_OF(lane->transfers->open.prev, struct transfer, listed);
    return newest->op == op ? transfer_send_moves(lane, newest, err) : STATUS_OK;
}

/* The moves that went with the first question find no room, so they will be made again. */
static void wait_in_line(struct client_lane *lane, struct transfer *transfer)
{
    if (transfer->status != STATUS_OK) {
        /* It has failed at our end meanwhile, and only has its place to give up. */
        transfer->phase = PHASE_MOVING;
        transfer->held = true;
        return;
    }
    transfer->phase = PHASE_IN_LINE;
    transfer->asked = 0;
    transfer->pause_ms = MAX(LEAST_PAUSE_MS, MIN(2 * transfer->pause_ms, MOST_PAUSE_MS));
    transfer->ask_again_ns = client_session_now_ns(lane->session) + transfer->pause_ms * NS_PER_MS;
}

/* If the ring is full, a later pass tries again. */
static void ask_again_if_due(struct client_lane *lane, struct transfer *transfer)
{
    struct wire_op wire = reserve_op(hold_of(lane, transfer), transfer->size);

    if (transfer->moves == 0 && client_session_now_ns(lane->session) >= transfer->ask_again_ns &&
        client_lane_write(lane, &wire, transfer->op))
        transfer->phase = PHASE_ASKED_AGAIN;
}

uint64_t transfers_next_question_ns(const struct client_lane *lane, uint64_t now_ns)
{
    uint64_t next_ns = NEVER;

    LIST_EACH (at, &lane->transfers->open) {
        const struct transfer *transfer = CONTAINER_OF(at, struct transfer, listed);
        if (transfer->phase == PHASE_IN_LINE)
            next_ns = MIN(next_ns, transfer->ask_again_ns);
    }
    return next_ns > now_ns ? next_ns : now_ns + LEAST_PAUSE_MS * NS_PER_MS;
}

/* A cache says why it has no room, since a full store's remedies do not help there. */
static void note_why_full(struct error *refusal, const struct wire_reply *reply)
{
    uint64_t reason = reply->fields & REPLY_NUMBER ? reply->number : 0;

    if (reason == FULL_CACHE_TOO_SMALL)
        error_set(
            refusal, STATUS_FULL,
            "the value is too large for the cache, even if it were empty; raise kvd's memory");
    else if (reason == FULL_CACHE_HELD_UP)
        error_set(refusal, STATUS_FULL,
                  "the cache is full of large values whose transfers have stalled; try again, look "
                  "for a stopped client, or raise kvd's memory");
    else if (refusal->status == STATUS_FULL)
        refusal->status = STATUS_OK;
}

void transfers_take_reply(struct client_lane *lane, uint32_t hold, const struct wire_reply *reply)
{
    struct transfer *transfer = &lane->transfers->transfers[hold];
    kvd_op *op = transfer->op;

    if (transfer->phase == PHASE_COMMITTING) {
        finish(lane, transfer, request_take_reply(lane->session->group->buffers, op, reply));
        return;
    }
    if (is_upload(transfer) && reply->status == STATUS_FULL) {
        if (reply->fields & REPLY_HELD) {
            wait_in_line(lane, transfer);
            return;
        }
        note_why_full(&lane->session->refusal, reply);
    }
    enum status status = is_upload(transfer)
                             ? reply->status
                             : request_take_reply(lane->session->group->buffers, op, reply);
    transfer->phase = PHASE_MOVING;
    transfer->status = transfer->status == STATUS_OK ? status : transfer->status;
    transfer->held = is_upload(transfer) ? status == STATUS_OK : (reply->fields & REPLY_HELD) != 0;
    transfer->awaits_disk =
        transfer->held && (reply->fields & REPLY_NUMBER) && reply->number == HELD_ON_DISK;
    if (!transfer->held)
        transfer->size = 0;
    else if (!is_upload(transfer))
        transfer->size = MIN(transfer->size, reply->size - MIN(transfer->start, reply->size));
}

/* Commits or releases once every move is back. If the ring is full, the next pass tries again. */
static void conclude(struct client_lane *lane, struct transfer *transfer)
{
    if (is_upload(transfer) && transfer->status == STATUS_OK) {
        struct wire_op commit = request_encode(transfer->op);
        commit.options |= OP_HOLD;
        commit.hold = hold_of(lane, transfer);
        if (client_lane_write(lane, &commit, transfer->op)) {
            transfer->phase = PHASE_COMMITTING;
            lane->transfers->uploads--;
        }
        return;
    }
    struct wire_op release = {
        .code = OP_RELEASE, .options = OP_HOLD, .hold = hold_of(lane, transfer)};
    if (!transfer->held || transfer->released || client_lane_write(lane, &release, NULL))
        finish(lane, transfer, transfer->status);
}

enum status transfers_advance(struct client_lane *lane, struct error *err)
{
    uint8_t *before = lane->requester.requests.at;

    LIST_EACH (at, &lane->transfers->open) {
        struct transfer *transfer = CONTAINER_OF(at, struct transfer, listed);
        if (transfer->phase == PHASE_IN_LINE)
            ask_again_if_due(lane, transfer);
        if (transfer_send_moves(lane, transfer, err) != STATUS_OK)
            return err->status;
        if (transfer->phase == PHASE_MOVING && transfer->moves == 0 &&
            (transfer->asked >= transfer->size || transfer->status != STATUS_OK))
            conclude(lane, transfer);
    }
    /* The caller did not write these, and may have no reason to flush them. */
    if (lane->requester.requests.at != before) {
        client_lane_send(lane);
        /* Pairs with a worker's fence before it parks: the caller looks at its flag next. */
        atomic_thread_fence(memory_order_seq_cst);
    }
    return STATUS_OK;
}

void transfers_finish_arrived(struct client_lane *lane)
{
    LIST_EACH (at, &lane->transfers->open) {
        struct transfer *transfer = CONTAINER_OF(at, struct transfer, listed);
        bool arrived = transfer->status == STATUS_OK && transfer->moves == 0 &&
                       transfer->asked >= transfer->size;
        /* With nothing held, the reply was all, and a move behind the get would find nothing. */
        if (!is_upload(transfer) && transfer->phase == PHASE_MOVING && (arrived || !transfer->held))
            finish(lane, transfer, transfer->status);
    }
}

static bool lend_buffers(struct client_lane *lane, const struct transfer *transfer)
{
    struct value value = value_of(transfer->op);
    bool lent = false;

    for (int i = 0; i < WIRE_MOVES; i++) {
        const struct motion *motion = &lane->transfers->motions[i];
        if (motion->transfer != transfer || motion->slot != DIRECT)
            continue;
        struct value_walk walk = value_walk(&value, motion->offset, motion->size);
        for (kvd_piece part; value_next(&walk, &part); lent = true)
            buffers_lend(lane->session->group->buffers, part);
    }
    return lent;
}

static void abandon(struct client_lane *lane, struct transfer *transfer, enum op_reach reach,
                    enum status cause, bool lent)
{
    if (lent && lend_buffers(lane, transfer))
        cause = STATUS_BUFFER_LENT;
    client_session_abandon(lane->session, detach(lane, transfer, true), reach, cause);
}

void transfers_abandon_answered(struct client_lane *lane, enum status cause, bool lent)
{
    if (!lane->transfers)
        return;
    LIST_EACH (at, &lane->transfers->open) {
        struct transfer *transfer = CONTAINER_OF(at, struct transfer, listed);
        if (!is_upload(transfer) && transfer->phase == PHASE_MOVING)
            abandon(lane, transfer, REACH_ANSWERED, cause, lent);
    }
}

void transfers_abandon_sent(struct client_lane *lane, uint32_t hold, enum op_reach reach,
                            enum status cause, bool lent)
{
    struct transfer *transfer = &lane->transfers->transfers[hold];

    if (!is_upload(transfer) || transfer->phase == PHASE_COMMITTING)
        abandon(lane, transfer, reach, cause, lent);
}

void transfers_close(struct client_lane *lane, enum status cause, bool lent)
{
    if (!lane->transfers)
        return;
    LIST_EACH (at, &lane->transfers->open)
        abandon(lane, CONTAINER_OF(at, struct transfer, listed), REACH_NOWHERE, cause, lent);
    free(lane->transfers);
}

void transfers_visit(const struct client_lane *lane, op_visitor *visit, void *context)
{
    LIST_EACH (at, &lane->transfers->open)
        visit(context, CONTAINER_OF(at, struct transfer, listed)->op);
}
