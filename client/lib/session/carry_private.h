/*
 * Values above WIRE_MAX_INLINE that travel with their operation or its reply, as far as the lane's
 * grant allows. They take one round trip and no hold, and keep their order as small ones do.
 *
 * They lie in the frames, unless the link can attach them. A put's bytes then go ahead of its frame
 * into the session's inbox at the node, and a get's follow its reply's frame. Either way they pass
 * straight between the link and the caller's memory, which must therefore be the host's.
 */
#pragma once

#include "client/lib/session/lane_private.h"

/* Whether an operation is a small put that is better attached, since a ring holds few like it. */
bool carry_suits_small_put(struct client_lane *lane, const kvd_op *op);

/* Starts such a put, or a large operation, by the best way that it has. False if it has to wait. */
bool carry_start(struct client_lane *lane, kvd_op *op);

/* Asks for the inbox if a put waits for it. A failure is the link's. */
enum status carry_ask_for_inbox(struct client_session *session, struct error *err);

/* The node's answer. False if it makes no sense. */
bool carry_take_inbox(struct client_session *session, uint32_t size);

/* An attached put has its reply. False if that came before the link had sent its bytes. */
bool carry_end_put(struct client_session *session, uint64_t sent);

/*
 * Reads the values that follow the lane's next group of replies, as far as they have come.
 * STATUS_AGAIN until they all have. After any other failure the session must end.
 */
enum status carry_receive(struct client_lane *lane, const struct group *group, struct error *err);
