/*
 * A lane's operations on the bulk path.
 *
 * A get asks the worker to hold the value, which fixes its place in the order, and then moves it.
 * A put reserves room, moves the value in, and commits. Until the commit has been sent, later
 * operations on its key wait, and a failure has changed nothing. A cache may give the put a place
 * in line first. It then keeps nothing that another transfer needs, and asks again at intervals.
 */
#pragma once

#include "client/lib/session/lane_private.h"

/*
 * False if it has to wait for a hold or for room in the ring. A get that `carries` uses its hold
 * only if the value is too large to come with the reply.
 */
bool transfers_start(struct client_lane *lane, kvd_op *op, bool carries);

/* The rest need lane->transfers, which the first start makes, unless they say otherwise. */

/* Whether an operation must wait for an earlier put of its key. */
bool transfers_hold_back(const struct client_lane *lane, const kvd_op *op);

bool transfers_are_open(const struct client_lane *lane);
bool transfers_are_uploading(const struct client_lane *lane);
bool transfers_are_moving(const struct client_lane *lane);
void transfers_visit(const struct client_lane *lane, op_visitor *visit, void *context);

/* The reply to the get, reserve or commit that named a hold. */
void transfers_take_reply(struct client_lane *lane, uint32_t hold, const struct wire_reply *reply);

/* A REPLY_MOVED. False if there is no such move. Needs no transfers. */
bool transfers_take_move(struct client_lane *lane, const struct wire_reply *reply);

/* Writes an operation's first moves behind it, if it has just started. A failure is the link's. */
enum status transfers_follow(struct client_lane *lane, const kvd_op *op, struct error *err);

/* Sends what can be sent, and completes what is done. A failure is the link's. */
enum status transfers_advance(struct client_lane *lane, struct error *err);

/* When transfers_advance() next has a question for the line: after now_ns, or NEVER. */
uint64_t transfers_next_question_ns(const struct client_lane *lane, uint64_t now_ns);

/* For a session that will take no more replies: completes the gets that need none. */
void transfers_finish_arrived(struct client_lane *lane);

/*
 * The steps of client_lane_close(), none of which needs lane->transfers. The first abandons the
 * gets that have been answered. The second is for a hold that an operation among the sent ones
 * names, and abandons a get or a commit. The last abandons the puts that are not committed.
 */
void transfers_abandon_answered(struct client_lane *lane, enum status cause, bool lent);
void transfers_abandon_sent(struct client_lane *lane, uint32_t hold, enum op_reach reach,
                            enum status cause, bool lent);
void transfers_close(struct client_lane *lane, enum status cause, bool lent);

/* Whether the worker owes the lane anything. */
static inline bool client_lane_is_owed(const struct client_lane *lane)
{
    return lane->sent.head || client_lane_is_awaited(lane) ||
           (lane->transfers && transfers_are_moving(lane));
}
