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
    return !in.failed;
}
