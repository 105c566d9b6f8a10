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
    bool has_member_place; /* in place of a client's */
    size_t owed; /* unfinished handshakes have their own bound, so this is charged afterwards */
    size_t charge;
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
    _Atomic(struct lane_private *) last_ready; /* the start of a list that only grows */
    atomic_uint references;
    atomic_bool out_of_descriptors; /* why its handshake has had to make way */

    struct lane *lanes[];
};

/* As an operator would name it, to whom TLS is a link of its own. */
static inline enum transport session_transport(const struct session *session)
{
    return session->own->transcript.is_bound ? TRANSPORT_TLS : session->link->transport;
}

/* The session may end during the call. */
void session_send(struct session *session, const struct control *message);
