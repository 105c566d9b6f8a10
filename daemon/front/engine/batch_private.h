/*
 * The requests of one connection on their way from its input, through the workers' pipelines, to
 * its output. A batch knows no socket.
 *
 * Requests are sent in rounds, and a round ends before a request that could overtake an earlier
 * one. If a read's reply cannot be used, as when the value is large, that read is repeated on the
 * slow path, and the reads after it are sent again. That is why a write never shares a round with
 * an earlier read of its key.
 *
 * A write that the store defers is sent again. A round with a write has only one lane, which defers
 * the rest of the round too, and the next round starts only after it. So nothing overtakes it.
 *
 * In a routed front a round goes to all its keys' members at once, and the router keeps each key's
 * order. Writes of different keys may then take effect in any order.
 */
#pragma once

#include "daemon/front/engine/marks_private.h"
#include "daemon/front/engine/round_private.h"

enum { FRONT_INLINE_ANSWER = FRONT_MAX_ANSWER + WIRE_MAX_INLINE };

/* A request, and how far it has come. */
struct front_entry {
    union {
        struct front_request request;
        uint8_t whole_request[FRONT_REQUEST_SIZE];
    };
    uint8_t stage;
    uint8_t status; /* this, `version` and `mark` keep a write's reply until it can be answered */
    uint16_t owner;
    uint32_t size; /* of the value that a read has found too large for its round, or 0 */
    uint64_t version;
    uint64_t mark;
};

/* What holds a connection up, apart from its client. */
enum front_delay {
    FRONT_NO_DELAY,
    FRONT_DEFERRED, /* the store has deferred a request */
    FRONT_PAUSED,   /* and the connection has waited for its turn to try again */
    FRONT_RETRYING  /* the round has only one request, since that may well be deferred again */
};

struct front_batch {
    struct front_worker *worker;
    const struct front_protocol *protocol; /* NULL until the client's first byte has come */
    struct front_routed_round *routed;     /* NULL unless the front is routed */
    struct front_buffer in; /* requests point into it, so it may change only while there are none */
    struct front_buffer out;

    /* Places in `entries`, each at or after the one above it. */
    uint32_t answered;
    uint32_t collected;
    uint32_t sent;
    uint32_t count;

    uint64_t requests; /* that it has ever had */
    bool broken;       /* a FRONT_PARTIAL request has failed, so nothing more can be answered */
    enum front_delay delay;
    struct front_parsed stop; /* why the parser gave no more requests for this input */
    size_t to_skip;           /* input that has yet to come, and belongs to a refused request */
    struct front_parser parser;
    struct front_marks marks;

    struct front_entry entries[FRONT_BATCH];
};

static inline bool front_batch_is_empty(const struct front_batch *batch)
{
    return batch->answered == batch->count;
}

static inline bool front_batch_is_grown(const struct front_batch *batch)
{
    return front_buffer_is_grown(&batch->in) || front_buffer_is_grown(&batch->out);
}

/* Adds to the input what has been written into its room, up to `end`. */
static inline void front_batch_add_input(struct front_batch *batch, const uint8_t *end)
{
    front_buffer_commit(&batch->in, end);
    batch->stop.verdict = FRONT_PARSED;
}

/* Fills an empty batch from the input. Returns false, with `stop` set, if it is still empty. */
bool front_batch_parse(struct front_batch *batch);

/* After FRONT_NEEDS_VALUE: has the protocol refuse that request, and skips its value. */
void front_batch_refuse_value(struct front_batch *batch);

enum front_round {
    FRONT_ROUND_SENT,      /* its replies must be collected */
    FRONT_ROUND_ANSWERED,  /* there was nothing to send, but some requests were answered */
    FRONT_ROUND_RING_FULL, /* nothing has happened */
    FRONT_ROUND_SLOW       /* the first request must take the slow path */
};

/* Starts a round of a batch that is not empty. The output has room for FRONT_INLINE_ANSWER. */
enum front_round front_batch_send(struct front_batch *batch);

/* Takes the round's replies. Returns true once it has them all. */
bool front_batch_collect(struct front_batch *batch);

/* The first request that has no answer yet. */
static inline const struct front_request *front_batch_first(const struct front_batch *batch)
{
    return &batch->entries[batch->answered].request;
}

/* The first request has been answered, with this status. */
void front_batch_end_first(struct front_batch *batch, enum status status);

/* For a broken batch: drops what is left of the failed answer. False if the connection must end. */
bool front_batch_mend(struct front_batch *batch);

/* The first request cannot run, and is to be answered with this failure. */
void front_batch_fail_first(struct front_batch *batch, enum status status);
