/*
 * A session for a front that runs inside the daemon, on a worker's loop. It has a lane at every
 * worker, so its operations go through the same pipeline as any client's.
 *
 * A piece's address is a plain pointer, and its key is ignored. The memory must stay until the
 * move's reply, or until server_end_sessions() has returned.
 *
 * Threads: the home worker.
 */
#pragma once

#include "daemon/serve/server.h"
#include "proto/wire/op.h"

struct local;

/*
 * Call before server_start(). on_replies is posted to the home worker's loop when there may be
 * replies to take or room to send. server_end_sessions() ends the session, after which nothing
 * is sent or received; local_close() frees it after server_stop(). Before server_start(),
 * local_close() may be called at once, and ends the session itself.
 */
enum status local_open(struct server *server, struct worker *home, struct job *on_replies,
                       struct local **result, struct error *err);
void local_close(struct local *local);

/* Appends a copy of op to the worker's open frame. False if the ring is full for now. */
bool local_send(struct local *local, uint32_t worker, const struct wire_op *op);

/* Sends the open frames. Call it after a round of sending or receiving. */
void local_flush(struct local *local);

/* The worker's next reply. Its payload is valid until the next call for any worker. */
bool local_receive(struct local *local, uint32_t worker, struct wire_reply *reply);
