/*
 * Replay goes from the newest record to the oldest, so it meets a key's removal or touch before
 * the put that this supersedes. This table remembers such keys until then, so that the older put
 * is left out, or gets the newer expiry and flags. Threads: one at a time.
 */
#pragma once

#include "daemon/store/store.h"

enum supersession { SUPERSEDED_NOT, SUPERSEDED_BY_REMOVAL, SUPERSEDED_BY_TOUCH };

/* Starts zeroed. */
struct superseded {
    uint64_t *slots; /* 32 bits of hash, then the entry's place in the arena; 0 is empty */
    size_t capacity;
    size_t count;
    uint8_t *arena;
    size_t arena_size;
    size_t arena_capacity;
};

void superseded_free(struct superseded *superseded);

void superseded_prefetch(const struct superseded *superseded, const struct lookup *lookup);

/* For SUPERSEDED_BY_TOUCH, gives *item the expiry, flags and marks. */
enum supersession superseded_find(const struct superseded *superseded, const struct lookup *lookup,
                                  struct item *item);

/*
 * Records that a key is gone or, with `touch`, that it was touched. A touch is ignored if the key
 * is in the table already, since that entry is newer.
 */
enum status superseded_add(struct superseded *superseded, const struct lookup *lookup,
                           const struct item *touch, struct error *err);
