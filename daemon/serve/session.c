/* A session's life, from its start to its end. session_control.c has its messages. */
#include "daemon/serve/session.h"

#include <stdio.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/base/process.h"
#include "daemon/serve/admission.h"
#include "daemon/serve/lane_private.h"
#include "daemon/serve/server_private.h"
#include "daemon/serve/session_private.h"
#include "proto/base/clock.h"

enum { HANDSHAKE_LIMIT_S = 10 };

void session_count(struct session *session, int64_t change)
{
    struct counters *counters = &session->server->counters;
    enum transport transport = session->link->transport;

    if (session->own->transcript.is_bound)
        counter_add_shared(&counters->sessions_tls, change);
    counter_add_shared(transport == TRANSPORT_SHM    ? &counters->sessions_shm
                       : transport == TRANSPORT_RDMA ? &counters->sessions_rdma
                                                     : &counters->sessions_tcp,
                       change);
}

void session_free_lane(struct server *server, struct lane *lane)
{
    server_refund(server, lane_private(lane)->charge);
    counter_add_shared(&server->counters.lanes, -1);
    free(lane_private(lane));
}

static void destroy(struct job *job)
{
    struct session_private *own = CONTAINER_OF(job, struct session_private, destroy_job);
    struct session *session = own->session;
    struct server *server = session->server;

    ASSERT(session->state == SESSION_ENDED);
    free(session->inbox);
    /* The link frees the session itself, and may look at its lanes first. */
    session->link->destroy(session);
    for (uint32_t i = 0; i < server->config.workers; i++)
        if (own->lanes[i])
            session_free_lane(server, own->lanes[i]);
    server_refund(server, own->charge);
    user_release(own->user);
    free(own);
    atomic_fetch_sub(&server_private(server)->undestroyed, 1);
}

void session_retain(struct session *session)
{
    unsigned before = atomic_fetch_add(&session->own->references, 1);

    ASSERT(before > 0);
}

void session_release(struct session *session)
{
    if (atomic_fetch_sub(&session->own->references, 1) == 1)
        loop_post(session->owner, &session->own->destroy_job);
}

void session_end(struct session *session, const char *reason)
{
    if (session->state == SESSION_ENDED)
        return;
    log_debug("%s session of %s ended: %s", transport_name(session->link->transport), session->peer,
              reason);
    session->state = SESSION_ENDED;
    loop_cancel_timer(&session->own->deadline);
    admission_leave(session);
    if (session->own->admitted) {
        session_count(session, -1);
        if (session->own->has_member_place)
            admission_return_member_place(session->server);
        else
            admission_return_place(session->server, session->link->transport);
    }
    session->link->stop(session);
    for (uint32_t i = 0; i < session->server->config.workers; i++)
        if (session->lanes[i] && lane_private(session->lanes[i])->ready)
            lane_close(lane_private(session->lanes[i]));
    session_release(session);
}

void session_send(struct session *session, const struct control *message)
{
    uint8_t buffer[WIRE_MAX_CONTROL];

    if (session->state != SESSION_ENDED && session->link->send_control &&
        !session->link->send_control(session, control_encode(buffer, message)))
        session_end(session, "it does not read its messages");
}

static void end_now(struct job *job)
{
    struct session *session = CONTAINER_OF(job, struct session_private, end_job)->session;

    if (atomic_load(&session->own->out_of_descriptors)) {
        struct control refusal = {.type = CONTROL_REFUSAL};

        process_out_of_descriptors(&refusal.refusal);
        log_warning("refused a client from %s: %s", session->peer, refusal.refusal.text);
        session_send(session, &refusal);
    }
    session_end(session, "the server ended it");
    session_release(session);
}

void session_post(struct session *session, struct job *job)
{
    session_retain(session);
    if (!loop_post(session->owner, job))
        session_release(session);
}

void session_end_soon(struct session *session)
{
    session_post(session, &session->own->end_job);
}

static void end_late_handshake(struct timer *timer)
{
    session_end(CONTAINER_OF(timer, struct session_private, deadline)->session,
                "its handshake took too long");
}

enum status session_start(struct session *session, struct server *server,
                          const struct session_config *config, struct error *err)
{
    size_t size = sizeof *session->own + server->config.workers * sizeof(void *);

    *session = (struct session){
        .link = config->link,
        .server = server,
        .owner = config->owner,
        .frame_size = config->frame_size,
    };
    snprintf(session->peer, sizeof session->peer, "%s", config->peer);
    if (!server->config.random(&session->id, sizeof session->id))
        return FAIL(err, STATUS_SYSTEM, "the server has no source of randomness");
    session->own = calloc(1, size);
    if (!session->own)
        return FAIL(err, STATUS_NO_MEMORY, "the server is out of memory");
    *session->own = (struct session_private){
        .session = session,
        .trusted = config->trusted,
        .owed = config->link_bytes + size,
        .deadline.fire = end_late_handshake,
        .end_job.run = end_now,
        .destroy_job.run = destroy,
        .references = 1,
    };
    session->lanes = session->own->lanes;
    if (!admission_enter(session)) {
        free(session->own);
        return FAIL(err, STATUS_UNAVAILABLE, "kvd is stopping");
    }
    session->own->user = users_find(server, config->user ? config->user : "", NULL);
    loop_set_timer(session->owner, &session->own->deadline,
                   server->config.now_ns() + HANDSHAKE_LIMIT_S * NS_PER_S);
    return STATUS_OK;
}
