/*
 * Ends all sessions when the server stops, so that their clients know which operations have run.
 * The lanes serve on while large values are being read, and then halt. Each session sends a
 * farewell that names its lanes' last replies, and lasts until those have left.
 *
 * The stopping thread drives this, by asking the workers and the sessions' owners again and again.
 */
#include "daemon/bulk/holds.h"
#include "daemon/serve/admission.h"
#include "daemon/serve/lane_private.h"
#include "daemon/serve/server_private.h"
#include "daemon/serve/session_private.h"
#include "proto/base/clock.h"

#define ASK_EVERY_NS NS_PER_MS
#define READ_PATIENCE_NS (2 * NS_PER_S)
#define REPLY_PATIENCE_NS NS_PER_S
/* A client that waits for a lost reply asks for it at least twice in this time. */
#define SILENT_AFTER_NS (500 * NS_PER_MS)

struct read_search {
    const struct worker_private *worker;
    bool found;
};

static void search_reads(void *context)
{
    struct read_search *search = context;

    for (size_t i = 0; i < WORKER_LANE_BUCKETS; i++)
        for (struct lane_private *lane = search->worker->lanes[i]; lane; lane = lane->same_bucket)
            search->found |= holds_are_being_read(&lane->base.holder);
}

static bool is_being_read(struct server *server)
{
    struct read_search search = {0};

    for (uint32_t i = 0; i < server->config.workers && !search.found; i++) {
        search.worker = worker_private(server->workers[i]);
        loop_call(&server->workers[i]->loop, search_reads, &search);
    }
    return search.found;
}

static enum parting parting_of(const struct lane_private *lane)
{
    bool may_have_lost = lane->link->lossy && seq_after(lane->last_reply, lane->replies.acked) &&
                         lane->worker->base.now_ns < lane->active_ns + SILENT_AFTER_NS;

    if (lane->cleared > 0)
        return PARTING_IN_DOUBT;
    if (lane->link->bulk.borrow && holds_are_moving(&lane->base.holder))
        return PARTING_COPIES;
    return may_have_lost || seq_after(lane->last_reply, lane->published) ? PARTING_OWES_REPLIES
                                                                         : PARTING_DONE;
}

/* Halts a worker's lanes, or finds out how far they have come since. */
static void halt_lanes(void *context)
{
    struct worker_private *worker = context;

    for (size_t i = 0; i < WORKER_LANE_BUCKETS; i++) {
        for (struct lane_private *lane = worker->lanes[i]; lane; lane = lane->same_bucket) {
            if (!worker->halted)
                lane->last_reply = lane->replies.sealed + packer_is_open(&lane->replies);
            lane->halted = true;
            atomic_store(&lane->parting, parting_of(lane));
        }
    }
    worker->halted = true;
}

static void take_leave(struct session *session)
{
    struct control message = {.type = CONTROL_FAREWELL,
                              .farewell.workers = session->server->config.workers};
    enum parting parting = PARTING_DONE;

    for (uint32_t i = 0; i < message.farewell.workers; i++) {
        if (!session->lanes[i])
            continue;
        enum parting its = atomic_load(&lane_private(session->lanes[i])->parting);
        parting = MAX(parting, its);
        message.farewell.last_replies[i] = lane_private(session->lanes[i])->last_reply;
    }
    if (parting < PARTING_COPIES && !session->own->said_farewell) {
        session->own->said_farewell = true;
        session_send(session, &message);
    }
    if (session->state == SESSION_ENDED || parting == PARTING_OWES_REPLIES ||
        parting == PARTING_COPIES)
        return;
    if (!session->link->is_sending || !session->link->is_sending(session))
        session_end(session, "the server is stopping");
}

static void take_leave_now(struct job *job)
{
    struct session *session = CONTAINER_OF(job, struct session_private, farewell_job)->session;

    if (session->state != SESSION_ENDED)
        take_leave(session);
    session_release(session);
}

static bool understands_farewell(const struct session *session)
{
    return (session->own->transcript.hello.features & FEATURE_FAREWELL) != 0;
}

static void end_soon(struct session *session, void *unused)
{
    (void)unused;
    session_end_soon(session);
}

static void end_unless_it_understands(struct session *session, void *unused)
{
    (void)unused;
    if (!understands_farewell(session))
        session_end_soon(session);
}

static void take_leave_soon(struct session *session, void *unused)
{
    struct job *job = &session->own->farewell_job;

    (void)unused;
    if (!understands_farewell(session))
        return;
    if (!job->run)
        job->run = take_leave_now;
    session_post(session, job);
}

/* Returns false instead if the time is up, or if no thread would get anything done meanwhile. */
static bool wait_a_moment(const struct server *server, uint64_t deadline_ns)
{
    if (!server->control.has_thread || clock_now_ns() >= deadline_ns)
        return false;
    nanosleep(&(struct timespec){.tv_nsec = ASK_EVERY_NS}, NULL);
    return true;
}

static void run_loops_here(struct server *server)
{
    loop_run_jobs(&server->control);
    for (uint32_t i = 0; i < server->config.workers; i++)
        worker_turn(server->workers[i], server->config.now_ns(), server->config.unix_ms());
    loop_run_jobs(&server->slow);
}

static bool has_sessions(const struct server *server)
{
    return atomic_load(&server_private(server)->undestroyed) > 0;
}

void server_end_sessions(struct server *server)
{
    admission_close(server);
    admission_visit(server, end_unless_it_understands, NULL);

    uint64_t deadline_ns = clock_now_ns() + READ_PATIENCE_NS;
    while (is_being_read(server) && wait_a_moment(server, deadline_ns))
        continue;

    deadline_ns = clock_now_ns() + REPLY_PATIENCE_NS;
    do {
        for (uint32_t i = 0; i < server->config.workers; i++)
            loop_call(&server->workers[i]->loop, halt_lanes, worker_private(server->workers[i]));
        admission_visit(server, take_leave_soon, NULL);
    } while (has_sessions(server) && wait_a_moment(server, deadline_ns));

    admission_visit(server, end_soon, NULL);
    while (has_sessions(server))
        if (!wait_a_moment(server, NEVER))
            run_loops_here(server);
}
