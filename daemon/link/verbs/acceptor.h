/* Meets clients through librdmacm, on the `listen` addresses. Threads: the link's main loop. */
#pragma once

#include "daemon/link/verbs/server_link.h"

/*
 * Sets server_link->acceptor. Returns STATUS_UNAVAILABLE, with the acceptor set, if no address is
 * on an RDMA device yet, and STATUS_UNSUPPORTED if the host has no connection manager.
 */
enum status acceptor_open(struct server_link *server_link, struct error *err);

/* Every so often: listens on the addresses that have come, or come back. */
void acceptor_tick(struct acceptor *acceptor, uint64_t now_ns);

/* Each takes NULL too. Close it only once no connection is left. */
void acceptor_stop(struct acceptor *acceptor);
void acceptor_close(struct acceptor *acceptor);
