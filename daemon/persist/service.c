#include "daemon/persist/service.h"

#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/persist/task_threads.h"
#include "proto/base/clock.h"

struct persist;

struct writer_thread {
    struct loop loop;
    struct job job;
    struct timer timer;
    struct persist *persist;
    uint32_t worker;
    _Atomic uint64_t busy_since_ns; /* when the work that it is in began, or 0 */
};

struct persist {
    struct service_host *host;
    struct server *server;
    struct disk *disk;
    struct storage *storage;
    struct storage_worker workers[WIRE_MAX_WORKERS];
    struct writer_thread *threads;
    uint32_t thread_count;
    struct timer renewal; /* on the first writer's loop */
    bool stopping;
};

/* What is in memory may be ahead of the disk for good, so none of it may be served or saved. */
static _Noreturn void die(const struct error *err)
{
    log_error("%s; stopping, since the disk can no longer be trusted with writes", err->text);
    _exit(EXIT_FAILURE);
}

static void write_step(struct job *job)
{
    struct writer_thread *thread = CONTAINER_OF(job, struct writer_thread, job);
    struct storage *storage = thread->persist->storage;
    bool worked;
    struct error err;

    if (!storage)
        return;

    uint64_t now_ns = clock_now_ns();
    atomic_store_explicit(&thread->busy_since_ns, now_ns, memory_order_relaxed);
    if (storage_write_step(storage, thread->worker, now_ns, &worked, &err) != STATUS_OK)
        die(&err);
    atomic_store_explicit(&thread->busy_since_ns, 0, memory_order_relaxed);

    uint64_t next_ns = storage_next_write_ns(storage, thread->worker);
    if (worked)
        loop_post(&thread->loop, job);
    else if (next_ns != NEVER)
        loop_set_timer(&thread->loop, &thread->timer, next_ns);
}

static void write_on_time(struct timer *timer)
{
    write_step(&CONTAINER_OF(timer, struct writer_thread, timer)->job);
}

static void renew(struct timer *timer)
{
    struct persist *persist = CONTAINER_OF(timer, struct persist, renewal);
    struct writer_thread *thread = &persist->threads[0];
    uint64_t now_ns = clock_now_ns();
    struct error err;

    atomic_store_explicit(&thread->busy_since_ns, now_ns, memory_order_relaxed);
    if (storage_renew(persist->storage, now_ns, &err) != STATUS_OK)
        die(&err);
    atomic_store_explicit(&thread->busy_since_ns, 0, memory_order_relaxed);
    loop_set_timer(&thread->loop, timer, now_ns + STORAGE_RENEW_NS);
}

static void wake_worker(void *context, uint32_t worker)
{
    loop_wake(&((struct persist *)context)->server->workers[worker]->loop);
}

static void wake_writer(void *context, uint32_t worker)
{
    struct persist *persist = context;

    /* One that has no loop yet takes its first step when it starts. */
    if (worker < persist->thread_count)
        loop_post(&persist->threads[worker].loop, &persist->threads[worker].job);
}

static enum status run_task(void *context, struct task *task, struct error *err)
{
    const struct persist *persist = context;

    return task_threads_run(persist->server, task, !persist->stopping, err);
}

static enum status open_storage(struct persist *persist, enum storage_mode mode, struct error *err)
{
    struct server *server = persist->server;
    struct storage_config config = {.disk = persist->disk,
                                    .mode = mode,
                                    .pool = server->pool,
                                    .workers = persist->workers,
                                    .worker_count = server->config.workers,
                                    .gpu = server->device_memory.gpu,
                                    .memory = server->config.memory,
                                    .evict = server->config.evict,
                                    .keeps_expired = server->config.managed,
                                    .watches_room = server->config.managed,
                                    .members = &server->config.members,
                                    .node = server->config.node,
                                    .unix_ms = clock_unix_ms(),
                                    .now_ns = clock_now_ns,
                                    .wake_worker = wake_worker,
                                    .wake_writer = wake_writer,
                                    .run = run_task,
                                    .context = persist};

    for (uint32_t i = 0; i < config.worker_count; i++)
        persist->workers[i] =
            (struct storage_worker){server->workers[i]->partition, &server->workers[i]->counters};
    if (!server->config.random(&config.random, sizeof config.random))
        return FAIL(err, STATUS_SYSTEM, "cannot get random bytes from the kernel");
    return storage_open(&config, &persist->storage, err);
}

static enum status start_writers(struct persist *persist, struct error *err)
{
    uint32_t count = persist->server->config.workers;

    persist->threads = aligned_alloc(CACHE_LINE, count * sizeof *persist->threads);
    if (!persist->threads)
        return FAIL(err, STATUS_NO_MEMORY, "no memory for the journal's writers; free some");
    for (uint32_t i = 0; i < count; i++) {
        struct writer_thread *thread = &persist->threads[i];

        *thread = (struct writer_thread){
            .job.run = write_step, .timer.fire = write_on_time, .persist = persist, .worker = i};
        enum status status = loop_open(&thread->loop, err);
        if (status != STATUS_OK)
            return status;
        persist->thread_count++;
        loop_post(&thread->loop, &thread->job);
    }
    loop_set_timer(&persist->threads[0].loop, &persist->renewal, clock_now_ns() + STORAGE_RENEW_NS);

    /* Writers wake each other, so all loops are there before the first runs. */
    for (uint32_t i = 0; i < count; i++)
        if (loop_start(&persist->threads[i].loop, "journal", err) != STATUS_OK)
            return err->status;
    return STATUS_OK;
}

static void stop_writers(struct persist *persist)
{
    for (uint32_t i = 0; i < persist->thread_count; i++)
        loop_stop(&persist->threads[i].loop);
}

static void destroy(struct persist *persist)
{
    stop_writers(persist);
    loop_cancel_timer(&persist->renewal);
    if (persist->storage)
        storage_close(persist->storage);
    persist->storage = NULL;
    for (uint32_t i = 0; i < persist->thread_count; i++)
        loop_close(&persist->threads[i].loop);
    free(persist->threads);
    free(persist);
}

static enum status create(struct service_host *host, enum storage_mode mode,
                          struct persist **created, struct error *err)
{
    struct persist *persist = calloc(1, sizeof *persist);

    if (!persist)
        return FAIL(err, STATUS_NO_MEMORY, "no memory to open storage.dir; free some");
    persist->host = host;
    persist->server = host->server;
    persist->renewal.fire = renew;
    persist->disk = host->disk;

    enum status status = open_storage(persist, mode, err);
    if (status == STATUS_OK && mode != STORAGE_SALVAGE)
        status = start_writers(persist, err);
    if (status != STATUS_OK) {
        destroy(persist);
        return status;
    }
    *created = persist;
    return STATUS_OK;
}

static enum status persist_open(struct service_host *host, void **state, struct error *err)
{
    static const enum storage_mode modes[] = {[STORAGE_SYNC_ALWAYS] = STORAGE_ALWAYS,
                                              [STORAGE_SYNC_SECOND] = STORAGE_SECOND,
                                              [STORAGE_SYNC_SHUTDOWN] = STORAGE_SHUTDOWN};
    struct persist *persist;

    if (!host->disk)
        return STATUS_OK;

    enum status status = create(host, modes[host->settings->storage_sync], &persist, err);
    if (status != STATUS_OK)
        return status;
    *state = persist;
    return STATUS_OK;
}

static void check_for_hang(void *state)
{
    struct persist *persist = state;
    uint64_t now_ns = clock_now_ns();
    bool hangs = false;

    for (uint32_t i = 0; i < persist->thread_count; i++) {
        uint64_t since_ns =
            atomic_load_explicit(&persist->threads[i].busy_since_ns, memory_order_relaxed);

        hangs |= since_ns != 0 && since_ns + DISK_HUNG_NS < now_ns;
    }
    counter_set(&persist->server->counters.storage_hung, hangs);
    if (atomic_exchange(&persist->host->disk_hangs, hangs) == hangs)
        return;
    if (hangs)
        log_error(
            "the disk of %s has not answered for %d s, and writes wait for it; check the disk "
            "and the kernel's log",
            persist->disk->path, (int)(DISK_HUNG_NS / NS_PER_S));
    else
        log_info("the disk of %s answers again", persist->disk->path);
}

static enum status persist_close(void *state, struct error *err)
{
    struct persist *persist = state;

    persist->stopping = true;
    stop_writers(persist);

    enum status status = storage_stop(persist->storage, err);
    if (status != STATUS_OK)
        error_prefix(err, "the latest changes are not saved");
    persist->host->saved = status == STATUS_OK;
    destroy(persist);
    return status;
}

static enum status persist_salvage(struct service_host *host, struct error *err)
{
    struct persist *persist;

    enum status status = create(host, STORAGE_SALVAGE, &persist, err);
    if (status == STATUS_OK)
        destroy(persist);
    return status;
}

const struct service persist_service = {
    .open = persist_open,
    .check = check_for_hang,
    .close = persist_close,
    .salvage = persist_salvage,
};
