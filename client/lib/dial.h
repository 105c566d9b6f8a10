/* From an address to a link that has shaken hands, here or on a thread of its own. */
#pragma once

#include "client/lib/environment.h"

struct credentials {
    struct secret secret;
    char rdma_device[64]; /* or "" */
};

struct target {
    struct address address;
    char name[WIRE_NAME_SIZE]; /* the node to look for, where the address is a registry's */
    struct endpoint last_seen; /* its address, if known, for when the registry does not answer */
};

struct dialed {
    struct link *link;
    struct welcome welcome;
    struct endpoint published; /* the address in its record, where it was dialled by name */
};

enum status dial_now(struct environment *environment, const struct target *target,
                     const struct credentials *credentials, uint64_t deadline_ns, int cancel_fd,
                     struct dialed *connection, struct error *err);

/* Reads a cluster's member list from its registry. */
enum status dial_read_members(const struct address *address, const struct credentials *credentials,
                              struct members *members, struct error *err);

struct dialer;

/* dial_now() in the background. *fd turns readable when it is done. */
enum status dialer_start(struct environment *environment, const struct target *target,
                         const struct credentials *credentials, uint64_t deadline_ns,
                         struct dialer **result, int *fd, struct error *err);

/* STATUS_PENDING until it is done. The connection is then the caller's. */
enum status dialer_result(struct dialer *dialer, struct dialed *connection, struct error *err);

/* Never waits: a thread that is still dialling cleans up after itself. */
void dialer_close(struct dialer *dialer, bool forked);
