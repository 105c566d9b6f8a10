/* What a server needs to take TLS: a key, and a thread for handshakes, which are slow. */
#pragma once

#include "daemon/base/offload.h"
#include "proto/link/tls.h"

struct tls_handshaker {
    struct ssl_ctx_st *context;
    struct loop loop; /* its owner starts it */
};

enum status tls_handshaker_open(struct tls_handshaker *handshaker, struct error *err);
void tls_handshaker_close(struct tls_handshaker *handshaker);

/*
 * One client's handshake. From tls_handshake_step() until its `done`, the handshaker's thread owns
 * the socket and every field but `is_unwanted`.
 */
struct tls_handshake {
    struct offload offload;
    struct tls_handshaker *handshaker;
    int fd;
    struct tls *tls;         /* made by the first step; the owner closes it */
    struct error outcome;    /* as of tls_shake_hands() */
    atomic_bool is_unwanted; /* its session has ended, so a step that has not begun does nothing */
};

/* Takes the handshake as far as it can go, and then calls `done` on the home loop. */
void tls_handshake_step(struct tls_handshake *handshake, struct loop *home,
                        void (*done)(struct offload *offload));
