/* A walk over one store that copies its live keys into a queue. Threads: the store's owner. */
#pragma once

#include "daemon/persist/queue.h"

enum scan_result { SCAN_MORE, SCAN_BLOCKED, SCAN_DONE };

/* A few microseconds of it, from *cursor, which starts at 0. SCAN_BLOCKED: the queue is full. */
enum scan_result scan_step(struct journal_queue *queue, uint64_t *cursor);

/* About the size of a snapshot of the store now. */
uint64_t scan_estimate(const struct store *store);
