/*
 * What follows a partition in place of a journal, where keys are saved only at a stop. It keeps no
 * change, and admits a put only if the disk has the room for that save.
 *
 * Threads: only the worker that owns the partition. No call blocks.
 */
#pragma once

#include "daemon/persist/journal/shared.h"

struct tally {
    struct change_reader reader; /* its ops are NULL until it is opened */
    struct partition *partition;
    struct journal_shared *shared;
    uint64_t shown_bytes;
    uint64_t show_ns;
};

enum status tally_open(struct tally *tally, struct partition *partition,
                       struct journal_shared *shared, size_t buffer_size, struct error *err);
void tally_close(struct tally *tally);
