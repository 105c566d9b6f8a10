/*
 * The format of a dump, which docs/tools.md describes: a header, then blocks of records, then an
 * empty block. Each checksum is seeded with the one before, so blocks cannot be lost or moved.
 * Nothing here talks to kvd.
 */
#pragma once

#include "client/kvctl/input.h"
#include "proto/base/bytes.h"

enum { DUMP_VERSION = 1 };

struct dump_record {
    struct bytes key;
    struct bytes value;
    uint32_t user_flags;
    uint64_t expires_at_ms; /* Unix time, or 0 */
};

/* Set `write`, and zero the rest. Each call returns false as soon as a write has. */
struct dump_writer {
    bool (*write)(struct bytes bytes);
    uint64_t chain;
};

bool dump_write_header(struct dump_writer *writer, uint64_t unix_ms);
bool dump_write_records(struct dump_writer *writer, const struct dump_record *records,
                        size_t count);
bool dump_write_end(struct dump_writer *writer);

/* Set input.file, zero the rest, and end with input_release(). fmemopen() reads from a buffer. */
struct dump_reader {
    struct input input;
    uint64_t offset; /* of the next byte */
    uint64_t chain;
    bool inside; /* between a header and its end */
};

/*
 * The records of the next block, all verified, and valid until the next call. STATUS_NOT_FOUND
 * at a proper end. Dumps that were joined end to end read as one.
 */
enum status dump_read_block(struct dump_reader *reader, struct bytes *records, struct error *err);

/* Takes the first record off any bytes. False, with nothing taken, if it is not a whole one. */
bool dump_take_record(struct bytes *records, struct dump_record *record);
