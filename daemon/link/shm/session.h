/* The server's end of the shared-memory link. Its sessions belong to the control loop. */
#pragma once

#include "daemon/serve/server.h"

/* Takes a client's socket. */
void shm_session_start(struct server *server, int socket);
