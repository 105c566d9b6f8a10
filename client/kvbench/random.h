/* A fast generator of random numbers for the load. It is not fit for cryptography. */
#pragma once

#include <stdint.h>
#include <sys/random.h>

#include "proto/base/clock.h"

#define RANDOM_STEP UINT64_C(0x9e3779b97f4a7c15)

/* SplitMix64. Each word depends only on a counter, so a loop of them can be vectorized. */
static inline uint64_t random_next(uint64_t *counter)
{
    uint64_t word = *counter += RANDOM_STEP;

    word = (word ^ word >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    word = (word ^ word >> 27) * UINT64_C(0x94d049bb133111eb);
    return word ^ word >> 31;
}

/* Takes a word as a fraction of limit, which is at most 2^32. */
static inline uint64_t random_below(uint64_t word, uint64_t limit)
{
    return ((word >> 32) * limit + ((word & UINT32_MAX) * limit >> 32)) >> 32;
}

/* A word that differs between calls and between processes. */
static inline uint64_t random_fresh(void)
{
    uint64_t word;

    if (getrandom(&word, sizeof word, GRND_NONBLOCK) == sizeof word)
        return word;
    word = clock_read_ns(CLOCK_REALTIME);
    return random_next(&word);
}
