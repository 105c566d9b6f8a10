#include "daemon/persist/journal/compaction.h"

#include "daemon/changes/scan.h"
#include "proto/base/clock.h"

/* Keys also expire while nothing is written, so time brings a check as well as bytes. */
#define CHECK_NS NS_PER_S
#define RETRY_NS (2 * NS_PER_S)

enum { LEAST_GARBAGE = 256 << 10, CHECKS_PER_SLACK = 256 };

static uint64_t stored_bytes(const struct journal_shared *shared)
{
    return SHARED_GET(shared, stored_base) + change_queue_bytes(shared->changes);
}

/* The journal that the bound leaves room for. An eighth of it is for writes during the scan. */
static uint64_t journal_room(const struct compaction *compaction, uint64_t live)
{
    return live + compaction->slack;
}

static bool is_due(const struct compaction *compaction, uint64_t live)
{
    uint64_t stored = stored_bytes(compaction->shared);
    uint64_t garbage = stored > live ? stored - live : 0;

    if (garbage > journal_room(compaction, live) / 8 * 7)
        return true;
    /* On a small disk, go early, while a snapshot still fits. */
    return garbage > live / 4 * 3 + LEAST_GARBAGE &&
           SHARED_GET(compaction->shared, free_bytes) < 2 * (garbage + live);
}

static void check(struct compaction *compaction, uint64_t now_ns)
{
    struct journal_shared *shared = compaction->shared;
    uint64_t live = scan_estimate(shared->changes);

    compaction->check_ns = now_ns + CHECK_NS;
    compaction->check_bytes =
        change_queue_bytes(shared->changes) + compaction->slack / CHECKS_PER_SLACK;
    if (now_ns < compaction->retry_ns || !is_due(compaction, live))
        return;

    compaction->running = true;
    compaction->cursor = 0;
    compaction->estimate = live;
    compaction->allowance = journal_room(compaction, live) / 8;
    compaction->changes_start = change_queue_bytes(shared->changes);
    compaction->snapshot_start = change_queue_bytes(&shared->snapshot);
    SHARED_SET(shared, snapshot_estimate, live);
    SHARED_SET(shared, phase, COMPACTION_WANTED);
    shared_wake_writer(shared);
}

static bool scan(struct compaction *compaction)
{
    struct journal_shared *shared = compaction->shared;
    struct change_queue *queue = &shared->snapshot;
    enum scan_result result =
        SHARED_GET(shared, compaction_failed) ? SCAN_DONE : scan_step(queue, &compaction->cursor);
    uint64_t fresh = change_queue_bytes(queue) - compaction->woken_bytes;

    if (result == SCAN_DONE)
        SHARED_SET(shared, phase, COMPACTION_SCANNED);
    if (result == SCAN_DONE || fresh >= (result == SCAN_BLOCKED ? 1 : queue->capacity / 4)) {
        compaction->woken_bytes = change_queue_bytes(queue);
        shared_wake_writer(shared);
    }
    return result == SCAN_MORE;
}

bool compaction_step(struct compaction *compaction, uint64_t now_ns)
{
    struct journal_shared *shared = compaction->shared;

    if (LIKELY(!compaction->running)) {
        if (now_ns >= compaction->check_ns ||
            change_queue_bytes(shared->changes) >= compaction->check_bytes)
            check(compaction, now_ns);
        return false;
    }

    enum compaction_phase phase = SHARED_GET(shared, phase);
    bool more = change_queue_drop_pins(&shared->snapshot);

    if (phase == COMPACTION_SCANNING)
        return scan(compaction) || more;
    if (phase != COMPACTION_IDLE || more)
        return more;
    if (SHARED_GET(shared, compaction_failed))
        compaction->retry_ns = now_ns + RETRY_NS;
    compaction->running = false;
    check(compaction, now_ns);
    return true; /* writes that were held back may go on */
}

uint64_t compaction_next_step_ns(const struct compaction *compaction)
{
    if (compaction->running || stored_bytes(compaction->shared) <= LEAST_GARBAGE)
        return NEVER;
    return compaction->check_ns;
}

uint64_t compaction_limit(const struct compaction *compaction)
{
    if (!compaction->running)
        return UINT64_MAX;

    /* The allowance comes in step with the scan, so that writers slow down and do not stop. */
    uint64_t scanned =
        change_queue_bytes(&compaction->shared->snapshot) - compaction->snapshot_start;
    double share = 0.25 + 0.5 * MIN(1.0, (double)scanned / (double)(compaction->estimate + 1));

    if (SHARED_GET(compaction->shared, phase) == COMPACTION_SCANNED)
        share = 1;
    return compaction->changes_start + (uint64_t)((double)compaction->allowance * share);
}
