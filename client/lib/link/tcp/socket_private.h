/* The steps of dialling over TCP that wait for the server. Each ends at the dial's deadline. */
#pragma once

#include "client/lib/link/link.h"
#include "proto/link/stream.h"

/* Tries the addresses in turn. On success the caller owns *fd, which is non-blocking. */
enum status tcp_socket_connect(const struct resolved *resolved, const struct dial *dial, int *fd,
                               struct error *err);

/* Shakes hands on the stream's socket. The stream owns what this makes, even after a failure. */
enum status tcp_socket_start_tls(struct stream *stream, const struct dial *dial, struct error *err);
