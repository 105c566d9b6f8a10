/*
 * Random operations, drawn a block at a time. One draw is a long chain of multiplications, and
 * vector instructions run eight such chains for the price of one.
 */
#pragma once

#include <stdbool.h>

#include "client/kvbench/chooser.h"

enum { DRAWS = 64 };

struct draws {
    uint64_t numbers[DRAWS];
    uint64_t digits[DRAWS]; /* each key's last eight digits, with up to KEY_HALF keys */
    uint64_t reads[DRAWS];  /* 1 for a GET, 0 for a PUT */
    uint64_t counter;       /* the seed, to begin with */
    size_t left;            /* the caller's count of those not used yet */
};

/* zipf is NULL for uniform keys. An operation is a GET if 32 random bits are under read_below. */
void draws_refill(struct draws *draws, uint64_t keys, const struct chooser *zipf,
                  uint64_t read_below);

/* The read_below for a percentage. */
static inline uint64_t draws_read_below(double percent)
{
    return (uint64_t)(percent / 100 * 4294967296.0);
}
