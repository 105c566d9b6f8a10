/* The moves that work on a lane's holds: checking and starting them, and replying to them. */
#include <stdlib.h>

#include "daemon/bulk/holds_private.h"

/* A move, with what its link has no need to see. */
struct held_move {
    struct move move;
    struct job return_job;
    struct value_wait wait;
    bool is_miss; /* its value was lost on the way from the disk */
    struct hold *hold;
    uint64_t id;
    uint64_t started_ns;
    size_t charge;
    bool on_gpu; /* a client that chooses rails is told, and takes those near the GPU */
    struct piece pieces[];
};

static void free_move(struct held_move *held)
{
    struct holder *holder = held->move.holder;

    holder->holds->moves_owed--;
    holder->holds->reads_owed -= held->move.to_client;
    budget_return(holder->bulk->config.memory, held->charge);
    free(held);
}

void move_note_progress(const struct move *move, uint64_t now_ns)
{
    if (move->holder->moved_ns)
        atomic_store_explicit(move->holder->moved_ns, now_ns, memory_order_relaxed);
    if (!move->to_client)
        line_note_progress(move->holder->bulk, now_ns);
}

static void note_outcome(struct hold *hold, const struct move *move)
{
    if (move->status == STATUS_OK)
        hold->arrived += move->size;
    if (move->status == STATUS_UNAVAILABLE) {
        hold->gap = hold->lost > 0 ? MIN(hold->gap, move->offset) : move->offset;
        hold->lost += move->size;
    }
}

static void take_back(struct job *job)
{
    struct held_move *held = CONTAINER_OF(job, struct held_move, return_job);
    struct move *move = &held->move;
    struct holder *holder = move->holder;
    struct counters *counters = holder->bulk->config.counters;

    /* The move's own pin keeps this address from naming another extent. */
    if (held->hold->extent == move->extent) {
        held->hold->used_ns = holder_now_ns(holder);
        note_outcome(held->hold, move);
    }
    if (move->status == STATUS_OK) {
        counter_add(move->to_client ? &counters->bulk_bytes_out : &counters->bulk_bytes_in,
                    move->size);
        (move->to_client ? meter_out : meter_in)(&holder->meter, move->size);
    } else {
        counter_add(&counters->bulk_failures, 1);
    }
    move_note_progress(move, holder_now_ns(holder));
    histogram_add(&counters->move_time, holder_now_ns(holder) - held->started_ns);
    held->on_gpu = move->rail != 0 && extent_run(move->extent, move->offset).on_device;
    partition_unpin(holder->bulk->config.partition, (struct extent *)move->extent);
    list_append(&holder->holds->returned, &move->queued);
    ASSERT(holder->holds->moves_out > 0);
    holder->holds->moves_out--;
    holder->move_returned(holder);
}

void move_finish(struct move *move, enum status status)
{
    move->status = status;
    bool first_time = loop_post(move->holder->bulk->config.loop,
                                &CONTAINER_OF(move, struct held_move, move)->return_job);
    ASSERT(first_time);
}

/* Keeps the pieces that are not empty, up to the move's size. False if they fall short of it. */
static bool take_pieces(struct held_move *held, struct bytes list)
{
    uint32_t left = held->move.size;

    for (size_t at = 0; at < list.size && left > 0; at += PIECE_SIZE) {
        struct piece piece = piece_decode(list.data + at);

        piece.size = MIN(piece.size, left);
        left -= piece.size;
        if (piece.size > 0)
            held->pieces[held->move.piece_count++] = piece;
    }
    return left == 0;
}

static enum status make_move(struct holder *holder, struct hold *hold, const struct wire_op *op,
                             struct move **result)
{
    struct budget *memory = holder->bulk->config.memory;
    size_t charge = sizeof(struct held_move) + op->value.size / PIECE_SIZE * sizeof(struct piece);

    if (holder->holds->moves_owed == WIRE_MOVES || !holder_charge(holder, charge))
        return STATUS_LIMIT;
    struct held_move *held = malloc(charge);
    if (!held) {
        budget_return(memory, charge);
        return STATUS_NO_MEMORY;
    }
    *held = (struct held_move){.move = {.holder = holder,
                                        .extent = hold->extent,
                                        .to_client = !hold->reserved,
                                        .offset = op->offset,
                                        .size = MIN(op->length, hold->size - op->offset),
                                        .pieces = held->pieces,
                                        .rail = op->flags},
                               .return_job.run = take_back,
                               .hold = hold,
                               .id = op->number,
                               .started_ns = holder_now_ns(holder),
                               .charge = charge};
    holder->holds->moves_owed++;
    holder->holds->reads_owed += held->move.to_client;
    if (!take_pieces(held, op->value)) {
        free_move(held);
        return STATUS_INVALID;
    }
    *result = &held->move;
    return STATUS_OK;
}

static void give_to_link(struct move *move, struct extent *extent)
{
    struct holder *holder = move->holder;

    move->extent = extent;
    partition_pin(holder->bulk->config.partition, extent);
    holder->holds->moves_out++;
    holder->link->start_move(move);
}

static void end_loading(struct value_wait *wait, enum status status, struct extent *extent)
{
    struct held_move *held = CONTAINER_OF(wait, struct held_move, wait);
    struct move *move = &held->move;
    struct holder *holder = move->holder;

    list_remove(&move->queued);
    move->queued = (struct list){0};
    if (status == STATUS_OK && !holder->ended) {
        give_to_link(move, extent);
        return;
    }
    move->status = status == STATUS_OK ? STATUS_TRANSFER_FAILED : status;
    holder->saw_loss = held->is_miss = status == STATUS_NOT_FOUND;
    list_append(&holder->holds->returned, &move->queued);
    holder->move_returned(holder);
}

/* The move waits by itself, since the client may release the hold meanwhile. */
static void await_value(struct held_move *held, struct hold *hold)
{
    list_append(&held->move.holder->holds->loading, &held->move.queued);
    held->wait.end = end_loading;
    if (hold->load == STATUS_PENDING)
        value_wait_beside(&hold->wait, &held->wait);
    else
        end_loading(&held->wait, hold->load, NULL);
}

static enum status start_move(struct holder *holder, struct hold *hold, const struct wire_op *op)
{
    struct move *move;

    if (hold->reserved && hold->lost > 0 && hold->arrived + hold->lost == hold->requested &&
        op->offset == hold->gap) {
        hold->requested = hold->arrived = hold->gap;
        hold->lost = 0;
    }
    if (op->length == 0 || op->length > WIRE_MAX_MOVE || op->offset >= hold->size ||
        op->value.size % PIECE_SIZE != 0 || op->value.size / PIECE_SIZE > WIRE_MAX_PIECES ||
        (hold->reserved && op->offset != hold->requested))
        return STATUS_INVALID;
    enum status status = make_move(holder, hold, op, &move);
    if (status != STATUS_OK)
        return status;

    hold->requested += move->size;
    hold->used_ns = holder_now_ns(holder);
    if (hold->extent)
        give_to_link(move, hold->extent);
    else
        await_value(CONTAINER_OF(move, struct held_move, move), hold);
    return STATUS_PENDING;
}

enum status holds_start_move(struct holder *holder, const struct wire_op *op)
{
    struct hold *hold = holder->holds ? &holder->holds->holds[op->hold] : NULL;
    if (!hold || !hold_has_value(hold))
        return STATUS_NOT_FOUND;

    enum status status = start_move(holder, hold, op);
    if (op->options & OP_LAST)
        holds_release(holder, op->hold);
    return status;
}

bool holds_report_moves(struct holder *holder, struct packer *replies, uint32_t ack)
{
    LIST_EACH (node, &holder->holds->returned) {
        struct held_move *held = CONTAINER_OF(node, struct held_move, move.queued);
        struct wire_reply reply = {.status = held->move.status,
                                   .fields =
                                       REPLY_MOVED | REPLY_NUMBER | (held->on_gpu ? REPLY_SIZE : 0),
                                   .size = held->move.size,
                                   .number = held->id};

        reply.fields |= held->is_miss ? REPLY_LOST : 0;
        if (!packer_append_reply(replies, &reply, ack))
            return false;
        list_remove(node);
        free_move(held);
    }
    return true;
}

bool held_moves_close(struct holds *holds)
{
    LIST_EACH (node, &holds->loading) {
        struct held_move *held = CONTAINER_OF(node, struct held_move, move.queued);

        list_remove(&held->wait.listed);
        list_remove(node);
        free_move(held);
    }
    if (holds->moves_out > 0)
        return false;
    LIST_EACH (node, &holds->returned)
        free_move(CONTAINER_OF(node, struct held_move, move.queued));
    return true;
}
