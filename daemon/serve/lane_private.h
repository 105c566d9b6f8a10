/* A lane's state. Threads: the lane's worker, except where noted. */
#pragma once

#include "daemon/serve/lane.h"
#include "daemon/serve/users.h"
#include "daemon/serve/worker_private.h"
#include "proto/link/packer.h"

/* Why a lane's next operation cannot run yet. */
enum stall {
    STALL_NONE,
    STALL_CLIENT, /* the reply ring is full */
    STALL_STORE   /* the partition is making room */
};

/* What a halted lane needs before its session may end. The highest of a session's lanes counts. */
enum parting {
    PARTING_DONE,
    PARTING_OWES_REPLIES, /* the session should last a while beyond the farewell */
    PARTING_COPIES,       /* the farewell must wait, or its client would find a buffer still lent */
    PARTING_IN_DOUBT      /* an operation is half done, so no farewell would be true */
};

struct lane_private {
    struct lane base;

    const struct session_link *link;
    struct worker_private *worker;
    struct list polled;
    uint64_t session_id;
    uint64_t active_ns;
    uint32_t executed;  /* the last request frame that has run whole */
    uint32_t resume_at; /* how much of the next group has run */
    uint32_t cleared;   /* the keys that a stalled clear has deleted so far */
    enum stall stall;
    bool listed; /* it has had its one scan or clear of this turn */
    bool halted; /* it runs nothing more, because it is broken or the server is stopping */
    bool broken;
    bool closing;
    bool parked;

    struct carry_limits carries; /* as granted; the session's owner sets them */

    const struct user *user;
    const struct rule *rule;  /* the user's, as of this turn's frames */
    struct user_tally *tally; /* the user's, at this worker */
    _Atomic uint64_t ops;     /* any thread may read this, and the holder's meter */
    uint64_t denials;
    uint64_t metered_bytes; /* how many bytes of its replies the meter has counted */

    struct packer replies;
    uint32_t published;
    uint32_t waiting_seq;  /* reply frames up to this leave once waiting_mark has settled */
    uint64_t waiting_mark; /* 0 while no frame waits */
    uint64_t mark;         /* the highest of any change that its replies have seen */

    /* In a managed cluster. */
    uint32_t epoch;         /* of the map by which its client routes */
    uint32_t handle_serial; /* its session's place among those of that handle */
    uint64_t handle;        /* or 0 */
    bool from_member; /* its replies then wait only for the disk, and never for another node */

    /* For a lane that never waits, which is a front's: see deferral.h. */
    uint64_t announced; /* the last settled mark that the link was told */
    bool deferring;     /* until the next OP_END_RUN */
    uint64_t stalled_since_ns;
    uint64_t puts_when_deferred; /* one more than the worker's count of puts at that time, or 0 */

    uint32_t woken_sleep; /* the client's sleep that we have ended */
    uint32_t parks;
    struct lane_private *same_bucket;

    /* The worker sets these once the server has halted it, and the session's owner reads them. */
    uint32_t last_reply;
    _Atomic(enum parting) parting;

    /* The session's owner sets or posts these. */
    bool ready;
    size_t charge;
    struct lane_private *ready_before; /* another of the session's, or NULL */
    struct job attach_job;
    struct job wake_job;
    struct job close_job;
};

static inline struct lane_private *lane_private(struct lane *lane)
{
    return CONTAINER_OF(lane, struct lane_private, base);
}

static inline bool lane_never_waits(const struct lane_private *lane)
{
    return lane->link->announce_settled != NULL;
}

/* From the session's owner. A lane that was attached gives its reference back once closed. */
void lane_attach(struct lane_private *lane);
void lane_close(struct lane_private *lane);

/* Notes work on the lane, and polls it for the whole park time. */
void lane_activate(struct lane_private *lane);

/* Runs and answers nothing more on the lane, and ends its session. */
void lane_end_session(struct lane_private *lane);

/* The same for a client that broke the protocol. */
void lane_break(struct lane_private *lane, const char *reason);

/* Takes the client's word for the reply frames that it is done with. */
void lane_take_ack(struct lane_private *lane, uint32_t ack);

/* Makes room for a reply in a new frame. False if the ring is full, or no frame holds so much. */
bool lane_open_frame(struct lane_private *lane, size_t size);

/* Seals the open reply frame, and lets go all that may leave. */
void lane_flush(struct lane_private *lane);

/* Ends a lane's turn, and may park it. Returns whether it needs the worker to keep polling. */
bool lane_end_turn(struct lane_private *lane);
