#include "daemon/serve/holds.h"

#include <stdlib.h>

#include "daemon/persist/journal.h"
#include "daemon/serve/move.h"
#include "daemon/serve/server.h"
#include "proto/base/clock.h"

enum { EXPIRED_A_TURN = 64 };

struct hold {
    struct extent *extent; /* pinned; NULL while the hold is empty */
    uint32_t size;
    bool reserved;
    /* A reserved extent holds others' old bytes until every one of its own has arrived. */
    uint32_t requested;
    uint32_t arrived;
    uint64_t used_ns;
};

struct holds {
    struct lane *lane;
    struct list listed; /* among the worker's holders */
    uint64_t checked_ns;
    uint32_t moves_out;  /* with the link */
    uint32_t moves_owed; /* those, and the ones in `returned` */
    struct list returned;
    struct hold holds[WIRE_HOLDS];
};

static enum status open_holds(struct lane *lane)
{
    if (lane->holds)
        return STATUS_OK;
    if (!server_charge(lane->worker->server, sizeof *lane->holds))
        return STATUS_LIMIT;
    lane->holds = calloc(1, sizeof *lane->holds);
    if (!lane->holds) {
        server_refund(lane->worker->server, sizeof *lane->holds);
        return STATUS_NO_MEMORY;
    }
    lane->holds->lane = lane;
    lane->holds->checked_ns = lane->worker->now_ns;
    list_init(&lane->holds->returned);
    list_append(&lane->worker->holders, &lane->holds->listed);
    return STATUS_OK;
}

void holds_release(struct lane *lane, uint32_t hold)
{
    if (!lane->holds || !lane->holds->holds[hold].extent)
        return;
    store_unpin(lane->worker->store, lane->holds->holds[hold].extent);
    lane->holds->holds[hold].extent = NULL;
}

enum status holds_keep(struct lane *lane, uint32_t hold, const struct item *item)
{
    enum status status = open_holds(lane);
    if (status != STATUS_OK)
        return status;

    store_pin(lane->worker->store, item->extent);
    holds_release(lane, hold);
    lane->holds->holds[hold] =
        (struct hold){.extent = item->extent, .size = item->size, .used_ns = lane->worker->now_ns};
    return STATUS_OK;
}

enum status holds_reserve(struct lane *lane, uint32_t hold, uint32_t size)
{
    struct extent *extent;
    enum status status = open_holds(lane);

    holds_release(lane, hold);
    if (status == STATUS_OK)
        status = store_reserve(lane->worker->store, size, &extent);
    /* Evictions need room in the journal, so on a full disk this would wait for good. */
    if (status == STATUS_AGAIN && lane->worker->journal &&
        journal_reserve(lane->worker->journal, WIRE_MAX_KEY, 0) == STATUS_STORAGE)
        status = STATUS_STORAGE;
    if (status == STATUS_OK)
        lane->holds->holds[hold] = (struct hold){
            .extent = extent, .size = size, .reserved = true, .used_ns = lane->worker->now_ns};
    return status;
}

bool holds_filled(struct lane *lane, uint32_t index, struct item *item)
{
    struct hold *hold = lane->holds ? &lane->holds->holds[index] : NULL;

    if (!hold || !hold->extent || !hold->reserved || hold->arrived != hold->size)
        return false;
    hold->used_ns = lane->worker->now_ns;
    item->extent = hold->extent;
    item->size = hold->size;
    return true;
}

static void free_move(struct move *move)
{
    move->lane->holds->moves_owed--;
    server_refund(move->lane->worker->server, move->charge);
    free(move);
}

static void take_back(struct job *job)
{
    struct move *move = CONTAINER_OF(job, struct move, return_job);
    struct lane *lane = move->lane;
    struct worker *worker = lane->worker;
    struct counters *counters = &worker->counters;

    /* The move's own pin keeps this address from naming another extent. */
    if (move->hold->extent == move->extent) {
        move->hold->used_ns = worker->now_ns;
        move->hold->arrived += move->status == STATUS_OK ? move->size : 0;
    }
    if (move->status == STATUS_OK)
        counter_add(move->to_client ? &counters->bulk_bytes_out : &counters->bulk_bytes_in,
                    move->size);
    else
        counter_add(&counters->bulk_failures, 1);
    histogram_add(&counters->move_time, worker->now_ns - move->started_ns);

    store_unpin(worker->store, (struct extent *)move->extent);
    list_append(&lane->holds->returned, &move->queued);
    lane->holds->moves_out--;
    lane_move_returned(lane);
}

/* Keeps the pieces that are not empty, up to the move's size. False if they fall short of it. */
static bool take_pieces(struct move *move, struct bytes list)
{
    uint32_t left = move->size;

    for (size_t at = 0; at < list.size && left > 0; at += PIECE_SIZE) {
        struct piece piece = piece_decode(list.data + at);
        piece.size = MIN(piece.size, left);
        left -= piece.size;
        if (piece.size > 0)
            move->pieces[move->piece_count++] = piece;
    }
    return left == 0;
}

static enum status make_move(struct lane *lane, struct hold *hold, const struct wire_op *op,
                             struct move **result)
{
    size_t charge = sizeof(struct move) + op->value.size / PIECE_SIZE * sizeof(struct piece);

    if (lane->holds->moves_owed == WIRE_MOVES || !server_charge(lane->worker->server, charge))
        return STATUS_LIMIT;
    struct move *move = malloc(charge);
    if (!move) {
        server_refund(lane->worker->server, charge);
        return STATUS_NO_MEMORY;
    }
    *move = (struct move){.lane = lane,
                          .extent = hold->extent,
                          .to_client = !hold->reserved,
                          .offset = op->offset,
                          .size = MIN(op->length, hold->size - op->offset),
                          .return_job.run = take_back,
                          .hold = hold,
                          .id = op->number,
                          .started_ns = lane->worker->now_ns,
                          .charge = charge};
    lane->holds->moves_owed++;
    if (!take_pieces(move, op->value)) {
        free_move(move);
        return STATUS_INVALID;
    }
    *result = move;
    return STATUS_OK;
}

static enum status start_move(struct lane *lane, struct hold *hold, const struct wire_op *op)
{
    struct move *move;

    if (op->length == 0 || op->length > WIRE_MAX_MOVE || op->offset >= hold->size ||
        op->value.size % PIECE_SIZE != 0 || op->value.size / PIECE_SIZE > WIRE_MAX_PIECES ||
        (hold->reserved && op->offset != hold->requested))
        return STATUS_INVALID;
    enum status status = make_move(lane, hold, op, &move);
    if (status != STATUS_OK)
        return status;

    hold->requested += move->size;
    hold->used_ns = lane->worker->now_ns;
    store_pin(lane->worker->store, hold->extent);
    lane->holds->moves_out++;
    lane->link->start_move(move);
    return STATUS_PENDING;
}

enum status holds_start_move(struct lane *lane, const struct wire_op *op)
{
    struct hold *hold = lane->holds ? &lane->holds->holds[op->hold] : NULL;
    if (!hold || !hold->extent)
        return STATUS_NOT_FOUND;

    enum status status = start_move(lane, hold, op);
    if (op->options & OP_LAST)
        holds_release(lane, op->hold);
    return status;
}

void holds_report_moves(struct lane *lane)
{
    LIST_EACH (node, &lane->holds->returned) {
        struct move *move = CONTAINER_OF(node, struct move, queued);
        struct wire_reply reply = {
            .status = move->status, .fields = REPLY_MOVED | REPLY_NUMBER, .number = move->id};

        if (!packer_append_reply(&lane->replies, &reply, lane->executed)) {
            lane->stall = lane->stall == STALL_NONE ? STALL_CLIENT : lane->stall;
            return;
        }
        list_remove(node);
        free_move(move);
    }
}

bool holds_close(struct lane *lane)
{
    struct holds *holds = lane->holds;

    if (!holds)
        return true;
    for (uint32_t i = 0; i < WIRE_HOLDS; i++)
        holds_release(lane, i);
    if (holds->moves_out > 0)
        return false;
    LIST_EACH (node, &holds->returned)
        free_move(CONTAINER_OF(node, struct move, queued));
    list_remove(&holds->listed);
    server_refund(lane->worker->server, sizeof *holds);
    free(holds);
    lane->holds = NULL;
    return true;
}

/* Returns whether the lane still has a use for its holds. */
static bool expire_lane(struct holds *holds, uint64_t now_ns)
{
    bool in_use = holds->moves_owed > 0;

    for (uint32_t i = 0; i < WIRE_HOLDS; i++) {
        if (now_ns - holds->holds[i].used_ns > HOLD_LIFE_S * NS_PER_S)
            holds_release(holds->lane, i);
        in_use |= holds->holds[i].extent != NULL;
    }
    return in_use;
}

void holds_expire(struct worker *worker)
{
    for (int i = 0; i < EXPIRED_A_TURN && !list_is_empty(&worker->holders); i++) {
        struct holds *holds = LIST_FIRST_OF(&worker->holders, struct holds, listed);
        if (worker->now_ns - holds->checked_ns < NS_PER_S)
            return;
        holds->checked_ns = worker->now_ns;
        list_remove(&holds->listed);
        list_append(&worker->holders, &holds->listed);
        if (!expire_lane(holds, worker->now_ns))
            holds_close(holds->lane);
    }
}
