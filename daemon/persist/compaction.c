#include "daemon/persist/compaction.h"

#include "daemon/persist/scan.h"
#include "proto/base/clock.h"

/* Keys also expire while nothing is written, so time brings a check as well as bytes. */
#define CHECK_NS NS_PER_S
#define RETRY_NS (2 * NS_PER_S)

enum { LEAST_GARBAGE = 256 << 10, CHECKS_PER_SLACK = 256 };

static uint64_t stored_bytes(const struct journal_channel *channel)
{
    return CHANNEL_GET(channel, stored_base) + queue_bytes(&channel->changes);
}

/* The journal that the bound leaves room for. An eighth of it is for writes during the scan. */
static uint64_t journal_room(const struct compaction *compaction, uint64_t live)
{
    return live + compaction->slack;
}

static bool is_due(const struct compaction *compaction, uint64_t live)
{
    uint64_t stored = stored_bytes(compaction->channel);
    uint64_t garbage = stored > live ? stored - live : 0;

    if (garbage > journal_room(compaction, live) / 8 * 7)
        return true;
    /* On a small disk, go early, while a snapshot still fits. */
    return garbage > live / 4 * 3 + LEAST_GARBAGE &&
           CHANNEL_GET(compaction->channel, free_bytes) < 2 * (garbage + live);
}

static void check(struct compaction *compaction, uint64_t now_ns)
{
    struct journal_channel *channel = compaction->channel;
    uint64_t live = scan_estimate(channel->changes.store);

    compaction->check_ns = now_ns + CHECK_NS;
    compaction->check_bytes = queue_bytes(&channel->changes) + compaction->slack / CHECKS_PER_SLACK;
    if (now_ns < compaction->retry_ns || !is_due(compaction, live))
        return;

    compaction->running = true;
    compaction->cursor = 0;
    compaction->estimate = live;
    compaction->allowance = journal_room(compaction, live) / 8;
    compaction->changes_start = queue_bytes(&channel->changes);
    compaction->snapshot_start = queue_bytes(&channel->snapshot);
    CHANNEL_SET(channel, snapshot_estimate, live);
    CHANNEL_SET(channel, phase, COMPACTION_WANTED);
    channel_wake_writer(channel);
}

static bool scan(struct compaction *compaction)
{
    struct journal_channel *channel = compaction->channel;
    struct journal_queue *queue = &channel->snapshot;
    enum scan_result result =
        CHANNEL_GET(channel, compaction_failed) ? SCAN_DONE : scan_step(queue, &compaction->cursor);
    uint64_t fresh = queue_bytes(queue) - compaction->woken_bytes;

    if (result == SCAN_DONE)
        CHANNEL_SET(channel, phase, COMPACTION_SCANNED);
    if (result == SCAN_DONE || fresh >= (result == SCAN_BLOCKED ? 1 : queue->capacity / 4)) {
        compaction->woken_bytes = queue_bytes(queue);
        channel_wake_writer(channel);
    }
    return result == SCAN_MORE;
}

bool compaction_step(struct compaction *compaction, uint64_t now_ns)
{
    struct journal_channel *channel = compaction->channel;

    if (LIKELY(!compaction->running)) {
        if (now_ns >= compaction->check_ns ||
            queue_bytes(&channel->changes) >= compaction->check_bytes)
            check(compaction, now_ns);
        return false;
    }

    enum compaction_phase phase = CHANNEL_GET(channel, phase);
    bool more = queue_drop_pins(&channel->snapshot);

    if (phase == COMPACTION_SCANNING)
        return scan(compaction) || more;
    if (phase != COMPACTION_IDLE || more)
        return more;
    if (CHANNEL_GET(channel, compaction_failed))
        compaction->retry_ns = now_ns + RETRY_NS;
    compaction->running = false;
    check(compaction, now_ns);
    return true; /* writes that were held back may go on */
}

uint64_t compaction_next_step_ns(const struct compaction *compaction)
{
    if (compaction->running || stored_bytes(compaction->channel) <= LEAST_GARBAGE)
        return NEVER;
    return compaction->check_ns;
}

uint64_t compaction_limit(const struct compaction *compaction)
{
    if (!compaction->running)
        return UINT64_MAX;

    /* The allowance comes in step with the scan, so that writers slow down and do not stop. */
    uint64_t scanned = queue_bytes(&compaction->channel->snapshot) - compaction->snapshot_start;
    double share = 0.25 + 0.5 * MIN(1.0, (double)scanned / (double)(compaction->estimate + 1));

    if (CHANNEL_GET(compaction->channel, phase) == COMPACTION_SCANNED)
        share = 1;
    return compaction->changes_start + (uint64_t)((double)compaction->allowance * share);
}
