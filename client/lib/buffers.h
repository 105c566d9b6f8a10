/* The memory that a handle has allocated or registered, and how each node reaches it. */
#pragma once

#include "client/lib/kvd.h"
#include "client/lib/link/link.h"
#include "proto/wire/op.h"

struct node;

enum { BUFFERS_MOST = 1000, BUFFERS_MOST_GPUS = 64 };

enum share_state { SHARE_NONE, SHARE_PENDING, SHARE_READY, SHARE_REFUSED };

struct buffer {
    struct region region;
    bool owned; /* the library allocated it */
    bool lent;
    struct gpu *pinned_for; /* staging: the GPU that was asked to pin it */
    struct node_share {
        enum share_state state;
        struct share share;
    } shares[]; /* by node */
};

/* A session that has ended while its server was copying. */
struct borrower {
    struct link *link;
    struct borrower *next;
};

struct buffers {
    uint32_t on_devices;
    uint32_t count;
    struct buffer **sorted; /* by address */
    struct borrower *borrowers;
    bool newly_lent;
    struct gpu *gpus[BUFFERS_MOST_GPUS];
    struct error error; /* why memory last failed an operation */
};

/* The buffer that holds all of a range, or NULL. */
struct buffer *buffers_find(const struct buffers *buffers, const void *data, size_t size);

/* The GPU that holds an address, or NULL. Outside the buffers, only the driver can tell. */
enum status buffers_locate(struct buffers *buffers, const void *data, bool ask_driver,
                           struct gpu **gpu);

/*
 * Describes part of a buffer to a node, sharing the buffer first if need be. STATUS_AGAIN: ask
 * again. STATUS_UNSUPPORTED: this node cannot reach it. Any other failure is the link's.
 */
enum status buffers_reach(struct node *node, struct buffer *buffer, kvd_piece part,
                          struct piece *piece, struct error *err);

/* Makes node->staging, or returns STATUS_UNSUPPORTED. */
enum status buffers_open_staging(struct node *node);

/* Pins node->staging once it serves memory on a GPU, which then copies at the bus's speed. */
void buffers_pin_staging(const struct node *node, const void *served);

/* After a NIC has written to buffers: makes that visible on GPUs that do not order such writes. */
void buffers_flush_devices(const struct buffers *buffers);

/* Marks the buffer that holds a part as lent, before buffers_end_session(). */
void buffers_lend(struct buffers *buffers, kvd_piece part);

/* Ends the node's shares, and closes its link, or keeps it until the server has let go. */
void buffers_end_session(struct node *node, bool lent, bool forked);

/* Before and after the nodes are closed. */
void buffers_withdraw_devices(kvd_client *client);
void buffers_close(kvd_client *client, bool forked);
