/* A session's state. Threads: its owner, except where noted. */
#pragma once

#include "daemon/serve/session.h"
#include "daemon/serve/users.h"
#include "proto/auth/proof.h"

struct session_private {
    struct session *session;
    bool trusted;
    bool admitted;
    bool said_farewell;
    bool has_member_place; /* it counts among the members' sessions, and not in sessions.max */
    size_t owed;   /* the memory to charge once it opens, since handshakes have their own bound */
    size_t charge; /* what it has taken of sessions.memory, apart from its lanes */
    struct timer deadline;

    /* Fixed once it is open, so that any thread may read them. */
    struct transcript transcript;
    struct user *user;
    bool is_member;     /* it has said that it is another node, and has the cluster's secret */
    bool may_be_member; /* it is the administrator by that secret, or there is none */
    uint64_t serial;
    uint64_t opened_ns;

    /* Under the server's sessions_lock. */
    struct list listed;
    bool shaking_hands;

    /* Any thread. */
    struct job end_job;
    struct job farewell_job;
    struct job destroy_job;
    _Atomic(struct lane_private *) last_ready; /* the head of the list of its ready lanes */
    atomic_uint references;
    atomic_bool out_of_descriptors; /* its handshake is being ended to free a descriptor */

    struct lane *lanes[];
};

/* The transport to show in logs and lists, where TLS counts as different from TCP. */
static inline enum transport session_transport(const struct session *session)
{
    return session->own->transcript.is_bound ? TRANSPORT_TLS : session->link->transport;
}

/* Adds to the counters of open sessions, or takes from them. */
void session_count(struct session *session, int64_t change);

/* Frees a lane that no worker knows, and gives its memory back to sessions.memory. */
void session_free_lane(struct server *server, struct lane *lane);

/* The session may end during the call. */
void session_send(struct session *session, const struct control *message);
