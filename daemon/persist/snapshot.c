/* The writer's side of compaction. */
#include <errno.h>

#include "daemon/base/log.h"
#include "daemon/persist/writer.h"

enum { MANIFEST_ROOM = 64 << 10 };

/* A snapshot replaces all that is older than the journal whose number it has. */
static struct file_id snapshot_id(const struct journal_writer *writer)
{
    return (struct file_id){FILE_SNAPSHOT, writer->channel->worker, writer->files.journal};
}

static void end_compaction(struct journal_writer *writer)
{
    CHANNEL_SET(writer->channel, phase, COMPACTION_IDLE);
    channel_wake_worker(writer->channel);
}

void snapshot_abandon(struct journal_writer *writer)
{
    if (writer->snapshot.file) {
        appender_close(&writer->snapshot);
        directory_remove(writer->directory, snapshot_id(writer));
    }
    CHANNEL_SET(writer->channel, compaction_failed, true);
}

static enum status begin(struct journal_writer *writer, struct error *err)
{
    struct journal_channel *channel = writer->channel;
    struct disk *disk = writer->directory->disk;
    uint64_t free_bytes = 0;
    int result = disk->free_bytes(disk, &free_bytes);

    CHANNEL_SET(channel, compaction_failed, false);
    if (result == 0 &&
        (writer->stuck || free_bytes < CHANNEL_GET(channel, snapshot_estimate) + MANIFEST_ROOM))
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
        CHANNEL_SET(channel, phase, COMPACTION_SCANNING);
        channel_wake_worker(channel);
    }
    return status;
}

static enum status take(struct journal_writer *writer, uint64_t head, struct error *err)
{
    struct appender *snapshot = &writer->snapshot;
    struct journal_queue *queue = &writer->channel->snapshot;
    enum status status = STATUS_OK;

    if (snapshot->file)
        status = appender_take(snapshot, queue, head, err);
    else
        appender_discard(queue, head);
    channel_wake_worker(writer->channel);

    if (status == STATUS_OK &&
        appender_size(snapshot) >= writer->snapshot_synced + WRITER_MAX_UNSYNCED) {
        writer->snapshot_synced = appender_size(snapshot);
        status = appender_sync(snapshot, err);
    }
    return status;
}

static enum status commit(struct journal_writer *writer, struct error *err)
{
    struct journal_channel *channel = writer->channel;
    struct worker_files old = writer->files;
    struct worker_files files = {.snapshot = old.journal,
                                 .snapshot_size = appender_size(&writer->snapshot),
                                 .journal = old.journal};
    enum status status = appender_sync(&writer->snapshot, err);

    if (status == STATUS_OK)
        status = directory_set_files(writer->directory, channel->worker, &files, err);
    if (status != STATUS_OK)
        return status;

    appender_close(&writer->snapshot);
    writer->files = files;
    directory_remove(writer->directory,
                     (struct file_id){FILE_SNAPSHOT, channel->worker, old.snapshot});
    directory_remove(writer->directory,
                     (struct file_id){FILE_JOURNAL, channel->worker, old.closed});
    counter_add(&channel->counters->compactions, 1);
    writer_show_sizes(writer);
    end_compaction(writer);
    return STATUS_OK;
}

static enum status finish(struct journal_writer *writer, struct error *err)
{
    struct journal_channel *channel = writer->channel;

    if (!writer->snapshot.file) {
        end_compaction(writer);
        return STATUS_OK;
    }

    /* The snapshot has seen changes, and must not outlive in a crash those that came before. */
    if (writer->sync_head == 0)
        writer->sync_head = queue_shown(&channel->changes);
    if (CHANNEL_GET(channel, durable) < writer->sync_head)
        return STATUS_OK;
    return commit(writer, err);
}

enum status snapshot_step(struct journal_writer *writer, bool *worked, struct error *err)
{
    struct journal_channel *channel = writer->channel;
    enum compaction_phase phase = CHANNEL_GET(channel, phase);
    uint64_t head = queue_shown(&channel->snapshot);
    enum status status;

    if (phase == COMPACTION_WANTED &&
        (writer->stuck || queue_tail(&channel->changes) == writer->round_head))
        status = begin(writer, err);
    else if (queue_tail(&channel->snapshot) < head)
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
    if (CHANNEL_GET(channel, phase) == COMPACTION_WANTED)
        end_compaction(writer);
    channel_wake_worker(channel);
    return STATUS_OK;
}
