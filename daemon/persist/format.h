/* Journals and snapshots as bytes, with no I/O. docs/storage.md describes the format. */
#pragma once

#include "daemon/store/store.h"
#include "proto/wire/limits.h"

enum {
    FORMAT_VERSION = 1,
    FILE_HEADER_SIZE = 40,

    RECORD_HEAD_SIZE = 10,
    RECORD_PUT_OVERHEAD = RECORD_HEAD_SIZE + 8,
    RECORD_MAX_OVERHEAD = RECORD_PUT_OVERHEAD + 8 + 4 + 1 + 4,
    RECORD_MAX_CHANGE = RECORD_MAX_OVERHEAD + WIRE_MAX_KEY + STORE_MAX_SMALL,
    RECORD_DATA_SIZE = 32 << 10,
    RECORD_MAX_SIZE = RECORD_HEAD_SIZE + RECORD_DATA_SIZE,
    RECORD_SYNCED_SIZE = RECORD_HEAD_SIZE + 4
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

enum journal_record_kind {
    RECORD_PUT = 1,
    RECORD_LARGE = 2, /* its value follows, in RECORD_DATA records */
    RECORD_TOUCH = 3,
    RECORD_DELETE = 4,
    RECORD_DATA = 5,
    RECORD_SYNCED = 6 /* all that lies before it was on disk when it was written */
};

enum {
    RECORD_KIND_MASK = 0x0f,
    RECORD_HAS_EXPIRY = 0x10,
    RECORD_HAS_FLAGS = 0x20,
    RECORD_HAS_MARKS = 0x40
};

enum { RECORD_AT_CHECK = 4, RECORD_AT_TYPE = 5, RECORD_AT_KEY_SIZE = 6, RECORD_AT_VALUE_SIZE = 8 };

static inline void record_set_head(uint8_t *record, unsigned type, size_t key_size,
                                   size_t value_size)
{
    record[RECORD_AT_TYPE] = (uint8_t)type;
    store_u16(record + RECORD_AT_KEY_SIZE, (uint16_t)key_size);
    store_u16(record + RECORD_AT_VALUE_SIZE, (uint16_t)value_size);
}

static inline enum journal_record_kind record_kind(const uint8_t *record)
{
    return (enum journal_record_kind)(record[RECORD_AT_TYPE] & RECORD_KIND_MASK);
}

static inline bool record_has_version(enum journal_record_kind kind)
{
    return kind == RECORD_PUT || kind == RECORD_LARGE;
}

static inline size_t record_size(const uint8_t *record)
{
    unsigned type = record[RECORD_AT_TYPE];
    size_t fields = (record_has_version(record_kind(record)) ? 8U : 0U) +
                    (type & RECORD_HAS_EXPIRY ? 8U : 0U) + (type & RECORD_HAS_FLAGS ? 4U : 0U) +
                    (type & RECORD_HAS_MARKS ? 1U : 0U);

    return RECORD_HEAD_SIZE + fields + load_u16(record + RECORD_AT_KEY_SIZE) +
           load_u16(record + RECORD_AT_VALUE_SIZE);
}

/* The bytes of the records that follow a RECORD_LARGE; 0 for a small value. */
static inline uint64_t record_data_bytes(uint64_t value_size)
{
    if (LIKELY(value_size <= STORE_MAX_SMALL))
        return 0;
    return value_size + (value_size + RECORD_DATA_SIZE - 1) / RECORD_DATA_SIZE * RECORD_HEAD_SIZE;
}

/* Lays out a change, all but its checksums, and returns its size. */
static inline size_t record_encode(uint8_t *record, enum journal_record_kind kind, struct bytes key,
                                   const struct item *item)
{
    uint8_t *at = record + RECORD_HEAD_SIZE;
    unsigned type = kind;
    size_t value_size = 0;

    if (record_has_version(kind)) {
        store_u64(at, item->version);
        at += 8;
    }
    if (item->expires_at_ms) {
        type |= RECORD_HAS_EXPIRY;
        store_u64(at, item->expires_at_ms);
        at += 8;
    }
    if (item->flags) {
        type |= RECORD_HAS_FLAGS;
        store_u32(at, item->flags);
        at += 4;
    }
    if (item->marks) {
        type |= RECORD_HAS_MARKS;
        *at++ = item->marks;
    }
    copy_small(at, key.data, key.size);
    at += key.size;
    if (kind == RECORD_PUT) {
        value_size = item->size;
        copy_small(at, item->value, value_size);
    } else if (kind == RECORD_LARGE) {
        value_size = 4;
        store_u32(at, item->size);
    }
    record_set_head(record, type, key.size, value_size);
    return (size_t)(at - record) + value_size;
}

/* Fills in the checksums of a record that will lie at this offset of a file. */
void record_seal(uint8_t *record, size_t size, uint64_t salt, uint64_t offset);

struct journal_record {
    enum journal_record_kind kind;
    uint32_t size; /* of this record alone */
    struct bytes key;
    struct item item; /* value and size are a RECORD_DATA's bytes too */
};

enum record_verdict { RECORD_GOOD, RECORD_SHORT, RECORD_BAD };

/*
 * Parses the record at the start of any bytes, which *record then points into. After RECORD_BAD,
 * record->size says how many bytes are in doubt.
 */
enum record_verdict record_parse(struct bytes in, uint64_t salt, uint64_t offset,
                                 struct journal_record *record);

uint64_t format_checksum(const void *data, size_t size);
