/*
 * The agent of a managed still server. Its etcd always answers, and its one peer never does.
 *
 * By the map of STILL_EPOCH the server leads slot 0 alone and slot 1 with the peer as its backup.
 * The peer leads slot 2, which the server backs up, and slot 3, which it learns.
 */
#pragma once

#include "daemon/serve/server.h"

enum { STILL_EPOCH = 2, STILL_PEER = 1, STILL_PEER_INCARNATION = 7, STILL_SLOTS = 4 };

void still_agent_open(struct server *server);

/* These two do nothing unless it is open. The first says whether there is more to do. */
bool still_agent_step(void);
void still_agent_close(void);
