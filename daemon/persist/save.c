#include <stdlib.h>

#include "daemon/changes/scan.h"
#include "daemon/partition/reader.h"
#include "daemon/persist/private.h"

enum { QUEUE_SIZE = 256 << 10 };

struct saver {
    struct change_queue queue;
    struct feed feed;
    struct appender appender;
    uint64_t cursor;
    bool scanned;
    bool synced;
};

struct save {
    struct task task;
    struct saver *savers;
};

static enum status save_step(struct task *task, uint32_t part, bool *done, struct error *err)
{
    struct saver *saver = &CONTAINER_OF(task, struct save, task)->savers[part];
    struct change_queue *queue = &saver->queue;
    uint64_t before = saver->feed.taken_bytes;
    enum scan_result result = SCAN_MORE;

    *done = saver->scanned && cursor_position(&saver->feed.cursor) == queue->head;
    if (*done) {
        bool synced = saver->synced;

        saver->synced = true;
        return synced ? STATUS_OK : appender_finish(&saver->appender, err);
    }
    while (!saver->scanned && result == SCAN_MORE) {
        result = scan_step(queue, &saver->cursor);
        saver->scanned = result == SCAN_DONE;
    }

    enum status status = appender_take(&saver->appender, &saver->feed, queue->head, err);
    while (change_queue_drop_pins(queue))
        continue;
    atomic_fetch_add_explicit(&task->done_bytes, saver->feed.taken_bytes - before,
                              memory_order_relaxed);
    return status;
}

static enum status open_saver(struct storage *storage, struct saver *saver, struct file_id id,
                              struct error *err)
{
    const struct storage_config *config = &storage->config;
    struct file_header header = directory_header(&storage->directory, id, config->worker_count);
    enum status status =
        partition_open_scan(config->workers[id.worker].partition, &saver->queue, QUEUE_SIZE, err);

    saver->appender = storage_appender(storage, id.worker);
    if (status != STATUS_OK)
        return status;
    change_queue_follow(&saver->queue, &saver->feed.cursor);
    status = appender_open(&saver->appender, id, &header, 0, err);

    /*
     * The reserve has been released, and another program could take that room during a long save.
     * A failure here is ignored, since the snapshot may be smaller than the claim and still fit.
     */
    uint64_t claimed = storage->workers[id.worker].writer.claimed.snapshot;
    if (status == STATUS_OK && claimed > 0)
        config->disk->allocate(saver->appender.file, 0, claimed);
    return status;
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
        status =
            open_saver(storage, &save.savers[i], (struct file_id){FILE_SNAPSHOT, i, number}, err);
        save.task.total_bytes += scan_estimate(&save.savers[i].queue);
    }
    save.task.file_bytes = save.task.total_bytes;
    if (status == STATUS_OK)
        status = storage_run(storage, &save.task, err);

    for (uint32_t i = 0; i < workers; i++) {
        next->files[i] = (struct worker_files){
            .snapshot = number, .snapshot_size = appender_size(&save.savers[i].appender)};
        appender_close(&save.savers[i].appender);
        change_queue_close(&save.savers[i].queue);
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
