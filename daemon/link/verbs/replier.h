/*
 * A worker's UD queue pair on one NIC: all its replies leave by it, and wake-ups arrive there.
 * The worker polls it only while it has routes.
 */
#pragma once

#include "daemon/link/verbs/nic.h"
#include "daemon/serve/session.h"

/* The route from a worker back to one client. Fill in the first five, and zero the rest. */
struct reply_route {
    struct replier *replier;
    struct session *session;
    struct destination to;
    struct reply_route **in_use; /* the worker points it at the route while that is attached */
    struct job settled;          /* for replier_retire() */

    /* The worker's. */
    uint32_t last_send;
    struct list leaving;
    struct job attach_job;
    struct job retire_job;
};

/* On a helper. Finds or makes the worker's replier, which belongs to the NIC. */
enum status replier_get(struct nic *nic, const struct port *port, struct worker *worker,
                        struct replier **replier, struct error *err);

/* Once it has no routes. Takes NULL too. */
void replier_close(struct replier *replier);

/* From any thread. It changes when the queue pair has failed, and the NIC's users are then told. */
struct mailbox_name replier_name(const struct replier *replier);

/* On the session's owner, before the lane is ready. */
void replier_attach(struct reply_route *route);

/*
 * On the session's owner, for each route that was attached. Its `settled` job runs there once no
 * send uses its address handle any more.
 */
void replier_retire(struct reply_route *route);

/* On the worker. A frame that finds no room is dropped, and the client asks for it again. */
void replier_send(struct reply_route *route, struct bytes frame);
