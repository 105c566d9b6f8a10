/* A session, as the files of this folder see it. */
#pragma once

#include "client/lib/session/session.h"
#include "proto/base/list.h"

enum { STAGING_SLOTS = 8, STAGING_SLOT_SIZE = 256 << 10 };

enum share_state { SHARE_NONE, SHARE_PENDING, SHARE_READY, SHARE_REFUSED };

/* How this session's node reaches one buffer. */
struct shared_buffer {
    enum share_state state;
    struct share share;
};

/* The buffer through which values move when the node cannot reach the caller's memory. */
struct staging {
    struct exposed memory; /* its address is 0 until it is first needed */
    struct shared_buffer shared;
    struct gpu *pinned_for; /* the GPU that was asked to pin it */
    uint32_t used;          /* a bit for each slot */
};

enum { INBOX_PARTS = WIRE_INBOX_SIZE / WIRE_MAX_ATTACHED };

enum inbox_state { INBOX_UNUSED, INBOX_WANTED, INBOX_ASKED, INBOX_ANSWERED };

/* The node's memory for attached puts. A part is used again once all of its puts have replies. */
struct inbox {
    enum inbox_state state;
    uint32_t part_size; /* 0 unless the node has granted any */
    uint32_t part;      /* that is being filled, */
    uint32_t used;      /* and how far */
    uint32_t users[INBOX_PARTS];
};

/* What the link's flow() said at the last look, and when each count was last seen to have grown. */
struct flow_record {
    struct link_flow counts;
    uint64_t looked_ns;
    uint64_t moved_ns;
    uint64_t queued_ns;
};

struct client_session {
    struct client_lane *only_lane; /* where the node has one worker, no key needs hashing */
    const uint32_t *device_buffers;
    struct op_queue done; /* completed, and not yet handed to the sink */
    size_t done_count;
    struct session_group *group;
    struct session_sink *sink;

    /* While it is open. */
    struct link *link;
    uint64_t id;
    uint32_t workers;
    uint32_t frame_size;
    uint64_t park_ns;
    struct client_lane **lanes; /* by worker; each is made at its first use */
    struct list active;         /* the lanes that wait for something */
    bool unflushed;
    bool expects_control; /* so every receive is a thorough one */
    uint32_t watched;     /* the events for which the owner watches the link */
    uint32_t sleeps;
    uint32_t asleep;              /* while it is armed, an odd number that differs each time */
    uint64_t progress_ns;         /* when any lane last made progress */
    struct shared_buffer *shares; /* by buffer_id(); made at the first use */
    struct staging staging;
    struct inbox inbox;
    struct flow_record flow;
    bool had_farewell;

    /* While it dials. */
    struct dialer *dialer;
    int dialer_fd;
    uint64_t dial_deadline_ns;
    struct op_queue waiting;

    struct error refusal;
};

static inline uint64_t client_session_now_ns(const struct client_session *session)
{
    return environment_now_ns(session->group->environment);
}

/* The link has something queued, which leaves at its next flush. */
static inline void client_session_note_queued(struct client_session *session)
{
    session->group->unflushed += !session->unflushed;
    session->unflushed = true;
}

static inline void client_session_complete(struct client_session *session, kvd_op *op,
                                           enum status status)
{
    op->status = (int32_t)status;
    if (UNLIKELY(status == STATUS_WRONG_OWNER || op->type == CALL_TYPE))
        session->group->notable = true;
    op_queue_push(&session->done, op);
    session->done_count++;
}

/* Every call of session.h that can complete an operation ends with this. */
static inline void client_session_deliver(struct client_session *session)
{
    size_t count = session->done_count;

    if (count == 0)
        return;
    session->done_count = 0;
    session->sink->complete(session->sink, &session->done, count);
}

/* session.c */

/* Hands an operation back from a session that is ending for this cause. */
void client_session_abandon(struct client_session *session, kvd_op *op, enum op_reach reach,
                            enum status cause);

/* Takes the result of the dial. Returns false if there is none yet. */
bool client_session_take_dial(struct client_session *session);

/* Ends a dial that has overrun its deadline. Returns when to call again. */
uint64_t client_session_run_dial_timer(struct client_session *session, uint64_t now_ns);

/* Has the owner watch the link for room to write too, while the link has none. */
void client_session_watch_output(struct client_session *session);

/* farewell.c */

/* Returns false, and changes nothing, if the farewell does not fit this session's workers. */
bool client_session_take_farewell(struct client_session *session, const struct farewell *farewell);

/* After a farewell: ends the session unless replies are still on their way. Returns if it has. */
bool client_session_part(struct client_session *session);

/* Ends a session after a call to its link has failed, but first takes what had arrived. */
void client_session_lose_link(struct client_session *session, const struct error *cause);

/* submit.c */

/* Gives the operations that waited for the dial to their lanes, for as long as the link lasts. */
void client_session_start_waiting(struct client_session *session);

/* shares.c */

/* The pieces of one move, as far as they have been listed. */
struct move_plan {
    struct encoder list;
    struct rail_choice choice; /* on a link with rails, the first piece chooses it */
};

/*
 * Adds part of a buffer to a move's list, and shares the buffer first if need be. STATUS_PENDING
 * and STATUS_AGAIN are as for a link's share(). STATUS_UNSUPPORTED: the node cannot reach it, and
 * buffers_error() says why. Any other failure is the link's.
 */
enum status shared_buffer_reach(struct client_session *session, const struct buffer *buffer,
                                kvd_piece part, struct move_plan *plan, struct error *err);

/* The same for the first bytes of a slot of the staging buffer, which it makes if need be. */
enum status staging_slot_reach(struct client_session *session, int slot, uint32_t size,
                               struct move_plan *plan, struct error *err);

uint8_t *staging_slot_at(const struct client_session *session, int slot);

/* Pins the staging buffer if it serves memory on a GPU, which then copies at the bus's speed. */
void staging_pin_for(struct client_session *session, const void *served);

/* Ends all shares, and frees the staging buffer. It comes just before the link is let go. */
void shared_buffers_end(struct client_session *session, bool forked);
