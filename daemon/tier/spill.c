/* Decides what becomes of a value that eviction would drop, and follows its write. */
#include "daemon/base/log.h"
#include "daemon/tier/private.h"
#include "proto/base/clock.h"

enum {
    BACKLOG_MEMORY_SHARE = 16, /* a worker starts writes until it has its part of this share, */
    MOST_BACKLOG = 32 << 20,   /* or this much */
    PINNED_SHARE = 4,          /* and all writes together never keep more of a memory than this */
    REST_SHARE = 10,           /* in the long run, evictions wait for this part of the time */
    /* A copy in the oldest third of a full log is written again, within a part of all writes. */
    OLD_SHARE = 3,
    REWRITE_SHARE = 11,
    REWRITE_BURST_SHARE = 32
};

/* A burst of puts waits for a disk that keeps pace, since one prompt's blocks come all at once. */
#define BURST_NS (5 * NS_PER_S)
#define PATIENCE_NS (250 * NS_PER_MS)
#define RETRY_NS (2 * NS_PER_MS) /* a put that waits for room asks at least this often */

static void count_waiting(struct tier_worker *worker)
{
    uint64_t passed_ns = worker->now_ns - MIN(worker->now_ns, worker->asked_ns);

    if (worker->blocked_since_ns != 0)
        worker->waited_ns = MIN(worker->waited_ns + MIN(passed_ns, RETRY_NS), BURST_NS + RETRY_NS);
    worker->waited_ns -= MIN(worker->waited_ns, passed_ns / REST_SHARE);
    worker->asked_ns = worker->now_ns;
}

static enum spill_result wait_or_drop(struct tier_worker *worker)
{
    uint64_t since_ns = list_is_empty(&worker->writing)
                            ? worker->blocked_since_ns
                            : LIST_FIRST_OF(&worker->writing, struct tier_job, listed)->since_ns;
    uint64_t written_ns = worker->tier->moved_ns[TO_DISK];

    if (worker->waited_ns < BURST_NS &&
        (since_ns == 0 || worker->now_ns < MAX(since_ns, written_ns) + PATIENCE_NS)) {
        if (worker->blocked_since_ns == 0)
            worker->blocked_since_ns = worker->now_ns;
        return SPILL_LATER;
    }
    if (!list_is_empty(&worker->writing))
        worker->blocked_since_ns = 0;
    counter_add(&worker->counters->disk_drops, 1);
    if (tier_worker_may_log(worker))
        log_warning("the disk of %s is behind, so evicted values are dropped; if that lasts, check "
                    "the disk, or give disk.dir a faster one",
                    worker->tier->config.disk->path);
    return SPILL_REFUSED;
}

static bool has_room(const struct tier_worker *worker)
{
    const struct tier_config *config = &worker->tier->config;

    return worker->writing_bytes <
           MIN(config->memory / BACKLOG_MEMORY_SHARE / config->partition_count, MOST_BACKLOG);
}

static _Atomic uint64_t *backlog_of(struct disk_tier *tier, const struct extent *extent)
{
    return extent_run(extent, 0).on_device ? &tier->gpu_backlog : &tier->host_backlog;
}

static uint64_t most_pinned(const struct disk_tier *tier, const struct extent *extent)
{
    return (extent_run(extent, 0).on_device ? tier->config.gpu_memory : tier->config.memory) /
           PINNED_SHARE;
}

/* A write to a hung disk pins its value for good, so the bound must hold with the new value in. */
static bool join_backlog(struct disk_tier *tier, const struct item *item)
{
    _Atomic uint64_t *backlog = backlog_of(tier, item->extent);
    uint64_t bytes = *backlog;

    while (bytes + item->size <= most_pinned(tier, item->extent)) {
        if (bytes == 0)
            tier->backlog_since_ns = tier->config.now_ns();
        if (atomic_compare_exchange_weak(backlog, &bytes, bytes + item->size))
            return true;
    }
    return false;
}

bool spill_frees_soon(const struct store_disk *hooks)
{
    const struct disk_tier *tier = CONTAINER_OF(hooks, struct tier_worker, hooks.store)->tier;

    if (tier->host_backlog == 0)
        return false;
    uint64_t since_ns = tier->backlog_since_ns;
    uint64_t written_ns = tier->moved_ns[TO_DISK];

    return tier->config.now_ns() < MAX(since_ns, written_ns) + PATIENCE_NS;
}

static bool start_write(struct tier_worker *worker, struct bytes key, const struct item *item,
                        struct disk_place *place)
{
    struct disk_tier *tier = worker->tier;
    struct tier_job *job = has_room(worker) ? job_open(worker, TO_DISK, key, item->size) : NULL;

    if (!job)
        return false;
    if (!join_backlog(tier, item)) {
        job_close(job);
        return false;
    }
    uint64_t at = space_take(tier, item->size);
    if (at == 0) {
        atomic_fetch_sub(backlog_of(tier, item->extent), item->size);
        job_close(job);
        tier->config.wake_io(tier->config.context, TO_DISK); /* a removal may have failed */
        return false;
    }
    *place = (struct disk_place){.at = at};
    partition_pin(worker->partition, item->extent);
    job->extent = item->extent;
    job_set_place(job, at);
    job_move(job, &worker->writing);
    worker->writing_bytes += job->size;
    worker->blocked_since_ns = 0;
    counter_set(&worker->counters->disk_backlog_bytes, worker->writing_bytes);
    io_submit(job);
    return true;
}

/*
 * Files go in the order in which they were written, whatever has been read since. Without this, a
 * conversation that goes on would lose its first blocks, and all that follow them.
 */
static bool is_worth_rewriting(const struct tier_worker *worker, uint64_t at, uint32_t size)
{
    const struct disk_tier *tier = worker->tier;

    return size <= worker->rewrite_bytes &&
           tier->head - at > tier_capacity(tier) - tier_capacity(tier) / OLD_SHARE;
}

enum spill_result spill_value(struct store_disk *hooks, struct bytes key, const struct item *item,
                              struct disk_place *place)
{
    struct tier_worker *worker = CONTAINER_OF(hooks, struct tier_worker, hooks.store);
    const struct disk_tier *tier = worker->tier;
    uint64_t floor = tier->floor;

    if (!tier_takes(tier, item->size))
        return SPILL_REFUSED;
    if (place->at >= floor) {
        if (is_worth_rewriting(worker, place->at, item->size) &&
            start_write(worker, key, item, place))
            worker->rewrite_bytes -= item->size;
        return SPILL_DONE;
    }
    if (!tier->is_committed || item->size > most_pinned(tier, item->extent))
        return SPILL_REFUSED;

    count_waiting(worker);
    if (!start_write(worker, key, item, place))
        return wait_or_drop(worker);
    if (floor > tier->file_size) /* the log has been full */
        worker->rewrite_bytes =
            MIN(worker->rewrite_bytes + item->size / REWRITE_SHARE,
                tier_capacity(tier) / REWRITE_BURST_SHARE / tier->config.partition_count);
    return SPILL_DONE;
}

void spill_take_done(struct tier_job *job)
{
    struct tier_worker *worker = job->worker;
    struct counters *counters = worker->counters;
    struct lookup lookup = job_lookup(job);
    _Atomic uint64_t *backlog = backlog_of(worker->tier, job->extent);
    uint32_t size = job->size;

    worker->writing_bytes -= job->size;
    counter_set(&counters->disk_backlog_bytes, worker->writing_bytes);
    if (job->result == 0) {
        store_note_written(worker->store, &lookup, job->extent,
                           (struct disk_place){job->at, job->checksum});
        counter_add(&counters->disk_bytes_written, padded_size(job->size));
        histogram_add(&counters->disk_write_time,
                      worker->now_ns - MIN(worker->now_ns, job->since_ns));
    } else {
        /* A stub that has to stay for now fails its checksum when it is read. */
        store_drop_stub(worker->store, &lookup, job->at);
        if (store_place_of(&(struct item){.extent = job->extent}).at == job->at)
            store_set_place(job->extent, (struct disk_place){.at = PLACE_LOST});
        counter_add(&counters->disk_drops, 1);
    }
    job_close(job);
    /* Last, so that a write that needs room finds either the backlog or the memory. */
    atomic_fetch_sub(backlog, size);
}
