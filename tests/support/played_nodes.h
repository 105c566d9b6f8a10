/*
 * Nodes that a test plays by hand, on a clock of its own, for the real library to dial. They keep
 * no keys: every operation succeeds, a reply's number is its request's, and its version is the
 * node's place in `nodes`. A large value is held or reserved, but never moves.
 */
#pragma once

#include "client/lib/dial/environment.h"
#include "proto/link/packer.h"

enum { PLAYED_NODES = 3, PLAYED_WORKERS = 2, PLAYED_LARGE = 10000, PLAYED_MOST_OPS = 256 };

struct played_node {
    const char *name; /* and its host, in an address */
    struct members members;
    bool down;   /* it refuses dials, and its links break */
    bool silent; /* it takes what it is sent, and says nothing */
    uint32_t dials;
    uint32_t op_count;
    struct {
        uint8_t code;
        uint8_t worker;
    } ops[PLAYED_MOST_OPS];   /* the first that have arrived */
    struct played_link *link; /* the latest, while that is open */
};

struct played_world {
    struct environment environment;
    uint64_t now_ns;
    uint32_t waits; /* by the library */
    struct played_node nodes[PLAYED_NODES];
};

/* The nodes a, b and c are up, and all list the members that these letters name. */
void played_world_init(struct played_world *world, const char *members);

/* Breaks the node's link, and gives it another list. One that is not in the list stays down. */
void played_node_restart(struct played_node *node, const char *members);

/* Nothing more ever comes over the link that the node has now. */
void played_node_forget_link(struct played_node *node);
