/* Which node to dial, and what to prove ourselves with. */
#pragma once

#include "proto/auth/secret.h"
#include "proto/link/address.h"

struct credentials {
    struct secret secret;
    char rdma_device[64]; /* or "" */
};

struct target {
    struct address address;
    /*
     * The node that is wanted, or "" for whichever answers at the address. Where the address is a
     * registry's, the node is looked up there by this name.
     */
    char name[WIRE_NAME_SIZE];
    struct endpoint last_seen; /* its address, if known, for when the registry does not answer */
};
