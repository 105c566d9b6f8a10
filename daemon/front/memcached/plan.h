/*
 * What a request means in the store's operations. No I/O, threads or clock.
 *
 * Most requests are one operation. The others are a read and then a write that depends on it,
 * which is conditional on the version read and is planned again if that has changed.
 */
#pragma once

#include "daemon/front/memcached/request.h"
#include "daemon/front/memcached/words.h"
#include "proto/wire/op.h"

/* The bits that this front keeps with a value. */
enum mc_mark {
    MC_MARK_STALE = 1 << 0,
    MC_MARK_WON = 1 << 1, /* a client has been told to fetch the value anew */
    MC_MARK_HIT = 1 << 2  /* by an mg with the h flag */
};

/* How a request ended, and the value as it was read. */
struct mc_outcome {
    enum status status;
    uint32_t size;
    uint32_t flags;
    uint8_t marks;
    bool won;
    bool created;
    uint64_t version;
    uint64_t expires_at_ms;
};

static inline struct mc_outcome mc_outcome_of(const struct wire_reply *reply)
{
    struct mc_outcome outcome = {.status = reply->status};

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

/* Whether the request's first operation is a read, and whether a write is likely to follow. */
static inline bool mc_reads(const struct mc_request *request)
{
    return request->verb == MC_GET || request->verb == MC_DEBUG;
}

static inline bool mc_updates(const struct mc_request *request)
{
    switch (request->verb) {
    case MC_GET:
        return mc_has(request, MC_EXPTIME);
    case MC_STORE:
        return mc_extends(request) || mc_has(request, MC_INVALIDATE);
    case MC_DELETE:
        return mc_has(request, MC_INVALIDATE);
    default:
        return request->verb == MC_ARITHMETIC;
    }
}

/* The request's read, or else its only operation. A value may be too large to go inline. */
void mc_plan_first(const struct mc_request *request, struct bytes key, uint64_t now_ms,
                   struct wire_op *op);

struct mc_plan {
    struct mc_outcome outcome; /* unless the write fails */
    struct wire_op write;      /* its code is 0 if there is none; its key is the caller's to set */

    /* The write's value is the one read, between these two. */
    bool keeps_value;
    struct bytes before;
    struct bytes after;

    uint8_t digits[MC_MAX_DIGITS]; /* the result of arithmetic, which write.value points to */
};

/* Decides what follows the read. */
void mc_plan_rest(const struct mc_request *request, const struct wire_reply *read, uint64_t now_ms,
                  size_t max_value, struct mc_plan *plan);

/* Whether a get that is no update has flags that write, depending on what it finds. */
static inline bool mc_asks_to_write(const struct mc_request *request)
{
    return mc_has(request, MC_META) && mc_has(request, MC_VIVIFY | MC_RECACHE | MC_WITH_HIT);
}

/* Whether mc_plan_rest() might plan a write after this outcome of such a get. */
static inline bool mc_may_write(const struct mc_request *request, const struct mc_outcome *read)
{
    return mc_asks_to_write(request) || (mc_has(request, MC_META) && (read->marks & MC_MARK_STALE));
}

/* Meta flags act in the order sent. This is the expiry at `letter`, or for 0, at the end. */
uint64_t mc_expiry_at(const struct mc_request *request, const struct mc_outcome *read, char letter,
                      uint64_t now_ms);
