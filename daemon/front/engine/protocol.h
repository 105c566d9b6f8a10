/*
 * What a protocol gives the engine: how bytes become requests, what a request means in the store's
 * operations, and how an outcome becomes bytes. The engine has the sockets, the buffers and the
 * order of requests, so none of these functions does I/O, waits or reads a clock.
 *
 * Threads: a function runs on the thread of the worker whose context it gets.
 */
#pragma once

#include "proto/wire/op.h"

enum {
    FRONT_MAX_ANSWER = 640,   /* the bytes of one answer, apart from its value */
    FRONT_MAX_CAUSE = 300,    /* libmemcached reads no line of more than 350 bytes */
    FRONT_REQUEST_SIZE = 144, /* the most that a protocol's request takes, with its head */
    FRONT_PARSER_SIZE = 160,  /* the most that its parser keeps for a connection */
    FRONT_MADE_VALUE_SIZE = 24
};

struct front;
struct front_slow;

/* The traffic of one worker's connections. */
struct front_traffic {
    uint64_t connections;
    uint64_t bytes_read;
    uint64_t bytes_written;
};

/* What a protocol sees of the worker that it runs on. */
struct front_context {
    struct front *front;
    uint32_t worker;
    uint64_t unix_ms;
    struct front_traffic traffic; /* the protocol may reset it */
    void *state;                  /* the protocol's own for this worker */
};

enum front_kind {
    FRONT_NO_OPERATION, /* it only has to be answered */
    FRONT_READ,         /* one operation, which changes nothing */
    FRONT_WRITE,        /* one operation, which may change the key */
    FRONT_UPDATE,       /* a read, and then a write that depends on it, as one atomic step */
    FRONT_CUSTOM        /* the protocol runs it, as slow.h describes */
};

enum front_trait {
    FRONT_RETURNS_VALUE = 1 << 0,  /* its answer carries the value that it reads */
    FRONT_REWRITES_VALUE = 1 << 1, /* an update that may write again the value that it reads */
    FRONT_MAY_WRITE = 1 << 2,      /* a read that some outcomes turn into an update */
    FRONT_ENCODED_KEY = 1 << 3,    /* the key must go through decode_key() */
    /*
     * Its failure leaves an answer incomplete, so the connection is then closed. If the answer is
     * one of several requests, a routed front drops the rest of them instead, up to the first
     * without this trait, since one member's failure should not cost a client its connection.
     */
    FRONT_PARTIAL = 1 << 4
};

/* The head of a protocol's own struct for a request. Its bytes are borrowed from the input. */
struct front_request {
    uint8_t kind;
    uint8_t traits;
    struct bytes key;
    struct bytes value;
};

static inline bool front_has(const struct front_request *request, unsigned traits)
{
    return (request->traits & traits) != 0;
}

/* How a request ended, and what it found. A request that is one write has only the first two. */
struct front_outcome {
    enum status status;
    uint64_t version;
    uint64_t expires_at_ms;
    uint32_t size;
    uint32_t flags;
    uint8_t marks;
    bool created;  /* the key was missing, and the request makes it */
    uint8_t notes; /* what else the protocol's plan tells its answer */
    /* Of a failure, if more is known than the status: one line of at most FRONT_MAX_CAUSE bytes. */
    const char *cause;
};

static inline struct front_outcome front_outcome_of(const struct wire_reply *reply)
{
    struct front_outcome outcome = {.status = reply->status};

    outcome.size = reply->fields & REPLY_SIZE ? reply->size : (uint32_t)reply->payload.size;
    if (reply->fields & REPLY_VERSION)
        outcome.version = reply->version;
    if (reply->fields & REPLY_DETAILS) {
        outcome.flags = reply->flags;
        outcome.marks = reply->marks;
        outcome.expires_at_ms = reply->expires_at_ms;
    }
    return outcome;
}

/* A missing key and an unmet condition are ordinary outcomes. All others but success are not. */
static inline bool front_is_failure(enum status status)
{
    return status != STATUS_OK && status != STATUS_NOT_FOUND && status != STATUS_EXISTS &&
           status != STATUS_VERSION_MISMATCH;
}

/* What follows a read. */
struct front_plan {
    struct front_outcome outcome; /* holds unless the write fails */

    /*
     * Its code is 0 if there is nothing to write, and the engine sets its key. It must be
     * conditional on what was read. If that condition fails, the engine reads and plans again.
     */
    struct wire_op write;

    /* If set, the value to write is `before`, then the value that was read, and then `after`. */
    bool keeps_value;
    struct bytes before;
    struct bytes after;

    uint8_t made_value[FRONT_MADE_VALUE_SIZE]; /* for write.value to point to, such as a sum */
};

enum front_verdict {
    FRONT_PARSED,      /* the request takes `size` bytes; any that have yet to come are skipped */
    FRONT_NEEDS_MORE,  /* the input is too short to tell a request's size */
    FRONT_NEEDS_VALUE, /* the request is filled in but for its value, and needs `size` bytes */
    FRONT_ENDS         /* the connection closes once the earlier requests are answered */
};

struct front_parsed {
    enum front_verdict verdict;
    size_t size;
};

/* One connection's parser. */
struct front_parser {
    struct front_context *context;
    const char *fault; /* with FRONT_ENDS, what the client did wrong, for the log; or NULL */
    _Alignas(uint64_t) uint8_t state[FRONT_PARSER_SIZE]; /* the protocol's own; zero at first */
};

struct front_answer {
    uint8_t *end;
    uint8_t *value; /* where the value goes, or NULL if the answer has none */
};

struct front_protocol {
    /*
     * Parses the request at the start of the input, which may be empty. Bytes that were taken stay
     * in place until parse() gives another verdict than FRONT_PARSED, so one command may yield
     * several requests, of which the later ones take no input.
     */
    struct front_parsed (*parse)(struct front_parser *parser, struct bytes input,
                                 struct front_request *request);

    /* After FRONT_NEEDS_VALUE, if there is no memory: makes the request one without its value. */
    void (*refuse_value)(struct front_context *context, struct front_request *request);

    /* Returns the key as the store knows it. May be NULL if no key is FRONT_ENCODED_KEY. */
    struct bytes (*decode_key)(struct bytes key, uint8_t scratch[WIRE_MAX_KEY]);

    /* Fills in the request's only operation, or the read of an update. */
    void (*plan_first)(const struct front_request *request, struct bytes key, uint64_t unix_ms,
                       struct wire_op *op);

    /*
     * Decides what follows a read. It is asked about each update, and about a read that is
     * FRONT_MAY_WRITE, finds a value with marks, or takes the slow path. `read` has no payload if
     * the value is larger than WIRE_MAX_INLINE.
     */
    void (*plan_rest)(const struct front_context *context, const struct front_request *request,
                      const struct wire_reply *read, struct front_plan *plan);

    /*
     * Writes the answer at out, which has room for FRONT_MAX_ANSWER bytes and the value. If
     * value.data is NULL, the value's place is left for the engine to fill. The engine may
     * discard an answer and ask for another.
     */
    struct front_answer (*answer)(uint8_t *out, const struct front_request *request,
                                  const struct front_outcome *outcome, struct bytes value,
                                  uint64_t unix_ms);

    /* Learns the final outcome of each request, unless start_custom() got that request. */
    void (*count)(struct front_context *context, const struct front_request *request,
                  const struct front_outcome *outcome);

    /* Starts a FRONT_CUSTOM request, on its connection's worker. */
    void (*start_custom)(struct front_slow *slow);
};
