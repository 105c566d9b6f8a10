/*
 * The slow path: a request that runs alone, in several steps, and perhaps on other workers. Its
 * connection does nothing until it has finished, so it may write to that connection's output.
 *
 * A protocol runs its FRONT_CUSTOM requests here, such as a report that visits every worker. Each
 * step must end with one of the calls that hand the request on, and must not touch it afterwards.
 *
 * Threads: that of the worker where the request is.
 */
#pragma once

#include "daemon/front/engine/protocol.h"

enum { FRONT_SLOW_STATE_SIZE = 256, FRONT_MAX_KEY_LINE = 1024 };

struct front_slow {
    const struct front_request *request;
    struct front_context *context; /* of the worker where it is */
    enum status status;            /* STATUS_OK at first */
    const char *cause; /* as in an outcome. It lasts only until the request is handed on */
    _Alignas(uint64_t) uint8_t state[FRONT_SLOW_STATE_SIZE]; /* the protocol's own; not cleared */
};

typedef void front_step(struct front_slow *slow);

/* Returns room for `size` more bytes of output, or NULL if there is no memory for them. */
uint8_t *front_slow_reserve(struct front_slow *slow, size_t size);

/* Adds to the output what has been written into that room, up to `end`. */
void front_slow_commit(struct front_slow *slow, const uint8_t *end);

/* Takes back all that the request has added to the output. Not for one that has listed keys. */
void front_slow_discard(struct front_slow *slow);

/* The calls below hand the request on. */

/* Runs the step on that worker. If the request is already there, it does so within this call. */
void front_slow_go(struct front_slow *slow, uint32_t worker, front_step *step);

/* Runs the step on the next worker. At the last worker it does nothing, and returns false. */
bool front_slow_go_next(struct front_slow *slow, front_step *step);

/*
 * The same for a request that visits all keys, and has begun at worker 0. On a single node each
 * worker has a share of them. In a routed front the first worker's share is the whole cluster's
 * keys.
 */
bool front_slow_go_to_next_share(struct front_slow *slow, front_step *step);

/* Deletes this worker's share of the keys, sets `status`, and then runs the step. */
void front_slow_clear(struct front_slow *slow, front_step *step);

/*
 * Writes what a listing says about one key, in at most FRONT_MAX_KEY_LINE bytes. Returns the end of
 * that, or NULL to stop the listing.
 */
typedef uint8_t *front_key_writer(struct front_slow *slow, uint8_t *out, struct bytes key,
                                  const struct front_outcome *found);

/*
 * Calls write for each key of this worker's share, as fast as the client reads. It then sets
 * `status`, and runs the step with room left for an answer. A key that exists throughout comes
 * exactly once.
 */
void front_slow_list(struct front_slow *slow, front_key_writer *write, front_step *step);

/* Ends the request with the output that it has written. */
void front_slow_finish(struct front_slow *slow);

/*
 * Ends the request with the protocol's answer for its `status`. If its output has left no room for
 * that answer, the output is discarded, and the status becomes STATUS_NO_MEMORY.
 */
void front_slow_answer(struct front_slow *slow);
