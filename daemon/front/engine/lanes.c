#include "daemon/front/engine/private.h"

enum status front_lanes_open(struct front_worker *worker, struct error *err)
{
    struct server *server = worker->context.front->server;
    enum status status = local_open(server, worker->host, worker->context.front->user->name,
                                    &worker->turn, &worker->lanes, err);

    if (status == STATUS_LIMIT)
        return FAIL(err, status,
                    "sessions.memory is too small for the lanes between %u workers; raise it, "
                    "or lower workers",
                    server->config.workers);
    return status;
}

void front_lanes_close(struct front_worker *worker)
{
    if (worker->lanes)
        local_close(worker->lanes);
}

void front_lanes_begin_run(struct front_worker *worker)
{
    if (worker->lanes)
        local_begin_run(worker->lanes);
}

bool front_send(struct front_worker *worker, uint32_t owner, const struct wire_op *op)
{
    return local_send(worker->lanes, owner, op);
}

bool front_receive(struct front_worker *worker, uint32_t owner, struct local_reply *reply)
{
    while (local_receive(worker->lanes, owner, reply)) {
        /* The reply to a move comes whenever the move ends, and has no place in the order. */
        if (LIKELY(!(reply->wire.fields & REPLY_MOVED)))
            return true;
        front_transaction_moved(worker, &reply->wire);
    }
    return false;
}

bool front_has_settled(const struct front_worker *worker, uint32_t owner, uint64_t mark)
{
    return local_has_settled(worker->lanes, owner, mark);
}

bool front_watch(struct front_worker *worker, uint32_t owner, uint64_t mark)
{
    return local_watch(worker->lanes, owner, mark);
}

bool front_lanes_take_settled(struct front_worker *worker)
{
    return local_take_settled(worker->lanes);
}

void front_lanes_poll(struct front_worker *worker)
{
    struct local_reply reply;

    for (uint32_t i = 0; worker->lanes && i < worker->context.front->worker_count; i++) {
        bool has_stray_reply = front_receive(worker, i, &reply);

        ASSERT(!has_stray_reply);
    }
}

void front_lanes_flush(struct front_worker *worker)
{
    if (worker->lanes)
        local_flush(worker->lanes);
}
