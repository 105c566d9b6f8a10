#include "daemon/link/local.h"

#include <stdlib.h>

#include "daemon/bulk/copy.h"
#include "daemon/link/in_process.h"
#include "daemon/serve/deferral.h"
#include "proto/link/requester.h"

/* Every worker may be a home, so there are workers squared lanes. They share this much each. */
enum { REPLY_BYTES_A_HOME = 1 << 20 };

struct end {
    struct requester requester;
    struct group reading;
    size_t reading_at;
    uint64_t noted_mark;      /* for the next reply */
    uint64_t run;             /* that was last sent here */
    bool may_be_deferring;    /* that run had an operation which can be deferred */
    _Atomic uint64_t settled; /* the worker sets this */
};

struct local {
    struct session session;
    struct job *on_replies;
    bool ended;
    uint32_t workers;
    uint64_t run;
    uint64_t mark;
    uint8_t copy[RING_COLLECT_SIZE];
    struct end ends[];
};

static void announce_reply(struct lane *lane, struct bytes frame)
{
    (void)frame;
    loop_post(lane->session->owner, CONTAINER_OF(lane->session, struct local, session)->on_replies);
}

static void announce_settled(struct lane *lane, uint64_t settled)
{
    struct local *local = CONTAINER_OF(lane->session, struct local, session);

    atomic_store(&local->ends[lane->index].settled, settled);
    loop_post(lane->session->owner, local->on_replies);
}

static enum status borrow(struct holder *holder, const struct piece *piece, struct region *memory)
{
    (void)holder;
    *memory = (struct region){.address = piece->address, .size = piece->size, .fd = -1};
    return STATUS_OK;
}

static void stop(struct session *session)
{
    CONTAINER_OF(session, struct local, session)->ended = true;
}

static const struct session_link local_link = {
    .transport = TRANSPORT_LOCAL,
    .park_ns = IN_PROCESS_PARK_NS,
    .open_lane = in_process_open_lane,
    .stop = stop,
    .destroy = in_process_free_lanes,
    .send_reply = announce_reply,
    .announce_settled = announce_settled,
    .bulk.start_move = copy_start,
    .bulk.borrow = borrow,
};

/* Gives back what a session that never served has taken. No loop has a thread yet. */
static void abandon(struct local *local)
{
    struct server *server = local->session.server;

    session_end(&local->session, "it could not be opened");
    for (uint32_t i = 0; i < local->workers; i++)
        loop_run_jobs(&server->workers[i]->loop);
    loop_run_jobs(local->session.owner);
}

enum status local_open(struct server *server, struct worker *home, struct job *on_replies,
                       struct local **result, struct error *err)
{
    uint32_t workers = server->config.workers;
    size_t size = sizeof(struct local) + workers * sizeof(struct end);
    struct local *local = calloc(1, size);
    if (!local)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a front's session");

    local->on_replies = on_replies;
    local->workers = workers;
    struct session_config config = {.link = &local_link,
                                    .owner = &home->loop,
                                    .frame_size = WIRE_MAX_FRAME,
                                    .link_bytes = size,
                                    .trusted = true,
                                    .peer = "a front"};
    enum status status = session_start(&local->session, server, &config, err);
    if (status == STATUS_OK) {
        status = session_open_internal(&local->session, REPLY_BYTES_A_HOME / workers, err);
        if (status != STATUS_OK)
            abandon(local);
    }
    if (status != STATUS_OK) {
        free(local);
        return status;
    }
    for (uint32_t i = 0; i < workers; i++)
        requester_init(&local->ends[i].requester, &local->session.lanes[i]->rings,
                       local->session.id, i, REQUESTER_SHARED);
    *result = local;
    return STATUS_OK;
}

void local_close(struct local *local)
{
    if (!local->ended)
        abandon(local);
    free(local);
}

void local_begin_run(struct local *local)
{
    local->run++;
}

bool local_send(struct local *local, uint32_t worker, const struct wire_op *op)
{
    struct end *end = &local->ends[worker];

    if (local->ended)
        return false;
    if (end->may_be_deferring && end->run != local->run) {
        if (!requester_append(&end->requester, &(struct wire_op){.code = OP_END_RUN}))
            return false;
        end->may_be_deferring = false;
    }
    end->run = local->run;
    end->may_be_deferring |= op->code != OP_GET && op->code != OP_STAT;
    return requester_append(&end->requester, op);
}

void local_flush(struct local *local)
{
    for (uint32_t i = 0; i < local->workers && !local->ended; i++) {
        struct requester *requester = &local->ends[i].requester;
        requester_seal(requester);
        if (!requester_has_sealed(requester) && !requester_owes_ack(requester))
            continue;
        while (requester_has_sealed(requester))
            requester_publish(requester);
        in_process_acknowledge(local->session.lanes[i], requester_give_ack(requester));
    }
}

static bool take_reply(struct local *local, uint32_t worker, struct wire_reply *reply)
{
    struct end *end = &local->ends[worker];

    /* A group that spans frames has one reply, so `copy` is free again by the next call. */
    while (!local->ended && end->reading_at == end->reading.payload.size) {
        requester_finish(&end->requester, &end->reading);
        if (requester_peek(&end->requester, local->copy, &end->reading) != STATUS_OK)
            return false;
        end->reading_at = 0;
    }
    if (local->ended)
        return false;
    const struct bytes *payload = &end->reading.payload;
    end->reading_at += reply_decode(
        bytes_of(payload->data + end->reading_at, payload->size - end->reading_at), reply);
    return true;
}

bool local_receive(struct local *local, uint32_t worker, struct wire_reply *reply)
{
    struct end *end = &local->ends[worker];

    /* A note may arrive in an earlier frame than the reply that it belongs to. */
    while (take_reply(local, worker, reply)) {
        if (UNLIKELY(reply->fields == REPLY_MARK_NOTE)) {
            end->noted_mark = reply->number;
            continue;
        }
        bool in_line = reply->status == STATUS_FULL && reply->fields == REPLY_HELD;
        if (UNLIKELY(reply->fields == REPLY_DEFERRED || in_line))
            *reply = (struct wire_reply){.status = STATUS_AGAIN};
        local->mark = 0;
        if (!(reply->fields & REPLY_MOVED)) {
            local->mark = end->noted_mark;
            end->noted_mark = 0;
        }
        return true;
    }
    return false;
}

uint64_t local_mark(const struct local *local)
{
    return local->mark;
}

bool local_has_settled(const struct local *local, uint32_t worker, uint64_t mark)
{
    return atomic_load(&local->ends[worker].settled) >= mark;
}
