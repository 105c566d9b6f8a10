#include "daemon/persist/journal/writer.h"

#include "proto/base/clock.h"

void writer_show_sizes(struct journal_writer *writer)
{
    struct journal_shared *shared = writer->shared;
    uint64_t size = writer->files.snapshot_size + writer->files.closed_size +
                    (shared->at_stop ? writer->allocated : appender_size(&writer->journal));

    SHARED_SET(shared, stored_base, size - shared->changes_feed.taken_bytes);
    counter_set(&shared->counters->storage_bytes, size + appender_size(&writer->snapshot));
}

enum status writer_open(struct journal_writer *writer, uint64_t journal_size, struct error *err)
{
    struct directory *directory = writer->directory;
    struct file_id id = {FILE_JOURNAL, writer->shared->worker, writer->files.journal};
    struct file_header header = directory_header(directory, id, directory->manifest.workers);
    enum status status = STATUS_OK;

    /* A journal cut inside its header holds nothing, and a new one takes its place. */
    if (journal_size > 0 && !writer->shared->at_stop) {
        status = appender_open(&writer->journal, id, &header, journal_size, err);
        /* This drops a torn tail, and syncs what a killed process left in the page cache. */
        if (status == STATUS_OK)
            status = appender_finish(&writer->journal, err);
    }
    writer->allocated = journal_size;
    writer->snapshot_bound = UINT64_MAX;
    writer_show_sizes(writer);
    writer->claimed = grant_claim(writer);
    reserve_set_claim(writer->reserve, id.worker, &writer->claimed);
    return status;
}

void writer_close(struct journal_writer *writer)
{
    appender_close(&writer->journal);
    appender_close(&writer->snapshot);
}

static enum status sync_journal(struct journal_writer *writer, struct error *err)
{
    struct journal_shared *shared = writer->shared;
    struct appender *journal = &writer->journal;
    uint64_t started_ns = writer->now_ns();
    enum status status = appender_sync(journal, err);

    if (status != STATUS_OK)
        return status;
    SHARED_SET(shared, durable_bytes, shared->changes_feed.taken_bytes);
    SHARED_SET(shared, durable, cursor_position(&shared->changes_feed.cursor));
    shared_wake_worker(shared);
    counter_add(&shared->counters->journal_syncs, 1);
    histogram_add(&shared->counters->sync_time, writer->now_ns() - started_ns);

    /* The note only helps to tell damage from a torn tail, so it never takes promised room. */
    if (shared->changes_feed.in_value ||
        grant_end(writer, appender_size(journal)) + RECORD_SYNCED_SIZE > writer->allocated)
        return STATUS_OK;
    return appender_note_sync(journal, err);
}

/* Makes a journal with room for the credit that is out, and lists it. */
static enum status create_journal(struct journal_writer *writer, struct appender *next,
                                  const struct worker_files *files, struct error *err)
{
    struct directory *directory = writer->directory;
    struct disk *disk = directory->disk;
    struct file_id id = {FILE_JOURNAL, writer->shared->worker, files->journal};
    struct file_header header = directory_header(directory, id, directory->manifest.workers);
    enum status status = appender_open(next, id, &header, 0, err);

    struct reserve_request room = {.use = FOR_WAY_OUT,
                                   .worker = id.worker,
                                   .claim = grant_claim(writer),
                                   .file = next->file,
                                   .size = grant_end(writer, FILE_HEADER_SIZE) + WRITER_NOTE_ROOM};

    if (status == STATUS_OK)
        status =
            disk_check(disk, reserve_take(writer->reserve, &room), "extend", next->name.text, err);
    if (status == STATUS_OK)
        status = appender_sync(next, err);
    if (status == STATUS_OK)
        status = directory_set_files(directory, id.worker, files, err);
    if (status != STATUS_OK)
        appender_close(next);
    /* After any other failure the manifest may list it. */
    if (status == STATUS_STORAGE)
        directory_remove(directory, id);
    return status;
}

enum status writer_start_journal(struct journal_writer *writer, struct error *err)
{
    struct appender *journal = &writer->journal;
    struct appender next = {
        .disk = journal->disk, .gpu = journal->gpu, .counters = journal->counters};
    struct worker_files files = writer->files;
    struct file_id old = {FILE_JOURNAL, writer->shared->worker, files.journal};
    enum status status = STATUS_OK;

    if (journal->file) {
        status = appender_sync(journal, err);
        files.closed = files.journal;
        files.closed_size = appender_size(journal);
    }
    files.journal = directory_take_number(writer->directory);
    if (status == STATUS_OK)
        status = create_journal(writer, &next, &files, err);
    if (status != STATUS_OK)
        return status;

    /* Room that is not given back here goes with the file, at the end of the compaction. */
    if (journal->file)
        journal->disk->truncate(journal->file, files.closed_size);
    else
        directory_remove(writer->directory, old);
    appender_close(journal);
    *journal = next;
    writer->files = files;
    writer->allocated = grant_end(writer, FILE_HEADER_SIZE) + WRITER_NOTE_ROOM;
    return STATUS_OK;
}

static bool sync_is_due(const struct journal_writer *writer)
{
    const struct journal_shared *shared = writer->shared;
    uint64_t durable = SHARED_GET(shared, durable);
    uint64_t asked = MAX(SHARED_GET(shared, sync_to), writer->sync_head);

    /* Also inside a long value, so that the changes before it do not wait for its end. */
    if (shared->changes_feed.taken_bytes - SHARED_GET(shared, durable_bytes) >= WRITER_MAX_UNSYNCED)
        return true;
    if (cursor_position(&shared->changes_feed.cursor) < writer->round_head)
        return false;
    if (shared->always)
        return durable < writer->round_head;
    return durable < asked && asked <= writer->round_head;
}

static enum status write_changes(struct journal_writer *writer, bool *worked, struct error *err)
{
    struct change_queue *queue = writer->shared->changes;
    struct feed *feed = &writer->shared->changes_feed;
    enum status status = STATUS_OK;

    if (cursor_position(&feed->cursor) == writer->round_head)
        writer->round_head = change_queue_shown(queue);
    if (cursor_position(&feed->cursor) < writer->round_head) {
        *worked = true;
        status = appender_take(&writer->journal, feed, writer->round_head, err);
        /* With "always" the sync that follows wakes it. */
        if (!writer->shared->always || cursor_position(&feed->cursor) < writer->round_head)
            shared_wake_worker(writer->shared);
    }
    if (status == STATUS_OK && sync_is_due(writer)) {
        *worked = true;
        status = sync_journal(writer, err);
    }
    return status;
}

/* What must be on the disk before any write is let in. A full disk may have kept it from us. */
static enum status get_ready(struct journal_writer *writer, uint64_t now_ns, struct error *err)
{
    enum status status = STATUS_OK;

    if (!atomic_load(&writer->directory->leased))
        status = directory_lease(writer->directory, now_ns, err);
    if (status == STATUS_OK && !writer->journal.file && !writer->shared->at_stop)
        status = writer_start_journal(writer, err);
    if (status == STATUS_OK && writer->stuck)
        status = appender_flush(&writer->journal, err);
    return status;
}

static enum status journal_work(struct journal_writer *writer, uint64_t now_ns, bool *worked,
                                struct error *err)
{
    if (writer->stuck && now_ns < writer->retry_ns)
        return STATUS_OK;

    enum status status = get_ready(writer, now_ns, err);
    if (status == STATUS_OK)
        status = grant_step(writer, now_ns, err);
    if (status == STATUS_OK && !writer->shared->at_stop)
        status = write_changes(writer, worked, err);
    writer->stuck = status == STATUS_STORAGE || status == STATUS_NO_MEMORY;
    if (!writer->stuck)
        return status;

    writer->retry_ns = now_ns + WRITER_RETRY_NS;
    grant_refuse_all(writer, err->text);
    if (writer->snapshot.file)
        snapshot_abandon(writer);

    /* Changes that were accepted come before any snapshot. */
    int result = reserve_release(writer->reserve);
    return disk_may_retry(result)
               ? STATUS_OK
               : disk_check(writer->directory->disk, result, "empty", RESERVE_NAME, err);
}

enum status writer_step(struct journal_writer *writer, uint64_t now_ns, bool *worked,
                        struct error *err)
{
    *worked = false;
    enum status status = journal_work(writer, now_ns, worked, err);

    if (status == STATUS_OK && !writer->shared->at_stop)
        status = snapshot_step(writer, worked, err);
    writer_show_sizes(writer);
    return status;
}

uint64_t writer_next_ns(const struct journal_writer *writer)
{
    return writer->stuck ? writer->retry_ns : writer->review_ns;
}

enum status writer_finish(struct journal_writer *writer, struct error *err)
{
    struct change_queue *queue = writer->shared->changes;
    struct feed *feed = &writer->shared->changes_feed;
    enum status status = STATUS_OK;

    snapshot_abandon(writer);
    if (!writer->journal.file)
        return STATUS_OK;
    change_queue_show(queue);
    writer->round_head = change_queue_shown(queue);
    while (status == STATUS_OK && cursor_position(&feed->cursor) < writer->round_head)
        status = appender_take(&writer->journal, feed, writer->round_head, err);
    if (status == STATUS_OK && SHARED_GET(writer->shared, durable) < writer->round_head)
        status = sync_journal(writer, err);
    return status != STATUS_OK ? status : appender_finish(&writer->journal, err);
}
