#include "proto/wire/cluster.h"

void heartbeat_encode(struct encoder *out, const struct heartbeat *heartbeat)
{
    encode_u64(out, heartbeat->cluster_id);
    encode_u64(out, heartbeat->incarnation);
    encode_u32(out, heartbeat->member);
    encode_u32(out, heartbeat->epoch);
    encode_u8(out, heartbeat->healthy);
    encode_u8(out, heartbeat->grants);
    encode_u32(out, heartbeat->emptied_epoch);
    encode_u32(out, heartbeat->doubts_epoch);
    encode_u64(out, heartbeat->memory_room);
    encode_u64(out, heartbeat->disk_room);
    encode_u64(out, heartbeat->memory_used);
    encode_u32(out, heartbeat->lease_ms);
}

bool heartbeat_decode(struct bytes bytes, struct heartbeat *heartbeat)
{
    struct decoder in = {.rest = bytes};

    heartbeat->cluster_id = decode_u64(&in);
    heartbeat->incarnation = decode_u64(&in);
    heartbeat->member = decode_u32(&in);
    heartbeat->epoch = decode_u32(&in);
    heartbeat->healthy = decode_u8(&in) != 0;
    heartbeat->grants = decode_u8(&in) != 0;
    heartbeat->emptied_epoch = decode_u32(&in);
    heartbeat->doubts_epoch = decode_u32(&in);
    heartbeat->memory_room = decode_u64(&in);
    heartbeat->disk_room = decode_u64(&in);
    heartbeat->memory_used = decode_u64(&in);
    heartbeat->lease_ms = decode_u32(&in);
    return !in.failed;
}

void amendment_encode(struct encoder *out, const struct amendment *amendment)
{
    encode_u64(out, amendment->id);
    encode_u8(out, (uint8_t)amendment->kind);
    encode_u32(out, amendment->number);
    encode_text(out, amendment->name);
}

bool amendment_decode(struct bytes bytes, struct amendment *amendment)
{
    struct decoder in = {.rest = bytes};

    amendment->id = decode_u64(&in);
    amendment->kind = decode_u8(&in);
    amendment->number = decode_u32(&in);
    decode_text(&in, amendment->name, sizeof amendment->name);
    return !in.failed && amendment->id != 0 && amendment->kind >= AMEND_REMOVE &&
           amendment->kind < AMEND_AWAY;
}

void verdict_encode(struct encoder *out, const struct error *verdict)
{
    encode_u8(out, (uint8_t)verdict->status);
    encode_text(out, verdict->text);
}

bool verdict_decode(struct bytes bytes, struct error *verdict)
{
    struct decoder in = {.rest = bytes};
    uint8_t status = decode_u8(&in);

    verdict->status = status == STATUS_PENDING ? STATUS_PENDING : status_from_wire(status);
    decode_text(&in, verdict->text, sizeof verdict->text);
    return !in.failed;
}
