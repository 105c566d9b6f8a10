#include "daemon/persist/journal/compaction.h"

#include "daemon/changes/scan.h"
#include "daemon/persist/journal/credit.h"
#include "proto/base/clock.h"

/* Keys also expire while nothing is written, so time brings a check as well as bytes. */
#define CHECK_NS NS_PER_S
#define RETRY_NS (2 * NS_PER_S)
#define MOST_WAIT_NS NS_PER_S

/* On a full disk, a compaction must free this share of what it writes. */
enum { LEAST_GARBAGE = 32 << 10, LEAST_GARBAGE_SHARE = 16, CHECKS_PER_SLACK = 256 };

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
    const struct journal_shared *shared = compaction->shared;
    uint64_t stored = stored_bytes(shared);

    if (stored > live + journal_room(compaction, live) / 8 * 7)
        return true;

    /* On a small disk, go while as much room is left as there is garbage. */
    uint64_t kept = MIN(live + compaction->shortfall, scan_bound(shared->changes));
    uint64_t garbage = stored - MIN(stored, kept);
    return garbage > live / LEAST_GARBAGE_SHARE + LEAST_GARBAGE &&
           (garbage > shared_spare(shared) ||
            SHARED_GET(&shared->puts, refused) != CREDIT_NO_REFUSAL);
}

/* What may be written meanwhile. On a small disk, puts slow down before they would be refused. */
static uint64_t allowance(const struct compaction *compaction, uint64_t live)
{
    const struct journal_shared *shared = compaction->shared;
    uint64_t credit = shared_puts_limit(shared) - change_queue_bytes(shared->changes);

    return MIN(journal_room(compaction, live) / 8, credit + shared_spare(shared) / 8);
}

/* Until the writer is told the size again, it keeps room as if every put had been of a new key. */
static void show_size(struct compaction *compaction)
{
    struct journal_shared *shared = compaction->shared;

    compaction->check_bytes =
        change_queue_bytes(shared->changes) +
        MIN(compaction->slack / CHECKS_PER_SLACK, 1 + shared_spare(shared) / 16);
    credit_show_size(shared);
}

static void check(struct compaction *compaction, uint64_t now_ns)
{
    struct journal_shared *shared = compaction->shared;
    uint64_t live = scan_estimate(shared->changes);

    compaction->check_ns = now_ns + CHECK_NS;
    show_size(compaction);
    if (!SHARED_GET(shared, must_compact) &&
        (now_ns < compaction->retry_ns || !is_due(compaction, live)))
        return;

    compaction->running = true;
    compaction->cursor = 0;
    compaction->estimate = live;
    compaction->allowance = allowance(compaction, live);
    compaction->wanted_ns = now_ns;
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

/*
 * A compaction that waits for its turn holds puts back for at most MOST_WAIT_NS. They then go on in
 * the room that is left. Returns true when that time has just run out.
 */
static bool follow_wait(struct compaction *compaction, enum compaction_phase phase, uint64_t now_ns)
{
    bool kept_waiting = compaction->kept_waiting;

    compaction->kept_waiting =
        phase == COMPACTION_WANTED && now_ns - compaction->wanted_ns >= MOST_WAIT_NS;
    if (kept_waiting)
        compaction->changes_start = change_queue_bytes(compaction->shared->changes);
    if (phase != COMPACTION_WANTED)
        compaction->wanted_ns = NEVER;
    return compaction->kept_waiting && !kept_waiting;
}

static void end(struct compaction *compaction, uint64_t now_ns)
{
    const struct journal_shared *shared = compaction->shared;
    uint64_t size = change_queue_bytes(&shared->snapshot) - compaction->snapshot_start;

    if (SHARED_GET(shared, compaction_failed))
        compaction->retry_ns = now_ns + RETRY_NS;
    else
        compaction->shortfall = size - MIN(size, compaction->estimate);
    compaction->running = false;
}

bool compaction_step(struct compaction *compaction, uint64_t now_ns)
{
    struct journal_shared *shared = compaction->shared;

    if (LIKELY(!compaction->running)) {
        if (now_ns >= compaction->check_ns || SHARED_GET(shared, must_compact) ||
            change_queue_bytes(shared->changes) >= compaction->check_bytes)
            check(compaction, now_ns);
        return false;
    }

    enum compaction_phase phase = SHARED_GET(shared, phase);
    bool more = change_queue_drop_pins(&shared->snapshot);

    if (change_queue_bytes(shared->changes) >= compaction->check_bytes)
        show_size(compaction);
    if (compaction->wanted_ns != NEVER)
        more |= follow_wait(compaction, phase, now_ns);
    if (phase == COMPACTION_SCANNING)
        return scan(compaction) || more;
    if (phase != COMPACTION_IDLE || more)
        return more;
    end(compaction, now_ns);
    check(compaction, now_ns);
    return true; /* writes that were held back may go on */
}

uint64_t compaction_next_step_ns(const struct compaction *compaction)
{
    if (!compaction->running)
        return stored_bytes(compaction->shared) > LEAST_GARBAGE ? compaction->check_ns : NEVER;
    if (compaction->wanted_ns == NEVER || compaction->kept_waiting)
        return NEVER;
    return compaction->wanted_ns + MOST_WAIT_NS;
}

uint64_t compaction_limit(const struct compaction *compaction)
{
    if (!compaction->running || compaction->kept_waiting)
        return UINT64_MAX;

    /* The allowance comes in step with the scan, so that writers slow down and do not stop. */
    uint64_t scanned =
        change_queue_bytes(&compaction->shared->snapshot) - compaction->snapshot_start;
    double share = 0.25 + 0.5 * MIN(1.0, (double)scanned / (double)(compaction->estimate + 1));

    if (SHARED_GET(compaction->shared, phase) == COMPACTION_SCANNED)
        share = 1;
    return compaction->changes_start + (uint64_t)((double)compaction->allowance * share);
}
