/*
 * The large values that a lane holds, to read or to fill, and the moves that work on them.
 * A hold's index is below WIRE_HOLDS. Threads: the lane's worker.
 */
#pragma once

#include "daemon/bulk/move.h"
#include "proto/link/packer.h"

/* How long a hold lasts while it is not used, and no move of its session advances. */
enum { HOLD_LIFE_S = 60 };

/* Pins a value for the client to read. One on disk is loaded, and only its moves wait for that. */
enum status holds_keep(struct holder *holder, uint32_t index, struct bytes key,
                       const struct item *item);

/*
 * Makes room for the client to fill, from the start and in order. With may_wait it can return
 * STATUS_PENDING: the hold has a place in the line, and the same call will later give the outcome.
 */
enum status holds_reserve(struct holder *holder, uint32_t index, uint32_t size, bool may_wait);

/* Sets item's extent and size, if the hold was reserved and every byte of it has arrived. */
bool holds_filled(struct holder *holder, uint32_t index, struct item *item);

/* Does nothing to an empty hold. */
void holds_release(struct holder *holder, uint32_t hold);

/* STATUS_PENDING: the move has begun, and holds_report_moves() will reply to it. */
enum status holds_start_move(struct holder *holder, const struct wire_op *op);

/* Replies to the moves that have returned. False if there was no room for all of the replies. */
bool holds_report_moves(struct holder *holder, struct packer *replies, uint32_t ack);

/* Whether a get's value has yet to reach the client. */
bool holds_are_being_read(const struct holder *holder);

/* Whether the link has any move, or will get one once its value is loaded. */
bool holds_are_moving(const struct holder *holder);

/* Releases every hold. False if a move is still out: call again when it has returned. */
bool holds_close(struct holder *holder);
