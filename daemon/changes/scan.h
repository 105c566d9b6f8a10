/*
 * A walk over one store that yields each live key as a put, into a queue of its own. Together with
 * the changes that are made meanwhile, those puts give a reader the whole store. A value that has
 * been to the disk tier is left out, since the tier keeps it from then on.
 *
 * Threads: the store's owner.
 */
#pragma once

#include "daemon/changes/queue.h"

enum scan_result { SCAN_MORE, SCAN_BLOCKED, SCAN_DONE };

/* A few microseconds of it, from *place, which starts at 0. SCAN_BLOCKED: the queue is full. */
enum scan_result scan_step(struct change_queue *queue, uint64_t *place);

/* About what a scan of the queue's store would yield now, in bytes. */
uint64_t scan_estimate(const struct change_queue *queue);

/* The most that it could yield: as if every key had every optional field. */
uint64_t scan_bound(const struct change_queue *queue);
