/* A map as bytes. Many slots are alike, so each different row is written once. */
#include <stdlib.h>

#include "proto/base/codec.h"
#include "proto/placement/slots.h"

#define MAGIC "kvd map"

enum { FORMAT = 1, ROW_BUCKETS = 2 * SLOT_COUNT, CHECKSUM_SIZE = 8 };

static void encode_member(struct encoder *out, const struct slot_member *member)
{
    encode_u8(out, member->status);
    if (member->status == MEMBER_GONE)
        return;
    encode_text(out, member->name);
    encode_text(out, member->zone);
    encode_text(out, member->address);
    encode_u64(out, member->incarnation);
    encode_u32(out, member->starts);
    encode_u16(out, (uint16_t)member->workers);
    encode_u32(out, member->joined);
    encode_u32(out, member->lease_ms);
    encode_u8(out, member->is_stopping);
}

static void encode_row(struct encoder *out, const struct slot *slot)
{
    encode_u32(out, slot->term);
    encode_u8(out, (uint8_t)(slot->count | slot->target_count << 4 | slot->has_witness << 7));
    encode_bytes(out, slot->targets, slot->target_count);
    if (slot->has_witness)
        encode_u8(out, slot->witness);
    for (uint32_t i = 0; i < slot->count; i++) {
        encode_u8(out, (uint8_t)slot->copies[i].member);
        encode_u8(out, (uint8_t)slot->copies[i].state);
        encode_u32(out, slot->copies[i].since);
    }
}

/* Each slot names the first slot that is like it. One that names itself is followed by its row. */
static void encode_slots(struct encoder *out, const struct slot_map *map)
{
    uint16_t firsts[ROW_BUCKETS] = {0}; /* a slot's number plus one */

    for (uint32_t number = 0; number < map->slot_count; number++) {
        const struct slot *slot = &map->slots[number];
        uint64_t at = placement_hash(bytes_of(slot, sizeof *slot)) % ROW_BUCKETS;

        while (firsts[at] != 0 && memcmp(&map->slots[firsts[at] - 1], slot, sizeof *slot) != 0)
            at = (at + 1) % ROW_BUCKETS;
        if (firsts[at] == 0)
            firsts[at] = (uint16_t)(number + 1);
        encode_u16(out, (uint16_t)(firsts[at] - 1));
        if (firsts[at] == number + 1)
            encode_row(out, slot);
    }
}

size_t slot_map_encode(const struct slot_map *map, uint8_t out[SLOT_MAP_MOST_BYTES])
{
    struct encoder encoder = {.data = out, .capacity = SLOT_MAP_MOST_BYTES};

    encode_bytes(&encoder, MAGIC, sizeof MAGIC);
    encode_u32(&encoder, FORMAT);
    encode_u64(&encoder, map->cluster_id);
    encode_u32(&encoder, map->epoch);
    encode_u32(&encoder, map->lease_ms);
    encode_u8(&encoder, (uint8_t)map->replicas);
    encode_u8(&encoder, (uint8_t)map->whole_replicas);
    encode_u16(&encoder, (uint16_t)map->slot_count);
    encode_u64(&encoder, map->version_floor);
    encode_u16(&encoder, (uint16_t)map->member_count);
    for (uint32_t i = 0; i < map->member_count; i++)
        encode_member(&encoder, &map->members[i]);
    encode_slots(&encoder, map);
    encode_u64(&encoder, placement_hash(encoded(&encoder)));
    return encoder.size;
}

static bool decode_members(struct decoder *in, struct slot_map *map)
{
    for (uint32_t i = 0; i < map->member_count; i++) {
        struct slot_member *member = &map->members[i];

        *member = (struct slot_member){.status = decode_u8(in)};
        if (member->status == MEMBER_GONE)
            continue;
        decode_text(in, member->name, sizeof member->name);
        decode_text(in, member->zone, sizeof member->zone);
        decode_text(in, member->address, sizeof member->address);
        member->incarnation = decode_u64(in);
        member->starts = decode_u32(in);
        member->workers = decode_u16(in);
        member->joined = decode_u32(in);
        member->lease_ms = decode_u32(in);
        member->is_stopping = decode_u8(in) != 0;
        if (in->failed || member->status > MEMBER_GONE || member->joined - 1 >= map->epoch ||
            member->lease_ms < map->lease_ms || member->lease_ms > SLOT_MAP_MOST_LEASE_MS ||
            !placement_name_is_valid(member->name) || slot_map_find(map, member->name) != (int)i ||
            (member->zone[0] != '\0' && !placement_name_is_valid(member->zone)) ||
            member->workers == 0 || member->workers > WIRE_MAX_WORKERS)
            return false;
    }
    return true;
}

static bool is_member(const struct slot_map *map, uint32_t index, enum member_status up_to)
{
    return index < map->member_count && map->members[index].status <= up_to;
}

static bool decode_row(struct decoder *in, const struct slot_map *map, struct slot *slot)
{
    *slot = (struct slot){.term = decode_u32(in)};

    uint8_t counts = decode_u8(in);
    uint32_t target_count = counts >> 4 & 7;
    slot->count = counts & 15;
    slot->has_witness = counts >> 7;
    if (slot->term > map->epoch || slot->count == 0 || slot->count > SLOT_MOST_COPIES ||
        target_count - 1 >= map->replicas)
        return false;
    while (slot->target_count < target_count) {
        uint8_t target = decode_u8(in);

        if (!is_member(map, target, MEMBER_ACTIVE) || slot_has_target(slot, target))
            return false;
        slot->targets[slot->target_count++] = target;
    }
    if (slot->has_witness && !is_member(map, slot->witness = decode_u8(in), MEMBER_FORCED))
        return false;
    for (uint32_t i = 0; i < slot->count; i++) {
        struct slot_copy *copy = &slot->copies[i];

        copy->member = decode_u8(in);
        copy->state = decode_u8(in);
        copy->since = decode_u32(in);
        if (!is_member(map, copy->member, MEMBER_FORCED) ||
            slot_copy_of(slot, copy->member) != copy || copy->state > COPY_LOST ||
            copy->since == 0 || copy->since > map->epoch)
            return false;
    }
    return slot->copies[0].state != COPY_LEARNING &&
           !(slot->has_witness && slot->witness == slot_primary(slot));
}

static bool decode_map(struct decoder *in, struct slot_map *map)
{
    memset(map, 0, offsetof(struct slot_map, members));
    map->cluster_id = decode_u64(in);
    map->epoch = decode_u32(in);
    map->lease_ms = decode_u32(in);
    map->replicas = decode_u8(in);
    map->whole_replicas = decode_u8(in);
    map->slot_count = decode_u16(in);
    map->version_floor = decode_u64(in);
    map->member_count = decode_u16(in);
    if (map->cluster_id == 0 || map->epoch == 0 || map->epoch >= UINT32_MAX - 1 ||
        map->lease_ms < SLOT_MAP_LEAST_LEASE_MS || map->lease_ms > SLOT_MAP_MOST_LEASE_MS ||
        map->replicas - 1 >= SLOT_MOST_REPLICAS || map->slot_count - 1 >= SLOT_COUNT ||
        (map->slot_count & (map->slot_count - 1)) != 0 || map->version_floor > INT64_MAX ||
        map->whole_replicas - 1 >= map->replicas || map->member_count - 1 >= MOST_MEMBERS ||
        !decode_members(in, map))
        return false;

    for (uint32_t number = 0; number < map->slot_count; number++) {
        uint32_t first = decode_u16(in);

        if (first < number)
            map->slots[number] = map->slots[first];
        else if (first > number || !decode_row(in, map, &map->slots[number]))
            return false;
    }
    return !in->failed && in->rest.size == 0;
}

enum status slot_map_decode(struct bytes bytes, struct slot_map **result, struct error *err)
{
    struct decoder in = {.rest = bytes_of(bytes.data, bytes.size - MIN(bytes.size, CHECKSUM_SIZE))};
    struct bytes checked = in.rest;
    char magic[sizeof MAGIC];

    decode_bytes(&in, magic, sizeof magic);
    uint32_t format = decode_u32(&in);
    if (in.failed || memcmp(magic, MAGIC, sizeof magic) != 0)
        return FAIL(err, STATUS_INVALID, "it is not a map of kvd's");
    if (format > FORMAT)
        return FAIL(err, STATUS_UNSUPPORTED, "it has format %u, which needs a newer kvd", format);
    if (placement_hash(checked) != load_u64(checked.data + checked.size))
        return FAIL(err, STATUS_INVALID, "it is damaged: its checksum does not match");

    struct slot_map *map = malloc(sizeof *map);
    if (!map)
        return FAIL(err, STATUS_NO_MEMORY, "there is no memory for it");
    if (format != FORMAT || !decode_map(&in, map)) {
        free(map);
        return FAIL(err, STATUS_INVALID, "it is damaged: a field is out of bounds");
    }
    *result = map;
    return STATUS_OK;
}

uint64_t slot_map_peek_id(struct bytes start)
{
    size_t at = sizeof MAGIC + sizeof(uint32_t);

    return start.size >= at + sizeof(uint64_t) ? load_u64(start.data + at) : 0;
}
