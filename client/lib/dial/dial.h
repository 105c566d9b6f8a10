/* From a target to a link that has shaken hands, in this thread or in the background. */
#pragma once

#include "client/lib/dial/environment.h"

struct dialed {
    struct link *link;
    struct welcome welcome;
    bool managed; /* the node is a managed cluster's, and has to be asked for the map */
    struct endpoint published; /* the host that answered, of those in its record or in a list */

    /* These are set after a failure too. The last two come only from dialer_result(). */
    bool unlocated;    /* the registry could not tell where the node is, or whether it is running */
    bool needs_tls;    /* the node has refused TCP in the clear */
    uint64_t ended_ns; /* which may be long before the result is taken */
    /* Present if the old one was refused, and its file had one that was not. */
    struct secret new_secret;
};

/* Blocks until the deadline at most, or until cancel_fd, unless that is -1, turns readable. */
enum status dial_now(struct environment *environment, const struct target *target,
                     const struct credentials *credentials, uint64_t deadline_ns, int cancel_fd,
                     struct dialed *connection, struct error *err);

/* Reads a cluster's member list from its registry, and blocks. It fails as registry.h says. */
enum status dial_read_members(const struct address *address, const struct credentials *credentials,
                              struct members *members, struct error *err);

struct dialer;

/*
 * Starts dial_now() in the background. *fd turns readable when that is done. In an environment it
 * is -1, and each dialer_result() takes the dial as far as it can go without waiting.
 */
enum status dialer_start(struct environment *environment, const struct target *target,
                         const struct credentials *credentials, uint64_t deadline_ns,
                         struct dialer **result, int *fd, struct error *err);

/* The same for dial_read_members(). The result has no link, and the list is in its welcome. */
enum status dialer_start_lookup(const struct address *registry,
                                const struct credentials *credentials, struct dialer **result,
                                int *fd, struct error *err);

/* STATUS_PENDING until it is done. The connection is then the caller's. */
enum status dialer_result(struct dialer *dialer, struct dialed *connection, struct error *err);

/* Never waits: a thread that is still dialling cleans up after itself. */
void dialer_close(struct dialer *dialer, bool forked);
