/* The index that a clean stop leaves, as bytes: docs/storage.md has the layout. No I/O. */
#pragma once

#include "daemon/store/stub.h"
#include "proto/base/codec.h"
#include "proto/base/error.h"

#define TIER_INDEX_NAME "kvd-tier.index"
#define TIER_NEXT_INDEX_NAME "kvd-tier.index.new"

enum {
    TIER_FORMAT_VERSION = 1,
    TIER_HEADER_SIZE = 64,
    TIER_CHUNK_HEAD_SIZE = 12,
    TIER_CHUNK_MOST_SIZE = 256 << 10, /* of its entries */
    TIER_ENTRY_OVERHEAD = 43          /* beside its key */
};

struct tier_header {
    uint64_t file_size;
    uint64_t floor;
    uint64_t head;
    uint64_t next_version;
    uint64_t fingerprint; /* of storage.dir, or 0 without one */
};

struct tier_entry {
    struct bytes key;
    struct item item; /* all but its value */
    struct disk_place place;
};

/* Returns its checksum. With a chunk's offset added, that is the chunk's seed. */
uint64_t tier_header_encode(uint8_t out[TIER_HEADER_SIZE], const struct tier_header *header);

/* Takes any bytes. The message says what is wrong with them, as in "it is damaged". */
enum status tier_header_parse(const uint8_t in[TIER_HEADER_SIZE], struct tier_header *header,
                              uint64_t *checksum, struct error *err);

/* A chunk is a head, and then `size` bytes of entries. An empty one ends the index. */
void tier_chunk_seal(uint8_t *chunk, size_t size, uint64_t seed);
size_t tier_chunk_size(const uint8_t head[TIER_CHUNK_HEAD_SIZE]);
bool tier_chunk_verifies(const uint8_t *chunk, uint64_t seed);

void tier_entry_encode(struct encoder *out, const struct tier_entry *entry);

/* Takes any bytes. False unless they start with an entry whose value lies within the log. */
bool tier_entry_parse(struct decoder *in, const struct tier_header *header,
                      struct tier_entry *entry);
