/* What a server needs to take TLS: a key, and a thread for handshakes, which are slow. */
#pragma once

#include "daemon/base/offload.h"
#include "proto/link/tls.h"

struct tls_door {
    struct ssl_ctx_st *context;
    struct loop loop; /* its owner starts it */
};

enum status tls_door_open(struct tls_door *door, struct error *err);
void tls_door_close(struct tls_door *door);

/* One client's handshake. While a step is away, that thread has the socket and these fields. */
struct tls_arrival {
    struct offload offload;
    struct tls_door *door;
    int fd;
    struct tls *tls;         /* made by the first step; the owner closes it */
    struct error outcome;    /* as of tls_shake_hands() */
    atomic_bool is_unwanted; /* so a step that has not begun does nothing */
};

/* Takes the handshake as far as it can go, and then calls `done` on the home loop. */
void tls_arrival_step(struct tls_arrival *arrival, struct loop *home,
                      void (*done)(struct offload *offload));
