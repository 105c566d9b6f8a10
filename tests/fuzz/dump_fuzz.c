/* Dumps, as kvctl load reads them. The records that are read survive another dump and load. */
#include <stdlib.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "client/kvctl/dump_format.h"
#include "proto/base/limits.h"
#include "tests/fuzz/fuzz.h"

/* Each but PART_BARE gets the checksum that the reader expects. */
enum { PART_HEADER, PART_BLOCK, PART_CHECKED, PART_BARE, PART_KINDS };

enum { MAX_DUMP = 1 << 20 };

static uint8_t dump_bytes[MAX_DUMP];
static struct encoder dump = {.data = dump_bytes, .capacity = MAX_DUMP};

static bool write_dump(struct bytes bytes)
{
    encode_bytes(&dump, bytes.data, bytes.size);
    return !dump.failed;
}

static void write_checked(struct bytes bytes, uint64_t *chain)
{
    *chain = XXH3_64bits_withSeed(bytes.data, bytes.size, *chain);
    write_dump(bytes);
    encode_u64(&dump, *chain);
}

static void assemble(struct bytes input)
{
    uint64_t chain = 0;
    uint8_t length[sizeof(uint32_t)];

    for (struct part part; fuzz_next_part(&input, &part);) {
        int kind = part.tag % PART_KINDS;

        chain = kind == PART_HEADER ? 0 : chain;
        store_u32(length, (uint32_t)part.bytes.size);
        if (kind == PART_BLOCK)
            write_checked(bytes_of(length, sizeof length), &chain);
        if (kind == PART_BARE)
            write_dump(part.bytes);
        else if (kind != PART_BLOCK || part.bytes.size > 0)
            write_checked(part.bytes, &chain);
    }
}

/* Empties the dump into `records`, and returns the status that the reading ended with. */
static enum status load(struct encoder *records)
{
    struct dump_reader reader = {.input.file = fmemopen(dump.data, dump.size, "r")};
    struct bytes block;
    struct error err;
    enum status status;

    CHECK(reader.input.file);
    while ((status = dump_read_block(&reader, &block, &err)) == STATUS_OK) {
        CHECK(block.size > 0 && reader.offset <= dump.size);
        encode_bytes(records, block.data, block.size);
    }
    if (status == STATUS_NOT_FOUND)
        CHECK(reader.offset == dump.size);
    else
        fuzz_check_error(status, &err);
    fclose(reader.input.file);
    input_release(&reader.input);
    dump = (struct encoder){.data = dump_bytes, .capacity = MAX_DUMP};
    return status;
}

static void dump_again(struct bytes records)
{
    struct dump_writer writer = {.write = write_dump};

    CHECK(dump_write_header(&writer, 0));
    for (struct bytes rest = records; rest.size > 0;) {
        struct dump_record record;

        CHECK(dump_take_record(&rest, &record));
        CHECK(record.key.size >= 1 && record.key.size <= WIRE_MAX_KEY);
        CHECK(fuzz_lies_within(record.key, records) && fuzz_lies_within(record.value, records));
        CHECK(dump_write_records(&writer, &record, 1));
    }
    CHECK(dump_write_end(&writer));
}

void fuzz_one(struct bytes input)
{
    static uint8_t buffers[2][MAX_DUMP];
    struct encoder first = {.data = buffers[0], .capacity = MAX_DUMP};
    struct encoder second = {.data = buffers[1], .capacity = MAX_DUMP};

    assemble(input);
    load(&first);
    dump_again(encoded(&first));
    CHECK(load(&second) == STATUS_NOT_FOUND && bytes_equal(encoded(&first), encoded(&second)));
}

void fuzz_make_seeds(void)
{
    static const char header[] = "kvddump\n\1\0\0\0datedate";
    static const char records[] = "\3\0\5\0\0\0flagexpiry..keyvalue\1\0\0\0\0\0flagexpiry..k";

    for (int joined = 1; joined <= 2; joined++) {
        for (int i = 0; i < joined; i++) {
            seed_part(PART_HEADER, bytes_of(header, sizeof header - 1));
            seed_part(PART_BLOCK, bytes_of(records, sizeof records - 1));
            seed_part(PART_BLOCK, bytes_of(NULL, 0));
        }
        seed_end();
    }
}
