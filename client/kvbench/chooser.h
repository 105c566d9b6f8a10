/*
 * Draws from a Zipf distribution at nearly the cost of a uniform draw, from a table that stays
 * in the first-level cache.
 *
 * Ranks are cut into bands that widen geometrically; the most popular ranks have one each. An
 * alias table picks a band by its exact weight, and the rank is uniform within it. With 8 Mi keys
 * and theta 0.99, every key is within 1.5% of its true probability.
 *
 * Threads: read-only after chooser_init().
 */
#pragma once

#include "client/kvbench/random.h"

#define CHOOSER_MAX_KEYS (UINT64_C(1) << 32)

enum { CHOOSER_BAND_BITS = 9, CHOOSER_BANDS = 1 << CHOOSER_BAND_BITS };

struct band {
    uint32_t first;
    uint32_t count;
};

struct chooser {
    uint64_t stride; /* as a fraction of the keys, in 64 bits */
    uint32_t thresholds[CHOOSER_BANDS];
    struct band bands[CHOOSER_BANDS][2]; /* a cell's own band, and its alias */
};

void chooser_init(struct chooser *chooser, uint64_t keys, double theta);

/* The low half of a random word picks a band, and the high half a rank in it. */
static inline struct band chooser_band(const struct chooser *chooser, uint64_t word)
{
    uint32_t low = (uint32_t)word;
    uint32_t cell = low % CHOOSER_BANDS;

    return chooser->bands[cell][low >= chooser->thresholds[cell]];
}

/* Rank 0 is the most popular. */
static inline uint64_t band_rank(struct band band, uint64_t word)
{
    return band.first + ((word >> 32) * band.count >> 32);
}

/*
 * Returns a word that random_below() turns into the rank's key. Each rank gets another key, and
 * the popular ones are scattered, so that they do not lie side by side in the store.
 */
static inline uint64_t chooser_scramble(const struct chooser *chooser, uint64_t rank)
{
    return rank * chooser->stride;
}
