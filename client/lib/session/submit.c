/* Takes each operation to its worker's lane. */
#include "client/lib/session/lane_private.h"

/* For an operation that is valid, in a session that is open. */
static void submit_to(struct client_session *session, kvd_op *op, uint32_t worker)
{
    if (!session->lanes[worker])
        session->lanes[worker] = client_lane_open(session, worker);
    if (session->lanes[worker])
        client_lane_submit(session->lanes[worker], op);
    else
        client_session_complete(session, op, STATUS_NO_MEMORY);
}

static uint32_t worker_for(const kvd_op *op, uint32_t workers)
{
    const struct call *call = call_of(op);

    if (workers == 1)
        return 0;
    if (call && call->worker != CALL_OWNER_OF_KEY)
        return call->worker % workers;
    return placement_worker(placement_hash(call ? call->request.key : request_key(op)), workers);
}

static void submit_valid(struct client_session *session, kvd_op *op)
{
    if (session->link)
        submit_to(session, op, worker_for(op, session->workers));
    else
        op_queue_push(&session->waiting, op);
}

void client_session_start_waiting(struct client_session *session)
{
    for (kvd_op *op; session->link && (op = op_queue_pop(&session->waiting));)
        submit_valid(session, op);
}

static bool has_ended(const struct client_session *session)
{
    return !session->link && !session->dialer;
}

/* The slow ways are not inlined, so that they cost the plain operations no registers. */
__attribute__((noinline)) static void submit_unchecked(struct client_session *session, kvd_op *op)
{
    enum status status = request_prepare(op);

    if (status == STATUS_OK)
        submit_valid(session, op);
    else
        client_session_complete(session, op, status);
}

static inline bool is_plain(const struct client_session *session, const kvd_op *op)
{
    return request_is_plain(op) && *session->device_buffers == 0;
}

static struct client_lane *lane_for(const struct client_session *session, uint64_t hash)
{
    return session->link ? session->lanes[placement_worker(hash, session->workers)] : NULL;
}

size_t client_session_submit(struct client_session *session, kvd_op *const *ops, size_t count)
{
    size_t taken = 0;

    if (UNLIKELY(has_ended(session)))
        return 0;
    while (taken < count) {
        kvd_op *op = ops[taken++];
        struct client_lane *lane = NULL;

        op->status = KVD_PENDING;
        if (LIKELY(is_plain(session, op))) {
            lane = session->only_lane ? session->only_lane
                                      : lane_for(session, placement_hash(request_key(op)));
            if (LIKELY(lane && lane->clear && client_lane_write_plain(lane, op)))
                continue;
        }
        if (lane)
            client_lane_submit(lane, op);
        else
            submit_unchecked(session, op);
        if (UNLIKELY(has_ended(session)))
            break;
    }
    client_session_deliver(session);
    return taken;
}

__attribute__((noinline)) static void submit_slowly(struct client_session *session, kvd_op *op,
                                                    uint64_t hash)
{
    enum status status = request_is_plain(op) ? STATUS_OK : request_prepare(op);

    if (status != STATUS_OK)
        client_session_complete(session, op, status);
    else if (session->link)
        submit_to(session, op, placement_worker(hash, session->workers));
    else
        op_queue_push(&session->waiting, op);
    client_session_deliver(session);
}

void client_session_submit_hashed(struct client_session *session, kvd_op *op, uint64_t hash)
{
    struct client_lane *lane = session->only_lane ? session->only_lane : lane_for(session, hash);

    op->status = KVD_PENDING;
    if (UNLIKELY(!lane || !lane->clear || !is_plain(session, op) ||
                 !client_lane_write_plain(lane, op)))
        submit_slowly(session, op, hash);
}

void client_session_submit_call(struct client_session *session, struct call *call)
{
    call->op.type = CALL_TYPE;
    call->op.status = KVD_PENDING;
    call->op.key = call->request.key.data;
    call->op.key_size = call->request.key.size;
    submit_valid(session, &call->op);
    client_session_deliver(session);
}
