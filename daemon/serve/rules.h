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

bool rule_allows(const struct rule *rule, uint32_t code, struct bytes key);

/* A rule in the form that allows most operations quickest. It never allows more than the rule. */
struct quick_rule {
    uint8_t needs_that_matter;
    size_t least_key_size;
    uint64_t start; /* of the prefix, and which of its bits count */
    uint64_t mask;
    struct bytes rest;
};

static inline struct quick_rule quick_rule_of(const struct rule *rule)
{
    size_t in_start = MIN(rule->prefix_size, sizeof(uint64_t));

    return (struct quick_rule){
        .needs_that_matter = NEEDS_OWN_KEY | (rule->read_only ? NEEDS_TO_WRITE : 0),
        .least_key_size = rule->prefix_size,
        .start = load_u64(rule->prefix),
        .mask = in_start > 0 ? UINT64_MAX >> (64 - 8 * in_start) : 0,
        .rest = bytes_of(rule->prefix + in_start, rule->prefix_size - in_start)};
}

/* Eight bytes from the key's start must be readable, however short it is. */
static inline bool quick_rule_allows(const struct quick_rule *rule, uint32_t code, struct bytes key)
{
    return (rule_needs[code] & rule->needs_that_matter) == NEEDS_OWN_KEY &&
           key.size >= rule->least_key_size && (load_u64(key.data) & rule->mask) == rule->start &&
           (LIKELY(rule->rest.size == 0) ||
            memcmp(key.data + sizeof rule->start, rule->rest.data, rule->rest.size) == 0);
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

/* A user with a prefix sees few counters, since the rest would tell of other users' keys. */
bool rule_shows_counter(const struct rule *rule, const struct counter_row *row);

/* Zeroes those that it does not show. */
void rule_hide_counters(const struct rule *rule, struct counters *counters);

/* Runs OP_DENIED. */
enum status rule_deny(struct lane_private *lane, const struct wire_op *op);
