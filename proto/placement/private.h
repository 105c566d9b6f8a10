/* What the member list and the map share. */
#pragma once

#include "proto/placement/placement.h"

/* SplitMix64's finalizer. */
static inline uint64_t mix(uint64_t x)
{
    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return x ^ x >> 31;
}

/* The index of the name whose hash scores highest with the key's. The first wins a tie. */
static inline uint32_t rendezvous(const uint64_t *name_hashes, uint32_t count, uint64_t key_hash)
{
    uint32_t best = 0;
    uint64_t best_score = 0;

    for (uint32_t i = 0; i < count; i++) {
        uint64_t score = mix(key_hash ^ name_hashes[i]);
        if (score > best_score) {
            best = i;
            best_score = score;
        }
    }
    return best;
}

int names_find(const char (*names)[WIRE_NAME_SIZE], uint32_t count, const char *name);
bool names_match(const char (*names)[WIRE_NAME_SIZE], uint32_t count,
                 const struct members *members);
char *names_format(char *out, size_t capacity, const char (*names)[WIRE_NAME_SIZE], uint32_t count);
