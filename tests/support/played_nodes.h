/*
 * Nodes that a test plays by hand, on a clock of its own, for the real library to dial. They keep
 * no keys: every operation succeeds, a reply's number is its request's, and its version is the
 * node's place in `nodes`. A large value is held or reserved, but never moves.
 *
 * A node that is `managed` gives out its map, and refuses keys as a managed cluster's node does.
 */
#pragma once

#include "client/lib/dial/environment.h"
#include "proto/link/packer.h"
#include "proto/placement/slots.h"

enum { PLAYED_NODES = 3, PLAYED_WORKERS = 2, PLAYED_LARGE = 10000, PLAYED_MOST_OPS = 256 };

struct played_node {
    const char *name; /* and its host, in an address */
    struct members members;
    bool down;   /* it refuses dials, and its links break */
    bool silent; /* it takes what it is sent, and says nothing */
    bool managed;
    const struct slot_map *map;      /* or NULL while it has none; the test keeps it alive */
    const struct slot_map *next_map; /* if not NULL, its map once it has given out one page */
    bool damages_map;                /* it changes a byte of each page */
    enum status refusal;             /* its answer to the keys that it would serve */
    enum status epoch_refusal;       /* its answer to OP_EPOCH */
    bool has_holes;                  /* it tells a clear that its backups may have more keys */
    uint8_t restarts;                /* each gives it another order of the keys */
    uint32_t dials;
    uint32_t op_count;
    struct {
        uint8_t code;
        uint8_t worker;
        enum status status;
        struct wire_op request; /* without its key and value */
    } ops[PLAYED_MOST_OPS];     /* the first that have arrived */
    struct played_link *link;   /* the latest, while that is open */
};

struct played_world {
    struct environment environment;
    uint64_t now_ns;
    uint32_t waits;        /* by the library */
    const char (*keys)[8]; /* what managed nodes list, one a reply, if they lead it */
    uint32_t key_count;
    struct played_node nodes[PLAYED_NODES];
};

/* The nodes a, b and c are up, and all list the members that these letters name. */
void played_world_init(struct played_world *world, const char *members);

/* Breaks the node's link, and gives it another list. One that is not in the list stays down. */
void played_node_restart(struct played_node *node, const char *members);

/* Makes all the nodes managed, and gives them this map, which may be NULL. */
void played_world_manage(struct played_world *world, const struct slot_map *map);

/* Nothing more ever comes over the link that the node has now. */
void played_node_forget_link(struct played_node *node);
