#include "daemon/link/tcp/moves.h"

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
    relay_close(&moves->in);
    relay_close(&moves->out);
    fail_all(&moves->pushes);
    fail_all(&moves->unasked);
    fail_all(&moves->pulls);
}

static void fetch_next(struct tcp_moves *moves, struct move *move)
{
    struct run run = move_next(move, STREAM_MAX_PUSH).local;

    move->status = relay_open(&moves->out, moves->server);
    if (move->status == STATUS_OK) {
        relay_flip(&moves->out);
        move->status =
            relay_start(&moves->out, address_of(relay_half(&moves->out)), run.address, run.size);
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
            move->status = relay_wait(&moves->out);
        if (move->status != STATUS_OK)
            return;
        from = relay_half(&moves->out);
    }
    stream_push(moves->stream, &next.remote, from);
    move_advance(move, next.local.size);
    if (move->done < move->size && move_next(move, 1).local.on_device) {
        fetch_next(moves, move);
        moves->fetched_ahead = move->status == STATUS_OK;
    }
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
    while (!list_is_empty(&moves->pushes) && moves->stream->pushed.size == 0) {
        struct move *move = LIST_FIRST_OF(&moves->pushes, struct move, queued);
        if (move->done == move->size || move->status != STATUS_OK)
            finish(move, move->status);
        else
            push_next(moves, move);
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

/* The last copy has had the whole read to finish in, and its half is the next to be read into. */
static void store_relayed(struct tcp_moves *moves, struct move *move, uint64_t to, size_t size)
{
    if (move->status == STATUS_OK)
        move->status = relay_wait(&moves->in);
    if (move->status == STATUS_OK)
        move->status = relay_start(&moves->in, to, address_of(relay_half(&moves->in)), size);
    relay_flip(&moves->in);
}

enum status tcp_moves_read(struct tcp_moves *moves, size_t *got, struct error *err)
{
    struct move *move = LIST_FIRST_OF(&moves->pulls, struct move, queued);
    struct run run = move_next(move, MIN(moves->arriving, (uint32_t)STREAM_MAX_PUSH)).local;

    if (run.on_device && relay_open(&moves->in, moves->server) != STATUS_OK)
        return FAIL(err, STATUS_LIMIT,
                    "cannot stage a GPU value; raise sessions.memory, or run kvctl doctor");
    uint8_t *to = run.on_device ? relay_half(&moves->in) : pointer_to(run.address);
    enum status status = stream_read(moves->stream, to, run.size, got, err);
    if (status != STATUS_OK)
        return status;

    if (run.on_device)
        store_relayed(moves, move, run.address, *got);
    moves->arriving -= (uint32_t)*got;
    move_advance(move, (uint32_t)*got);
    if (move->done == move->size) {
        moves->pull_count--;
        finish(move, move->status == STATUS_OK ? relay_wait(&moves->in) : move->status);
    }
    return STATUS_OK;
}
