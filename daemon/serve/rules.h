/*
 * What a user's rule allows. The pipeline asks about each operation of a user before it looks at
 * the store, and turns one that is not allowed into OP_DENIED.
 */
#pragma once

#include "daemon/serve/lane_private.h"
#include "daemon/settings/users.h"

enum { OP_DENIED = 61 }; /* only inside the daemon */

/* An operation with none of these is the administrator's alone, and so is each new one. */
enum {
    NEEDS_NOTHING = 1 << 0,
    NEEDS_OWN_KEY = 1 << 1,
    NEEDS_SOME_KEYS = 1 << 2, /* its key is a prefix, which rule_narrow() confines */
    NEEDS_TO_WRITE = 1 << 3
};

extern const uint8_t rule_needs[OP_CODE_MASK + 1];

/* Whether the key and the prefix agree in their first `size` bytes. */
static inline bool rule_agrees(const struct rule *rule, const uint8_t *key, size_t size)
{
    return memcmp(key, rule->prefix, size) == 0;
}

/* Eight bytes from the key's start must be readable, however short it is. */
static inline bool rule_covers(const struct rule *rule, struct bytes key)
{
    uint64_t differences = load_u64(key.data) ^ load_u64(rule->prefix);

    if (key.size < rule->prefix_size)
        return false;
    if (rule->prefix_size < sizeof differences)
        return (differences & ((UINT64_C(1) << 8 * rule->prefix_size) - 1)) == 0;
    return rule_agrees(rule, key.data, rule->prefix_size);
}

static inline bool rule_allows(const struct rule *rule, uint32_t code, struct bytes key)
{
    uint8_t needs = rule_needs[code];

    if (rule->read_only && (needs & NEEDS_TO_WRITE))
        return false;
    if (LIKELY(needs & NEEDS_OWN_KEY))
        return rule_covers(rule, key);
    if (needs & NEEDS_SOME_KEYS)
        return rule_agrees(rule, key.data, MIN(key.size, rule->prefix_size));
    return needs != 0;
}

/* These take NULL, the administrator's rule, too. */

static inline bool rule_hides_keys(const struct rule *rule)
{
    return rule && rule->prefix_size > 0;
}

/* The prefix of an operation that was allowed, or the user's own if that is longer. */
static inline struct bytes rule_narrow(const struct rule *rule, struct bytes prefix)
{
    return rule && rule->prefix_size > prefix.size ? bytes_of(rule->prefix, rule->prefix_size)
                                                   : prefix;
}

/* Most counters move with other users' keys. */
bool rule_shows_counter(const struct rule *rule, const struct counter_row *row);

/* Zeroes those that it does not show. */
void rule_hide_counters(const struct rule *rule, struct counters *counters);

/* Runs OP_DENIED. */
enum status rule_deny(struct lane_private *lane, const struct wire_op *op);
