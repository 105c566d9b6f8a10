/* One session's simulated link, as on RDMA, TCP or shared memory. Both ends share this struct. */
#pragma once

#include "daemon/serve/session.h"
#include "tests/sim/sim.h"

enum { MOST_SHARES = 8 };

struct wire {
    struct wire *next;
    struct sim_node *node;
    enum wire_kind kind;
    struct route routes[2]; /* down, then up */

    struct session session;
    bool serving; /* the session has started and not ended */
    bool destroyed;
    bool cut;
    struct list moves;
    struct rings server_rings[SIM_WORKERS];
    void *memory[2 * SIM_WORKERS];

    struct link link;
    bool *news; /* set when the client's descriptor would turn readable; NULL once it has closed */
    bool muted; /* its client's node has died */
    bool hung_up;
    bool probed;
    bool revoked;
    struct packet *inbox;
    struct packet *lent;     /* the control message that the library is reading */
    struct packet *attached; /* the frame whose values it is reading */
    bool hesitates;          /* to give more of them, as if they had not arrived */
    struct ring replies[SIM_WORKERS];
    const uint32_t *done[SIM_WORKERS];
    struct region shares[MOST_SHARES];
};

/* wires.c */
void wire_send_down(struct wire *wire, enum packet_kind kind, struct bytes data);
void wire_free_unused_rings(struct wire *wire); /* once both ends have closed */

/* wire_server.c */
const struct session_link *wire_server_end(enum wire_kind kind);
void wire_arrive_at_server(struct wire *wire, const struct packet *packet);

/* wire_client.c */
const struct link_ops *wire_client_end(enum wire_kind kind);
