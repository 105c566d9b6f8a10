#include "daemon/link/tcp/moves.h"

#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/serve/lane.h"
#include "proto/base/clock.h"

enum { PAIR_SIZE = 2 * STREAM_MAX_PUSH, PUSHES_AT_ONCE = 32 };

/* Does nothing to a pair that is open. STATUS_LIMIT if sessions.memory has no room. */
static enum status open_pair(struct slot_pair *pair, struct server *server)
{
    struct staging_config config = {.slots = 2,
                                    .slot_size = STREAM_MAX_PUSH,
                                    .gpu = server->device_memory.gpu,
                                    .counters = &server->counters};
    struct error err;

    if (pair->staging.config.memory)
        return STATUS_OK;
    if (!server_charge(server, PAIR_SIZE))
        return STATUS_LIMIT;
    config.memory = aligned_alloc((size_t)sysconf(_SC_PAGESIZE), PAIR_SIZE);
    if (config.memory && staging_open(&pair->staging, &config, &err) == STATUS_OK)
        return STATUS_OK;

    enum status status = config.memory ? STATUS_TRANSFER_FAILED : STATUS_LIMIT;
    if (config.memory)
        log_warning("%s", err.text);
    free(config.memory);
    server_refund(server, PAIR_SIZE);
    return status;
}

static void close_pair(struct slot_pair *pair, struct server *server)
{
    uint8_t *memory = pair->staging.config.memory;

    if (!memory)
        return;
    staging_close(&pair->staging);
    free(memory);
    server_refund(server, PAIR_SIZE);
}

void tcp_moves_init(struct tcp_moves *moves, struct server *server, struct stream *stream)
{
    *moves = (struct tcp_moves){.server = server, .stream = stream};
    list_init(&moves->pushes);
    list_init(&moves->unasked);
    list_init(&moves->pulls);
}

void tcp_moves_add(struct tcp_moves *moves, struct move *move)
{
    list_append(move->to_client ? &moves->pushes : &moves->unasked, &move->queued);
}

static void finish(struct move *move, enum status status)
{
    list_remove(&move->queued);
    move_finish(move, status);
}

static void fail_all(struct list *list)
{
    LIST_EACH (node, list)
        finish(CONTAINER_OF(node, struct move, queued), STATUS_TRANSFER_FAILED);
}

void tcp_moves_close(struct tcp_moves *moves)
{
    close_pair(&moves->in, moves->server);
    close_pair(&moves->out, moves->server);
    fail_all(&moves->pushes);
    fail_all(&moves->unasked);
    fail_all(&moves->pulls);
}

static void fetch_next(struct tcp_moves *moves, struct move *move)
{
    struct run run = move_next(move, STREAM_MAX_PUSH).local;

    move->status = open_pair(&moves->out, moves->server);
    if (move->status == STATUS_OK) {
        moves->out.current ^= 1;
        staging_fetch(&moves->out.staging, moves->out.current, &run);
    }
}

static void push_next(struct tcp_moves *moves, struct move *move)
{
    struct stretch next = move_next(move, STREAM_MAX_PUSH);
    const uint8_t *from = pointer_to(next.local.address);

    if (next.local.on_device) {
        if (!moves->fetched_ahead)
            fetch_next(moves, move);
        moves->fetched_ahead = false;
        if (move->status == STATUS_OK)
            move->status = staging_wait(&moves->out.staging);
        if (move->status != STATUS_OK)
            return;
        from = staging_slot(&moves->out.staging, moves->out.current);
    }
    stream_push(moves->stream, &next.remote, from);
    move_advance(move, next.local.size);
    move_note_progress(move, clock_now_ns());
    if (move->done < move->size && move_next(move, 1).local.on_device) {
        fetch_next(moves, move);
        moves->fetched_ahead = move->status == STATUS_OK;
    }
}

/*
 * Queues several short stretches for one system call. A stretch on the GPU goes alone, since only
 * one slot is free to stage it in.
 */
static void push_some(struct tcp_moves *moves, struct move *move)
{
    uint32_t start = move->done;

    push_next(moves, move);
    for (int pushes = 1;
         pushes < PUSHES_AT_ONCE && move->done < move->size &&
         move->done - start < STREAM_BATCH_SIZE && !move_next(move, 1).local.on_device;
         pushes++)
        push_next(moves, move);
    moves->push_end = moves->stream->queued;
}

static void ask(struct tcp_moves *moves, struct move *move)
{
    uint8_t list[WIRE_MAX_PIECES * PIECE_SIZE];

    for (size_t i = 0; i < move->piece_count; i++)
        piece_encode(list + i * PIECE_SIZE, &move->pieces[i]);
    stream_put_message(moves->stream, FRAME_PULL,
                       bytes_of(list, (size_t)move->piece_count * PIECE_SIZE));
    list_remove(&move->queued);
    list_append(&moves->pulls, &move->queued);
    moves->pull_count++;
}

bool tcp_moves_send(struct tcp_moves *moves)
{
    while (moves->pull_count < STREAM_PULLS && !list_is_empty(&moves->unasked))
        ask(moves, LIST_FIRST_OF(&moves->unasked, struct move, queued));

    /* Once the socket has taken a move's last byte, its reply can only come after it. */
    while (!list_is_empty(&moves->pushes) && moves->stream->written >= moves->push_end) {
        struct move *move = LIST_FIRST_OF(&moves->pushes, struct move, queued);
        if (move->done == move->size || move->status != STATUS_OK)
            finish(move, move->status);
        else
            push_some(moves, move);
    }
    return !list_is_empty(&moves->pushes);
}

enum status tcp_moves_take_push(struct tcp_moves *moves, struct bytes payload, struct error *err)
{
    if (payload.size == PIECE_SIZE && moves->pull_count > 0) {
        const struct move *move = LIST_FIRST_OF(&moves->pulls, struct move, queued);
        moves->arriving = piece_decode(payload.data).size;
        if (moves->arriving <= move->size - move->done)
            return STATUS_OK;
    }
    return FAIL(err, STATUS_PROTOCOL, "it pushed bytes that were not asked for");
}

/* First waits for the copy from the other slot, since the socket's next bytes go there. */
static void store_staged(struct slot_pair *pair, struct move *move, const struct run *to)
{
    if (move->status == STATUS_OK)
        move->status = staging_wait(&pair->staging);
    if (move->status == STATUS_OK)
        staging_store(&pair->staging, pair->current, to);
    pair->current ^= 1;
}

enum status tcp_moves_read(struct tcp_moves *moves, size_t *got, struct error *err)
{
    struct move *move = LIST_FIRST_OF(&moves->pulls, struct move, queued);
    struct run run = move_next(move, MIN(moves->arriving, (uint32_t)STREAM_MAX_PUSH)).local;

    if (run.on_device && open_pair(&moves->in, moves->server) != STATUS_OK)
        return FAIL(err, STATUS_LIMIT,
                    "cannot stage a GPU value; raise sessions.memory, or run kvctl doctor");
    uint8_t *to = run.on_device ? staging_slot(&moves->in.staging, moves->in.current)
                                : pointer_to(run.address);
    enum status status = stream_read(moves->stream, &(struct iovec){to, run.size}, 1, got, err);
    if (status != STATUS_OK)
        return status;

    run.size = (uint32_t)*got;
    if (run.on_device)
        store_staged(&moves->in, move, &run);
    /*
     * Keep the lane's worker polling while bytes arrive. If it slept, waking it for the rest of the
     * value would cost as much as copying that.
     */
    lane_wake(lane_of_move(move));
    moves->arriving -= (uint32_t)*got;
    move_advance(move, (uint32_t)*got);
    move_note_progress(move, clock_now_ns());
    if (move->done == move->size) {
        moves->pull_count--;
        finish(move, move->status == STATUS_OK ? staging_wait(&moves->in.staging) : move->status);
    }
    return STATUS_OK;
}
