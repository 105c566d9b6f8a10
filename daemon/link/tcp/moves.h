/* A TCP session's moves, straight between its socket and the store. Threads: its home worker. */
#pragma once

#include "daemon/bulk/move.h"
#include "daemon/bulk/staging.h"
#include "daemon/serve/server.h"
#include "proto/link/stream.h"

/* Stages GPU values in one direction. The socket uses one slot while the GPU copies the other. */
struct slot_pair {
    struct staging staging; /* opened at first use */
    uint32_t current;
};

struct tcp_moves {
    struct server *server;
    struct stream *stream;
    struct list pushes;  /* the first is being sent */
    struct list unasked; /* pulls that wait their turn */
    struct list pulls;   /* the client answers in this order */
    uint64_t push_end;   /* where in the stream's output the last push ends */
    uint32_t pull_count;
    uint32_t arriving; /* what is left of the push that is being read */
    struct slot_pair in;
    struct slot_pair out;
    bool fetched_ahead; /* the first push's next stretch is on its way into `out` */
};

void tcp_moves_init(struct tcp_moves *moves, struct server *server, struct stream *stream);
void tcp_moves_add(struct tcp_moves *moves, struct move *move);

/* Fails every move. The stream must never be flushed again. */
void tcp_moves_close(struct tcp_moves *moves);

/* Queues the pulls and the pushes that may go next. Returns whether it has more to do. */
bool tcp_moves_send(struct tcp_moves *moves);

/* Takes the payload of a FRAME_PUSH, after which tcp_moves_read() until `arriving` is 0. */
enum status tcp_moves_take_push(struct tcp_moves *moves, struct bytes payload, struct error *err);
enum status tcp_moves_read(struct tcp_moves *moves, size_t *got, struct error *err);
