/*
 * Journals and snapshots as bytes, with no I/O. A record is a change with its checksums filled in.
 * docs/storage.md describes the format.
 */
#pragma once

#include "daemon/changes/change.h"

enum {
    FORMAT_VERSION = 1,
    FILE_HEADER_SIZE = 40,

    RECORD_MAX_SIZE = CHANGE_HEAD_SIZE + CHANGE_PART_SIZE,
    RECORD_SYNCED_SIZE = CHANGE_HEAD_SIZE + 4
};

enum file_kind { FILE_MANIFEST = 1, FILE_SNAPSHOT = 2, FILE_JOURNAL = 3 };

struct file_header {
    enum file_kind kind;
    uint32_t worker;
    uint32_t workers;
    uint64_t salt; /* ties each record's checksum to its file */
};

void file_header_encode(uint8_t out[FILE_HEADER_SIZE], const struct file_header *header);

/* STATUS_UNSUPPORTED for a newer format, and STATUS_INVALID for damage. */
enum status file_header_parse(const uint8_t in[FILE_HEADER_SIZE], struct file_header *header,
                              struct error *err);

enum { RECORD_AT_CHECK = 4 };

/* Fills in the checksums of a record that will lie at this offset of a file. */
void record_seal(uint8_t *record, size_t size, uint64_t salt, uint64_t offset);

struct journal_record {
    enum change_kind kind;
    uint32_t size; /* of this record alone */
    struct bytes key;
    struct item item; /* value and size are a CHANGE_PART's bytes too */
};

enum record_verdict { RECORD_GOOD, RECORD_SHORT, RECORD_BAD };

/*
 * Parses the record at the start of any bytes, which *record then points into. After RECORD_BAD,
 * record->size says how many bytes are in doubt.
 */
enum record_verdict record_parse(struct bytes in, uint64_t salt, uint64_t offset,
                                 struct journal_record *record);

uint64_t format_checksum(const void *data, size_t size);
