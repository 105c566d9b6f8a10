#include "daemon/tier/index.h"

#include "daemon/persist/files/disk.h"
#include "proto/base/limits.h"

static const char MAGIC[8] = "kvd tier";

enum { HEADER_CHECKSUM_AT = TIER_HEADER_SIZE - 8, CHUNK_CHECKSUM_AT = 4 };

/* Far beyond any real place, and low enough that no sum of places and sizes overflows. */
static const uint64_t MOST_PLACE = UINT64_C(1) << 62;

uint64_t tier_header_encode(uint8_t out[TIER_HEADER_SIZE], const struct tier_header *header)
{
    struct encoder encoder = {.data = out, .capacity = TIER_HEADER_SIZE};

    encode_bytes(&encoder, MAGIC, sizeof MAGIC);
    encode_u32(&encoder, TIER_FORMAT_VERSION);
    encode_u32(&encoder, 0);
    encode_u64(&encoder, header->file_size);
    encode_u64(&encoder, header->floor);
    encode_u64(&encoder, header->head);
    encode_u64(&encoder, header->next_version);
    encode_u64(&encoder, header->fingerprint);
    encode_u64(&encoder, XXH3_64bits(out, HEADER_CHECKSUM_AT));
    return load_u64(out + HEADER_CHECKSUM_AT);
}

static bool is_sound(const struct tier_header *header)
{
    return header->file_size > 0 && header->floor % header->file_size == 0 &&
           header->floor >= header->file_size && header->floor <= header->head &&
           header->head <= MOST_PLACE && header->head % DISK_ALIGNMENT == 0 &&
           header->next_version <= INT64_MAX;
}

enum status tier_header_parse(const uint8_t in[TIER_HEADER_SIZE], struct tier_header *header,
                              uint64_t *checksum, struct error *err)
{
    struct decoder decoder = {.rest = bytes_of(in + sizeof MAGIC, TIER_HEADER_SIZE - sizeof MAGIC)};
    uint32_t version = decode_u32(&decoder);

    decode_u32(&decoder);
    header->file_size = decode_u64(&decoder);
    header->floor = decode_u64(&decoder);
    header->head = decode_u64(&decoder);
    header->next_version = decode_u64(&decoder);
    header->fingerprint = decode_u64(&decoder);
    *checksum = decode_u64(&decoder);

    bool has_magic = memcmp(in, MAGIC, sizeof MAGIC) == 0;
    if (has_magic && version != TIER_FORMAT_VERSION)
        return FAIL(err, STATUS_UNSUPPORTED, "it has format version %u, and this kvd reads %d",
                    version, TIER_FORMAT_VERSION);
    if (!has_magic || *checksum != XXH3_64bits(in, HEADER_CHECKSUM_AT) || !is_sound(header))
        return FAIL(err, STATUS_INVALID, "its header is damaged");
    return STATUS_OK;
}

size_t tier_chunk_size(const uint8_t head[TIER_CHUNK_HEAD_SIZE])
{
    return load_u32(head);
}

static uint64_t chunk_checksum(const uint8_t *chunk, uint64_t seed)
{
    return XXH3_64bits_withSeed(chunk + TIER_CHUNK_HEAD_SIZE, tier_chunk_size(chunk), seed);
}

void tier_chunk_seal(uint8_t *chunk, size_t size, uint64_t seed)
{
    store_u32(chunk, (uint32_t)size);
    store_u64(chunk + CHUNK_CHECKSUM_AT, chunk_checksum(chunk, seed));
}

bool tier_chunk_verifies(const uint8_t *chunk, uint64_t seed)
{
    return load_u64(chunk + CHUNK_CHECKSUM_AT) == chunk_checksum(chunk, seed);
}

void tier_entry_encode(struct encoder *out, const struct tier_entry *entry)
{
    encode_u64(out, entry->place.at);
    encode_u64(out, entry->place.checksum);
    encode_u64(out, entry->item.version);
    encode_u64(out, entry->item.expires_at_ms);
    encode_u32(out, entry->item.size);
    encode_u32(out, entry->item.flags);
    encode_u8(out, entry->item.marks);
    encode_u16(out, (uint16_t)entry->key.size);
    encode_bytes(out, entry->key.data, entry->key.size);
}

bool tier_entry_parse(struct decoder *in, const struct tier_header *header,
                      struct tier_entry *entry)
{
    struct item *item = &entry->item;

    *entry = (struct tier_entry){.place.at = decode_u64(in)};
    entry->place.checksum = decode_u64(in);
    item->version = decode_u64(in);
    item->expires_at_ms = decode_u64(in);
    item->size = decode_u32(in);
    item->flags = decode_u32(in);
    item->marks = decode_u8(in);

    size_t key_size = decode_u16(in);
    if (in->failed || key_size == 0 || key_size > MIN(in->rest.size, (size_t)WIRE_MAX_KEY))
        return false;
    entry->key = bytes_of(in->rest.data, key_size);
    in->rest = bytes_of(in->rest.data + key_size, in->rest.size - key_size);

    uint64_t at = entry->place.at;
    return item->size > STORE_MAX_SMALL && item->size <= WIRE_MAX_VALUE &&
           item->version < header->next_version && item->expires_at_ms <= INT64_MAX &&
           at % DISK_ALIGNMENT == 0 && at >= header->floor && at <= header->head &&
           item->size <= header->head - at;
}
