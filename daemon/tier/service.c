#include "daemon/tier/service.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/supervisor.h"
#include "daemon/tier/tier.h"
#include "proto/base/clock.h"
#include "proto/base/text.h"

/* Each has one call under way, so these are the depths that the disk sees. */
enum { READERS = 16, WRITERS = 8, THREADS = READERS + WRITERS };

#define WATCH_NS (100 * NS_PER_MS) /* how often a stop looks for progress */

struct io_thread {
    struct tier_host *own;
    enum disk_direction direction;
    uint8_t *buffer;
    pthread_t thread;
};

struct tier_host {
    struct service_host *host;
    struct disk *disk;
    struct disk_tier *tier;
    sem_t work[2]; /* for each direction */
    atomic_bool stopping;
    bool is_committed;
    bool is_beside_storage; /* storage.dir lies on the same file system */
    uint8_t *buffers;
    struct io_thread threads[THREADS];
    uint32_t thread_count;
    uint64_t told_ns;
};

static void wake_worker(void *context, uint32_t worker)
{
    loop_wake(&((struct tier_host *)context)->host->server->workers[worker]->loop);
}

static void wake_io(void *context, enum disk_direction direction)
{
    sem_t *work = &((struct tier_host *)context)->work[direction];
    int unanswered = 0;

    /* A thread that wakes does all that there is to do, so more than one call each adds nothing. */
    sem_getvalue(work, &unanswered);
    if (unanswered < THREADS)
        sem_post(work);
}

static void show_progress(struct tier_host *own, const char *doing)
{
    uint64_t now_ns = clock_now_ns();

    if (now_ns - own->told_ns < NS_PER_S)
        return;
    own->told_ns = now_ns;
    supervisor_progress("%s the disk tier", doing);
}

static void show_loading(void *context)
{
    show_progress(context, "loading");
}

static void *run(void *argument)
{
    struct io_thread *thread = argument;
    struct tier_host *own = thread->own;

    pthread_setname_np(pthread_self(),
                       thread->direction == TO_DISK ? "kvd-tier-write" : "kvd-tier-read");
    while (!own->stopping)
        if (!tier_io_step(own->tier, thread->direction, thread->buffer))
            sem_wait(&own->work[thread->direction]);
    return NULL;
}

static enum status start_threads(struct tier_host *own, struct error *err)
{
    own->buffers = aligned_alloc(DISK_ALIGNMENT, (size_t)THREADS * TIER_BUFFER_SIZE);
    if (!own->buffers)
        return FAIL(err, STATUS_NO_MEMORY, "no memory for the disk tier's buffers; free some");
    for (uint32_t i = 0; i < THREADS; i++) {
        struct io_thread *thread = &own->threads[i];

        *thread = (struct io_thread){.own = own,
                                     .direction = i < READERS ? FROM_DISK : TO_DISK,
                                     .buffer = own->buffers + (size_t)i * TIER_BUFFER_SIZE};
        errno = pthread_create(&thread->thread, NULL, run, thread);
        if (errno != 0)
            return FAIL(err, STATUS_SYSTEM,
                        "cannot start the disk tier's threads: %m; raise ulimit -u or the unit's "
                        "TasksMax");
        own->thread_count++;
    }
    return STATUS_OK;
}

/*
 * A read or write that hangs may still use the store's memory, so that cannot be freed. If the
 * thread does not end, and `watched` makes no progress either, kvd exits instead.
 */
static void join_or_exit(struct tier_host *own, pthread_t thread, const struct disk_tier *watched)
{
    uint64_t alive_ns = clock_now_ns();

    for (;;) {
        struct timespec until;

        clock_gettime(CLOCK_REALTIME, &until);
        uint64_t until_ns = (uint64_t)until.tv_nsec + WATCH_NS;
        until.tv_sec += (time_t)(until_ns / NS_PER_S);
        until.tv_nsec = (long)(until_ns % NS_PER_S);
        if (pthread_timedjoin_np(thread, NULL, &until) == 0)
            return;

        uint64_t progress_ns = watched ? tier_progress_ns(watched) : 0;
        if (progress_ns > alive_ns) {
            alive_ns = progress_ns;
            show_progress(own, "saving");
        } else if (clock_now_ns() >= alive_ns + DISK_HUNG_NS) {
            log_error("the disk of %s does not answer, so kvd stops at once, and the disk tier may "
                      "start empty; check the disk and the kernel's log",
                      ESCAPED(own->host->settings->disk_dir));
            _exit(EXIT_FAILURE);
        }
    }
}

static void stop_threads(struct tier_host *own)
{
    own->stopping = true;
    for (uint32_t i = 0; i < own->thread_count; i++)
        sem_post(&own->work[own->threads[i].direction]);
    for (; own->thread_count > 0; own->thread_count--)
        join_or_exit(own, own->threads[own->thread_count - 1].thread, own->tier);
}

/* For work that may hang on the disk. With no thread to be had, it runs without a limit. */
static void run_watched(struct tier_host *own, void *(*work)(void *),
                        const struct disk_tier *watched)
{
    pthread_t thread;

    if (pthread_create(&thread, NULL, work, own) == 0)
        join_or_exit(own, thread, watched);
    else
        work(own);
}

/* It is a cache, so a stop that cannot save it has not failed. */
static void *save(void *argument)
{
    struct tier_host *own = argument;
    struct error err;

    if (tier_save(own->tier, &err) != STATUS_OK)
        log_warning("the disk tier is not saved, and will start empty: %s", err.text);
    return NULL;
}

static void *close_files(void *argument)
{
    struct tier_host *own = argument;

    if (own->tier)
        tier_close(own->tier);
    if (own->disk)
        disk_close(own->disk);
    return NULL;
}

static void destroy(struct tier_host *own)
{
    stop_threads(own);
    run_watched(own, close_files, NULL);
    sem_destroy(&own->work[FROM_DISK]);
    sem_destroy(&own->work[TO_DISK]);
    free(own->buffers);
    free(own);
}

static enum status open_tier(struct tier_host *own, struct error *err)
{
    const struct service_host *host = own->host;
    struct server *server = host->server;
    struct tier_partition partitions[WIRE_MAX_WORKERS];
    struct tier_config config = {.disk = own->disk,
                                 .size = host->settings->disk_size,
                                 .min_value = server->config.disk_min_value,
                                 .memory = server->config.memory,
                                 .gpu_memory = server->config.gpu_memory,
                                 .partitions = partitions,
                                 .partition_count = server->config.workers,
                                 .gpu = server->device_memory.gpu,
                                 .counters = &server->counters,
                                 .storage = host->disk,
                                 /* Such a member keeps none of its slots over a restart. */
                                 .starts_empty = server->config.managed && !host->disk,
                                 .now_ns = clock_now_ns,
                                 .wake_worker = wake_worker,
                                 .wake_io = wake_io,
                                 .progress = show_loading,
                                 .context = own};

    for (uint32_t i = 0; i < config.partition_count; i++)
        partitions[i] =
            (struct tier_partition){server->workers[i]->partition, &server->workers[i]->counters};
    return tier_open(&config, &own->tier, err);
}

static bool share_file_system(const char *path, const char *other_path)
{
    struct stat one;
    struct stat other;

    return stat(path, &one) == 0 && stat(other_path, &other) == 0 && one.st_dev == other.st_dev;
}

static enum status tier_service_open(struct service_host *host, void **state, struct error *err)
{
    if (host->settings->disk_dir[0] == '\0')
        return STATUS_OK;

    struct tier_host *own = calloc(1, sizeof *own);
    if (!own)
        return FAIL(err, STATUS_NO_MEMORY, "no memory to open disk.dir; free some");
    own->host = host;
    own->told_ns = clock_now_ns();
    sem_init(&own->work[FROM_DISK], 0, 0);
    sem_init(&own->work[TO_DISK], 0, 0);
    if (disk_open("disk.dir", host->settings->disk_dir, &own->disk, err) || open_tier(own, err) ||
        start_threads(own, err)) {
        destroy(own);
        return err->status;
    }
    own->is_beside_storage =
        host->disk && share_file_system(host->settings->disk_dir, host->settings->storage_dir);
    *state = own;
    return STATUS_OK;
}

static enum status tier_service_commit(void *state, struct error *err)
{
    struct tier_host *own = state;

    own->is_committed = true;
    return tier_commit(own->tier, err);
}

static bool storage_is_full(const struct server *server)
{
    for (uint32_t i = 0; i < server->config.workers; i++)
        if (counter_read(&server->workers[i]->counters.storage_full))
            return true;
    return false;
}

/*
 * The tier gives up a file when a write of its own finds the disk full. But while the journal
 * refuses puts, nothing is evicted and the tier writes nothing, so it would keep the room for good.
 */
static void tier_service_check(void *state)
{
    struct tier_host *own = state;

    if (own->is_beside_storage && storage_is_full(own->host->server) &&
        tier_give_up_oldest_file(own->tier))
        log_warning("the disk tier gives up its oldest file, since storage.dir is on the same disk "
                    "and has no room; lower disk.size, or make room on that disk");
}

static enum status tier_service_close(void *state, struct error *err)
{
    struct tier_host *own = state;

    (void)err;
    stop_threads(own);
    /* Even a start that fails changes a storage.dir that it opens, and so outdates the index. */
    if (own->host->disk ? own->host->saved : own->is_committed)
        run_watched(own, save, own->tier);
    else if (own->is_committed)
        log_warning("the disk tier is not saved, and will start empty, since storage.dir could not "
                    "be saved");
    destroy(own);
    return STATUS_OK;
}

const struct service tier_service = {.open = tier_service_open,
                                     .commit = tier_service_commit,
                                     .check = tier_service_check,
                                     .close = tier_service_close};
