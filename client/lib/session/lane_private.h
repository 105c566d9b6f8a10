/* The client's end of a lane: what a session has under way at one worker. */
#pragma once

#include "client/lib/session/private.h"
#include "client/lib/session/request.h"
#include "proto/link/requester.h"
#include "proto/wire/op_fields.h"

/* A frame with this many operations is full, so that the worker starts while we fill the next. */
enum { LANE_FRAME_OPS = 64 };

/* With this many, a frame's own cost is small, and it no longer waits for more. */
enum { LANE_ENOUGH_OPS = 24 };

/* What a sent operation's reserved[0] holds: 0 for a plain one, else a kind and the rest. */
enum {
    SENT_UNPLAIN = 1,
    SENT_FIRST_PART = 2, /* of the inbox, for an attached put */
    SENT_FIRST_HOLD = SENT_FIRST_PART + INBOX_PARTS,
    SENT_KIND = 0xff,
    SENT_CARRIES = 1 << 8, /* it has OP_CARRY */
    SENT_PLACE_SHIFT = 9   /* what the link's attach() returned for a put's last bytes */
};

enum client_lane_state { LANE_CLOSED, LANE_ASKED, LANE_OPEN };

/* What a lossy link needs in order to send again when replies are overdue. */
struct resend {
    uint64_t sent_ns;    /* when the worker was last given a reason to poll */
    uint64_t waiting_ns; /* since when we have waited for the next reply, or 0 */
    uint64_t typical_ns; /* of such a wait, or 0 before the first */
    uint64_t spread_ns;
    uint32_t backoff; /* doublings; they last until a wait ends without a resend */
    uint32_t tries;   /* since the last reply */
};

struct client_lane {
    struct op_queue sent; /* in frames, and so in the order of their replies */
    uint32_t frame_ops;   /* in the open frame */
    bool clear;           /* a plain operation may go straight into a frame */
    struct requester requester;
    uint32_t unplain; /* how many of the sent operations are not plain */

    struct client_session *session;
    uint32_t worker;
    struct list listed; /* among the session's active lanes */
    enum client_lane_state state;
    struct lane_signals *signals; /* NULL unless the worker shares the rings */
    uint32_t woken_park;          /* the worker's mark for the last parking that we ended */

    struct op_queue backlog;     /* waiting for the grant, for room, or for an earlier large put */
    struct transfers *transfers; /* NULL until the first large value */
    struct carry_limits carries;
    uint32_t frame_attached; /* the bytes of the open frame's attached puts */

    bool progressed; /* since the timers last ran */
    uint64_t progress_ns;
    uint64_t queued_at_reply; /* the link's count of queued bytes at the worker's last reply */
    struct resend resend;
    uint32_t last_reply; /* the frame that the node's farewell named */
};

static inline struct client_lane *client_lane_at(const struct list *listed)
{
    return CONTAINER_OF(listed, struct client_lane, listed);
}

/* Whether the worker has frames of ours to answer, so that the open one may go on filling. */
static inline bool client_lane_is_awaited(const struct client_lane *lane)
{
    return requester_unacknowledged(&lane->requester) != 0;
}

/* Whether the node has said farewell, and every operation that it ran here has had its reply. */
static inline bool client_lane_has_heard_all(const struct client_lane *lane)
{
    return lane->session->had_farewell && !seq_after(lane->last_reply, lane->requester.received);
}

/* lane.c */

struct client_lane *client_lane_open(struct client_session *session, uint32_t worker);

/* Abandons its operations, and frees it. With `lent`, the server may still finish a copy. */
void client_lane_close(struct client_lane *lane, enum status cause, bool lent);

enum status client_lane_take_grant(struct client_lane *lane, const struct lane_grant *grant,
                                   struct error *err);

/* Takes a valid operation. The session may end, and the lane is then gone. */
void client_lane_submit(struct client_lane *lane, kvd_op *op);

/* Moves transfers on, and starts what there is now room for. A failure is the link's. */
enum status client_lane_start_waiting(struct client_lane *lane, struct error *err);

/* Appends an operation to the open frame. If owner is not NULL, the reply goes to it. */
bool client_lane_write(struct client_lane *lane, const struct wire_op *wire, kvd_op *owner);

/* Seals the open frame, and hands all sealed ones to the link. */
void client_lane_send(struct client_lane *lane);

/* Sends a FRAME_WAKE or FRAME_RESEND. */
void client_lane_nudge(struct client_lane *lane, enum frame_kind kind);

/* Whether any operation is on the lane, and a visit to each such. */
bool client_lane_is_busy(const struct client_lane *lane);
void client_lane_visit(const struct client_lane *lane, op_visitor *visit, void *context);

/* Returns when to call again. A time that has come means that the operations have timed out. */
uint64_t client_lane_run_timers(struct client_lane *lane, uint64_t now_ns);

/* replies.c */

/*
 * Takes in replies, and sets *arrived if there were any. If the link is `usable`, it also starts
 * what they have made room for. After a failure the session must end.
 */
enum status client_lane_receive(struct client_lane *lane, bool usable, bool *arrived,
                                struct error *err);

/* resend.c, for lossy links alone. */

/* These come after frames were handed to the link, and after reply frames were taken. */
void resend_note_sent(struct client_lane *lane);
void resend_note_reply(struct client_lane *lane);

/* For a lane that is owed replies. Returns as client_lane_run_timers() does. */
uint64_t resend_run_timer(struct client_lane *lane, uint64_t now_ns, uint64_t deadline_ns);

/* flow.c */

/* For a link that has flow(). Returns as client_lane_run_timers() does. */
uint64_t flow_run_timer(struct client_lane *lane, uint64_t now_ns);

/* The quick way for a plain operation on a clear lane. False if the open frame has no room. */
__attribute__((always_inline)) static inline bool client_lane_write_plain(struct client_lane *lane,
                                                                          kvd_op *op)
{
    struct packer *requests = &lane->requester.requests;
    uint8_t *at = requests->at;
    size_t key_size = op->key_size;
    size_t size = OP_HEAD_SIZE + key_size;

    if (LIKELY(op->type == KVD_GET)) {
        if (UNLIKELY(size > packer_room(requests)))
            return false;
        store_u32(at, op_head(OP_GET, key_size, 0));
        copy_small(at + OP_HEAD_SIZE, op->key, key_size);
    } else {
        struct wire_op put = request_encode_plain_put(op);
        size = op_key_at(put.options) + key_size + put.value.size;
        if (UNLIKELY(size > packer_room(requests)))
            return false;
        uint8_t *key = op_encode_fields(at, &put);
        copy_small(key, put.key.data, key_size);
        copy_small(key + key_size, put.value.data, put.value.size);
    }
    packer_prefetch(requests, size);
    requests->at = at + size;
    op_queue_push(&lane->sent, op);
    if (UNLIKELY(++lane->frame_ops == LANE_FRAME_OPS))
        client_lane_send(lane);
    return true;
}
