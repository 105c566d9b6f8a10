/* The buffers that a client on this host has shared with its session. */
#pragma once

#include "daemon/serve/session.h"

struct shares;

/* NULL if sessions.memory has no room. Answers go to the socket, which outlives the table. */
struct shares *shares_open(struct session *session, int socket);

/* Lets go of every buffer, which may be slow. No worker uses the table any more. */
void shares_close(struct shares *shares);

/*
 * On the session's owner: takes a SHM_SHARE_ or SHM_UNSHARE message, and fd unless that is -1.
 * The slow loop does the work, and answers.
 */
enum status shares_take_message(struct shares *shares, struct bytes message, int fd,
                                struct error *err);

/* On a worker. A piece that was borrowed stays mapped until it is given back. */
bool shares_borrow(struct shares *shares, const struct piece *piece, struct region *memory);
void shares_give_back(struct shares *shares, const struct piece *piece);
struct pinning *shares_pinning(struct shares *shares, const struct piece *piece);
