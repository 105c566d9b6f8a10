#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/persist/private.h"

/*
 * The directory's constant, in docs/storage.md: SHARED_ROOM, and ROOM_PER_WORKER for each worker.
 * Room set aside ahead of a journal, which is at most its buffer's size, comes out of it.
 */
enum { SHARED_ROOM = 128 << 20, ROOM_PER_WORKER = 4 << 20 };

enum { SHARED_BUFFERS = 16 << 20, LEAST_BUFFER = 1 << 20 };

enum status storage_run(struct storage *storage, struct task *task, struct error *err)
{
    const struct storage_config *config = &storage->config;

    if (config->run)
        return config->run(config->context, task, err);
    for (bool all_done = false; !all_done;) {
        all_done = true;
        for (uint32_t part = 0; part < task->parts; part++) {
            bool done = false;
            enum status status = task->step(task, part, &done, err);

            if (status != STATUS_OK)
                return status;
            all_done &= done;
        }
    }
    return STATUS_OK;
}

struct appender storage_appender(const struct storage *storage, uint32_t worker)
{
    const struct storage_config *config = &storage->config;

    return (struct appender){
        .disk = config->disk, .gpu = config->gpu, .counters = config->workers[worker].counters};
}

uint64_t storage_next_version(const struct storage *storage)
{
    uint64_t next = 0;

    for (uint32_t i = 0; i < storage->config.worker_count; i++)
        next = MAX(next, store_next_version(partition_store(storage->config.workers[i].partition)));
    return next;
}

static void choose_sizes(struct storage_config *config)
{
    if (config->buffer_size == 0) {
        config->buffer_size = SHARED_BUFFERS;
        while (config->buffer_size > LEAST_BUFFER &&
               config->buffer_size * config->worker_count > SHARED_BUFFERS)
            config->buffer_size /= 2;
    }
    if (config->slack == 0)
        config->slack =
            SHARED_ROOM / config->worker_count + ROOM_PER_WORKER / 2 - config->buffer_size;
}

static enum status open_journal(struct storage *storage, uint32_t worker, struct error *err)
{
    const struct storage_config *config = &storage->config;
    struct worker_storage *own = &storage->workers[worker];
    struct journal_shared *shared = &own->shared;
    bool worked;

    *shared = (struct journal_shared){.worker = worker,
                                      .always = config->mode == STORAGE_ALWAYS,
                                      .counters = config->workers[worker].counters,
                                      .wake_worker = config->wake_worker,
                                      .wake_writer = config->wake_writer,
                                      .context = config->context,
                                      .refused_credit = SHARED_NO_REFUSAL,
                                      .free_bytes = UINT64_MAX};
    own->writer = (struct journal_writer){.shared = shared,
                                          .directory = &storage->directory,
                                          .now_ns = config->now_ns,
                                          .files = storage->directory.manifest.files[worker],
                                          .journal = storage_appender(storage, worker),
                                          .snapshot = storage_appender(storage, worker)};

    enum status status = journal_open(config->workers[worker].partition, shared,
                                      config->buffer_size, config->slack, &own->journal, err);
    if (status == STATUS_OK)
        status = writer_open(&own->writer, own->journal_size, err);
    if (status == STATUS_OK)
        status = writer_step(&own->writer, config->now_ns(), &worked, err);
    return status;
}

/* With no writer to do it. */
static void show_sizes(struct storage *storage)
{
    for (uint32_t i = 0; i < storage->config.worker_count; i++) {
        const struct worker_files *files = &storage->directory.manifest.files[i];

        counter_set(&storage->config.workers[i].counters->storage_bytes,
                    files->snapshot_size + files->closed_size + storage->workers[i].journal_size);
    }
}

/* Each worker's files hold its keys and no others, and a key that was left out must stay out. */
static enum status rewrite_if_needed(struct storage *storage, struct error *err)
{
    uint32_t before = storage->directory.manifest.workers;
    uint32_t workers = storage->config.worker_count;

    if (before == workers && storage->dropped_keys == 0)
        return STATUS_OK;
    if (before != workers)
        log_info("the data was written by %u workers; rewriting it for %u", before, workers);

    enum status status = save_all(storage, err);
    if (status == STATUS_STORAGE && before != workers)
        return FAIL(err, status, "%s, or start with workers = %u, which needs no rewrite",
                    err->text, before);
    for (uint32_t i = 0; i < workers; i++)
        storage->workers[i].journal_size = 0;
    return status;
}

static enum status start(struct storage *storage, struct error *err)
{
    struct directory *directory = &storage->directory;
    enum status status = directory_sweep(directory, err);

    if (status == STATUS_OK)
        status = rewrite_if_needed(storage, err);
    if (status != STATUS_OK)
        return status;

    directory->first_version = storage_next_version(storage);
    directory->started_ns = storage->config.now_ns();
    status = directory_lease(directory, directory->started_ns, err);
    if (status == STATUS_STORAGE && !storage->is_new && storage->config.mode == STORAGE_SHUTDOWN)
        return FAIL(err, status,
                    "%s, or start with storage.sync = \"second\", which serves reads meanwhile",
                    err->text);
    /* A full disk must not keep stored data from being read. The writers try again. */
    if (status == STATUS_STORAGE && !storage->is_new) {
        log_warning("%s", err->text);
        status = STATUS_OK;
    }

    show_sizes(storage);
    if (storage->config.mode != STORAGE_SHUTDOWN)
        for (uint32_t i = 0; i < storage->config.worker_count && status == STATUS_OK; i++)
            status = open_journal(storage, i, err);
    return status;
}

static enum status salvage(struct storage *storage, struct error *err)
{
    const char *path = storage->config.disk->path;
    struct file_name folder;

    if (!storage->damaged) {
        log_info("%s %s; nothing was changed", path,
                 storage->is_new ? "holds no data" : "has no damage");
        return STATUS_OK;
    }

    enum status status = directory_set_aside(&storage->directory, &folder, err);
    if (status == STATUS_OK)
        status = save_all(storage, err);
    if (status == STATUS_OK)
        log_warning("kept what verifies, and set the originals aside in %s/%s; a key whose last "
                    "change was lost is back at its state before",
                    path, folder.text);
    return status;
}

enum status storage_open(const struct storage_config *config, struct storage **opened,
                         struct error *err)
{
    size_t size = config->worker_count * sizeof(struct worker_storage);
    struct storage *storage = calloc(1, sizeof *storage);
    struct worker_storage *workers = aligned_alloc(CACHE_LINE, size);

    if (!storage || !workers) {
        free(storage);
        free(workers);
        return FAIL(err, STATUS_NO_MEMORY, "no memory to open storage.dir; free some");
    }
    storage->config = *config;
    storage->workers = memset(workers, 0, size);
    storage->directory.disk = config->disk;
    pthread_mutex_init(&storage->directory.lock, NULL);
    choose_sizes(&storage->config);

    enum status status = load_all(storage, err);
    if (status == STATUS_OK)
        status = config->mode == STORAGE_SALVAGE ? salvage(storage, err) : start(storage, err);
    if (status != STATUS_OK) {
        storage_close(storage);
        return status;
    }
    *opened = storage;
    return STATUS_OK;
}

enum status storage_write_step(struct storage *storage, uint32_t worker, uint64_t now_ns,
                               bool *worked, struct error *err)
{
    return writer_step(&storage->workers[worker].writer, now_ns, worked, err);
}

uint64_t storage_next_write_ns(const struct storage *storage, uint32_t worker)
{
    return writer_next_ns(&storage->workers[worker].writer);
}

enum status storage_renew(struct storage *storage, uint64_t now_ns, struct error *err)
{
    enum status status = directory_lease(&storage->directory, now_ns, err);

    /* A lease outlasts many renewals. */
    return status == STATUS_STORAGE ? STATUS_OK : status;
}

enum status storage_stop(struct storage *storage, struct error *err)
{
    struct directory *directory = &storage->directory;
    enum status status = STATUS_OK;

    if (storage->config.mode == STORAGE_SHUTDOWN)
        return save_all(storage, err);

    /* One journal's failure must not cost the others their last changes. */
    for (uint32_t i = 0; i < storage->config.worker_count; i++) {
        struct error later;
        enum status finished =
            writer_finish(&storage->workers[i].writer, status == STATUS_OK ? err : &later);

        status = status == STATUS_OK ? finished : status;
    }
    if (status != STATUS_OK)
        return status;

    /* Gives back the versions that were leased and not used. On a full disk the lease stands. */
    struct manifest next = directory->manifest;
    next.version_limit = storage_next_version(storage);
    status = directory_commit(directory, &next, err);
    return status == STATUS_STORAGE ? STATUS_OK : status;
}

void storage_close(struct storage *storage)
{
    for (uint32_t i = 0; i < storage->config.worker_count; i++) {
        writer_close(&storage->workers[i].writer);
        journal_close(storage->workers[i].journal);
    }
    pthread_mutex_destroy(&storage->directory.lock);
    free(storage->workers);
    free(storage);
}
