/* Which node owns a key, and which of its workers. Test vectors fix all of this for good. */
#pragma once

#include "proto/base/bytes.h"
#include "proto/base/error.h"
#include "proto/base/limits.h"

/* Sorted by name, so that the order in the settings does not matter. */
struct members {
    uint32_t count;
    char names[WIRE_MAX_MEMBERS][WIRE_NAME_SIZE];
    uint64_t hashes[WIRE_MAX_MEMBERS];
};

/* Whether text can name a node or a cluster: 1 to 64 letters, digits, '.', '_' and '-'. */
bool placement_name_is_valid(const char *text);

/* Starts from a zeroed list. Refuses a bad name, a repeated one, and one too many. */
enum status members_add(struct members *members, const char *name, struct error *err);

/* The place of a name, or -1. */
int members_find(const struct members *members, const char *name);

bool members_equal(const struct members *a, const struct members *b);

/* "a,b,c", cut to fit. Returns out. */
char *members_format(char *out, size_t capacity, const struct members *members);

uint64_t placement_hash(struct bytes key);

/* Rendezvous hashing: the member whose name scores highest with the key. */
uint32_t placement_node(const struct members *members, uint64_t hash);

static inline uint32_t placement_worker(uint64_t hash, uint32_t workers)
{
    return (uint32_t)((hash >> 32) * workers >> 32);
}
