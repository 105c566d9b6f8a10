/* The worker's end of a lane. Threads: the lane's worker, except where noted. */
#pragma once

#include "daemon/serve/session.h"
#include "proto/link/packer.h"

struct holds;
struct worker;

/* Why a lane's next operation cannot run yet. */
enum stall {
    STALL_NONE,
    STALL_CLIENT, /* the reply ring is full */
    STALL_STORE   /* the store or the journal is making room */
};

struct lane {
    /* Fixed once the lane is ready. Links read these, and open_lane() sets the last four. */
    struct session *session;
    struct worker *worker;
    uint32_t index; /* the worker's */
    struct rings rings;
    uint64_t address;
    uint32_t key;
    void *link_state;

    /* The owner's. */
    bool ready;

    /* The rest is the worker's own. */
    _Alignas(CACHE_LINE) const struct session_link *link;
    struct list polled;
    uint64_t session_id;
    uint64_t active_ns;
    uint32_t executed;  /* the last request frame that has run whole */
    uint32_t resume_at; /* how much of the next group has run */
    uint32_t cleared;   /* the keys that a stalled clear has deleted so far */
    enum stall stall;
    bool listed; /* it has had its one scan or clear of this turn */
    bool broken;
    bool closing;
    bool parked;
    struct packer replies;
    uint32_t published;
    uint32_t waiting_seq; /* reply frames up to this leave once waiting_mark is on disk */
    uint64_t waiting_mark;
    uint32_t woken_sleep; /* the client's sleep that we have ended */
    uint32_t parks;
    struct lane *same_bucket;
    struct holds *holds;
    uint32_t borrowed; /* pieces; the link keeps count */
    size_t charge;
    struct job attach_job;
    struct job wake_job;
    struct job close_job;
};

/* From the session's owner, until the session ends: has the worker poll the lane again. */
void lane_wake(struct lane *lane);

/* Takes a FRAME_WAKE or FRAME_RESEND. One for a session that has no lane here is ignored. */
void lane_take_nudge(struct worker *worker, const struct frame_header *nudge);

/* The rest is for daemon/serve alone. */

/* From the session's owner. A lane that was attached gives its reference back once closed. */
void lane_attach(struct lane *lane);
void lane_close(struct lane *lane);

/* Notes work on the lane, and polls it for the whole park time. */
void lane_activate(struct lane *lane);

/* Ends the session of a client that broke the protocol. */
void lane_break(struct lane *lane, const char *reason);

/* Takes the client's word for the reply frames that it is done with. */
void lane_take_ack(struct lane *lane, uint32_t ack);

/* Seals the open reply frame, and lets go all that may leave. */
void lane_flush(struct lane *lane);

/* Ends a lane's turn, and may park it. Returns whether it needs the worker to keep polling. */
bool lane_end_turn(struct lane *lane);

/* One of the lane's moves is back. The lane may be gone after the call. */
void lane_move_returned(struct lane *lane);
