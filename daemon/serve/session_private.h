/* A session's state. Threads: its owner, except where noted. */
#pragma once

#include "daemon/serve/session.h"

struct session_private {
    struct session *session;
    bool trusted;
    bool admitted;
    bool said_farewell;
    bool has_member_place; /* in place of a client's */
    bool may_be_member; /* it has the cluster's secret, or there is none. Fixed before any lane */
    size_t owed; /* unfinished handshakes have their own bound, so this is charged afterwards */
    size_t charge;
    struct hello hello;
    struct challenge challenge;
    struct timer deadline;

    /* Under the server's sessions_lock. */
    struct list listed;
    bool shaking_hands;

    /* Any thread. */
    struct job end_job;
    struct job farewell_job;
    struct job destroy_job;
    atomic_uint references;
    atomic_bool out_of_descriptors; /* why its handshake has had to make way */

    struct lane *lanes[];
};

/* The session may end during the call. */
void session_send(struct session *session, const struct control *message);
