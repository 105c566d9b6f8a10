#include "daemon/persist/files/appender.h"

#include <stdlib.h>

#include "daemon/persist/files/value_copy.h"

enum {
    COPY_SIZE = 64 << 10,
    WRITE_SIZE = 1 << 20,
    BUFFER_SIZE = WRITE_SIZE + ROUND_UP(RECORD_MAX_SIZE, DISK_ALIGNMENT)
};

enum status appender_open(struct appender *appender, struct file_id file,
                          const struct file_header *header, uint64_t size, struct error *err)
{
    struct disk *disk = appender->disk;

    appender->name = file_name_of(file);
    appender->salt = header->salt;
    appender->filled = appender->written = size % DISK_ALIGNMENT;
    appender->base = size - appender->filled;
    appender->buffer = aligned_alloc(DISK_ALIGNMENT, BUFFER_SIZE);
    if (!appender->buffer)
        return FAIL(err, STATUS_NO_MEMORY, "no memory to write %s/%s; free some", disk->path,
                    appender->name.text);

    int result =
        disk->open(disk, appender->name.text, size ? DISK_UPDATE : DISK_CREATE, &appender->file);
    if (result != 0) {
        appender->file = NULL;
        appender_close(appender);
        return disk_check(disk, result, size ? "open" : "create", appender->name.text, err);
    }
    if (size == 0) {
        file_header_encode(appender->buffer, header);
        appender->filled = FILE_HEADER_SIZE;
    }
    return STATUS_OK;
}

void appender_close(struct appender *appender)
{
    if (appender->file)
        appender->disk->close(appender->file);
    free(appender->buffer);
    *appender = (struct appender){
        .disk = appender->disk, .gpu = appender->gpu, .counters = appender->counters};
}

static enum status write_up_to(struct appender *appender, size_t end, struct error *err)
{
    struct disk *disk = appender->disk;
    size_t start = appender->written;

    if (end <= start)
        return STATUS_OK;
    int result =
        disk->write(appender->file, appender->base + start, appender->buffer + start, end - start);
    if (result != 0)
        return disk_check(disk, result, "write", appender->name.text, err);
    counter_add(&appender->counters->journal_bytes, end - start);

    size_t whole = end - end % DISK_ALIGNMENT;
    appender->base += whole;
    appender->filled -= whole;
    appender->written = end - whole;
    memmove(appender->buffer + appender->written, appender->buffer + end,
            appender->filled - appender->written);
    return STATUS_OK;
}

enum status appender_flush(struct appender *appender, struct error *err)
{
    return write_up_to(appender, appender->filled, err);
}

enum status appender_sync(struct appender *appender, struct error *err)
{
    struct disk *disk = appender->disk;
    enum status status = appender_flush(appender, err);

    if (status != STATUS_OK)
        return status;
    return disk_check_sync(disk, disk->sync(appender->file), appender->name.text, err);
}

enum status appender_finish(struct appender *appender, struct error *err)
{
    struct disk *disk = appender->disk;
    enum status status = appender_flush(appender, err);

    if (status == STATUS_OK)
        status = disk_check(disk, disk->truncate(appender->file, appender_size(appender)),
                            "truncate", appender->name.text, err);
    return status != STATUS_OK ? status : appender_sync(appender, err);
}

/* Seals the record that has been laid out at the buffer's end. */
static inline void accept_record(struct appender *appender, size_t size)
{
    record_seal(appender->buffer + appender->filled, size, appender->salt, appender_size(appender));
    appender->filled += size;
}

enum status appender_note_sync(struct appender *appender, struct error *err)
{
    static const uint8_t body[RECORD_SYNCED_SIZE - CHANGE_HEAD_SIZE] = {'s', 'y', 'n', 'c'};
    uint8_t *record = appender->buffer + appender->filled;

    change_set_head(record, CHANGE_SYNCED, 0, sizeof body);
    memcpy(record + CHANGE_HEAD_SIZE, body, sizeof body);
    accept_record(appender, RECORD_SYNCED_SIZE);
    return appender_flush(appender, err);
}

static void pass_one(struct feed *feed)
{
    feed->in_value = false;
    feed->value_offset = 0;
    cursor_pass_one(&feed->cursor);
}

static enum status take_part(struct appender *appender, struct feed *feed, struct error *err)
{
    const struct pinned_value *pin = cursor_value(&feed->cursor);
    uint8_t *record = appender->buffer + appender->filled;
    uint32_t size = MIN(pin->size - feed->value_offset, (uint32_t)CHANGE_PART_SIZE);

    if (value_copy_out(appender->gpu, pin->extent, feed->value_offset, record + CHANGE_HEAD_SIZE,
                       size, err) != STATUS_OK) {
        error_prefix(err, "cannot fetch a value from the GPU for %s", appender->name.text);
        return STATUS_SYSTEM;
    }
    change_set_head(record, CHANGE_PART, 0, size);
    accept_record(appender, CHANGE_HEAD_SIZE + size);
    feed->value_offset += size;
    return STATUS_OK;
}

/* Copies a few changes, up to head or the start of a large value. */
__attribute__((flatten)) static void take_changes(struct appender *appender, struct feed *feed,
                                                  uint64_t head)
{
    const uint8_t *first = cursor_change(&feed->cursor);
    uint64_t left = head - cursor_position(&feed->cursor);
    uint8_t *copy = appender->buffer + appender->filled;
    uint64_t offset = appender_size(appender);
    uint64_t salt = appender->salt;
    size_t done = 0;

    /* One copy for all that start within `starts`, since the ring is in another core's cache. */
    size_t starts = MIN(MIN(left, cursor_contiguous(&feed->cursor)),
                        MIN(WRITE_SIZE - appender->filled, (size_t)COPY_SIZE));
    memcpy(copy, first, MIN(left, starts + CHANGE_MAX_SIZE));

    while (done < starts) {
        size_t size = change_size(copy + done);

        record_seal(copy + done, size, salt, offset + done);
        if (UNLIKELY(change_kind(copy + done) == CHANGE_LARGE)) {
            feed->in_value = true;
            appender->filled += size;
            break;
        }
        done += size;
    }
    appender->filled += done;
    cursor_pass_small(&feed->cursor, done);
}

enum status appender_take(struct appender *appender, struct feed *feed, uint64_t head,
                          struct error *err)
{
    size_t filled = appender->filled;
    enum status status = STATUS_OK;

    while (cursor_position(&feed->cursor) < head && appender->filled < WRITE_SIZE &&
           status == STATUS_OK) {
        if (!feed->in_value) {
            take_changes(appender, feed, head);
        } else {
            status = take_part(appender, feed, err);
            if (feed->value_offset == cursor_value(&feed->cursor)->size)
                pass_one(feed);
        }
    }
    feed->taken_bytes += appender->filled - filled;
    if (status != STATUS_OK || appender->filled < WRITE_SIZE)
        return status;
    return write_up_to(appender, WRITE_SIZE, err);
}

void appender_discard(struct feed *feed, uint64_t head)
{
    while (cursor_position(&feed->cursor) < head)
        pass_one(feed);
}
