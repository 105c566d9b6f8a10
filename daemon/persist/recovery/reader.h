/* Reads the records of one file at any offsets, through a buffer. Threads: one at a time. */
#pragma once

#include "daemon/persist/files/manifest.h"

enum { READER_BUFFER_SIZE = 256 << 10 };

struct reader {
    struct disk *disk;
    struct disk_file *file;
    struct file_name name;
    uint64_t size;
    uint64_t salt;

    uint8_t *buffer;
    uint64_t base;
    size_t filled;
};

/* STATUS_NOT_FOUND if the file is missing. */
enum status reader_open(struct reader *reader, struct disk *disk, struct file_id file,
                        struct error *err);

/* Takes a closed or zeroed one too. */
void reader_close(struct reader *reader);

/*
 * At least `size` bytes from an offset, or all that the file has there. A read goes no further
 * than `until` if it need not. The bytes are valid until the next call.
 */
enum status reader_fetch(struct reader *reader, uint64_t offset, size_t size, uint64_t until,
                         struct bytes *bytes, struct error *err);

/* RECORD_SHORT means that the file ends inside the record. */
enum status reader_record(struct reader *reader, uint64_t offset, uint64_t until,
                          struct journal_record *record, enum record_verdict *verdict,
                          struct error *err);
