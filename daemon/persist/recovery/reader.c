#include "daemon/persist/recovery/reader.h"

#include <errno.h>
#include <stdlib.h>

enum status reader_open(struct reader *reader, struct disk *disk, struct file_id file,
                        struct error *err)
{
    *reader = (struct reader){.disk = disk, .name = file_name_of(file)};

    int result = disk->open(disk, reader->name.text, DISK_READ, &reader->file);
    if (result != 0)
        reader->file = NULL;
    if (result == ENOENT)
        return FAIL(err, STATUS_NOT_FOUND, "%s/%s is missing", disk->path, reader->name.text);
    if (result == 0)
        result = disk->size(reader->file, &reader->size);
    if (result == 0) {
        reader->buffer = malloc(READER_BUFFER_SIZE);
        result = reader->buffer ? 0 : ENOMEM;
    }
    if (result != 0)
        reader_close(reader);
    return disk_check(disk, result, "open", reader->name.text, err);
}

void reader_close(struct reader *reader)
{
    if (reader->file)
        reader->disk->close(reader->file);
    free(reader->buffer);
    reader->file = NULL;
    reader->buffer = NULL;
}

enum status reader_fetch(struct reader *reader, uint64_t offset, size_t size, uint64_t until,
                         struct bytes *bytes, struct error *err)
{
    offset = MIN(offset, reader->size);
    size = MIN(size, reader->size - offset);
    if (offset < reader->base || offset + size > reader->base + reader->filled) {
        uint64_t end = MAX(offset + size, MIN(until, reader->size));
        size_t count = MIN(end - offset, (uint64_t)READER_BUFFER_SIZE);
        int result = reader->disk->read(reader->file, offset, reader->buffer, count);

        reader->base = offset;
        reader->filled = result == 0 ? count : 0;
        if (result != 0)
            return disk_check(reader->disk, result, "read", reader->name.text, err);
    }

    size_t skip = offset - reader->base;
    *bytes = bytes_of(reader->buffer + skip, reader->filled - skip);
    return STATUS_OK;
}

enum status reader_record(struct reader *reader, uint64_t offset, uint64_t until,
                          struct journal_record *record, enum record_verdict *verdict,
                          struct error *err)
{
    /* First the head, and then as much as the head says. */
    for (size_t size = CHANGE_HEAD_SIZE;; size = record->size) {
        struct bytes bytes = {0};
        enum status status = reader_fetch(reader, offset, size, until, &bytes, err);

        if (status != STATUS_OK)
            return status;
        *verdict = record_parse(bytes, reader->salt, offset, record);
        if (*verdict != RECORD_SHORT || record->size == size)
            return STATUS_OK;
    }
}
