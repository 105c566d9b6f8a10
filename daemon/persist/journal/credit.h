/*
 * A worker's side of the disk's room. A change may be made only with credit, which its writer
 * grants in advance, once the disk has the room to keep that change.
 *
 * Threads: only the worker.
 */
#pragma once

#include "daemon/persist/journal/shared.h"

/* Whether `credit` covers `size` more bytes. STATUS_AGAIN: not yet, and the writer is asked. */
enum status credit_check(struct journal_shared *shared, struct credit *credit, uint64_t size);

/* Tells the writer how large a snapshot could be now, and wakes it if there are fewer keys. */
void credit_show_size(struct journal_shared *shared);
