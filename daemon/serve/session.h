/*
 * The server's end of a session, and what a link must do for it.
 *
 * A link embeds a session in its own structure, and drives it from one loop, the session's
 * owner. It passes control messages both ways, provides each lane's rings, carries reply frames
 * away, and moves large values. The handshake, its deadline and all bounds are the session's.
 */
#pragma once

#include "daemon/base/loop.h"
#include "daemon/bulk/move.h"
#include "proto/link/address.h"
#include "proto/link/rings.h"
#include "proto/memory/region.h"
#include "proto/wire/control.h"
#include "proto/wire/op.h"

struct lane;
struct server;
struct session;

struct session_link {
    enum transport transport;
    bool lossy;    /* requests carry checksums, and replies may be asked for again */
    bool attaches; /* it fills the session's inbox, and sends what carry.h attaches to replies */
    uint64_t park_ns;

    /* On the owner's loop. */

    /* Never waits. A link that cannot send returns false, and the session is ended. */
    bool (*send_control)(struct session *session, struct bytes message);

    /* A message of one of the link's own types, from a client that was welcomed. May be NULL. */
    enum status (*on_control)(struct session *session, struct bytes message, struct error *err);

    /*
     * Provides a lane's memory: sets the bases in lane->rings, whose shapes are given, and
     * lane->address and lane->key. Then calls session_lane_ready(), now or later. The memory
     * must last until destroy().
     */
    void (*open_lane)(struct session *session, struct lane *lane);

    /* Whether ending the session now would lose something that was sent. NULL if it never does. */
    bool (*is_sending)(struct session *session);

    /* The session has ended: stop calling it, and fail the moves under way. Called once. */
    void (*stop)(struct session *session);

    /* Nothing refers to the session any more: free it. Comes after stop(), in a later job. */
    void (*destroy)(struct session *session);

    /* On the lane's worker. */

    /* A reply frame can leave. The link copies it. NULL where the client reads the ring itself. */
    void (*send_reply)(struct lane *lane, struct bytes frame);

    /*
     * Set only by a link whose lanes many clients share, and which therefore never wait: see
     * deferral.h. Says that replies whose marks are at most `settled` may now go to their clients.
     */
    void (*announce_settled)(struct lane *lane, uint64_t settled);

    /* Where the client reads the ring itself: it has frames to read, and sleeps. */
    void (*wake_client)(struct lane *lane);

    struct bulk_link bulk;
};

enum session_state { SESSION_NEW, SESSION_CHALLENGED, SESSION_OPEN, SESSION_ENDED };

struct session {
    const struct session_link *link;
    struct server *server;
    struct loop *owner;
    uint64_t id;
    uint32_t frame_size;
    char peer[ENDPOINT_TEXT_SIZE]; /* for the log */

    /* Links may read these on the owner's loop. */
    enum session_state state;
    struct lane **lanes; /* by worker; NULL until asked for */
    bool carries;        /* its client has FEATURE_CARRY */

    /* Where the client writes values ahead of their puts. It is there once its size is not 0. */
    uint8_t *inbox;
    _Atomic uint32_t inbox_size;

    _Atomic uint64_t moved_ns; /* when any of its lanes last made a move, which keeps holds alive */
    struct session_private *own;
};

struct session_config {
    const struct session_link *link;
    struct loop *owner;
    uint32_t frame_size; /* a power of two, from WIRE_MIN_FRAME to WIRE_MAX_FRAME */
    size_t link_bytes;   /* what the link keeps for it, lanes aside; counts in sessions.memory */
    bool trusted;        /* needs no secret, because file permissions guard it */
    const char *peer;
    /* The user as whom a session inside the daemon acts. NULL or "" is the administrator. */
    const char *user;
};

/*
 * Starts a session that waits for a HELLO. Where too many handshakes are unfinished, the oldest
 * is ended to make room. On failure the link calls nothing else, and destroy() is not called.
 */
enum status session_start(struct session *session, struct server *server,
                          const struct session_config *config, struct error *err);

/* Skips the handshake of a session inside the daemon, and opens a lane at every worker. */
enum status session_open_internal(struct session *session, uint32_t reply_bytes, struct error *err);

/* A message from the client. The session may end during the call. */
void session_receive(struct session *session, struct bytes message);

/* Any thread. Some bytes of the inbox, or NULL if it does not have them all. */
static inline uint8_t *session_inbox_at(struct session *session, uint64_t offset, uint32_t size)
{
    uint32_t whole = atomic_load_explicit(&session->inbox_size, memory_order_acquire);

    return offset < whole && size <= whole - offset ? session->inbox + offset : NULL;
}

/* Finishes open_lane(). refusal is NULL on success. Needed even if the session has ended. */
void session_lane_ready(struct session *session, struct lane *lane, const struct error *refusal);

/* Ends the session, if it has not ended. reason goes to the debug log. */
void session_end(struct session *session, const char *reason);

/* The same from any thread that holds a reference or one of the session's lanes. */
void session_end_soon(struct session *session);

/* Any thread. A reference puts off destroy(). Take one only while another is certain. */
void session_retain(struct session *session);
void session_release(struct session *session);

/* Posts a job to the owner with a new reference, which the job releases. */
void session_post(struct session *session, struct job *job);
