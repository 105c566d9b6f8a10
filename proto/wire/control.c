#include "proto/wire/control.h"

enum { MAGIC = 0x0064766b /* "kvd" */ };

static void encode_proof(struct encoder *out, const struct proof *proof)
{
    encode_u8(out, proof->has_secret);
    encode_bytes(out, proof->mac, sizeof proof->mac);
}

static void decode_proof(struct decoder *in, struct proof *proof)
{
    proof->has_secret = decode_u8(in) != 0;
    decode_bytes(in, proof->mac, sizeof proof->mac);
}

static void encode_claim(struct encoder *out, const struct control *message)
{
    encode_proof(out, &message->proof);
    if (message->user[0] || message->second_proof.has_secret) {
        encode_text(out, message->user);
        encode_proof(out, &message->second_proof);
    }
}

static void decode_claim(struct decoder *in, struct control *message)
{
    decode_proof(in, &message->proof);
    message->user[0] = '\0';
    message->second_proof = (struct proof){0};
    if (in->rest.size > sizeof(struct proof)) {
        decode_text(in, message->user, sizeof message->user);
        decode_proof(in, &message->second_proof);
    }
}

static void encode_error(struct encoder *out, const struct error *error)
{
    encode_u8(out, (uint8_t)error->status);
    encode_text(out, error->status == STATUS_OK ? "" : error->text);
}

static void decode_error(struct decoder *in, struct error *error)
{
    error->status = status_from_wire(decode_u8(in));
    decode_text(in, error->text, sizeof error->text);
}

static void encode_welcome(struct encoder *out, const struct welcome *welcome)
{
    encode_proof(out, &welcome->proof);
    encode_u64(out, welcome->session);
    encode_u64(out, welcome->epoch);
    encode_u32(out, welcome->workers);
    encode_u32(out, welcome->frame_size);
    encode_u32(out, welcome->park_us);
    encode_u32(out, welcome->max_key);
    encode_u32(out, welcome->max_value);
    encode_u32(out, welcome->node);
    encode_text(out, welcome->cluster);
    encode_text(out, welcome->registry);
    encode_u32(out, welcome->members.count);
    for (uint32_t i = 0; i < welcome->members.count; i++)
        encode_text(out, welcome->members.names[i]);
}

static bool is_power_of_two(uint32_t n)
{
    return n > 0 && (n & (n - 1)) == 0;
}

static void decode_welcome(struct decoder *in, struct welcome *welcome)
{
    decode_proof(in, &welcome->proof);
    welcome->session = decode_u64(in);
    welcome->epoch = decode_u64(in);
    welcome->workers = decode_u32(in);
    welcome->frame_size = decode_u32(in);
    welcome->park_us = decode_u32(in);
    welcome->max_key = decode_u32(in);
    welcome->max_value = decode_u32(in);
    welcome->node = decode_u32(in);
    decode_text(in, welcome->cluster, sizeof welcome->cluster);
    decode_text(in, welcome->registry, sizeof welcome->registry);

    welcome->members.count = 0;
    for (uint32_t left = decode_u32(in); left > 0 && !in->failed; left--) {
        char name[WIRE_NAME_SIZE];
        struct error ignored;
        decode_text(in, name, sizeof name);
        in->failed |= members_add(&welcome->members, name, &ignored) != STATUS_OK;
    }
    in->failed |= welcome->node >= welcome->members.count || welcome->workers == 0 ||
                  welcome->workers > WIRE_MAX_WORKERS || !is_power_of_two(welcome->frame_size) ||
                  welcome->frame_size < WIRE_MIN_FRAME || welcome->frame_size > WIRE_MAX_FRAME ||
                  !placement_name_is_valid(welcome->cluster);
}

static void encode_grant(struct encoder *out, const struct lane_grant *grant)
{
    encode_u32(out, grant->worker);
    encode_u32(out, grant->request_slots);
    encode_u32(out, grant->reply_slots);
    encode_u32(out, grant->key);
    encode_u64(out, grant->address);
    encode_error(out, &grant->refusal);
    if (grant->carries.in_frames > 0 || grant->carries.attached > 0) {
        encode_u32(out, grant->carries.in_frames);
        encode_u32(out, grant->carries.attached);
    }
}

static void decode_grant(struct decoder *in, struct lane_grant *grant)
{
    grant->worker = decode_u32(in);
    grant->request_slots = decode_u32(in);
    grant->reply_slots = decode_u32(in);
    grant->key = decode_u32(in);
    grant->address = decode_u64(in);
    decode_error(in, &grant->refusal);
    grant->carries = (struct carry_limits){0};
    if (in->rest.size >= 2 * sizeof(uint32_t)) {
        grant->carries.in_frames = decode_u32(in);
        grant->carries.attached = decode_u32(in);
    }
    if (grant->refusal.status == STATUS_OK)
        in->failed |=
            !is_power_of_two(grant->request_slots) || !is_power_of_two(grant->reply_slots);
}

static void encode_farewell(struct encoder *out, const struct farewell *farewell)
{
    encode_u32(out, farewell->workers);
    for (uint32_t i = 0; i < farewell->workers; i++)
        encode_u32(out, farewell->last_replies[i]);
}

static void decode_farewell(struct decoder *in, struct farewell *farewell)
{
    farewell->workers = decode_u32(in);
    in->failed |= farewell->workers > WIRE_MAX_WORKERS;
    for (uint32_t i = 0; i < farewell->workers && !in->failed; i++)
        farewell->last_replies[i] = decode_u32(in);
}

struct bytes control_encode(uint8_t buffer[WIRE_MAX_CONTROL], const struct control *message)
{
    struct encoder out = {.data = buffer, .capacity = WIRE_MAX_CONTROL};

    encode_u8(&out, message->type);
    switch (message->type) {
    case CONTROL_HELLO:
        encode_u32(&out, MAGIC);
        encode_u16(&out, message->hello.least_version);
        encode_u16(&out, message->hello.most_version);
        encode_u64(&out, message->hello.features);
        encode_bytes(&out, message->hello.nonce, CONTROL_NONCE_SIZE);
        break;
    case CONTROL_CHALLENGE:
        encode_u32(&out, MAGIC);
        encode_u16(&out, message->challenge.version);
        encode_u64(&out, message->challenge.features);
        encode_u8(&out, message->challenge.needs_secret);
        encode_bytes(&out, message->challenge.nonce, CONTROL_NONCE_SIZE);
        break;
    case CONTROL_PROOF:
        encode_claim(&out, message);
        break;
    case CONTROL_WELCOME:
        encode_welcome(&out, &message->welcome);
        break;
    case CONTROL_REFUSAL:
        encode_error(&out, &message->refusal);
        break;
    case CONTROL_OPEN_LANE:
        encode_u32(&out, message->open_lane.worker);
        encode_u32(&out, message->open_lane.reply_bytes);
        break;
    case CONTROL_LANE:
        encode_grant(&out, &message->lane);
        break;
    case CONTROL_FAREWELL:
        encode_farewell(&out, &message->farewell);
        break;
    case CONTROL_INBOX:
        encode_u32(&out, message->inbox_size);
        break;
    default:
        break;
    }
    return encoded(&out);
}

bool control_decode(struct bytes bytes, struct control *message)
{
    struct decoder in = {.rest = bytes};

    message->type = decode_u8(&in);
    switch (message->type) {
    case CONTROL_HELLO:
        if (decode_u32(&in) != MAGIC)
            return false;
        message->hello.least_version = decode_u16(&in);
        message->hello.most_version = decode_u16(&in);
        message->hello.features = decode_u64(&in);
        decode_bytes(&in, message->hello.nonce, CONTROL_NONCE_SIZE);
        break;
    case CONTROL_CHALLENGE:
        if (decode_u32(&in) != MAGIC)
            return false;
        message->challenge.version = decode_u16(&in);
        message->challenge.features = decode_u64(&in);
        message->challenge.needs_secret = decode_u8(&in) != 0;
        decode_bytes(&in, message->challenge.nonce, CONTROL_NONCE_SIZE);
        break;
    case CONTROL_PROOF:
        decode_claim(&in, message);
        break;
    case CONTROL_WELCOME:
        decode_welcome(&in, &message->welcome);
        break;
    case CONTROL_REFUSAL:
        decode_error(&in, &message->refusal);
        in.failed |= message->refusal.status == STATUS_OK;
        break;
    case CONTROL_OPEN_LANE:
        message->open_lane.worker = decode_u32(&in);
        message->open_lane.reply_bytes = decode_u32(&in);
        break;
    case CONTROL_LANE:
        decode_grant(&in, &message->lane);
        break;
    case CONTROL_FAREWELL:
        decode_farewell(&in, &message->farewell);
        break;
    case CONTROL_INBOX:
        message->inbox_size = decode_u32(&in);
        break;
    default:
        return false;
    }
    return !in.failed;
}
