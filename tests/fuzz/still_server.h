/* The real server with no threads, on a clock that moves only when told. One at a time. */
#pragma once

#include "daemon/serve/server.h"

#define STILL_UNIX_MS UINT64_C(1800000000000)
#define STILL_SESSION_ID UINT64_C(0x5a5a5a5a5a5a5a5a)

enum { STILL_MEMORY = 4 << 20 };

/* secret may be NULL. A managed server has the agent of still_agent.h. */
struct server *still_open(uint32_t workers, bool evict, bool managed, const struct secret *secret);

/* Gives every loop turns until none has work. */
void still_run(struct server *server);

void still_pass(uint64_t ms);

/* Sends bytes to a socket that the server reads, and runs it. Gives drain() the turns between. */
void still_send(struct server *server, int fd, struct bytes bytes, void (*drain)(void));

/* Checks that sessions which have ended hold nothing, and closes. */
void still_close(struct server *server);
