/* All that a worker and its writer share. Each word is stored by one side at a time. */
#pragma once

#include "daemon/partition/reader.h"
#include "daemon/persist/files/appender.h"
#include "daemon/persist/files/reserve.h"

enum compaction_phase {
    COMPACTION_IDLE,     /* the worker may move to WANTED */
    COMPACTION_WANTED,   /* the writer moves to SCANNING, or back to IDLE */
    COMPACTION_SCANNING, /* the worker fills the snapshot queue, and moves to SCANNED */
    COMPACTION_SCANNED   /* the writer moves to IDLE */
};

#define CREDIT_NO_REFUSAL UINT64_MAX

/* How far one kind of change may take change_queue_bytes(). */
struct credit {
    _Atomic uint64_t wanted;  /* from the worker. The writer takes it, and leaves 0 */
    _Atomic uint64_t granted; /* the disk has the room up to this */
    _Atomic uint64_t refused; /* it has none up to this, or CREDIT_NO_REFUSAL */
};

struct journal_shared {
    struct change_queue snapshot; /* filled by a compaction's scan */
    struct feed changes_feed;     /* the writer's places in the two queues */
    struct feed snapshot_feed;
    struct change_queue *changes; /* the partition's */

    uint32_t worker;
    bool always;
    bool at_stop; /* there is no journal, and the writer only keeps the room for a save */
    bool watches_room;
    const struct reserve *reserve;
    struct counters *counters; /* the worker's set; each figure in it has one side that writes it */
    void (*wake_worker)(void *context, uint32_t worker);
    void (*wake_writer)(void *context, uint32_t worker);
    void *context;

    /* From the worker. */
    _Alignas(CACHE_LINE) _Atomic uint64_t sync_to; /* a head of `changes` */
    _Atomic uint64_t snapshot_estimate;
    _Atomic uint64_t snapshot_base; /* with change_queue_bytes() added, a bound on a snapshot */
    _Atomic uint64_t keys;

    /* From the writer. */
    _Alignas(CACHE_LINE) _Atomic uint64_t durable; /* a head of `changes` */
    _Atomic uint64_t durable_bytes;
    _Atomic uint64_t stored_base; /* with change_queue_bytes() added, the size of its files */
    atomic_bool must_compact;     /* removals wait for the room that it makes */
    atomic_bool compaction_failed;

    struct credit puts;     /* and touches */
    struct credit removals; /* is granted as far as puts at least */

    _Atomic(enum compaction_phase) phase;
};

/* Each store pairs with the other side's load, so what was written before it is seen too. */
#define SHARED_GET(shared, word) atomic_load_explicit(&(shared)->word, memory_order_acquire)
#define SHARED_SET(shared, word, value)                                                            \
    atomic_store_explicit(&(shared)->word, (value), memory_order_release)

/* One worker's part of the room that puts could still take. */
static inline uint64_t shared_spare(const struct journal_shared *shared)
{
    return SHARED_GET(shared->reserve, spare) / shared->reserve->workers;
}

/* The worker: how far small puts may go without asking again. */
static inline uint64_t shared_puts_limit(const struct journal_shared *shared)
{
    uint64_t granted = SHARED_GET(&shared->puts, granted);
    uint64_t end = MIN(granted, SHARED_GET(&shared->puts, refused));

    return MAX(end, change_queue_bytes(shared->changes) + READER_EVICTION_ROOM) -
           READER_EVICTION_ROOM;
}

static inline void shared_wake_writer(const struct journal_shared *shared)
{
    shared->wake_writer(shared->context, shared->worker);
}

static inline void shared_wake_worker(const struct journal_shared *shared)
{
    shared->wake_worker(shared->context, shared->worker);
}
