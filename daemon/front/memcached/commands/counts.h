/* The figures that `stats` gives about this protocol's own traffic, by memcached's names. */
#pragma once

#include "daemon/front/memcached/commands/request.h"

/* clang-format off */
#define MC_COUNTS(X) \
    X(cmd_get) X(cmd_set) X(cmd_flush) X(cmd_touch) X(cmd_meta) \
    X(get_hits) X(get_misses) X(delete_misses) X(delete_hits) \
    X(incr_misses) X(incr_hits) X(decr_misses) X(decr_hits) \
    X(cas_misses) X(cas_hits) X(cas_badval) X(touch_hits) X(touch_misses) \
    X(store_too_large) X(store_no_memory)
/* clang-format on */

/* Each worker has a set, which only its thread touches. */
struct mc_counts {
#define AS_FIELD(name) uint64_t name;
    MC_COUNTS(AS_FIELD)
#undef AS_FIELD
};

/* The protocol's count(). */
void mc_count(struct front_context *context, const struct front_request *head,
              const struct front_outcome *outcome);
