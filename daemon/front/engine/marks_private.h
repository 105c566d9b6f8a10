/*
 * The changes that a connection's answers have seen, and that are not safe yet. Those answers stay
 * in its output, and it runs no more requests, until the changes have settled.
 *
 * Threads: the one that may write to the connection's output.
 */
#pragma once

#include "daemon/front/engine/private.h"

struct front_marks {
    bool any;
    uint32_t watched;  /* the connection's own worker follows the marks of the workers below this */
    size_t free_bytes; /* the start of the output that has seen none of the changes */
    uint64_t of_worker[WIRE_MAX_WORKERS];
};

/* Holds back all that follows the first output_size bytes of the output. mark is not 0. */
void front_marks_add(struct front_marks *marks, uint32_t owner, uint64_t mark, size_t output_size);

/* The same for a mark that may have come through the lanes of another worker. */
void front_marks_add_foreign(struct front_marks *marks, uint32_t owner, uint64_t mark,
                             size_t output_size);

/* On the connection's worker: has it follow the foreign marks. False if a ring is full for now. */
bool front_marks_watch(struct front_marks *marks, struct front_worker *worker);

/* On the connection's worker: forgets the marks that have settled, and returns if that was all. */
bool front_marks_settle(struct front_marks *marks, const struct front_worker *worker);
