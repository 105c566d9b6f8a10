/*
 * TLS 1.3 on a socket that never waits, from OpenSSL, for both ends.
 *
 * The server's certificate proves nothing, and nobody checks it. The two ends prove their secret to
 * each other inside the channel, and those proofs cover tls_bind(). So a relay, which has a
 * channel with each end, can pass neither proof on.
 *
 * Threads: one at a time for each connection.
 */
#pragma once

#include <sys/uio.h>

#include "proto/auth/proof.h"
#include "proto/base/error.h"

enum {
    TLS_FIRST_BYTE = 0x16, /* of a client. That of kvd's own protocol is 0 */
    TLS_MEMORY = 256 << 10 /* the most that a connection takes */
};

struct ssl_ctx_st;
struct tls;

/* What every connection of a server, or of all clients, starts from. A server adds its key. */
enum status tls_open_context(bool is_server, struct ssl_ctx_st **context, struct error *err);

/* These borrow the socket. A client's context is made when it is first needed, and then kept. */
enum status tls_open_client(int fd, struct tls **tls, struct error *err);
enum status tls_open_server(struct ssl_ctx_st *context, int fd, struct tls **tls,
                            struct error *err);

/* Sends nothing, so a child of fork() may call it. Takes NULL too. */
void tls_close(struct tls *tls);

/* STATUS_AGAIN: call it again once the socket is readable, or writable if tls_unsent(). */
enum status tls_shake_hands(struct tls *tls, struct error *err);

/* After the handshake: binds the transcript to this channel. */
enum status tls_bind(struct tls *tls, struct transcript *transcript, struct error *err);

/* The client has proved itself. Until then, a server takes only a few KiB from it. */
void tls_trust(struct tls *tls);

/* Encrypts the first *taken bytes of the parts, which then wait for tls_send(). */
enum status tls_seal(struct tls *tls, const struct iovec *parts, size_t count, size_t *taken,
                     struct error *err);

/* STATUS_AGAIN if the socket took only part. */
enum status tls_send(struct tls *tls, struct error *err);

/* The encrypted bytes that wait. */
size_t tls_unsent(const struct tls *tls);

/*
 * Fills some of the parts, or returns STATUS_AGAIN. While *drained is set it gives only what it has
 * taken from the socket already. It sets that when it finds the socket empty, or has read enough
 * for one turn. *err changes only if it fails.
 */
enum status tls_read(struct tls *tls, const struct iovec *parts, size_t count, bool *drained,
                     size_t *got, struct error *err);

/* Fails with OpenSSL's reason for this thread's last failure, and makes OpenSSL forget it. */
enum status tls_failure(enum status status, const char *what, struct error *err);
