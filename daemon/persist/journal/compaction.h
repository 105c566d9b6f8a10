/*
 * A worker's side of compaction: when to start one, the scan, and how much may be written
 * meanwhile. With live data L, a worker's files stay within 3 L + slack: the old snapshot, the
 * new one, and L + slack of journal.
 *
 * Threads: only the worker.
 */
#pragma once

#include "daemon/persist/journal/shared.h"

struct compaction {
    struct journal_shared *shared;
    uint64_t slack;

    bool running;
    uint64_t cursor;
    uint64_t estimate;       /* of the snapshot's size */
    uint64_t allowance;      /* of journal bytes while it runs */
    uint64_t changes_start;  /* change_queue_bytes() of the changes when it began */
    uint64_t snapshot_start; /* and of the snapshot */
    uint64_t woken_bytes;
    uint64_t wanted_ns; /* when it asked the writer, until the scan begins, and then NEVER */
    bool kept_waiting;  /* for its turn, too long to hold puts back */
    uint64_t shortfall; /* by how much the last snapshot was larger than its estimate */

    uint64_t check_ns;
    uint64_t check_bytes;
    uint64_t retry_ns;
};

/* Returns whether more is waiting. */
bool compaction_step(struct compaction *compaction, uint64_t now_ns);

uint64_t compaction_next_step_ns(const struct compaction *compaction);

/* No change may begin at or beyond this change_queue_bytes() until the compaction has moved on. */
uint64_t compaction_limit(const struct compaction *compaction);
