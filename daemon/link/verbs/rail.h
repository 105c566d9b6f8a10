/*
 * A rail: one of a session's bulk queue pairs, on which the server READs and WRITEs the client's
 * buffers. It lies in the store's protection domain, and lets the client reach no memory.
 */
#pragma once

#include "daemon/bulk/move.h"
#include "daemon/link/verbs/mover.h"

/* How a session's moves find their rails. Each list belongs to its port's bulk thread. */
struct rail_table {
    struct server_link *server_link;
    uint32_t first_name; /* of the rail for a move that names none */
    struct list by_port[DEVICE_MAX_PORTS];
};

void rail_table_init(struct rail_table *table, struct server_link *server_link, uint8_t first_port);

/* On a worker. A move whose rail is not running fails. */
void rail_submit(struct rail_table *table, struct move *move);

struct rail;

/* What the owner of a rail provides. It must last until `stopped` has run. */
struct rail_owner {
    struct nic *nic;
    struct rail_table *table;
    struct loop *loop; /* on which the two jobs run */
    struct loop *helper;
    struct job broke;   /* it has failed by itself, and waits for rail_stop() */
    struct job stopped; /* after rail_stop(): its moves are back, and it may be closed */

    /* Set before `broke` runs. */
    const char *failure;
    bool ends_session; /* the client is at fault, or cannot do without this rail */
};

/* On a helper, for the client's VERBS_BULK. *end is the server's. */
enum status rail_open(struct rail_owner *owner, const struct port *port, const struct path *path,
                      const struct verbs_message *request, struct rail **out, struct qp_end *end,
                      struct error *err);

/* On the port's bulk thread: from now on it carries the moves that name it. */
void rail_adopt(struct rail *rail);

/* From any thread, once, after it was adopted: fails its moves. */
void rail_stop(struct rail *rail);

/* On a helper, once it has stopped or if it was never adopted. Takes NULL too. */
void rail_close(struct rail *rail);
