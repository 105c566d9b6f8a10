/*
 * What a request means in the store's operations. No I/O, threads or clock.
 *
 * Most requests are one operation. The others are a read and then a write that depends on it,
 * which is conditional on the version read and is planned again if that has changed.
 */
#pragma once

#include "daemon/front/memcached/commands/request.h"

/* The bits that this front keeps with a value. */
enum mc_mark {
    MC_MARK_STALE = 1 << 0,
    MC_MARK_WON = 1 << 1, /* a client has been told to fetch the value anew */
    MC_MARK_HIT = 1 << 2  /* by an mg with the h flag */
};

/* The note in an outcome that tells this client to fetch the value anew. */
enum { MC_NOTE_WON = 1 << 0 };

/* Whether the command's purpose is to read, though some of its flags may also write. */
static inline bool mc_reads(const struct mc_request *request)
{
    return request->verb == MC_GET || request->verb == MC_DEBUG;
}

static inline void mc_classify_get(struct mc_request *request)
{
    request->head.kind = mc_has(request, MC_EXPTIME) ? FRONT_UPDATE : FRONT_READ;
    if (mc_has(request, MC_WITH_VALUE))
        request->head.traits |= FRONT_RETURNS_VALUE;
    if (mc_has(request, MC_VIVIFY | MC_RECACHE | MC_WITH_HIT))
        request->head.traits |= FRONT_MAY_WRITE;
    if (mc_has(request, MC_MORE_KEYS))
        request->head.traits |= FRONT_PARTIAL;
}

/* Sets the kind and the traits that tell the engine how to run a parsed request. */
static inline void mc_classify(struct mc_request *request)
{
    static const uint8_t kinds[] = {
        [MC_SAY] = FRONT_NO_OPERATION, [MC_STORE] = FRONT_WRITE,       [MC_DELETE] = FRONT_WRITE,
        [MC_TOUCH] = FRONT_WRITE,      [MC_ARITHMETIC] = FRONT_UPDATE, [MC_DEBUG] = FRONT_READ,
        [MC_FLUSH] = FRONT_CUSTOM,     [MC_STATS] = FRONT_CUSTOM,      [MC_LIST] = FRONT_CUSTOM,
        [MC_QUIT] = FRONT_NO_OPERATION};
    struct front_request *head = &request->head;

    head->traits = mc_has(request, MC_BASE64) ? FRONT_ENCODED_KEY : 0;
    if (request->verb == MC_GET) {
        mc_classify_get(request);
        return;
    }
    head->kind = kinds[request->verb];
    if (LIKELY(!mc_extends(request) && !mc_has(request, MC_INVALIDATE)) ||
        (request->verb != MC_STORE && request->verb != MC_DELETE))
        return;
    head->kind = FRONT_UPDATE;
    if (request->verb == MC_DELETE || mc_extends(request))
        head->traits |= FRONT_REWRITES_VALUE;
}

/* Turns a store whose value will be skipped into a request that answers with `line`. */
void mc_refuse_value(struct mc_request *request, const char *line);

/* The protocol's plan_first() and plan_rest(). */
void mc_plan_first(const struct front_request *head, struct bytes key, uint64_t now_ms,
                   struct wire_op *op);
void mc_plan_rest(const struct front_context *context, const struct front_request *head,
                  const struct wire_reply *read, struct front_plan *plan);

/* Meta flags act in the order sent. This is the expiry at `letter`, or for 0, at the end. */
uint64_t mc_expiry_at(const struct mc_request *request, const struct front_outcome *read,
                      char letter, uint64_t now_ms);
