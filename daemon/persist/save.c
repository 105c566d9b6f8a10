#include <stdlib.h>

#include "daemon/persist/scan.h"
#include "daemon/persist/storage_state.h"

enum { QUEUE_SIZE = 256 << 10 };

struct saver {
    struct journal_queue queue;
    struct appender appender;
    uint64_t cursor;
    bool scanned;
    bool done;
};

struct save {
    struct task task;
    struct saver *savers;
};

static enum status save_step(struct task *task, uint32_t part, struct error *err)
{
    struct saver *saver = &CONTAINER_OF(task, struct save, task)->savers[part];
    struct journal_queue *queue = &saver->queue;
    uint64_t before = queue->taken_bytes;
    enum scan_result result = SCAN_MORE;

    if (saver->done)
        return STATUS_OK;
    if (saver->scanned && queue_tail(queue) == queue->head) {
        saver->done = true;
        return appender_sync(&saver->appender, err);
    }
    while (!saver->scanned && result == SCAN_MORE) {
        result = scan_step(queue, &saver->cursor);
        saver->scanned = result == SCAN_DONE;
    }

    enum status status = appender_take(&saver->appender, queue, queue->head, err);
    while (queue_drop_pins(queue))
        continue;
    atomic_fetch_add_explicit(&task->done_bytes, queue->taken_bytes - before, memory_order_relaxed);
    return status == STATUS_OK ? STATUS_AGAIN : status;
}

static enum status open_saver(struct storage *storage, struct saver *saver, struct file_id id,
                              struct error *err)
{
    const struct storage_config *config = &storage->config;
    struct file_header header = directory_header(&storage->directory, id, config->worker_count);
    enum status status =
        queue_create(&saver->queue, config->workers[id.worker].store, QUEUE_SIZE, err);

    saver->appender = storage_appender(storage, id.worker);
    return status != STATUS_OK ? status : appender_open(&saver->appender, id, &header, 0, err);
}

/* Writes a snapshot of each store with this number, and lists them in *next. */
static enum status write_snapshots(struct storage *storage, uint64_t number, struct manifest *next,
                                   struct error *err)
{
    uint32_t workers = storage->config.worker_count;
    struct save save = {.task = {.name = "saving", .parts = workers, .step = save_step},
                        .savers = aligned_alloc(CACHE_LINE, workers * sizeof *save.savers)};
    enum status status = STATUS_OK;

    if (!save.savers)
        return FAIL(err, STATUS_NO_MEMORY, "no memory to save the store; free some");
    memset(save.savers, 0, workers * sizeof *save.savers);
    for (uint32_t i = 0; i < workers && status == STATUS_OK; i++) {
        save.task.total_bytes += scan_estimate(storage->config.workers[i].store);
        status =
            open_saver(storage, &save.savers[i], (struct file_id){FILE_SNAPSHOT, i, number}, err);
    }
    if (status == STATUS_OK)
        status = storage_run(storage, &save.task, err);

    for (uint32_t i = 0; i < workers; i++) {
        next->files[i] = (struct worker_files){
            .snapshot = number, .snapshot_size = appender_size(&save.savers[i].appender)};
        appender_close(&save.savers[i].appender);
        queue_destroy(&save.savers[i].queue);
    }
    free(save.savers);
    return status;
}

enum status save_all(struct storage *storage, struct error *err)
{
    struct directory *directory = &storage->directory;
    uint64_t number = directory_take_number(directory);
    struct manifest next = directory->manifest;

    next.workers = storage->config.worker_count;
    next.version_limit = storage_next_version(storage);

    enum status status = write_snapshots(storage, number, &next, err);
    bool may_be_listed = status == STATUS_OK;
    if (status == STATUS_OK)
        status = directory_commit(directory, &next, err);
    if (status == STATUS_OK)
        return directory_sweep(directory, err);

    if (!may_be_listed || status == STATUS_STORAGE)
        for (uint32_t i = 0; i < next.workers; i++)
            directory_remove(directory, (struct file_id){FILE_SNAPSHOT, i, number});
    return status;
}
