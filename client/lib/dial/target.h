/* Which node to dial, and what to prove ourselves with. */
#pragma once

#include <limits.h>

#include "proto/auth/secret.h"
#include "proto/link/address.h"
#include "proto/memory/pcie.h"

struct credentials {
    struct secret_pair secrets; /* only a node has a second */
    struct keyring *keyring;    /* a node's, from which each dial takes the secrets; or NULL */
    char user[WIRE_NAME_SIZE];  /* whose secret it is, or as whom a member acts; or "" */
    bool is_member;             /* it is a kvd that dials another of its cluster */
    enum transport transport;   /* that a member takes to another whose address names none */
    char secret_file[PATH_MAX]; /* which is read again when the secret is refused; or "" */
    char rdma_device[WIRE_ADDRESS_SIZE]; /* a list, or "" */
    enum gpu_direct gpu_direct;
};

/* The registry's records are signed with the cluster's secret, which a user does not have. */
static inline bool credentials_are_a_users(const struct credentials *credentials)
{
    return credentials->user[0] && !credentials->is_member;
}

struct target {
    struct address address;
    /*
     * The node that is wanted, or "" for whichever answers at the address. Where the address is a
     * registry's, the node is looked up there by this name.
     */
    char name[WIRE_NAME_SIZE];
    bool must_match;     /* a node with another name will not do, at any kind of address */
    uint32_t first_host; /* where to start in a list of hosts; taken modulo their number */
    /* Where it last answered, if known: first in a list, and for when the registry is down. */
    struct endpoint last_seen;
    bool has_fallback;
    struct address fallback; /* another way to the node, for when `address` fails */
    uint64_t patience_ns;    /* if not 0, a session gives the dial no more time than this */
    bool has_answered;       /* at this address, so a failure is no reason to doubt the address */
};
