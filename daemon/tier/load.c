/* Brings values back to memory: finds room, has them read, and tells those who wait. */
#include "daemon/base/log.h"
#include "daemon/tier/private.h"
#include "proto/base/clock.h"

enum {
    /* A worker starts reads until they hold its part of an eighth of the memory, or 64 MiB. */
    READING_MEMORY_SHARE = 8,
    MOST_READING = 64 << 20
};

/* How long a load waits for a disk that makes no progress. */
#define PATIENCE_NS (2 * NS_PER_S)
/* How long it waits for memory while the disk is busy, since that work may never free enough. */
#define ROOM_PATIENCE_NS (10 * NS_PER_S)
/* The tier is not told when a wait gives up, so it looks for abandoned loads this often. */
#define REVIEW_NS (10 * NS_PER_MS)
/* Nor is it told when another worker has freed memory, so a load asks for room this often. */
#define RETRY_NS NS_PER_MS

static struct tier_job *first_in(const struct list *stage)
{
    return list_is_empty(stage) ? NULL : LIST_FIRST_OF(stage, struct tier_job, listed);
}

static struct tier_job *open_load(struct tier_worker *worker, struct bytes key,
                                  const struct item *item)
{
    struct disk_place place = store_place_of(item);
    const struct tier_job *write = job_find(worker, TO_DISK, place.at);
    struct tier_job *job = job_open(worker, FROM_DISK, key, item->size);

    if (!job)
        return NULL;
    job_set_place(job, place.at);
    job->checksum = place.checksum;
    /* The worker may have slept since its last step. */
    job->since_ns = worker->now_ns = worker->tier->config.now_ns();
    if (write) {
        job->extent = write->extent;
        partition_pin(worker->partition, job->extent);
    }
    job_move(job, write ? &worker->ending : &worker->waiting);
    worker->has_new_load = true;
    return job;
}

bool load_value(struct partition_disk *hooks, struct bytes key, const struct item *item,
                struct value_wait *wait)
{
    struct tier_worker *worker = CONTAINER_OF(hooks, struct tier_worker, hooks);
    struct tier_job *job = job_find(worker, FROM_DISK, store_place_of(item).at);

    if (!job)
        job = open_load(worker, key, item);
    if (!job)
        return false;
    if (wait)
        list_append(&job->waits, &wait->listed);
    else
        job->is_fetched = true;
    return true;
}

static void lose(struct tier_job *job)
{
    job->is_lost = true;
    job_move(job, &job->worker->ending);
}

void load_take_done(struct tier_job *job)
{
    struct tier_worker *worker = job->worker;

    worker->reading_bytes -= job->size;
    if (job->result != 0 || job->is_lost) {
        lose(job);
        return;
    }
    worker->loaded_ns = worker->now_ns;
    counter_add(&worker->counters->disk_loads, 1);
    counter_add(&worker->counters->disk_bytes_read, padded_size(job->size));
    histogram_add(&worker->counters->disk_read_time,
                  worker->now_ns - MIN(worker->now_ns, job->since_ns));
    job_move(job, &worker->ending);
}

static bool is_abandoned(const struct tier_job *job)
{
    return !job->is_fetched && list_is_empty(&job->waits);
}

static bool may_read_more(const struct tier_worker *worker)
{
    const struct tier_config *config = &worker->tier->config;

    return worker->reading_bytes <
           MIN(config->memory / READING_MEMORY_SHARE / config->partition_count, MOST_READING);
}

/* A load that waits its turn is patient while any other gets somewhere. */
static uint64_t turn_deadline_ns(const struct tier_job *job)
{
    uint64_t read_ns = job->worker->tier->moved_ns[FROM_DISK];

    return MAX(job->since_ns, read_ns) + PATIENCE_NS;
}

/* Reads and writes both pin memory, so progress in either may bring the room that a load lacks. */
static uint64_t room_deadline_ns(const struct tier_job *job)
{
    const struct tier_worker *worker = job->worker;
    uint64_t written_ns = worker->tier->moved_ns[TO_DISK];
    uint64_t idle_ns = MAX(turn_deadline_ns(job), written_ns + PATIENCE_NS);
    uint64_t busy_ns = MAX(job->since_ns, worker->loaded_ns) + ROOM_PATIENCE_NS;

    return MIN(idle_ns, busy_ns);
}

static void give_up(struct tier_job *job, bool spares_key, const char *cause)
{
    struct tier_worker *worker = job->worker;

    /*
     * The node repeats a load of its own for as long as the key exists. Unless the key goes, that
     * would hold up the removal of the oldest file, or another member's copy, for good.
     */
    job->spares_key = spares_key && !job->is_fetched;
    counter_add(&worker->counters->disk_errors, 1);
    if (tier_worker_may_log(worker))
        log_warning("a value in %s was not loaded within its time, %s; %s",
                    worker->tier->config.disk->path,
                    job->spares_key ? "so its gets fail for now" : "and is now a miss", cause);
    lose(job);
}

static void give_up_on_disk(struct tier_job *job, bool spares_key)
{
    job->worker->stalled_ns = job->worker->now_ns;
    give_up(job, spares_key, "check the disk and the kernel's log");
}

/* For a load that cannot start. Returns whether it was given up. */
static bool give_up_if_overdue(struct tier_job *job)
{
    struct tier_worker *worker = job->worker;
    bool lacks_room = may_read_more(worker);

    if (worker->now_ns < (lacks_room ? room_deadline_ns(job) : turn_deadline_ns(job)))
        return false;
    /* After a restart with less memory, a value may be too large ever to come back. */
    if (lacks_room)
        give_up(job, partition_may_wait_for(worker->partition, job->size),
                "there was no room for it, so raise memory");
    else
        give_up_on_disk(job, true);
    return true;
}

/*
 * A client may not ask for this value's bytes until it has read another's. If values that were
 * loaded ahead took all the memory, that other one could never be loaded.
 */
static bool is_too_early(const struct tier_job *job)
{
    LIST_EACH (node, &job->waits)
        if (CONTAINER_OF(node, struct value_wait, listed)->is_urgent)
            return false;
    return !list_is_empty(&job->waits) && !store_may_load_ahead(job->worker->store, job->size);
}

static bool start_read(struct tier_job *job)
{
    struct tier_worker *worker = job->worker;
    uint64_t since_ns = job->since_ns;
    struct extent *extent;

    if (!may_read_more(worker) ||
        partition_reserve(worker->partition, job->size, &extent) != STATUS_OK)
        return false;
    job->extent = extent;
    worker->reading_bytes += job->size;
    job_move(job, &worker->reading);
    io_submit(job);
    /*
     * While the disk hangs, the time that a load has already waited still counts. Otherwise each
     * batch of a long line of loads would wait for the whole limit, one after the other.
     */
    if (worker->stalled_ns > worker->tier->moved_ns[FROM_DISK])
        job->since_ns = since_ns;
    return true;
}

static bool start_reads(struct tier_worker *worker)
{
    bool worked = false;

    LIST_EACH (node, &worker->waiting) {
        struct tier_job *job = CONTAINER_OF(node, struct tier_job, listed);

        if (is_abandoned(job))
            job_close(job);
        else if (is_too_early(job))
            job->since_ns = worker->now_ns;
        else if (start_read(job) || give_up_if_overdue(job))
            worked = true;
        else
            break;
    }
    return worked;
}

/* A read that has begun goes on without waits, so that a client which tries again finds it. */
static void review_read(struct tier_job *job)
{
    struct tier_worker *worker = job->worker;

    if (job->is_begun) {
        if (worker->now_ns >= job->moved_ns + PATIENCE_NS)
            give_up_on_disk(job, false);
    } else if ((is_abandoned(job) || worker->now_ns >= turn_deadline_ns(job)) && io_withdraw(job)) {
        worker->reading_bytes -= job->size;
        if (is_abandoned(job))
            job_close(job);
        else
            give_up_on_disk(job, true);
    }
}

/* Returns whether a load was closed, which the floor may have waited for. */
static bool review_loads(struct tier_worker *worker)
{
    uint64_t job_count = worker->job_count;

    worker->review_ns = worker->now_ns + REVIEW_NS;
    LIST_EACH (node, &worker->waiting) {
        struct tier_job *job = CONTAINER_OF(node, struct tier_job, listed);

        if (is_abandoned(job))
            job_close(job);
    }
    LIST_EACH (node, &worker->reading)
        review_read(CONTAINER_OF(node, struct tier_job, listed));
    return worker->job_count != job_count;
}

static enum status settle(struct tier_job *job, const struct lookup *lookup)
{
    if (!job->is_lost)
        return STATUS_OK;
    /* A get must not report a miss for a key that is still there. */
    return job->spares_key ? STATUS_TRANSFER_FAILED
                           : partition_lose_value(job->worker->partition, lookup, job->at);
}

/* Returns whether it got anywhere. Only the key's record may have to wait for room. */
static bool end_load(struct tier_job *job)
{
    struct tier_worker *worker = job->worker;
    struct lookup lookup = job_lookup(job);
    enum status status = settle(job, &lookup);
    bool had_waits = !list_is_empty(&job->waits);

    while (!list_is_empty(&job->waits)) {
        struct value_wait *wait = LIST_FIRST_OF(&job->waits, struct value_wait, listed);

        list_remove(&wait->listed);
        wait->end(wait, status, status == STATUS_OK ? job->extent : NULL);
    }
    if (!job->is_lost && store_attach(worker->store, &lookup, job->at, job->extent) == STATUS_AGAIN)
        return had_waits;
    /* The disk may yet write into the extent of a load that was given up. */
    if (job->in_io)
        list_remove(&job->listed);
    else
        job_close(job);
    return true;
}

bool load_step(struct tier_worker *worker)
{
    bool worked = worker->now_ns >= worker->review_ns && review_loads(worker);

    worked |= start_reads(worker);
    worker->has_new_load = false;
    LIST_EACH (node, &worker->ending)
        worked |= end_load(CONTAINER_OF(node, struct tier_job, listed));
    return worked;
}

uint64_t load_next_step_ns(const struct tier_worker *worker)
{
    if (worker->has_new_load)
        return worker->now_ns;
    if (first_in(&worker->waiting) || first_in(&worker->ending))
        return worker->now_ns + RETRY_NS;
    return first_in(&worker->reading) ? worker->review_ns : NEVER;
}
