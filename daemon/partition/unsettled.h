/*
 * Remembers which keys have changes that are not settled yet, so that a read of any other key need
 * not wait. It is a hash table whose entries lie in a ring, in the order of the changes. Nothing
 * is ever removed: a search ends at the first entry that has settled.
 *
 * It holds UNSETTLED_CHANGES entries. With more unsettled changes than that, every key counts as
 * changed until the forgotten ones have settled.
 */
#pragma once

#include <stdint.h>

enum { UNSETTLED_CHANGES = 1 << 14, UNSETTLED_BUCKETS = 1 << 12 };

/* Starts zeroed. Entries are numbered from 1. */
struct unsettled {
    uint64_t count;
    uint64_t forgotten_mark; /* of the last entry that was overwritten */
    uint64_t newest[UNSETTLED_BUCKETS];
    struct unsettled_change {
        uint64_t hash;
        uint64_t mark;
        uint64_t older; /* the entry before it in its bucket, or 0 */
    } changes[UNSETTLED_CHANGES];
};

/* Marks only grow. */
static inline void unsettled_add(struct unsettled *table, uint64_t hash, uint64_t mark)
{
    uint64_t *newest = &table->newest[hash % UNSETTLED_BUCKETS];
    struct unsettled_change *change = &table->changes[++table->count % UNSETTLED_CHANGES];

    table->forgotten_mark = change->mark;
    *change = (struct unsettled_change){hash, mark, *newest};
    *newest = table->count;
}

/* The mark that a reader of this key must wait for, or one that is at most `settled`. */
static inline uint64_t unsettled_find(const struct unsettled *table, uint64_t hash,
                                      uint64_t settled)
{
    uint64_t number = table->newest[hash % UNSETTLED_BUCKETS];

    while (number != 0 && table->count - number < UNSETTLED_CHANGES) {
        const struct unsettled_change *change = &table->changes[number % UNSETTLED_CHANGES];

        if (change->hash == hash || change->mark <= settled)
            return change->mark;
        number = change->older;
    }
    return table->forgotten_mark;
}
