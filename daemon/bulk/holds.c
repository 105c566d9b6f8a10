#include "daemon/bulk/holds.h"

#include <stdlib.h>

#include "daemon/bulk/private.h"
#include "proto/base/clock.h"

enum { EXPIRED_A_TURN = 64 };

struct hold {
    struct extent *extent; /* pinned; NULL while the hold is empty, or its value is not in memory */
    struct holder *holder; /* set for a value that was on disk, as are the next two */
    enum status load;      /* STATUS_PENDING, and then how the load ended */
    struct value_wait wait;
    uint32_t size;
    bool reserved;
    /* A reserved extent holds others' old bytes until every one of its own has arrived. */
    uint32_t requested;
    uint32_t arrived;
    uint32_t lost; /* with their rails. Once all else is back, the client may go on from `gap` */
    uint32_t gap;
    uint64_t used_ns;
    struct waiter waiter; /* room that it is given stays here until the client asks again */
};

struct holds {
    struct holder *holder;
    struct list listed; /* among the worker's holders */
    uint64_t checked_ns;
    uint32_t moves_out;  /* with the link */
    uint32_t moves_owed; /* those, and the ones in `loading` and `returned` */
    uint32_t reads_owed; /* how many of those go to the client */
    struct list loading; /* the moves that wait for their values */
    struct list returned;
    struct hold holds[WIRE_HOLDS];
};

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

static uint64_t now_ns(const struct holder *holder)
{
    return *holder->bulk->config.now_ns;
}

static bool charge_holder(const struct holder *holder, size_t size)
{
    struct budget *memory = holder->bulk->config.memory;

    if (!holder->link->may_overdraw)
        return budget_take(memory, size);
    budget_overdraw(memory, size);
    return true;
}

static enum status open_holds(struct holder *holder)
{
    if (holder->holds)
        return STATUS_OK;
    if (!charge_holder(holder, sizeof *holder->holds))
        return STATUS_LIMIT;
    holder->holds = calloc(1, sizeof *holder->holds);
    if (!holder->holds) {
        budget_return(holder->bulk->config.memory, sizeof *holder->holds);
        return STATUS_NO_MEMORY;
    }
    holder->holds->holder = holder;
    holder->holds->checked_ns = now_ns(holder);
    list_init(&holder->holds->loading);
    list_init(&holder->holds->returned);
    list_append(&holder->bulk->holders, &holder->holds->listed);
    return STATUS_OK;
}

static bool has_value(const struct hold *hold)
{
    return hold->extent || hold->load != STATUS_OK;
}

void holds_release(struct holder *holder, uint32_t hold)
{
    if (!holder->holds)
        return;

    struct hold *released = &holder->holds->holds[hold];
    line_leave(&released->waiter);
    if (released->load == STATUS_PENDING)
        list_remove(&released->wait.listed);
    if (released->extent)
        partition_unpin(holder->bulk->config.partition, released->extent);
    released->load = STATUS_OK;
    released->extent = NULL;
}

static void take_loaded(struct value_wait *wait, enum status status, struct extent *extent)
{
    struct hold *hold = CONTAINER_OF(wait, struct hold, wait);

    hold->load = status;
    if (status != STATUS_OK)
        return;
    partition_pin(hold->holder->bulk->config.partition, extent);
    hold->extent = extent;
}

static enum status keep_from_disk(struct holder *holder, uint32_t index, struct bytes key,
                                  const struct item *item)
{
    struct hold *hold = &holder->holds->holds[index];

    holds_release(holder, index);
    *hold = (struct hold){
        .holder = holder, .wait.end = take_loaded, .size = item->size, .used_ns = now_ns(holder)};

    enum status status = partition_load(holder->bulk->config.partition, key, item, &hold->wait);
    if (status == STATUS_OK)
        hold->load = STATUS_PENDING;
    return status;
}

enum status holds_keep(struct holder *holder, uint32_t index, struct bytes key,
                       const struct item *item)
{
    enum status status = open_holds(holder);
    if (status != STATUS_OK)
        return status;

    if (item->on_disk)
        return keep_from_disk(holder, index, key, item);
    partition_pin(holder->bulk->config.partition, item->extent);
    holds_release(holder, index);
    holder->holds->holds[index] =
        (struct hold){.extent = item->extent, .size = item->size, .used_ns = now_ns(holder)};
    return STATUS_OK;
}

static enum status take_outcome(struct waiter *waiter, struct extent **extent)
{
    enum status status = waiter->status;

    *extent = waiter->extent;
    if (status != STATUS_PENDING)
        *waiter = (struct waiter){0};
    return status;
}

static enum status find_room(struct bulk *bulk, struct waiter *waiter, uint32_t size,
                             struct extent **extent)
{
    struct partition *partition = bulk->config.partition;
    bool may_wait = waiter && partition_may_wait_for(partition, size);
    enum status status = may_wait && line_is_occupied(bulk)
                             ? STATUS_FULL
                             : partition_reserve(partition, size, extent);

    if (status != STATUS_FULL || !may_wait)
        return status;
    line_join(bulk, waiter, size);
    return STATUS_PENDING;
}

enum status holds_reserve(struct holder *holder, uint32_t index, uint32_t size, bool may_wait)
{
    struct extent *extent;
    enum status status = open_holds(holder);
    if (status != STATUS_OK)
        return status;

    struct hold *hold = &holder->holds->holds[index];
    if (may_wait && hold->waiter.size == size) {
        status = take_outcome(&hold->waiter, &extent);
    } else {
        holds_release(holder, index);
        status = find_room(holder->bulk, may_wait ? &hold->waiter : NULL, size, &extent);
    }
    if (status == STATUS_OK)
        *hold = (struct hold){.extent = extent, .size = size, .reserved = true};
    hold->used_ns = now_ns(holder);
    return partition_refused(holder->bulk->config.partition, status);
}

bool holds_filled(struct holder *holder, uint32_t index, struct item *item)
{
    struct hold *hold = holder->holds ? &holder->holds->holds[index] : NULL;

    if (!hold || !hold->extent || !hold->reserved || hold->arrived != hold->size)
        return false;
    hold->used_ns = now_ns(holder);
    item->extent = hold->extent;
    item->size = hold->size;
    return true;
}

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
        held->hold->used_ns = now_ns(holder);
        note_outcome(held->hold, move);
    }
    if (move->status == STATUS_OK) {
        counter_add(move->to_client ? &counters->bulk_bytes_out : &counters->bulk_bytes_in,
                    move->size);
        (move->to_client ? meter_out : meter_in)(&holder->meter, move->size);
    } else {
        counter_add(&counters->bulk_failures, 1);
    }
    move_note_progress(move, now_ns(holder));
    histogram_add(&counters->move_time, now_ns(holder) - held->started_ns);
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

    if (holder->holds->moves_owed == WIRE_MOVES || !charge_holder(holder, charge))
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
                               .started_ns = now_ns(holder),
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
    hold->used_ns = now_ns(holder);
    if (hold->extent)
        give_to_link(move, hold->extent);
    else
        await_value(CONTAINER_OF(move, struct held_move, move), hold);
    return STATUS_PENDING;
}

enum status holds_start_move(struct holder *holder, const struct wire_op *op)
{
    struct hold *hold = holder->holds ? &holder->holds->holds[op->hold] : NULL;
    if (!hold || !has_value(hold))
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

bool holds_are_being_read(const struct holder *holder)
{
    const struct holds *holds = holder->holds;

    for (uint32_t i = 0; holds && i < WIRE_HOLDS; i++)
        if (has_value(&holds->holds[i]) && !holds->holds[i].reserved)
            return true;
    return holds && holds->reads_owed > 0;
}

bool holds_are_moving(const struct holder *holder)
{
    return holder->holds &&
           (holder->holds->moves_out > 0 || !list_is_empty(&holder->holds->loading));
}

bool holds_close(struct holder *holder)
{
    struct holds *holds = holder->holds;

    if (!holds)
        return true;
    for (uint32_t i = 0; i < WIRE_HOLDS; i++)
        holds_release(holder, i);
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
    list_remove(&holds->listed);
    budget_return(holder->bulk->config.memory, sizeof *holds);
    free(holds);
    holder->holds = NULL;
    return true;
}

/* Returns whether the lane still has a use for its holds. */
static bool expire_lane(struct holds *holds)
{
    const struct holder *holder = holds->holder;
    bool in_use = holds->moves_owed > 0;
    /* A session's values share its link and its staging, so one may wait long behind the others. */
    uint64_t moved_ns = holder->moved_ns ? atomic_load(holder->moved_ns) : 0;

    for (uint32_t i = 0; i < WIRE_HOLDS; i++) {
        if (now_ns(holder) > MAX(holds->holds[i].used_ns, moved_ns) + HOLD_LIFE_S * NS_PER_S)
            holds_release(holds->holder, i);
        in_use |= has_value(&holds->holds[i]) || holds->holds[i].waiter.bulk;
    }
    return in_use;
}

void bulk_expire_holds(struct bulk *bulk)
{
    for (int i = 0; i < EXPIRED_A_TURN && !list_is_empty(&bulk->holders); i++) {
        struct holds *holds = LIST_FIRST_OF(&bulk->holders, struct holds, listed);

        if (*bulk->config.now_ns - holds->checked_ns < NS_PER_S)
            return;
        holds->checked_ns = *bulk->config.now_ns;
        list_remove(&holds->listed);
        list_append(&bulk->holders, &holds->listed);
        if (!expire_lane(holds))
            holds_close(holds->holder);
    }
}

uint64_t holds_next_duty_ns(const struct bulk *bulk)
{
    return list_is_empty(&bulk->holders) ? NEVER : *bulk->config.now_ns + NS_PER_S;
}
