/* One member of the cluster, and the session with it, which comes and goes. */
#pragma once

#include "client/lib/handle.h"
#include "proto/base/list.h"

enum { NODE_STAGING_SLOTS = 8, NODE_STAGING_SLOT_SIZE = 256 << 10 };

struct node {
    kvd_client *client;
    uint32_t index;

    /* While connected. */
    struct link *link;
    uint64_t session;
    uint32_t workers;
    uint32_t frame_size;
    uint64_t park_ns;
    struct route **routes; /* by worker; made at first use */
    struct list active;    /* those that wait for something */
    bool unflushed;
    bool expects_control; /* so look for it on every pass */
    uint32_t watched;     /* the events that the handle's descriptor waits for on the link */
    uint64_t progress_ns;
    struct buffer *staging; /* made at first use */
    uint32_t staging_used;  /* a bit for each slot */

    /* While not. */
    struct dialer *dialer;
    int dialer_fd;
    uint64_t dial_deadline_ns;
    struct op_queue waiting; /* for the dial */
    uint64_t failed_ns;      /* when the last dial failed, or 0 */

    bool was_connected;
    struct error error; /* the last that ended a session or a dial, or refused a lane or buffer */
    struct target target;
};

void node_init(struct node *node, kvd_client *client, uint32_t index);
void node_close(struct node *node, bool forked);

/* Starts to connect in the background. */
void node_dial(struct node *node);

/* Takes a connection, or closes it and sets node->error. */
enum status node_adopt(struct node *node, const struct dialed *connection);

/* Sends an operation to the worker that owns its key, after connecting if need be. */
void node_submit(struct node *node, kvd_op *op);

/* Takes in what has arrived. Returns whether anything had. */
bool node_receive(struct node *node, bool thorough);

/* Rings the link's doorbell, if frames are queued. */
void node_flush(struct node *node);

/* Sends again what is overdue, and gives up on what is too late. Returns when to call again. */
uint64_t node_run_timers(struct node *node, uint64_t now_ns);

/* Before and after the handle sleeps. */
void node_arm(struct node *node, uint32_t sleep);
void node_disarm(struct node *node);

/* Just before it sleeps: also waits for room on a link that has run out of it. */
void node_watch_output(struct node *node);

/* Ends the session, and fails every operation on it. */
void node_fail(struct node *node, const struct error *cause);

/* Whether any operation that is under way reads or writes a region. */
bool node_uses(const struct node *node, const struct region *region);
