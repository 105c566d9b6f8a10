/* A worker's part in the tier: its jobs, and its step in each turn. */
#include <stdlib.h>

#include "daemon/tier/private.h"
#include "proto/base/clock.h"

#define LOG_AGAIN_NS (10 * NS_PER_S)

static struct list *bucket_of(struct tier_worker *worker, uint64_t at)
{
    return &worker->jobs[(at * UINT64_C(0x9e3779b97f4a7c15) >> 40) % JOB_BUCKETS];
}

struct tier_job *job_open(struct tier_worker *worker, enum disk_direction direction,
                          struct bytes key, uint32_t size)
{
    struct tier_job *job = malloc(sizeof *job + key.size);

    if (!job)
        return NULL;
    *job = (struct tier_job){.worker = worker,
                             .direction = direction,
                             .size = size,
                             .since_ns = worker->now_ns,
                             .key_size = (uint32_t)key.size};
    memcpy(job->key, key.data, key.size);
    list_init(&job->listed);
    list_init(&job->hashed);
    list_init(&job->waits);
    worker->job_count++;
    return job;
}

void job_set_place(struct tier_job *job, uint64_t at)
{
    job->at = at;
    list_append(bucket_of(job->worker, at), &job->hashed);
}

struct tier_job *job_find(struct tier_worker *worker, enum disk_direction direction, uint64_t at)
{
    LIST_EACH (node, bucket_of(worker, at)) {
        struct tier_job *job = CONTAINER_OF(node, struct tier_job, hashed);

        if (job->at == at && job->direction == direction && !job->is_lost)
            return job;
    }
    return NULL;
}

void job_move(struct tier_job *job, struct list *stage)
{
    list_remove(&job->listed);
    list_append(stage, &job->listed);
}

struct lookup job_lookup(const struct tier_job *job)
{
    struct lookup lookup;

    store_prefetch_bucket(job->worker->store, job_key(job), &lookup);
    return lookup;
}

void job_close(struct tier_job *job)
{
    ASSERT(list_is_empty(&job->waits));
    if (job->extent)
        partition_unpin(job->worker->partition, job->extent);
    list_remove(&job->listed);
    list_remove(&job->hashed);
    job->worker->job_count--;
    free(job);
}

bool tier_worker_may_log(struct tier_worker *worker)
{
    if (worker->now_ns < worker->next_log_ns)
        return false;
    worker->next_log_ns = worker->now_ns + LOG_AGAIN_NS;
    return true;
}

bool tier_worker_take_done(struct tier_worker *worker)
{
    struct list done;

    if (!atomic_load_explicit(&worker->has_done, memory_order_relaxed))
        return false;
    /* Moves all the jobs to `done` at once: it joins their ring, and the old head leaves it. */
    pthread_mutex_lock(&worker->tier->lock);
    list_append(&worker->done, &done);
    list_remove(&worker->done);
    worker->has_done = false;
    pthread_mutex_unlock(&worker->tier->lock);

    LIST_EACH (node, &done) {
        struct tier_job *job = CONTAINER_OF(node, struct tier_job, queued);

        job->in_io = false;
        counter_add(&worker->counters->disk_errors, job->result != 0);
        if (job->direction == TO_DISK)
            spill_take_done(job);
        else
            load_take_done(job);
    }
    return true;
}

static bool has_job_below(struct tier_worker *worker, uint64_t floor)
{
    for (size_t i = 0; i < JOB_BUCKETS && worker->job_count > 0; i++)
        LIST_EACH (node, &worker->jobs[i])
            if (CONTAINER_OF(node, struct tier_job, hashed)->at < floor)
                return true;
    return false;
}

static bool follow_floor(struct tier_worker *worker)
{
    struct disk_tier *tier = worker->tier;
    uint64_t floor = tier->floor;

    if (LIKELY(floor == worker->cleared) || store_is_clearing_stubs(worker->store))
        return false;
    if (worker->cleared == worker->floor) {
        worker->floor = floor;
        store_clear_stubs_below(worker->store, floor);
        return true;
    }
    if (has_job_below(worker, worker->floor))
        return false;
    worker->cleared = worker->floor;
    tier->config.wake_io(tier->config.context, TO_DISK);
    return true;
}

static bool step(struct partition_disk *hooks, uint64_t now_ns)
{
    struct tier_worker *worker = CONTAINER_OF(hooks, struct tier_worker, hooks);
    bool worked = false;

    worker->now_ns = now_ns;
    if (worker->job_count > 0) {
        worked = tier_worker_take_done(worker);
        worked |= load_step(worker);
    }
    return follow_floor(worker) || worked;
}

static uint64_t next_step_ns(const struct partition_disk *hooks)
{
    const struct tier_worker *worker = CONTAINER_OF(hooks, struct tier_worker, hooks);
    /* The store does not say when its pass ends. A job's end brings a turn by itself. */
    bool may_have_cleared = worker->cleared != worker->floor && worker->job_count == 0 &&
                            !store_is_clearing_stubs(worker->store);

    return may_have_cleared ? worker->now_ns : load_next_step_ns(worker);
}

static void fetch(struct store_disk *hooks, struct bytes key, const struct item *item)
{
    load_value(CONTAINER_OF(hooks, struct partition_disk, store), key, item, NULL);
}

void tier_worker_open(struct disk_tier *tier, uint32_t index)
{
    struct tier_worker *worker = &tier->workers[index];

    *worker = (struct tier_worker){.hooks = {.store = {.spill = spill_value,
                                                       .fetch = fetch,
                                                       .frees_soon = spill_frees_soon,
                                                       .min_value = tier->config.min_value},
                                             .load = load_value,
                                             .step = step,
                                             .next_step_ns = next_step_ns},
                                   .tier = tier,
                                   .partition = tier->config.partitions[index].partition,
                                   .counters = tier->config.partitions[index].counters,
                                   .now_ns = tier->config.now_ns()};
    list_init(&worker->writing);
    list_init(&worker->waiting);
    list_init(&worker->reading);
    list_init(&worker->ending);
    list_init(&worker->done);
    for (size_t i = 0; i < JOB_BUCKETS; i++)
        list_init(&worker->jobs[i]);
    worker->store = partition_set_disk(worker->partition, &worker->hooks);
}

void tier_worker_close(struct tier_worker *worker)
{
    for (size_t i = 0; i < JOB_BUCKETS; i++)
        LIST_EACH (node, &worker->jobs[i])
            job_close(CONTAINER_OF(node, struct tier_job, hashed));
    partition_set_disk(worker->partition, NULL);
}
