/*
 * A session for a front that runs inside the daemon, on a worker's loop. It has a lane at every
 * worker, so its operations go through the same pipeline as any client's.
 *
 * Many connections share these lanes, so a lane never waits for the disk, or for long for room:
 *
 * - An operation that cannot run is answered STATUS_AGAIN. Nothing has changed, and any hold is as
 *   it was. Send it again after LOCAL_RETRY_NS. So that nothing overtakes it, the later operations
 *   of the same run at that worker get STATUS_AGAIN too; a move or a release runs all the same.
 * - A reserve with OP_MAY_WAIT gets STATUS_AGAIN with REPLY_HELD while it waits in a full cache's
 *   line. That defers nothing else. Its hold keeps the place, so send it again on that hold, or
 *   release it.
 * - A reply that has seen changes which are not safe yet comes at once, with a mark. Nothing that
 *   depends on it may reach a client until local_has_settled() says so.
 *
 * A piece's address is a plain pointer, and its key is ignored. The memory must stay until the
 * move's reply, or until server_end_sessions() has returned.
 *
 * Threads: the home worker.
 */
#pragma once

#include "daemon/serve/server.h"
#include "proto/wire/op.h"

#define LOCAL_RETRY_NS UINT64_C(1000000)

struct local;

/*
 * Call before server_start(). on_replies is posted to the home worker's loop when there may be
 * replies to take, room to send, or marks that have settled. server_end_sessions() ends the
 * session, after which nothing is sent or received; local_close() frees it after server_stop().
 * Before server_start(), local_close() may be called at once, and ends the session itself.
 */
enum status local_open(struct server *server, struct worker *home, const char *user,
                       struct job *on_replies, struct local **result, struct error *err);
void local_close(struct local *local);

/* What is sent from now on belongs to a new run: call it before each connection's operations. */
void local_begin_run(struct local *local);

/* Appends a copy of op to the worker's open frame. False if the ring is full for now. */
bool local_send(struct local *local, uint32_t worker, const struct wire_op *op);

/* Sends the open frames. Call it after a round of sending or receiving. */
void local_flush(struct local *local);

struct local_reply {
    struct wire_reply wire; /* its payload is valid until the next reply from any worker */
    uint64_t mark;          /* or 0. One worker's marks are ordered */
};

/* Takes the worker's next reply, if it has come. */
bool local_receive(struct local *local, uint32_t worker, struct local_reply *reply);

/* For a mark that came with one of this session's replies, or that local_watch() was given. */
bool local_has_settled(const struct local *local, uint32_t worker, uint64_t mark);

/* Follows a mark that another session got from the worker. False if the ring is full for now. */
bool local_watch(struct local *local, uint32_t worker, uint64_t mark);

/* Whether any marks have settled since the last call. */
bool local_take_settled(struct local *local);
