/* A set of a managed cluster's members, with a bit for each index. Zeroed, it is empty. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MOST_MEMBERS = 256, MEMBER_SET_WORDS = MOST_MEMBERS / 64 };

typedef struct {
    uint64_t words[MEMBER_SET_WORDS];
} member_set;

#define NO_MEMBERS ((member_set){0})
#define ALL_MEMBERS ((member_set){{UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX}})

/* Visits the members in order. The loop may change the set. */
#define EACH_MEMBER(member, set)                                                                   \
    for (uint32_t member = member_next(&(set), 0); (member) < MOST_MEMBERS;                        \
         (member) = member_next(&(set), (member) + 1))

/* The lowest member from this index on, or MOST_MEMBERS. */
static inline uint32_t member_next(const member_set *set, uint32_t from)
{
    for (; from < MOST_MEMBERS; from = (from | 63) + 1) {
        uint64_t rest = set->words[from / 64] >> from % 64;

        if (rest != 0)
            return from + (uint32_t)__builtin_ctzll(rest);
    }
    return MOST_MEMBERS;
}

static inline bool member_has(const member_set *set, uint32_t member)
{
    return set->words[member / 64] >> member % 64 & 1;
}

static inline void member_put(member_set *set, uint32_t member, bool present)
{
    set->words[member / 64] &= ~(UINT64_C(1) << member % 64);
    set->words[member / 64] |= (uint64_t)present << member % 64;
}

static inline void member_add(member_set *set, uint32_t member)
{
    member_put(set, member, true);
}

static inline bool member_any(const member_set *set)
{
    uint64_t bits = 0;

    for (uint32_t i = 0; i < MEMBER_SET_WORDS; i++)
        bits |= set->words[i];
    return bits != 0;
}

static inline uint32_t member_total(const member_set *set)
{
    uint32_t total = 0;

    for (uint32_t i = 0; i < MEMBER_SET_WORDS; i++)
        total += (uint32_t)__builtin_popcountll(set->words[i]);
    return total;
}

static inline bool member_same(const member_set *one, const member_set *other)
{
    uint64_t differing = 0;

    for (uint32_t i = 0; i < MEMBER_SET_WORDS; i++)
        differing |= one->words[i] ^ other->words[i];
    return differing == 0;
}

static inline void member_add_all(member_set *set, member_set more)
{
    for (uint32_t i = 0; i < MEMBER_SET_WORDS; i++)
        set->words[i] |= more.words[i];
}

static inline member_set member_common(member_set one, member_set other)
{
    for (uint32_t i = 0; i < MEMBER_SET_WORDS; i++)
        one.words[i] &= other.words[i];
    return one;
}

static inline member_set member_except(member_set one, member_set other)
{
    for (uint32_t i = 0; i < MEMBER_SET_WORDS; i++)
        one.words[i] &= ~other.words[i];
    return one;
}
