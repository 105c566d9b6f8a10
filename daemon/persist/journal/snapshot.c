/* The writer's side of compaction. */
#include <errno.h>

#include "daemon/base/log.h"
#include "daemon/persist/journal/writer.h"

/* A snapshot replaces all that is older than the journal whose number it has. */
static struct file_id snapshot_id(const struct journal_writer *writer)
{
    return (struct file_id){FILE_SNAPSHOT, writer->shared->worker, writer->files.journal};
}

static enum status end_compaction(struct journal_writer *writer, struct error *err)
{
    struct journal_shared *shared = writer->shared;

    if (writer->frees_removals || SHARED_GET(shared, compaction_failed))
        writer->compacted_for_removals = atomic_exchange(&shared->must_compact, false);
    writer->frees_removals = false;
    writer_show_sizes(writer);

    /* The reserve is filled again before anyone else can take the room. */
    enum status status = writer->stuck ? STATUS_OK : grant_review(writer, writer->now_ns(), err);
    SHARED_SET(shared, phase, COMPACTION_IDLE);
    shared_wake_worker(shared);
    reserve_end_turn(writer->reserve, shared->worker);
    for (uint32_t next = 0; next < writer->reserve->workers; next++)
        shared->wake_writer(shared->context, next);
    return status;
}

void snapshot_abandon(struct journal_writer *writer)
{
    if (writer->snapshot.file) {
        appender_close(&writer->snapshot);
        directory_remove(writer->directory, snapshot_id(writer));
    }
    SHARED_SET(writer->shared, compaction_failed, true);
}

/* Moves the snapshot's room from the reserve to its file, or as much of it as there is. */
static enum status borrow_room(struct journal_writer *writer, struct error *err)
{
    struct disk *disk = writer->directory->disk;
    struct reserve_request request = {.use = FOR_WAY_OUT,
                                      .worker = writer->shared->worker,
                                      .claim = grant_claim(writer),
                                      .file = writer->snapshot.file};
    int result = reserve_measure(writer->reserve, FOR_WAY_OUT, &request.size);

    request.claim.lent = request.size = MIN(request.size, request.claim.snapshot);
    if (result == 0)
        result = reserve_take(writer->reserve, &request);
    if (result == 0)
        result = disk->footprint(writer->snapshot.file, &writer->snapshot_room);
    writer->review_ns = 0;
    return disk_check(disk, result, "extend", writer->snapshot.name.text, err);
}

static enum status begin(struct journal_writer *writer, struct error *err)
{
    struct journal_shared *shared = writer->shared;
    struct disk *disk = writer->directory->disk;
    uint64_t room = 0;
    int result = reserve_measure(writer->reserve, FOR_WAY_OUT, &room);

    SHARED_SET(shared, compaction_failed, false);
    writer->frees_removals = SHARED_GET(shared, must_compact) && writer->files.closed == 0;
    if (result == 0 && (writer->stuck || room < MIN(SHARED_GET(shared, snapshot_estimate),
                                                    grant_claim(writer).snapshot)))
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
    if (status == STATUS_OK)
        status = borrow_room(writer, err);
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
    enum status status = appender_finish(&writer->snapshot, err);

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
    writer->said_put_off = false;
    return end_compaction(writer, err);
}

static enum status finish(struct journal_writer *writer, struct error *err)
{
    struct journal_shared *shared = writer->shared;

    if (!writer->snapshot.file)
        return end_compaction(writer, err);

    /*
     * The snapshot may hold changes that were made during its scan. The journal is synced first, or
     * a crash could keep one of them and lose an earlier one.
     */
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
        (writer->stuck || (cursor_position(&shared->changes_feed.cursor) == writer->round_head &&
                           reserve_begin_turn(writer->reserve, shared->worker))))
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
    if (!writer->said_put_off)
        log_warning("compaction is put off: %s", err->text);
    writer->said_put_off = true;
    snapshot_abandon(writer);
    shared_wake_worker(shared);
    return SHARED_GET(shared, phase) == COMPACTION_WANTED ? end_compaction(writer, err) : STATUS_OK;
}
