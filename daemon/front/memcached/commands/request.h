/* One of memcached's commands, parsed. Its bytes are borrowed from the input. */
#pragma once

#include "daemon/front/engine/protocol.h"
#include "proto/base/version.h"

/*
 * Clients choose their commands by the numbers in the version's first word, and some take the last
 * three of them. So that word is the protocol's level and nothing else.
 */
#define MC_LEVEL "1.6.18"
#define MC_VERSION MC_LEVEL " kvd-" KVD_VERSION

/* The end of the year 9999. Any later expiry time is taken as this one. */
#define MC_LATEST_S INT64_C(253402300799)

enum {
    MC_MAX_KEY = 250,
    MC_MAX_META_WORDS = 19, /* with the command's name and its key */
    MC_MAX_OPAQUE = 31,
    MC_ONLY_CLASS = 1, /* kvd has no slabs, and reports every key as one of this slab class */
    MC_MAX_RELATIVE_S = 30 * 24 * 3600 /* a larger expiry time is a Unix time */
};

enum mc_verb {
    MC_SAY, /* nothing to do but answer with `line` */
    MC_GET,
    MC_STORE,
    MC_DELETE,
    MC_TOUCH,
    MC_ARITHMETIC,
    MC_DEBUG,
    MC_FLUSH,
    MC_STATS,
    MC_LIST,
    MC_QUIT
};

enum mc_mode {
    MC_SET,
    MC_ADD,
    MC_REPLACE,
    MC_APPEND,
    MC_PREPEND,
    MC_INCR,
    MC_DECR,
    MC_STATS_GENERAL,
    MC_STATS_SETTINGS,
    MC_STATS_SLABS,
    MC_STATS_ITEMS,
    MC_STATS_SIZES,
    MC_STATS_CONNS,
    MC_STATS_RESET,
    MC_STATS_EMPTY,
    MC_CACHEDUMP,
    MC_METADUMP
};

enum mc_option {
    MC_META = 1 << 0,
    MC_NOREPLY = 1 << 1, /* no answer, not even an error */
    MC_QUIET = 1 << 2,   /* no answer for a get that misses, or for a change that succeeds */
    MC_BASE64 = 1 << 3,
    MC_IF_CAS = 1 << 4,
    MC_EXPTIME = 1 << 5,
    MC_VIVIFY = 1 << 6,
    MC_RECACHE = 1 << 7,
    MC_INVALIDATE = 1 << 8,
    MC_WITH_VALUE = 1 << 9,
    MC_WITH_CAS = 1 << 10,
    MC_WITH_HIT = 1 << 11,
    MC_NO_BUMP = 1 << 12,
    MC_WITH_KEY = 1 << 13,
    MC_MORE_KEYS = 1 << 14 /* one key of a get, and not its last */
};

struct mc_request {
    struct front_request head; /* its key is as sent, and for a get at first all the keys */
    uint8_t verb;
    uint8_t mode;
    uint16_t options;
    uint32_t flags;
    const char *line; /* if not NULL, the answer whatever the outcome */
    uint64_t cas;
    int64_t exptime;

    /* A get of the classic kind uses none of these. */
    int64_t vivify;
    int64_t recache;
    char letters[MC_MAX_META_WORDS + 1]; /* the meta flags, in the order sent */
    uint8_t opcode;                      /* of the binary protocol */
    uint8_t result;                      /* what that protocol sends with `line` */
    struct bytes opaque;
    union {
        uint64_t delta;
        uint64_t limit; /* of the keys to list, or 0 for all */
    };
    uint64_t initial;
};

_Static_assert(sizeof(struct mc_request) <= FRONT_REQUEST_SIZE, "the engine has room for it");

static inline const struct mc_request *mc_request_of(const struct front_request *head)
{
    return (const struct mc_request *)head;
}

static inline bool mc_has(const struct mc_request *request, unsigned options)
{
    return (request->options & options) != 0;
}

static inline bool mc_extends(const struct mc_request *request)
{
    return request->mode == MC_APPEND || request->mode == MC_PREPEND;
}

/* Says why the server could not run a command. */
static inline const char *mc_failure_text(const struct front_outcome *outcome)
{
    if (outcome->status == STATUS_CANCELLED)
        return "the key changes too often to be updated";
    return outcome->cause ? outcome->cause : status_text(outcome->status);
}

/* An expiry time of the protocol in Unix ms: 0 for never, and long past for a negative one. */
static inline uint64_t mc_expiry_ms(int64_t exptime, uint64_t now_ms)
{
    if (exptime <= 0)
        return exptime < 0;
    return (uint64_t)MIN(exptime, MC_LATEST_S) * 1000 + (exptime <= MC_MAX_RELATIVE_S ? now_ms : 0);
}

/* The whole seconds until an expiry, rounded up. */
static inline uint64_t mc_seconds_left(uint64_t expires_at_ms, uint64_t now_ms)
{
    return expires_at_ms > now_ms ? (expires_at_ms - now_ms - 1) / 1000 + 1 : 0;
}
