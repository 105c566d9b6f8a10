/*
 * The server's end of the TCP link. A connection lives on one worker, its home, which passes its
 * frames to and from the rings of all its lanes.
 */
#pragma once

#include "daemon/link/tcp/handshaker.h"
#include "daemon/serve/server.h"

/* Takes a client's socket, from any thread. With a handshaker, the client may also speak TLS. */
void tcp_session_start(struct worker *home, struct tls_handshaker *handshaker, int socket,
                       const char *peer);
