/* The client's side of the handshake, in steps that do not wait. */
#pragma once

#include "client/lib/dial/dial.h"

/* Set the first six fields, and zero the rest. */
struct handshake {
    struct environment *environment;
    struct dial dial;
    const struct credentials *credentials;
    const char *name;          /* that the node must have, or "" */
    struct dialed *connection; /* which has a fresh link, and gets the welcome */
    uint64_t features;

    uint8_t awaited; /* the type of the server's next message, or 0 before the hello */
    struct transcript transcript;
};

/*
 * Takes the handshake as far as it can go, and at its end starts the link. STATUS_PENDING: call
 * again when the link has news, or at the deadline. A failure closes the link.
 */
enum status handshake_step(struct handshake *handshake, struct error *err);

/* Takes all the steps, and waits between them. */
enum status handshake_run(struct handshake *handshake, struct error *err);

/* The handshake that a dial of this target needs. It borrows all that it is given. */
struct handshake handshake_for(struct environment *environment, const struct target *target,
                               const struct credentials *credentials, uint64_t deadline_ns,
                               int cancel_fd, struct dialed *connection);
