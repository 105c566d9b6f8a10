/* The writer's side of compaction. */
#include <errno.h>

#include "daemon/base/log.h"
#include "daemon/persist/journal/writer.h"

enum { MANIFEST_ROOM = 64 << 10 };

/* A snapshot replaces all that is older than the journal whose number it has. */
static struct file_id snapshot_id(const struct journal_writer *writer)
{
    return (struct file_id){FILE_SNAPSHOT, writer->shared->worker, writer->files.journal};
}

static void end_compaction(struct journal_writer *writer)
{
    SHARED_SET(writer->shared, phase, COMPACTION_IDLE);
    shared_wake_worker(writer->shared);
}

void snapshot_abandon(struct journal_writer *writer)
{
    if (writer->snapshot.file) {
        appender_close(&writer->snapshot);
        directory_remove(writer->directory, snapshot_id(writer));
    }
    SHARED_SET(writer->shared, compaction_failed, true);
}

static enum status begin(struct journal_writer *writer, struct error *err)
{
    struct journal_shared *shared = writer->shared;
    struct disk *disk = writer->directory->disk;
    uint64_t free_bytes = 0;
    int result = disk->free_bytes(disk, &free_bytes);

    SHARED_SET(shared, compaction_failed, false);
    if (result == 0 &&
        (writer->stuck || free_bytes < SHARED_GET(shared, snapshot_estimate) + MANIFEST_ROOM))
        result = ENOSPC;
    enum status status = disk_check(disk, result, "fit a snapshot in", "", err);

    /* After a compaction that did not finish, the journal is already newer than the rest. */
    if (status == STATUS_OK && writer->files.closed == 0)
        status = writer_start_journal(writer, err);
    if (status != STATUS_OK)
        return status;

    struct file_id id = snapshot_id(writer);
    struct file_header header =
        directory_header(writer->directory, id, writer->directory->manifest.workers);
    status = appender_open(&writer->snapshot, id, &header, 0, err);
    if (status == STATUS_OK) {
        writer->snapshot_synced = 0;
        writer->sync_head = 0;
        SHARED_SET(shared, phase, COMPACTION_SCANNING);
        shared_wake_worker(shared);
    }
    return status;
}

static enum status take(struct journal_writer *writer, uint64_t head, struct error *err)
{
    struct appender *snapshot = &writer->snapshot;
    struct feed *feed = &writer->shared->snapshot_feed;
    enum status status = STATUS_OK;

    if (snapshot->file)
        status = appender_take(snapshot, feed, head, err);
    else
        appender_discard(feed, head);
    shared_wake_worker(writer->shared);

    if (status == STATUS_OK &&
        appender_size(snapshot) >= writer->snapshot_synced + WRITER_MAX_UNSYNCED) {
        writer->snapshot_synced = appender_size(snapshot);
        status = appender_sync(snapshot, err);
    }
    return status;
}

static enum status commit(struct journal_writer *writer, struct error *err)
{
    struct journal_shared *shared = writer->shared;
    struct worker_files old = writer->files;
    struct worker_files files = {.snapshot = old.journal,
                                 .snapshot_size = appender_size(&writer->snapshot),
                                 .journal = old.journal};
    enum status status = appender_sync(&writer->snapshot, err);

    if (status == STATUS_OK)
        status = directory_set_files(writer->directory, shared->worker, &files, err);
    if (status != STATUS_OK)
        return status;

    appender_close(&writer->snapshot);
    writer->files = files;
    directory_remove(writer->directory,
                     (struct file_id){FILE_SNAPSHOT, shared->worker, old.snapshot});
    directory_remove(writer->directory, (struct file_id){FILE_JOURNAL, shared->worker, old.closed});
    counter_add(&shared->counters->compactions, 1);
    writer_show_sizes(writer);
    end_compaction(writer);
    return STATUS_OK;
}

static enum status finish(struct journal_writer *writer, struct error *err)
{
    struct journal_shared *shared = writer->shared;

    if (!writer->snapshot.file) {
        end_compaction(writer);
        return STATUS_OK;
    }

    /* The snapshot has seen changes, and must not outlive in a crash those that came before. */
    if (writer->sync_head == 0)
        writer->sync_head = change_queue_shown(shared->changes);
    if (SHARED_GET(shared, durable) < writer->sync_head)
        return STATUS_OK;
    return commit(writer, err);
}

enum status snapshot_step(struct journal_writer *writer, bool *worked, struct error *err)
{
    struct journal_shared *shared = writer->shared;
    enum compaction_phase phase = SHARED_GET(shared, phase);
    uint64_t head = change_queue_shown(&shared->snapshot);
    enum status status;

    if (phase == COMPACTION_WANTED &&
        (writer->stuck || cursor_position(&shared->changes_feed.cursor) == writer->round_head))
        status = begin(writer, err);
    else if (cursor_position(&shared->snapshot_feed.cursor) < head)
        status = take(writer, head, err);
    else if (phase == COMPACTION_SCANNED)
        status = finish(writer, err);
    else
        return STATUS_OK;

    *worked = true;
    if (status != STATUS_STORAGE && status != STATUS_NO_MEMORY)
        return status;
    log_warning("compaction is put off: %s", err->text);
    snapshot_abandon(writer);
    if (SHARED_GET(shared, phase) == COMPACTION_WANTED)
        end_compaction(writer);
    shared_wake_worker(shared);
    return STATUS_OK;
}
