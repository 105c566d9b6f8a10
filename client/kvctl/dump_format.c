#include "client/kvctl/dump_format.h"

#include <inttypes.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "proto/base/limits.h"

#define MAGIC "kvddump\n"

enum {
    MAGIC_SIZE = sizeof MAGIC - 1,
    CHECKSUM_SIZE = 8,
    HEADER_SIZE = MAGIC_SIZE + 4 + 8, /* magic, version, date */
    LENGTH_SIZE = 4,
    RECORD_HEAD_SIZE = 2 + 4 + 4 + 8, /* key size, value size, user flags, expiry time */
    USUAL_BLOCK_SIZE = 256 << 10,     /* only a block of one record is larger */
    MAX_BLOCK_SIZE = RECORD_HEAD_SIZE + WIRE_MAX_KEY + WIRE_MAX_VALUE
};

static bool write_checksum(struct dump_writer *writer, uint64_t checksum)
{
    uint8_t raw[CHECKSUM_SIZE];

    writer->chain = checksum;
    store_u64(raw, checksum);
    return writer->write(bytes_of(raw, sizeof raw));
}

static bool write_checked(struct dump_writer *writer, const uint8_t *data, size_t size)
{
    return writer->write(bytes_of(data, size)) &&
           write_checksum(writer, XXH3_64bits_withSeed(data, size, writer->chain));
}

bool dump_write_header(struct dump_writer *writer, uint64_t unix_ms)
{
    uint8_t header[HEADER_SIZE] = MAGIC;

    store_u32(header + MAGIC_SIZE, DUMP_VERSION);
    store_u64(header + MAGIC_SIZE + 4, unix_ms);
    writer->chain = 0;
    return write_checked(writer, header, sizeof header);
}

/* The length has a checksum of its own, so that damage to it does not pass for a cut. */
static bool write_length(struct dump_writer *writer, size_t size)
{
    uint8_t raw[LENGTH_SIZE];

    store_u32(raw, (uint32_t)size);
    return write_checked(writer, raw, sizeof raw);
}

static bool write_hashed(struct dump_writer *writer, XXH3_state_t *hash, struct bytes bytes)
{
    return bytes.size == 0 ||
           (XXH3_64bits_update(hash, bytes.data, bytes.size) == XXH_OK && writer->write(bytes));
}

static bool write_block(struct dump_writer *writer, const struct dump_record *records, size_t count,
                        size_t size)
{
    XXH3_state_t hash = {0};

    if (!write_length(writer, size))
        return false;
    XXH3_64bits_reset_withSeed(&hash, writer->chain);
    for (const struct dump_record *record = records; record < records + count; record++) {
        uint8_t head[RECORD_HEAD_SIZE];

        store_u16(head, (uint16_t)record->key.size);
        store_u32(head + 2, (uint32_t)record->value.size);
        store_u32(head + 6, record->user_flags);
        store_u64(head + 10, record->expires_at_ms);
        if (!write_hashed(writer, &hash, bytes_of(head, sizeof head)) ||
            !write_hashed(writer, &hash, record->key) ||
            !write_hashed(writer, &hash, record->value))
            return false;
    }
    return write_checksum(writer, XXH3_64bits_digest(&hash));
}

static size_t size_of(const struct dump_record *record)
{
    return RECORD_HEAD_SIZE + record->key.size + record->value.size;
}

bool dump_write_records(struct dump_writer *writer, const struct dump_record *records, size_t count)
{
    for (size_t first = 0; first < count;) {
        size_t size = size_of(&records[first]);
        size_t end = first + 1;

        while (end < count && size + size_of(&records[end]) <= USUAL_BLOCK_SIZE)
            size += size_of(&records[end++]);
        if (!write_block(writer, records + first, end - first, size))
            return false;
        first = end;
    }
    return true;
}

bool dump_write_end(struct dump_writer *writer)
{
    return write_length(writer, 0);
}

bool dump_take_record(struct bytes *records, struct dump_record *record)
{
    const uint8_t *head = records->data;

    if (records->size < RECORD_HEAD_SIZE)
        return false;
    size_t key_size = load_u16(head);
    size_t value_size = load_u32(head + 2);
    size_t size = RECORD_HEAD_SIZE + key_size + value_size;
    if (key_size == 0 || key_size > WIRE_MAX_KEY || value_size > WIRE_MAX_VALUE ||
        size > records->size)
        return false;
    *record = (struct dump_record){.key = bytes_of(head + RECORD_HEAD_SIZE, key_size),
                                   .value = bytes_of(head + size - value_size, value_size),
                                   .user_flags = load_u32(head + 6),
                                   .expires_at_ms = load_u64(head + 10)};
    *records = bytes_of(head + size, records->size - size);
    return true;
}

static enum status damaged(uint64_t from, uint64_t to, const char *how, struct error *err)
{
    return FAIL(err, STATUS_PROTOCOL,
                "the dump is damaged between bytes %" PRIu64 " and %" PRIu64
                ": %s; use another copy, or dump again",
                from, to, how);
}

/* Judges what was just read, which should be `size` bytes and their checksum. */
static enum status verify(struct dump_reader *reader, size_t size, struct error *err)
{
    const struct input *input = &reader->input;
    uint64_t from = reader->offset;

    reader->offset += input->size;
    if (input->size < size + CHECKSUM_SIZE)
        return FAIL(err, STATUS_PROTOCOL,
                    "the dump is cut off after %" PRIu64
                    " bytes; check that the dump and its copying ran to the end",
                    reader->offset);
    reader->chain = XXH3_64bits_withSeed(input->data, size, reader->chain);
    if (reader->chain != load_u64(input->data + size))
        return damaged(from, reader->offset, "the checksum is wrong", err);
    return STATUS_OK;
}

static enum status read_checked(struct dump_reader *reader, size_t size, struct error *err)
{
    enum status status = input_read(&reader->input, size + CHECKSUM_SIZE, err);

    return status == STATUS_OK ? verify(reader, size, err) : status;
}

static enum status refuse_start(const struct dump_reader *reader, struct error *err)
{
    static const struct {
        const char *magic;
        const char *tool;
    } packers[] = {{"\x1f\x8b", "zcat"}, {"\x28\xb5\x2f\xfd", "zstdcat"}, {"\xfd\x37zXZ", "xzcat"}};
    const struct input *input = &reader->input;

    if (reader->offset > 0)
        return damaged(reader->offset, reader->offset + input->size, "other bytes follow its end",
                       err);
    for (size_t i = 0; i < COUNT_OF(packers); i++) {
        size_t size = strlen(packers[i].magic);

        if (input->size >= size && memcmp(input->data, packers[i].magic, size) == 0)
            return FAIL(err, STATUS_PROTOCOL, "the input is compressed; run %s FILE | kvctl load",
                        packers[i].tool);
    }
    return FAIL(err, STATUS_PROTOCOL,
                "the input is not a dump, or its start is damaged; kvctl dump makes one");
}

static enum status read_header(struct dump_reader *reader, struct error *err)
{
    const struct input *input = &reader->input;
    enum status status = input_read(&reader->input, HEADER_SIZE + CHECKSUM_SIZE, err);

    if (status != STATUS_OK)
        return status;
    if (input->size == 0)
        return reader->offset > 0
                   ? STATUS_NOT_FOUND
                   : FAIL(
                         err, STATUS_PROTOCOL,
                         "the input is empty: the dump is cut off at its start, or was never made");
    if (memcmp(input->data, MAGIC, MIN(input->size, MAGIC_SIZE)) != 0)
        return refuse_start(reader, err);
    /* Every version keeps this header, so that a newer dump is told from a damaged one. */
    reader->chain = 0;
    status = verify(reader, HEADER_SIZE, err);
    if (status == STATUS_OK && load_u32(input->data + MAGIC_SIZE) != DUMP_VERSION)
        return FAIL(err, STATUS_UNSUPPORTED,
                    "the dump has format version %" PRIu32
                    ", and this kvctl reads version %d; use a newer kvctl",
                    load_u32(input->data + MAGIC_SIZE), DUMP_VERSION);
    return status;
}

static enum status read_length(struct dump_reader *reader, size_t *size, struct error *err)
{
    for (*size = 0; *size == 0; reader->inside = *size > 0) {
        enum status status = reader->inside ? STATUS_OK : read_header(reader, err);

        if (status == STATUS_OK)
            status = read_checked(reader, LENGTH_SIZE, err);
        if (status != STATUS_OK)
            return status;
        *size = load_u32(reader->input.data);
    }
    if (*size > MAX_BLOCK_SIZE)
        return damaged(reader->offset - reader->input.size, reader->offset, "a block is too long",
                       err);
    return STATUS_OK;
}

enum status dump_read_block(struct dump_reader *reader, struct bytes *records, struct error *err)
{
    struct dump_record record;
    size_t size;
    enum status status = read_length(reader, &size, err);

    if (status == STATUS_OK)
        status = read_checked(reader, size, err);
    if (status != STATUS_OK)
        return status;
    for (struct bytes rest = bytes_of(reader->input.data, size); rest.size > 0;)
        if (!dump_take_record(&rest, &record))
            return damaged(reader->offset - reader->input.size, reader->offset,
                           "a record is out of bounds", err);
    *records = bytes_of(reader->input.data, size);
    return STATUS_OK;
}
