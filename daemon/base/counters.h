/* Every figure that `kvctl stats` and /metrics give, declared once. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "proto/base/bytes.h"

/* The numbers travel on the wire. Over a cluster, a PEAK is the highest and the others add up. */
enum counter_kind { COUNTER_TOTAL = 0, COUNTER_GAUGE = 1, COUNTER_PEAK = 2 };

/* clang-format off */
#define COUNTERS(X) \
    X(keys,               GAUGE, "Keys stored.") \
    X(ops,                TOTAL, "Operations on keys.") \
    X(ops_denied,         TOTAL, "Operations that a user's rule has denied.") \
    X(gets,               TOTAL, "Gets.") \
    X(hits,               TOTAL, "Gets that found their key.") \
    X(misses,             TOTAL, "Gets that did not.") \
    X(lookups,            TOTAL, "Lookups, which are stats that count as a use.") \
    X(lookup_hits,        TOTAL, "Lookups that found their key.") \
    X(lookup_leases,      TOTAL, "Leases that lookups took or renewed.") \
    X(lookup_leases_refused, TOTAL, "Leases not given, because leases had reached their bounds.") \
    X(lookup_leases_broken, TOTAL, "Leased keys evicted, because nothing else could make room.") \
    X(lookup_leased_bytes, GAUGE, "Bytes that leases keep from eviction.") \
    X(puts,               TOTAL, "Values stored.") \
    X(deletes,            TOTAL, "Keys deleted.") \
    X(rejected_full,      TOTAL, "Writes refused because memory was full.") \
    X(rejected_disk,      TOTAL, "Writes refused because the disk was full.") \
    X(waits_in_line,      TOTAL, "Large puts that waited their turn for a cache's memory.") \
    X(evicts_when_full,   PEAK,  "1 while when_full is evict.") \
    X(evictions,          TOTAL, "Live keys evicted to make room.") \
    X(expirations,        TOTAL, "Keys removed after their expiry time.") \
    X(memory_limit,       GAUGE, "The memory setting, in bytes.") \
    X(memory_used,        GAUGE, "Bytes of the budget in use, garbage included.") \
    X(memory_available,   GAUGE, "Bytes that are free, or reclaimable without dropping a live key.") \
    X(memory_index,       GAUGE, "Bytes that the index holds.") \
    X(memory_log,         GAUGE, "Bytes that the log holds.") \
    X(memory_extents,     GAUGE, "Bytes that large values hold in host memory.") \
    X(data_bytes,         GAUGE, "Bytes of keys and values.") \
    X(cleaned_bytes,      TOTAL, "Bytes that the cleaner has copied.") \
    X(gpu_limit,          GAUGE, "The gpu.memory setting, in bytes.") \
    X(gpu_used,           GAUGE, "Bytes that large values hold in GPU memory.") \
    X(pins,               GAUGE, "Large values held for a transfer or the journal.") \
    X(bulk_bytes_in,      TOTAL, "Bytes of large values received.") \
    X(bulk_bytes_out,     TOTAL, "Bytes of large values sent.") \
    X(bulk_bytes_staged,  TOTAL, "Bytes of large values that went through a staging buffer.") \
    X(bulk_failures,      TOTAL, "Moves of large values that failed.") \
    X(sessions,           GAUGE, "Open sessions.") \
    X(sessions_shm,       GAUGE, "Open sessions over shared memory.") \
    X(sessions_rdma,      GAUGE, "Open sessions over RDMA.") \
    X(sessions_tcp,       GAUGE, "Open sessions over TCP, with or without TLS.") \
    X(sessions_tls,       GAUGE, "Open sessions over TLS.") \
    X(sessions_memcached, GAUGE, "Open connections of the memcached protocol.") \
    X(sessions_refused,   TOTAL, "Clients refused for their secret, their version or a limit.") \
    X(sessions_denied,    TOTAL, "Of those, the ones refused for a name, a secret or lack of TLS.") \
    X(sessions_memory,    GAUGE, "Bytes of sessions.memory in use.") \
    X(lanes,              GAUGE, "Pairs of rings that sessions have at workers.") \
    X(network_bytes_in,   TOTAL, "Bytes of requests and values received over a network.") \
    X(network_bytes_out,  TOTAL, "Bytes of replies and values sent over a network.") \
    X(frames_in,          TOTAL, "Request frames run.") \
    X(frames_out,         TOTAL, "Reply frames made.") \
    X(resends,            TOTAL, "Reply frames sent again.") \
    X(bad_frames,         TOTAL, "Malformed frames, each of which ended its session.") \
    X(sleeps,             TOTAL, "Times that a worker went to sleep.") \
    X(rdma_doorbells,     TOTAL, "Posts to a reply queue.") \
    X(rdma_completions,   TOTAL, "Completions that workers polled.") \
    X(rdma_errors,        TOTAL, "Failed work requests and queue pairs.") \
    X(journal_bytes,      TOTAL, "Bytes written to storage.dir.") \
    X(journal_syncs,      TOTAL, "Syncs of the journal.") \
    X(journal_lag_bytes,  GAUGE, "Bytes of changes that are not on disk yet.") \
    X(journal_lag_ms,     PEAK,  "The age of the oldest change that is not on disk yet.") \
    X(compactions,        TOTAL, "Compactions completed.") \
    X(storage_bytes,      GAUGE, "The size of the files in storage.dir.") \
    X(storage_available,  GAUGE, "Bytes that the disk had free beside the reserve, at the last write.") \
    X(storage_full,       PEAK,  "1 while the disk is full.") \
    X(storage_hung,       PEAK,  "1 while the disk has not answered for 5 seconds.") \
    X(disk_limit,         GAUGE, "The disk.size setting, in bytes.") \
    X(disk_used,          GAUGE, "Bytes of disk.size in use, garbage included.") \
    X(disk_keys,          GAUGE, "Keys whose values are only in the disk tier.") \
    X(disk_hits,          TOTAL, "Gets that found their value in the disk tier.") \
    X(disk_loads,         TOTAL, "Values read from the disk tier.") \
    X(disk_bytes_read,    TOTAL, "Bytes read from the disk tier.") \
    X(disk_bytes_written, TOTAL, "Bytes written to the disk tier.") \
    X(disk_backlog_bytes, GAUGE, "Bytes of evicted values that are not written yet.") \
    X(disk_drops,         TOTAL, "Evicted values dropped because the disk was behind, full or failing.") \
    X(disk_errors,        TOTAL, "Reads and writes of the disk tier that failed or took too long.") \
    X(cluster_epoch,      PEAK,  "The epoch of a managed cluster's map, as this node has it.") \
    X(cluster_failovers,  TOTAL, "Times that this node took slots over from a primary that failed.") \
    X(cluster_peers_down, PEAK,  "Members that this node does not hear from.") \
    X(cluster_plans,      GAUGE, "Slots that this node has yet to copy, drop a copy of, or hand over.") \
    X(slots_primary,      GAUGE, "Slots that this node leads.") \
    X(slots_backup,       GAUGE, "Slots of which it has a backup copy in sync.") \
    X(slots_learning,     GAUGE, "Slots of which it is taking a copy.") \
    X(slots_degraded,     PEAK,  "Slots of the cluster with fewer copies in sync than it asks for.") \
    X(slots_leaderless,   PEAK,  "Slots of the cluster whose primary is silent or has restarted.") \
    X(backup_keys,        GAUGE, "Keys that this node holds for other primaries.") \
    X(replication_lag_ms, PEAK,  "The age of the oldest change that some copy has not acknowledged.") \
    X(replication_changes, TOTAL, "Changes sent to other copies.") \
    X(replication_copied_bytes, TOTAL, "Bytes of keys and values sent to learners.") \
    X(replication_keys_to_copy, GAUGE, "Keys that this node has yet to send to learners.") \
    X(etcd_down,          PEAK,  "1 while etcd does not answer, or holds no usable map.") \
    X(etcd_failures,      TOTAL, "Calls to etcd that failed.") \
    X(registry_down,      PEAK,  "The registry's servers that do not answer.") \
    X(registry_failures,  TOTAL, "Times that this node's record reached none of them.") \
    X(workers,            GAUGE, "Workers.") \
    X(uptime_seconds,     PEAK,  "Seconds since the start.")

/* Only /metrics has these. `gets` counts the one kind that is missing. */
#define REQUEST_KINDS(X) X(put) X(delete) X(stat) X(touch) X(incr) X(scan) X(clear)

#define HISTOGRAMS(X) \
    X(batch,  "From collecting a batch of operations to its replies, sampled.") \
    X(upkeep, "One step of cleaning, index growth, expiry or compaction.") \
    X(move,   "One move of up to 2 MiB of a large value.") \
    X(disk_read,  "One load of a value from the disk tier, with its wait in the queue.") \
    X(disk_write, "One write of a value to the disk tier, with its wait in the queue.") \
    X(sync,   "One sync of the journal.")
/* clang-format on */

enum { HISTOGRAM_BUCKETS = 24, HISTOGRAM_FIRST_SHIFT = 9 };

/* Bucket i counts times up to 2^(i + HISTOGRAM_FIRST_SHIFT) ns, and the last one the rest. */
struct histogram {
    _Atomic uint64_t buckets[HISTOGRAM_BUCKETS];
    _Atomic uint64_t sum_ns;
};

/* Each worker has a set that only it writes, and the other threads share one. */
struct counters {
#define AS_FIELD(name, ...) _Atomic uint64_t name;
    COUNTERS(AS_FIELD)
#undef AS_FIELD
    struct {
#define AS_FIELD(kind) _Atomic uint64_t kind;
        REQUEST_KINDS(AS_FIELD)
#undef AS_FIELD
    } requests;
#define AS_FIELD(name, ...) struct histogram name##_time;
    HISTOGRAMS(AS_FIELD)
#undef AS_FIELD
};

static inline uint64_t counter_read(const _Atomic uint64_t *counter)
{
    return atomic_load_explicit(counter, memory_order_relaxed);
}

static inline void counter_set(_Atomic uint64_t *counter, uint64_t value)
{
    atomic_store_explicit(counter, value, memory_order_relaxed);
}

/* For a counter with one writer: a plain add. */
static inline void counter_add(_Atomic uint64_t *counter, uint64_t n)
{
    counter_set(counter, counter_read(counter) + n);
}

/* For the shared set. */
static inline void counter_add_shared(_Atomic uint64_t *counter, int64_t n)
{
    atomic_fetch_add_explicit(counter, (uint64_t)n, memory_order_relaxed);
}

/* For a histogram with one writer. */
static inline void histogram_add(struct histogram *histogram, uint64_t ns)
{
    uint64_t units = ns > 0 ? (ns - 1) >> HISTOGRAM_FIRST_SHIFT : 0;
    int bucket = units > 0 ? 64 - __builtin_clzll(units) : 0;

    counter_add(&histogram->buckets[MIN(bucket, HISTOGRAM_BUCKETS - 1)], 1);
    counter_add(&histogram->sum_ns, ns);
}

struct counter_row {
    const char *name;
    enum counter_kind kind;
    const char *help;
    size_t offset; /* in struct counters */
};

extern const struct counter_row counter_table[];
extern const size_t counter_count;

static inline uint64_t counter_of(const struct counters *counters, const struct counter_row *row)
{
    return counter_read(
        (const _Atomic uint64_t *)(const void *)((const char *)counters + row->offset));
}

void counters_accumulate(struct counters *sum, const struct counters *more);
