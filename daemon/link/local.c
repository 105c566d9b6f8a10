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
    atomic_bool has_news; /* some end's `settled` has moved */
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
    atomic_store(&local->has_news, true);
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
    .bulk.may_overdraw = true,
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

enum status local_open(struct server *server, struct worker *home, const char *user,
                       struct job *on_replies, struct local **result, struct error *err)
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
                                    .peer = "a front",
                                    .user = user};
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

static bool append(struct end *end, const struct wire_op *op)
{
    if (op->code != OP_GET && op->code != OP_STAT)
        end->may_be_deferring = true;
    return requester_append(&end->requester, op);
}

__attribute__((noinline)) static bool append_to_new_run(struct end *end, uint64_t run,
                                                        const struct wire_op *op)
{
    if (end->may_be_deferring &&
        !requester_append(&end->requester, &(struct wire_op){.code = OP_END_RUN}))
        return false;
    end->may_be_deferring = false;
    end->run = run;
    return append(end, op);
}

bool local_send(struct local *local, uint32_t worker, const struct wire_op *op)
{
    struct end *end = &local->ends[worker];

    if (local->ended)
        return false;
    return end->run == local->run ? append(end, op) : append_to_new_run(end, local->run, op);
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

    /* A group that spans frames has one reply and its note, so `copy` is free by the next. */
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

bool local_receive(struct local *local, uint32_t worker, struct local_reply *reply)
{
    struct wire_reply *wire = &reply->wire;

    reply->mark = 0;
    while (take_reply(local, worker, wire)) {
        if (LIKELY(!(wire->fields & REPLY_HELD)))
            return true;
        if (wire->fields == REPLY_MARK_NOTE) {
            reply->mark = wire->number; /* its reply follows in the same group */
            continue;
        }
        if (wire->fields == REPLY_DEFERRED)
            *wire = (struct wire_reply){.status = STATUS_AGAIN};
        else if (wire->status == STATUS_FULL)
            wire->status = STATUS_AGAIN;
        return true;
    }
    return false;
}

bool local_has_settled(const struct local *local, uint32_t worker, uint64_t mark)
{
    return atomic_load(&local->ends[worker].settled) >= mark;
}

bool local_watch(struct local *local, uint32_t worker, uint64_t mark)
{
    struct wire_op watch = {.code = OP_WATCH_MARK, .options = OP_NUMBER, .number = mark};

    return !local->ended && requester_append(&local->ends[worker].requester, &watch);
}

bool local_take_settled(struct local *local)
{
    return atomic_load(&local->has_news) && atomic_exchange(&local->has_news, false);
}
