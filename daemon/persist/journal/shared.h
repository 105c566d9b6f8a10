/* All that a worker and its writer share. Each word is stored by one side at a time. */
#pragma once

#include "daemon/partition/reader.h"
#include "daemon/persist/files/appender.h"

enum compaction_phase {
    COMPACTION_IDLE,     /* the worker may move to WANTED */
    COMPACTION_WANTED,   /* the writer moves to SCANNING, or back to IDLE */
    COMPACTION_SCANNING, /* the worker fills the snapshot queue, and moves to SCANNED */
    COMPACTION_SCANNED   /* the writer moves to IDLE */
};

#define SHARED_NO_REFUSAL UINT64_MAX

struct journal_shared {
    struct change_queue snapshot; /* filled by a compaction's scan */
    struct feed changes_feed;     /* the writer's places in the two queues */
    struct feed snapshot_feed;
    struct change_queue *changes; /* the partition's */

    uint32_t worker;
    bool always;
    struct counters *counters; /* the worker's set; each figure in it has one side that writes it */
    void (*wake_worker)(void *context, uint32_t worker);
    void (*wake_writer)(void *context, uint32_t worker);
    void *context;

    /* From the worker. */
    _Alignas(CACHE_LINE) _Atomic uint64_t sync_to; /* a head of `changes` */
    _Atomic uint64_t wanted_credit;                /* the writer takes it, and leaves 0 */
    _Atomic uint64_t snapshot_estimate;

    /* From the writer. */
    _Alignas(CACHE_LINE) _Atomic uint64_t durable; /* a head of `changes` */
    _Atomic uint64_t durable_bytes;
    _Atomic uint64_t credit; /* the disk has room set aside up to this change_queue_bytes() */
    _Atomic uint64_t refused_credit; /* it has none up to this, or SHARED_NO_REFUSAL */
    _Atomic uint64_t
        stored_base; /* with change_queue_bytes() added, the size of the worker's files */
    _Atomic uint64_t free_bytes; /* on the disk, when last seen */
    atomic_bool compaction_failed;

    _Atomic(enum compaction_phase) phase;
};

/* Each store pairs with the other side's load, so what was written before it is seen too. */
#define SHARED_GET(shared, word) atomic_load_explicit(&(shared)->word, memory_order_acquire)
#define SHARED_SET(shared, word, value)                                                            \
    atomic_store_explicit(&(shared)->word, (value), memory_order_release)

static inline void shared_wake_writer(const struct journal_shared *shared)
{
    shared->wake_writer(shared->context, shared->worker);
}

static inline void shared_wake_worker(const struct journal_shared *shared)
{
    shared->wake_worker(shared->context, shared->worker);
}
