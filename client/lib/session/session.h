/*
 * The client's end of a session with one node: it dials, opens lanes, resends, and moves large
 * values. It knows nothing of clusters, and needs no handle. Its owner drives it from a loop:
 *
 *     client_session_submit(...);             as operations come
 *     client_session_send(session, SEND_ALL);     after a round of them
 *     client_session_receive(session, false); as often as it likes, while it polls
 *     every few milliseconds: a thorough receive, then client_session_run_timers()
 *     to sleep: client_session_arm(), wait for the descriptor or that time, client_session_disarm()
 *     and then a thorough receive
 *
 * A session ends once, and never dials again or repeats an operation. To go on, its owner closes
 * it and opens another. No call waits for the node.
 *
 * Threads: one at a time, for all the sessions of a group.
 */
#pragma once

#include "client/lib/buffers/buffers.h"
#include "client/lib/dial/dial.h"
#include "client/lib/session/call.h"
#include "client/lib/session/queue.h"

/* What the sessions of one owner share. The owner fills it in, and it must outlive them. */
struct session_group {
    struct environment *environment;
    uint64_t timeout_ns;            /* for a dial, and for a lane to go without progress */
    uint64_t urgency_ns;            /* if not 0, frames are resent as if this were the timeout */
    struct credentials credentials; /* a dial replaces a refused secret with the one in its file */
    struct buffers *buffers;

    /*
     * How many more completions the owner has room for, or SIZE_MAX. Receiving counts it down, and
     * at 0 takes only one frame from each lane, so that the owner's work hides the next one's trip.
     */
    size_t wanted;
    uint32_t unflushed; /* how many of the sessions need client_session_flush() */
    /*
     * Set when a call or a KVD_WRONG_OWNER completes, before the sink gets it. An owner that cares
     * clears it, and need not look through completions while it is clear.
     */
    bool notable;
    struct link_counters counters;
};

/* How far an operation had come when its session ended. */
enum op_reach {
    /* The node has not run it and never will. It is safe to submit again. */
    REACH_NOWHERE,
    /* It may have reached the node, which may have run it or may yet. */
    REACH_NODE,
    /*
     * It is a get that the node has answered, but whose value has not all arrived. Later writes of
     * its key may have completed, so running it again could read those.
     */
    REACH_ANSWERED
};

/* How a session ended. */
struct session_end {
    struct error cause;
    uint64_t at_ns; /* a dial in the background may have failed long before the owner looks */
    bool unlocated; /* the registry failed, so the node itself may be well */
};

/*
 * How a session reaches its owner. These run inside the owner's calls to the session, and must not
 * call any session themselves. Every operation comes back once, by complete() or by abandon().
 */
struct session_sink {
    /* Takes `count` operations that have their status, and leaves the queue empty. */
    void (*complete)(struct session_sink *sink, struct op_queue *ops, size_t count);

    /*
     * Takes an operation of a session that is ending. Its status is what a caller should be told
     * if it is not tried again. Those for one key come in the order in which they were submitted.
     */
    void (*abandon)(struct session_sink *sink, kvd_op *op, enum op_reach reach);

    /* The node has welcomed us, and no operation has left yet. A failure ends the session. */
    enum status (*admit)(struct session_sink *sink, const struct dialed *connection,
                         struct error *err);

    /* The dial has failed or the session has broken, and all operations have come back. */
    void (*ended)(struct session_sink *sink, const struct session_end *end);

    /*
     * Changes the epoll events for which the owner watches a descriptor, where 0 is not at all. A
     * session has one descriptor at a time, and none in an environment. False sets errno.
     */
    bool (*watch)(struct session_sink *sink, int fd, uint32_t before, uint32_t events);
};

struct client_session;

/* Starts to dial in the background. Operations may be submitted at once, and wait for the dial. */
enum status client_session_open(struct session_group *group, struct session_sink *sink,
                                const struct target *target, struct client_session **result,
                                struct error *err);

/* The same for what dial_now() has made. A failure, admit()'s too, closes the link. */
enum status client_session_adopt(struct session_group *group, struct session_sink *sink,
                                 const struct dialed *connection, struct client_session **result,
                                 struct error *err);

/* Abandons what is under way and frees the session, without ended(). Takes NULL too. */
void client_session_close(struct client_session *session, bool forked);

/* Ends a session that has not ended yet, as if it had broken. */
void client_session_fail(struct client_session *session, const struct error *cause);

/*
 * Starts operations, which it borrows until they come back. One that is not valid completes with
 * the reason. Returns how many it took, which is fewer only if the session has ended.
 */
size_t client_session_submit(struct client_session *session, kvd_op *const *ops, size_t count);

/*
 * These two are for a session that has not ended. The first is the same for one operation, whose
 * key's placement_hash() the owner already has.
 */
void client_session_submit_hashed(struct client_session *session, kvd_op *op, uint64_t hash);
void client_session_submit_call(struct client_session *session, struct call *call);

/* Sends the frames that have filled up, with one doorbell. */
void client_session_flush(struct client_session *session);

/* Which open frames leave. Each rule includes those before it. */
enum send_rule {
    SEND_UNPLAIN_TO_IDLE, /* those that SEND_UNPLAIN sends, but only to a worker that is idle */
    SEND_UNPLAIN,         /* those that are full enough, or have more than plain gets and puts */
    SEND_TO_IDLE,         /* also any other whose worker is idle */
    SEND_ALL
};

/* Sends open frames too. Returns the number of operations in those that stay open. */
size_t client_session_send(struct client_session *session, enum send_rule rule);

/*
 * Takes in what has arrived, and returns whether anything had. With `thorough` it also makes the
 * system calls that find control messages and a dead node.
 */
bool client_session_receive(struct client_session *session, bool thorough);

/* Sends again what is overdue, and gives up on what is too late. Returns when to call again. */
uint64_t client_session_run_timers(struct client_session *session, uint64_t now_ns);

/*
 * Sends everything, and makes the descriptor turn ready when there is work. Returns when the
 * timers next need to run, or 0 if work came meanwhile and the owner should not sleep.
 */
uint64_t client_session_arm(struct client_session *session);
void client_session_disarm(struct client_session *session);

/* Has an open session find out, in a later thorough receive, if its node has gone unnoticed. */
void client_session_probe(struct client_session *session);

/* Whether any operation has been submitted and has not come back. */
bool client_session_is_busy(const struct client_session *session);

/* Calls visit for each such operation, and for some more than once. It must not call a session. */
void client_session_visit(const struct client_session *session, op_visitor *visit, void *context);

/* Since when some lane has waited without progress, as the timers last saw it; or NEVER. */
uint64_t client_session_silent_since(const struct client_session *session);

/* Whether any operation that has not come back reads or writes the buffer. */
bool client_session_uses(const struct client_session *session, const struct buffer *buffer);

/* For an open session: does now what the first move of this buffer would otherwise wait for. */
void client_session_prepare(struct client_session *session, const struct buffer *buffer);

/* Takes back a buffer that no operation uses. False while the node has yet to let go: ask again. */
bool client_session_withdraw(struct client_session *session, const struct buffer *buffer);

struct session_facts {
    uint64_t id; /* this and the next are 0 until the session opens, and stay after it ends */
    uint32_t workers;
    const struct link *link;     /* NULL unless the session is open */
    const struct error *refusal; /* of the last lane or large put that was refused, or STATUS_OK */
};

struct session_facts client_session_facts(const struct client_session *session);
