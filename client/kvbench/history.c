#include "client/kvbench/history.h"

#include <pthread.h>
#include <stdlib.h>

#include "client/kvbench/random.h"
#include "proto/base/bytes.h"

/* Stamps are even, so that a floor of stamp + 1 can rule out that write and no later one. */
enum { COUNT_BITS = 34, STAMP_STEP = 2, MAX_ENTRIES = 16 << 20, LOCKS = 256 };

struct entry {
    uint64_t key;
    struct floors floors;
};

struct history {
    pthread_mutex_t locks[LOCKS];
    uint64_t mask;
    struct entry entries[];
};

struct history *history_open(uint64_t keys)
{
    uint64_t count = LOCKS;

    while (count < MIN(keys, MAX_ENTRIES))
        count *= 2;
    struct history *history = calloc(1, sizeof *history + count * sizeof(struct entry));
    if (!history)
        return NULL;
    history->mask = count - 1;
    for (size_t i = 0; i < LOCKS; i++)
        pthread_mutex_init(&history->locks[i], NULL);
    return history;
}

void history_close(struct history *history)
{
    free(history);
}

static bool same_writer(uint64_t a, uint64_t b)
{
    return a >> COUNT_BITS == b >> COUNT_BITS;
}

uint64_t history_next_stamp(uint64_t stamp)
{
    if (stamp != 0 && same_writer(stamp, stamp + STAMP_STEP))
        return stamp + STAMP_STEP;
    return MAX(random_fresh() >> COUNT_BITS, 1) << COUNT_BITS;
}

static struct floors *lock_key(struct history *history, uint64_t key)
{
    struct entry *entry = &history->entries[key & history->mask];

    pthread_mutex_lock(&history->locks[key % LOCKS]);
    if (entry->key != key)
        *entry = (struct entry){.key = key};
    return &entry->floors;
}

static void unlock_key(struct history *history, uint64_t key)
{
    pthread_mutex_unlock(&history->locks[key % LOCKS]);
}

struct floors history_begin(struct history *history, uint64_t key)
{
    struct floors floors = *lock_key(history, key);

    unlock_key(history, key);
    return floors;
}

static uint64_t floor_of(const struct floors *floors, uint64_t stamp)
{
    for (size_t i = 0; i < HISTORY_WRITERS; i++)
        if (same_writer(floors->stamps[i], stamp))
            return floors->stamps[i];
    return 0;
}

/* Moves the stamp's writer to the front, and forgets the one at the back if need be. */
static void raise_floor(struct floors *floors, uint64_t stamp)
{
    uint64_t floor = MAX(floor_of(floors, stamp), stamp);
    size_t at = 0;

    while (at < HISTORY_WRITERS - 1 && !same_writer(floors->stamps[at], stamp))
        at++;
    for (; at > 0; at--)
        floors->stamps[at] = floors->stamps[at - 1];
    floors->stamps[0] = floor;
}

/* A handle's read comes after its earlier writes and before its later ones, in flight or not. */
static bool in_own_order(const struct floors *now, uint64_t own, uint64_t seen)
{
    uint64_t latest = floor_of(now, own) & ~UINT64_C(1);

    return !same_writer(seen, own) || (seen <= own && (seen >= latest || latest > own));
}

bool history_end(struct history *history, uint64_t key, const struct floors *before, uint64_t own,
                 uint64_t seen)
{
    struct floors *now = lock_key(history, key);
    bool right = seen == 0 || (seen >= floor_of(before, seen) && in_own_order(now, own, seen));

    for (size_t i = HISTORY_WRITERS; right && i-- > 0;)
        if (before->stamps[i] != 0 && before->stamps[i] != seen)
            raise_floor(now, before->stamps[i] | 1);
    if (right && seen != 0)
        raise_floor(now, seen);
    unlock_key(history, key);
    return right;
}
