#include "daemon/persist/files/format.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "proto/base/codec.h"

static const uint8_t magic[8] = {'k', 'v', 'd', ' ', 'd', 'a', 't', 'a'};

enum { HEADER_AT_CHECKSUM = FILE_HEADER_SIZE - 8 };

uint64_t format_checksum(const void *data, size_t size)
{
    return XXH3_64bits(data, size);
}

void file_header_encode(uint8_t out[FILE_HEADER_SIZE], const struct file_header *header)
{
    struct encoder encoder = {.data = out, .capacity = FILE_HEADER_SIZE};

    encode_bytes(&encoder, magic, sizeof magic);
    encode_u32(&encoder, FORMAT_VERSION);
    encode_u32(&encoder, header->kind);
    encode_u32(&encoder, header->worker);
    encode_u32(&encoder, header->workers);
    encode_u64(&encoder, header->salt);
    encode_u64(&encoder, format_checksum(out, HEADER_AT_CHECKSUM));
}

enum status file_header_parse(const uint8_t in[FILE_HEADER_SIZE], struct file_header *header,
                              struct error *err)
{
    struct decoder decoder = {.rest = bytes_of(in + sizeof magic, FILE_HEADER_SIZE - sizeof magic)};
    uint32_t version = decode_u32(&decoder);

    header->kind = (enum file_kind)decode_u32(&decoder);
    header->worker = decode_u32(&decoder);
    header->workers = decode_u32(&decoder);
    header->salt = decode_u64(&decoder);
    bool verifies = decode_u64(&decoder) == format_checksum(in, HEADER_AT_CHECKSUM);

    if (memcmp(in, magic, sizeof magic) != 0)
        return FAIL(err, STATUS_INVALID, "it does not start as kvd's files do");
    if (version > FORMAT_VERSION && verifies)
        return FAIL(err, STATUS_UNSUPPORTED,
                    "it has format version %u, which is newer than this kvd's %d; run the newer "
                    "kvd, or carry the data over with kvctl dump and kvctl load",
                    version, FORMAT_VERSION);
    if (version > FORMAT_VERSION)
        return FAIL(err, STATUS_INVALID,
                    "its header names format version %u, newer than this kvd's %d, and fails its "
                    "checksum",
                    version, FORMAT_VERSION);
    if (!verifies || version == 0 || header->worker >= header->workers ||
        header->workers > WIRE_MAX_WORKERS)
        return FAIL(err, STATUS_INVALID, "its header does not verify");
    return STATUS_OK;
}

/* Guards the sizes by themselves, so that a damaged one cannot pass for the end of the file. */
static inline uint8_t head_check(const uint8_t *record)
{
    uint32_t sizes = load_u32(record + CHANGE_AT_KEY_SIZE);

    sizes ^= sizes >> 16;
    return (uint8_t)(0xa5U ^ record[CHANGE_AT_TYPE] ^ sizes ^ sizes >> 8);
}

/* With the place mixed in, a record that a user stored inside a value never verifies. */
static inline uint32_t checksum(const uint8_t *record, size_t size, uint64_t salt, uint64_t offset)
{
    uint64_t sum = XXH3_64bits(record + CHANGE_AT_TYPE, size - CHANGE_AT_TYPE);

    return (uint32_t)(((sum ^ salt) + offset) * UINT64_C(0x9e3779b97f4a7c15) >> 32);
}

void record_seal(uint8_t *record, size_t size, uint64_t salt, uint64_t offset)
{
    store_u32(record, checksum(record, size, salt, offset));
    record[RECORD_AT_CHECK] = head_check(record);
}

static bool head_is_valid(const uint8_t *record)
{
    unsigned type = record[CHANGE_AT_TYPE];
    unsigned key_size = load_u16(record + CHANGE_AT_KEY_SIZE);
    unsigned value_size = load_u16(record + CHANGE_AT_VALUE_SIZE);
    bool has_key = key_size >= 1 && key_size <= WIRE_MAX_KEY;

    if (record[RECORD_AT_CHECK] != head_check(record))
        return false;
    switch (type & ~(unsigned)(CHANGE_HAS_EXPIRY | CHANGE_HAS_FLAGS | CHANGE_HAS_MARKS)) {
    case CHANGE_PUT:
        return has_key && value_size <= STORE_MAX_SMALL;
    case CHANGE_LARGE:
        return has_key && value_size == 4;
    case CHANGE_TOUCH:
    case CHANGE_DELETE:
        return has_key && value_size == 0;
    case CHANGE_PART:
    case CHANGE_SYNCED:
        return type <= CHANGE_KIND_MASK && key_size == 0 && value_size <= CHANGE_PART_SIZE;
    default:
        return false;
    }
}

enum record_verdict record_parse(struct bytes in, uint64_t salt, uint64_t offset,
                                 struct journal_record *record)
{
    record->size = CHANGE_HEAD_SIZE;
    if (in.size < CHANGE_HEAD_SIZE)
        return RECORD_SHORT;
    if (!head_is_valid(in.data))
        return RECORD_BAD;
    record->size = (uint32_t)change_size(in.data);
    if (in.size < record->size)
        return RECORD_SHORT;
    if (load_u32(in.data) != checksum(in.data, record->size, salt, offset))
        return RECORD_BAD;

    record->kind = change_kind(in.data);
    record->key = change_decode(in.data, &record->item);
    if (record->kind == CHANGE_LARGE) {
        record->item.size = load_u32(record->item.value);
        record->item.value = NULL;
        if (record->item.size <= STORE_MAX_SMALL || record->item.size > WIRE_MAX_VALUE)
            return RECORD_BAD;
    }
    return RECORD_GOOD;
}
