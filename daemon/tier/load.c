/* Brings values back to memory: finds room, has them read, and tells those who wait. */
#include "daemon/base/log.h"
#include "daemon/tier/private.h"
#include "proto/base/clock.h"

enum {
    READING_MEMORY_SHARE = 8, /* values that are being read take this part of the memory, */
    MOST_READING = 64 << 20,  /* and at most this much at a worker */
    SLOWEST_NS_PER_BYTE = 20
};

#define PATIENCE_NS (2 * NS_PER_S)
#define RETRY_NS NS_PER_MS /* nobody says when another worker has freed memory */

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
    if (job && wait)
        list_append(&job->waits, &wait->listed);
    return job != NULL;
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

/* A load that waits its turn is patient while others get through. */
static uint64_t deadline_ns(const struct tier_job *job)
{
    const struct tier_worker *worker = job->worker;
    uint64_t since_ns = job->in_io ? job->since_ns : MAX(job->since_ns, worker->loaded_ns);

    return since_ns + PATIENCE_NS + (uint64_t)job->size * SLOWEST_NS_PER_BYTE;
}

static bool give_up_if_overdue(struct tier_job *job)
{
    struct tier_worker *worker = job->worker;

    if (worker->now_ns < deadline_ns(job))
        return false;
    counter_add(&worker->counters->disk_errors, 1);
    if (tier_worker_may_log(worker))
        log_warning("a value in %s was not loaded within %d s, and is now a miss; %s",
                    worker->tier->config.disk->path, (int)(PATIENCE_NS / NS_PER_S),
                    worker->reading_bytes > 0 ? "check the disk and the kernel's log"
                                              : "there was no room for it, so raise memory");
    lose(job);
    return true;
}

/* A client may ask for one value's bytes only once it has another's, which then needs the room. */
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
    const struct tier_config *config = &worker->tier->config;
    struct extent *extent;

    if (worker->reading_bytes >=
            MIN(config->memory / READING_MEMORY_SHARE / config->partition_count, MOST_READING) ||
        partition_reserve(worker->partition, job->size, &extent) != STATUS_OK)
        return false;
    job->extent = extent;
    worker->reading_bytes += job->size;
    job_move(job, &worker->reading);
    io_submit(job);
    return true;
}

static bool start_reads(struct tier_worker *worker)
{
    bool worked = false;

    LIST_EACH (node, &worker->waiting) {
        struct tier_job *job = CONTAINER_OF(node, struct tier_job, listed);

        if (is_too_early(job))
            job->since_ns = worker->now_ns;
        else if (start_read(job) || give_up_if_overdue(job))
            worked = true;
        else
            break;
    }
    return worked;
}

/* Returns whether it got anywhere. Only the key's record may have to wait for room. */
static bool end_load(struct tier_job *job)
{
    struct tier_worker *worker = job->worker;
    struct lookup lookup = job_lookup(job);
    enum status status =
        job->is_lost ? partition_lose_value(worker->partition, &lookup, job->at) : STATUS_OK;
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
    bool worked = start_reads(worker);

    worker->has_new_load = false;
    for (struct tier_job *job; (job = first_in(&worker->reading)) && give_up_if_overdue(job);)
        worked = true;
    LIST_EACH (node, &worker->ending)
        worked |= end_load(CONTAINER_OF(node, struct tier_job, listed));
    return worked;
}

uint64_t load_next_step_ns(const struct tier_worker *worker)
{
    const struct tier_job *oldest = first_in(&worker->reading);

    if (worker->has_new_load)
        return worker->now_ns;
    if (first_in(&worker->waiting) || first_in(&worker->ending))
        return worker->now_ns + RETRY_NS;
    return oldest ? deadline_ns(oldest) : NEVER;
}
