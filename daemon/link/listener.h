/* A listening socket whose clients are accepted on a loop. */
#pragma once

#include "daemon/base/loop.h"
#include "proto/link/address.h"

enum { LISTENER_MOST_REFUSED = 4 };

struct listener {
    /* Takes a non-blocking descriptor. A TCP one has no delay, and has keepalives. */
    void (*accepted)(struct listener *listener, int fd, const char *peer);
    /* Tells a client that kvd has no descriptor for it, in one write. The listener keeps fd. */
    void (*refuse)(struct listener *listener, int fd, const struct error *why);
    struct loop *loop;
    struct watch watch;
    struct timer pause; /* while descriptors have run out */

    /* Closing a socket at once could cost its client the refusal. Oldest first. */
    int refused[LISTENER_MOST_REFUSED];
    uint32_t refused_count;
    struct timer linger;
};

/* A non-blocking socket that listens on one address. */
enum status listener_bind(const struct sockaddr_storage *address, int *fd, struct error *err);

/* Set both calls first. Takes fd, even on failure. On the loop's thread, or while it has none. */
enum status listener_start(struct listener *listener, struct loop *loop, int fd, struct error *err);
void listener_stop(struct listener *listener);
