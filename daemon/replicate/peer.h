/*
 * A session with another member, driven from one of the daemon's loops. It is libkvd's session, so
 * there is one client of the protocol. Nothing here waits, and nothing dials again by itself.
 *
 * Threads: the loop's.
 */
#pragma once

#include "client/lib/session/session.h"
#include "daemon/base/loop.h"
#include "proto/placement/slots.h"

struct peer {
    /* The owner sets these three, and zeroes the rest. */
    struct loop *loop;
    struct session_group *group;
    /* A call has come back, with its status in its op. It must not call the peer. */
    void (*returned)(struct peer *peer, struct call *call, bool answered);

    struct client_session *session;
    bool ended;         /* the session or the dial has failed, and the owner must close it */
    struct error cause; /* of the last end */
    uint64_t due_ns;    /* when peer_poll() next has work, if no packet comes */

    struct session_sink sink;
    struct watch watch;
    bool has_news;
    uint64_t thorough_ns;
    char name[WIRE_NAME_SIZE];
};

/* What the peers of one thread share. It must outlive them, and buffers_close() ends it. */
enum status peer_open_group(struct session_group *group, struct environment *environment,
                            const struct credentials *credentials, struct error *err);

/* Starts a session. A failure shows as `ended`, now or later. */
void peer_dial(struct peer *peer, const struct slot_member *member);

static inline bool peer_is_open(const struct peer *peer)
{
    return peer->session && !peer->ended;
}

/* Gives back all calls. The peer may then be dialled again. */
void peer_close(struct peer *peer);

/* These are for one that is open. The poll sends, receives, and says whether anything came. */
void peer_submit(struct peer *peer, struct call *call);
bool peer_poll(struct peer *peer, uint64_t now_ns);

/* Before the loop sleeps. False if work came meanwhile. */
bool peer_arm(struct peer *peer);
