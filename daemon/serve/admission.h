/* The server's lists of sessions, and the bounds on them. Any thread may call. */
#pragma once

#include "daemon/serve/server.h"
#include "daemon/serve/session.h"

enum {
    ADMISSION_MAX_HANDSHAKES = 256,
    ADMISSION_MAX_MEMBER_SESSIONS = 1024 /* beside sessions.max; any more count as clients */
};

/* Lists a new session as an unfinished handshake. False once the server is stopping. */
bool admission_enter(struct session *session);

/* A session's part of sessions.max, and of the descriptors and mappings that clients may have. */
enum status admission_take_place(struct server *server, enum transport transport,
                                 struct error *err);
void admission_return_place(struct server *server, enum transport transport);

/* The same for another member's session. False if it is none, or there is no such place left. */
bool admission_take_member_place(const struct session *session);
void admission_return_member_place(struct server *server);

/* Says that sessions.memory is used up, and returns STATUS_LIMIT. */
enum status admission_out_of_memory(struct error *err);

/* Moves a session whose handshake is done to the list of open ones. */
void admission_settle(struct session *session);

/* Takes a session that has ended off its list. */
void admission_leave(struct session *session);

/* Refuses new sessions from now on, and ends the unfinished handshakes. */
void admission_close(struct server *server);

/* Visits the open sessions, oldest first, under a lock. `visit` may only read, or post jobs. */
void admission_visit(struct server *server, void (*visit)(struct session *session, void *context),
                     void *context);

/*
 * Chooses the shapes of a new lane's rings, and charges for them. Lanes get smaller as
 * sessions.memory fills. Returns the charge, or 0 if not even the smallest fits.
 */
size_t admission_grant_rings(const struct session *session, uint32_t reply_bytes,
                             struct rings *rings);

/* Charges for an inbox of at most `wanted` bytes. Returns its size, or 0 if there is no room. */
uint32_t admission_grant_inbox(struct server *server, uint32_t wanted);
