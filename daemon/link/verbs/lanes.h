/* A connection's lanes: their rings, and on each way their memory keys and their routes back. */
#pragma once

#include "daemon/link/verbs/connection.h"

/* On a helper: maps room for every lane at once, so that a session takes one mapping. */
enum status lanes_reserve(struct connection *connection, struct error *err);
void lanes_unreserve(struct connection *connection);

/* A session_link's open_lane and send_reply. */
void lanes_open(struct session *session, struct lane *lane);
void lanes_send_reply(struct lane *lane, struct bytes frame);

/* Brings all lanes onto the connection's way, and tells the client the routes that it lacks. */
void lanes_route(struct connection *connection);

/* When the session ends or leaves the way. A second call does nothing. */
void lanes_retire(struct way *way);

/* On a helper, once the way's queue pairs are gone. */
void lanes_close(struct way *way);
