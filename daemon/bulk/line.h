/*
 * The line in which large puts wait for room in a cache whose memory is taken up by other values
 * under way. There is one for all workers, since they share the pool. Only the first in line looks
 * for room, so a large value is not starved by smaller ones.
 *
 * A put that waits has no memory and does not stop its lane, so those ahead of it can always
 * finish. It gives up once no upload has advanced for LINE_STALL_S, or after LINE_FRONT_S at the
 * front.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "proto/base/list.h"

enum { LINE_STALL_S = 5, LINE_FRONT_S = 60 };

struct line {
    pthread_mutex_t lock;
    struct list waiters;
    atomic_bool occupied;
    _Atomic uint64_t progress_ns; /* when an upload last advanced, while anyone waited */
};

static inline void line_init(struct line *line)
{
    *line = (struct line){.lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&line->waiters);
}
