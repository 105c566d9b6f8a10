/*
 * Judges the history of one key. It is right if its events can be put in an order that respects
 * real time and each line's own order, and in which every result is what a single copy of the key
 * would have given.
 *
 * An event whose outcome is unknown floats: it may take effect once, at any time after it began,
 * or never. It still has to meet its condition at that time. One that names a handle must also come
 * before that handle's later events.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kvd.h"

enum { HISTORY_LINES = 6, HISTORY_MOST_EVENTS = 8192 };

enum action {
    ACT_GET,
    ACT_EXISTS,
    ACT_PUT,
    ACT_ADD,  /* a put if absent */
    ACT_SWAP, /* a put if the key has the version of `value` */
    ACT_TOUCH,
    ACT_DELETE,
    ACT_INCR,
    ACT_CLEAR,   /* a delete that does not say whether the key was there */
    ACT_EVICT,   /* may remove the key between its beginning and its end, and at no other time */
    ACT_WIPE,    /* the key's node lost everything */
    ACT_ROLLBACK /* it crashed, and may have lost the writes that were not safe */
};

struct event {
    uint32_t id;     /* not 0; names the value that it writes */
    uint32_t line;   /* the events of one line take effect in the order given */
    uint32_t handle; /* tells apart the handles that use a line in turn; or 0 */
    uint32_t key;
    enum action action;
    kvd_status status;
    uint32_t size;
    uint32_t value;   /* get: the id or count read. incr: the sum. swap: the id expected */
    uint64_t version; /* of what it read or wrote */
    uint64_t ttl_ms;
    bool safe;      /* no crash after its end may undo it */
    uint64_t began; /* in one count over all beginnings and ends */
    uint64_t ended;

    /* What the wall clock of the key's node showed while it could take effect, and ever before. */
    uint64_t earliest_ms;
    uint64_t latest_ms;
    uint64_t peak_ms;
};

struct key_history {
    const struct event *const *events; /* in the order of their beginnings */
    size_t count;
    bool counter;         /* its value is a count, which only incr changes */
    bool clock_goes_back; /* so a value that had expired may be there again */
    bool forgets;         /* the key may vanish at any time, as in a cache with several copies */
};

bool event_floats(const struct event *event);

bool history_is_linearizable(const struct key_history *history);

/* Whether there is one version for each value, and one value for each version. */
bool history_has_sound_versions(const struct key_history *history);

/* Whether a value has a higher version than every value that was written before it began. */
bool history_has_rising_versions(const struct key_history *history);

void history_print(const struct key_history *history);
