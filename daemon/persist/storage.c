#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/persist/private.h"

/*
 * The directory's constant, in docs/storage.md: SHARED_ROOM, and ROOM_PER_WORKER for each worker.
 * Credit, which is at most a buffer's size and one value, comes out of it. When a compaction
 * begins, a worker's credit has room in its old journal, in its new one and in the reserve. The
 * reserve also counts one worker's credit in the next snapshot.
 */
enum { SHARED_ROOM = 128 << 20, ROOM_PER_WORKER = 4 << 20, COPIES_OF_CREDIT = 3 };

enum { SHARED_BUFFERS = 16 << 20, LEAST_BUFFER = 1 << 20 };

enum status storage_run(struct storage *storage, struct task *task, struct error *err)
{
    const struct storage_config *config = &storage->config;
    enum status outcome = config->run ? config->run(config->context, task, err) : STATUS_LIMIT;

    if (outcome != STATUS_LIMIT)
        return outcome;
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

static enum status release_reserve(struct storage *storage, struct error *err)
{
    return disk_check(storage->config.disk, reserve_release(&storage->reserve), "empty",
                      RESERVE_NAME, err);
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
        config->slack = (SHARED_ROOM - config->buffer_size) / config->worker_count +
                        ROOM_PER_WORKER / 8 * 7 - COPIES_OF_CREDIT * config->buffer_size;
}

static enum status open_worker(struct storage *storage, uint32_t worker, struct error *err)
{
    const struct storage_config *config = &storage->config;
    struct worker_storage *own = &storage->workers[worker];
    struct journal_shared *shared = &own->shared;
    struct partition *partition = config->workers[worker].partition;

    *shared = (struct journal_shared){.worker = worker,
                                      .always = config->mode == STORAGE_ALWAYS,
                                      .at_stop = config->mode == STORAGE_SHUTDOWN,
                                      .watches_room = config->watches_room,
                                      .reserve = &storage->reserve,
                                      .counters = config->workers[worker].counters,
                                      .wake_worker = config->wake_worker,
                                      .wake_writer = config->wake_writer,
                                      .context = config->context,
                                      .puts.refused = CREDIT_NO_REFUSAL,
                                      .removals.refused = CREDIT_NO_REFUSAL};
    own->writer = (struct journal_writer){.shared = shared,
                                          .directory = &storage->directory,
                                          .reserve = &storage->reserve,
                                          .now_ns = config->now_ns,
                                          .most_ahead = config->buffer_size,
                                          .files = storage->directory.manifest.files[worker],
                                          .journal = storage_appender(storage, worker),
                                          .snapshot = storage_appender(storage, worker)};

    enum status status = shared->at_stop
                             ? tally_open(&own->tally, partition, shared, config->buffer_size, err)
                             : journal_open(partition, shared, config->buffer_size, config->slack,
                                            &own->journal, err);
    return status != STATUS_OK ? status : writer_open(&own->writer, own->journal_size, err);
}

static enum status open_workers(struct storage *storage, struct error *err)
{
    struct reserve *reserve = &storage->reserve;
    enum status status = STATUS_OK;

    reserve->for_save = storage->config.mode == STORAGE_SHUTDOWN;
    reserve->saved_bytes = 0;
    for (uint32_t i = 0; i < reserve->workers && status == STATUS_OK; i++) {
        status = open_worker(storage, i, err);
        reserve->saved_bytes += SHARED_GET(&storage->workers[i].shared, stored_base);
    }
    return status;
}

static void close_workers(struct storage *storage)
{
    for (uint32_t i = 0; i < storage->config.worker_count; i++) {
        struct worker_storage *own = &storage->workers[i];

        writer_close(&own->writer);
        journal_close(own->journal);
        own->journal = NULL;
        tally_close(&own->tally);
    }
}

/* Where no save fits, not even a delete could be kept by one. Journals need far less room. */
static enum status use_journals_if_needed(struct storage *storage, struct error *err)
{
    struct disk *disk = storage->config.disk;
    uint64_t room;
    int result = reserve_measure(&storage->reserve, FOR_REMOVALS, &room);

    if (result != 0 || (room > 0 && atomic_load(&storage->directory.leased)))
        return disk_check(disk, result, "measure", "", err);
    log_warning("the disk of %s has no room for the second copy that storage.sync = \"shutdown\" "
                "saves, so kvd keeps journals as with \"second\"; make room on that disk, and "
                "restart kvd",
                disk->path);
    close_workers(storage);
    storage->config.mode = STORAGE_SECOND;
    return open_workers(storage, err);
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

    /* The start itself may need the room that the last run kept. */
    if (status == STATUS_OK)
        status = release_reserve(storage, err);
    if (status == STATUS_OK)
        status = rewrite_if_needed(storage, err);
    if (status != STATUS_OK)
        return status;

    directory->first_version = storage_next_version(storage);
    directory->started_ns = storage->config.now_ns();
    status = directory_lease(directory, directory->started_ns, err);
    /* A full disk must not keep stored data from being read. The writers try again. */
    if (status == STATUS_STORAGE && !storage->is_new) {
        log_warning("%s", err->text);
        status = STATUS_OK;
    }

    if (status == STATUS_OK)
        status = open_workers(storage, err);
    if (status == STATUS_OK && storage->config.mode == STORAGE_SHUTDOWN)
        status = use_journals_if_needed(storage, err);
    for (uint32_t i = 0; i < storage->config.worker_count && status == STATUS_OK; i++) {
        bool worked;

        status = writer_step(&storage->workers[i].writer, storage->config.now_ns(), &worked, err);
    }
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

    enum status status = release_reserve(storage, err);
    if (status == STATUS_OK)
        status = directory_set_aside(&storage->directory, &folder, err);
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
    storage->reserve.disk = config->disk;
    storage->reserve.workers = config->worker_count;
    pthread_mutex_init(&storage->reserve.lock, NULL);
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

static enum status save_at_stop(struct storage *storage, struct error *err)
{
    struct reserve *reserve = &storage->reserve;
    bool again;

    /* This is the keys' only chance, and the save may well fit without that room. */
    if (release_reserve(storage, err) != STATUS_OK)
        log_warning("%s", err->text);

    enum status status = save_all(storage, err);
    if (status != STATUS_OK)
        return status;

    /* The next run will want the same room. The data is safe whether or not it gets it. */
    reserve->saved_bytes = UINT64_MAX;
    for (uint32_t i = 0; i < reserve->workers; i++)
        reserve_set_claim(
            reserve, i,
            &(struct claim){.snapshot = DISK_ALIGNMENT +
                                        storage->directory.manifest.files[i].snapshot_size});
    reserve_review(reserve, 0, &again);
    return STATUS_OK;
}

static enum status finish_journal(struct storage *storage, uint32_t worker, struct error *err)
{
    struct journal_writer *writer = &storage->workers[worker].writer;
    enum status status = writer_finish(writer, err);

    /* Changes that were accepted come before the reserve. */
    if (status == STATUS_STORAGE && reserve_release(&storage->reserve) == 0)
        status = writer_finish(writer, err);
    return status;
}

enum status storage_stop(struct storage *storage, struct error *err)
{
    struct directory *directory = &storage->directory;
    enum status status = STATUS_OK;

    if (storage->config.mode == STORAGE_SHUTDOWN)
        return save_at_stop(storage, err);

    /* One journal's failure must not cost the others their last changes. */
    for (uint32_t i = 0; i < storage->config.worker_count; i++) {
        struct error later;
        enum status finished = finish_journal(storage, i, status == STATUS_OK ? err : &later);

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
    close_workers(storage);
    reserve_close(&storage->reserve);
    pthread_mutex_destroy(&storage->directory.lock);
    free(storage->workers);
    free(storage);
}
