/* Which node to dial, and what to prove ourselves with. */
#pragma once

#include <limits.h>

#include "proto/auth/secret.h"
#include "proto/link/address.h"

struct credentials {
    struct secret secret;
    char secret_file[PATH_MAX]; /* which is read again when the secret is refused; or "" */
    char rdma_device[64];       /* or "" */
};

struct target {
    struct address address;
    /*
     * The node that is wanted, or "" for whichever answers at the address. Where the address is a
     * registry's, the node is looked up there by this name.
     */
    char name[WIRE_NAME_SIZE];
    struct endpoint last_seen; /* its address, if known, for when the registry does not answer */
    uint64_t patience_ns;      /* if not 0, a session gives the dial no more time than this */
    bool has_answered;         /* at this address, so a failure is no reason to doubt the address */
};
