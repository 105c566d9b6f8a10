/*
 * A worker's side of its journal: the reader of the partition's changes that admits a write only
 * if the disk has room for it and is not too far behind, and that hands changes to the writer.
 *
 * Threads: only the worker that owns the partition. No call blocks.
 */
#pragma once

#include "daemon/persist/journal/shared.h"

struct journal;

/*
 * Starts to follow the partition, as its first reader, and opens the queues in *shared. slack is
 * the room that the files get beyond the live data.
 */
enum status journal_open(struct partition *partition, struct journal_shared *shared,
                         size_t buffer_size, uint64_t slack, struct journal **opened,
                         struct error *err);

/* Once the writer has stopped. Takes NULL too. */
void journal_close(struct journal *journal);
