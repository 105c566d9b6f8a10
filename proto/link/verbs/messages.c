#include "proto/link/verbs/messages.h"

enum meeting_kind { KIND_OFFER = 1, KIND_ANSWER = 2, KIND_REQUEST = 3, KIND_LISTENERS = 4 };

enum {
    MAGIC = 'k' | 'v' << 8 | 'd' << 16,
    MAX_24_BITS = 0xffffff,
    MAX_SERVICE_LEVEL = 15,
    MAX_ANSWER_TEXT = MEETING_MAX_SIZE - 15
};

static uint32_t head_of(enum meeting_kind kind)
{
    return MAGIC | (uint32_t)kind << 24;
}

static struct encoder begin(uint8_t *buffer, size_t capacity, enum meeting_kind kind)
{
    struct encoder out = {.capacity = capacity};

    out.data = buffer;
    encode_u32(&out, head_of(kind));
    return out;
}

static struct decoder expect(struct bytes bytes, enum meeting_kind kind)
{
    struct decoder in = {.rest = bytes};
    uint32_t head = decode_u32(&in);

    in.failed |= head != head_of(kind);
    return in;
}

static void encode_place(struct encoder *out, const struct place *place)
{
    encode_bytes(out, place->gid, sizeof place->gid);
    encode_u8(out, place->gid_type);
    encode_u16(out, place->lid);
    encode_u16(out, place->mtu);
}

static void decode_place(struct decoder *in, struct place *place)
{
    decode_bytes(in, place->gid, sizeof place->gid);
    place->gid_type = decode_u8(in);
    place->lid = decode_u16(in);
    place->mtu = decode_u16(in);
    in->failed |= place->mtu < WIRE_MIN_FRAME || place->mtu > WIRE_MAX_FRAME ||
                  (place->mtu & (place->mtu - 1)) != 0;
}

static void encode_fabric(struct encoder *out, const struct fabric *fabric)
{
    encode_u8(out, fabric->traffic_class);
    encode_u8(out, fabric->service_level);
    encode_u16(out, fabric->pkey);
}

static void decode_fabric(struct decoder *in, struct fabric *fabric)
{
    fabric->traffic_class = decode_u8(in);
    fabric->service_level = decode_u8(in);
    fabric->pkey = decode_u16(in);
    in->failed |= fabric->service_level > MAX_SERVICE_LEVEL;
}

static void encode_end(struct encoder *out, const struct qp_end *end)
{
    encode_u32(out, end->qpn);
    encode_u32(out, end->psn);
}

static void decode_end(struct decoder *in, struct qp_end *end)
{
    end->qpn = decode_u32(in);
    end->psn = decode_u32(in);
    in->failed |= end->qpn > MAX_24_BITS || end->psn > MAX_24_BITS;
}

static void encode_mailbox(struct encoder *out, const struct mailbox_name *name)
{
    encode_u32(out, name->qpn);
    encode_u32(out, name->qkey);
}

/* The highest number means multicast, and a key's top bit "the sender's own key". */
static void decode_mailbox(struct decoder *in, struct mailbox_name *name)
{
    name->qpn = decode_u32(in);
    name->qkey = decode_u32(in);
    in->failed |= name->qpn >= MAX_24_BITS || name->qkey > INT32_MAX;
}

/* Returns whether the fields of a success follow. */
static bool encode_refusal(struct encoder *out, const struct error *refusal, size_t most)
{
    size_t size = strnlen(refusal->text, most);

    encode_u8(out, (uint8_t)refusal->status);
    if (refusal->status == STATUS_OK)
        return true;
    encode_u16(out, (uint16_t)size);
    encode_bytes(out, refusal->text, size);
    return false;
}

static bool decode_refusal(struct decoder *in, struct error *refusal)
{
    uint8_t status = decode_u8(in);

    refusal->status = status_from_wire(status);
    if (status == STATUS_OK)
        return true;
    decode_text(in, refusal->text, sizeof refusal->text);
    return false;
}

struct bytes offer_encode(uint8_t buffer[MEETING_MAX_SIZE], const struct offer *offer)
{
    struct encoder out = begin(buffer, MEETING_MAX_SIZE, KIND_OFFER);

    encode_place(&out, &offer->place);
    encode_end(&out, &offer->control);
    encode_mailbox(&out, &offer->mailbox);
    return encoded(&out);
}

bool offer_decode(struct bytes bytes, struct offer *offer)
{
    struct decoder in = expect(bytes, KIND_OFFER);

    decode_place(&in, &offer->place);
    decode_end(&in, &offer->control);
    decode_mailbox(&in, &offer->mailbox);
    return !in.failed;
}

struct bytes answer_encode(uint8_t buffer[MEETING_MAX_SIZE], const struct answer *answer)
{
    struct encoder out = begin(buffer, MEETING_MAX_SIZE, KIND_ANSWER);

    encode_u64(&out, answer->request_id);
    if (encode_refusal(&out, &answer->refusal, MAX_ANSWER_TEXT)) {
        encode_place(&out, &answer->place);
        encode_end(&out, &answer->control);
        encode_fabric(&out, &answer->fabric);
        encode_u8(&out, answer->request_kinds);
    }
    return encoded(&out);
}

bool answer_decode(struct bytes bytes, struct answer *answer)
{
    struct decoder in = expect(bytes, KIND_ANSWER);

    *answer = (struct answer){.request_id = decode_u64(&in)};
    if (decode_refusal(&in, &answer->refusal)) {
        decode_place(&in, &answer->place);
        decode_end(&in, &answer->control);
        decode_fabric(&in, &answer->fabric);
        answer->request_kinds = decode_u8(&in);
    }
    return !in.failed;
}

struct bytes meet_request_encode(uint8_t buffer[MEETING_MAX_SIZE], uint64_t id)
{
    struct encoder out = begin(buffer, MEETING_MAX_SIZE, KIND_REQUEST);

    encode_u64(&out, id);
    return encoded(&out);
}

bool meet_request_decode(struct bytes bytes, uint64_t *id)
{
    struct decoder in = expect(bytes, KIND_REQUEST);

    *id = decode_u64(&in);
    return !in.failed && *id != 0;
}

void listener_addresses_encode(struct qp_bytes *bytes, const struct listener_addresses *addresses)
{
    struct encoder out = begin(bytes->data, sizeof bytes->data, KIND_LISTENERS);

    encode_u8(&out, (uint8_t)addresses->count);
    for (uint32_t i = 0; i < addresses->count; i++) {
        encode_place(&out, &addresses->items[i].place);
        encode_fabric(&out, &addresses->items[i].fabric);
        encode_mailbox(&out, &addresses->items[i].mailbox);
    }
    bytes->size = (uint16_t)out.size;
}

bool listener_addresses_decode(const struct qp_bytes *bytes, struct listener_addresses *addresses)
{
    struct decoder in = expect(bytes_of(bytes->data, bytes->size), KIND_LISTENERS);
    uint32_t count = decode_u8(&in);

    addresses->count = MIN(count, (uint32_t)MEETING_MAX_LISTENERS);
    for (uint32_t i = 0; i < addresses->count; i++) {
        decode_place(&in, &addresses->items[i].place);
        decode_fabric(&in, &addresses->items[i].fabric);
        decode_mailbox(&in, &addresses->items[i].mailbox);
    }
    return !in.failed;
}

static void encode_pair(struct encoder *out, const struct named_pair *pair)
{
    encode_u8(out, pair->server_port);
    encode_place(out, &pair->server);
    encode_place(out, &pair->client);
}

static uint8_t decode_below(struct decoder *in, uint32_t bound)
{
    uint8_t number = decode_u8(in);

    in->failed |= number >= bound;
    return number;
}

static void decode_pair(struct decoder *in, struct named_pair *pair)
{
    pair->server_port = decode_below(in, DEVICE_MAX_PORTS);
    decode_place(in, &pair->server);
    decode_place(in, &pair->client);
}

static void encode_ports(struct encoder *out, const struct offered_ports *ports)
{
    encode_u8(out, ports->met_on);
    encode_u8(out, ports->preferred);
    encode_u8(out, (uint8_t)ports->count);
    for (uint32_t i = 0; i < ports->count; i++) {
        encode_u8(out, ports->items[i].index);
        encode_place(out, &ports->items[i].place);
        encode_fabric(out, &ports->items[i].fabric);
        encode_u8(out, ports->items[i].near_gpu);
    }
}

static void decode_ports(struct decoder *in, struct offered_ports *ports)
{
    ports->met_on = decode_below(in, DEVICE_MAX_PORTS);
    ports->preferred = decode_below(in, DEVICE_MAX_PORTS);
    uint32_t count = decode_u8(in);

    ports->count = MIN(count, (uint32_t)VERBS_MOST_OFFERED);
    for (uint32_t i = 0; i < ports->count; i++) {
        ports->items[i].index = decode_below(in, DEVICE_MAX_PORTS);
        decode_place(in, &ports->items[i].place);
        decode_fabric(in, &ports->items[i].fabric);
        ports->items[i].near_gpu = decode_u8(in) != 0;
    }
}

static bool names_rail(uint8_t type)
{
    return type == VERBS_BULK || type == VERBS_BULK_READY || type == VERBS_BULK_GONE;
}

static void encode_extension(struct encoder *out, const struct verbs_message *message)
{
    if (message->type == VERBS_ROUTE)
        encode_u32(out, message->key);
    if (names_rail(message->type))
        encode_u8(out, message->rail);
    if (message->type == VERBS_BULK) {
        encode_u8(out, message->rail_flags);
        encode_pair(out, &message->pair);
    }
}

static void decode_extension(struct decoder *in, struct verbs_message *message)
{
    if (message->type == VERBS_ROUTE)
        message->key = decode_u32(in);
    if (names_rail(message->type))
        message->rail = decode_below(in, VERBS_MOST_RAILS);
    if (message->type == VERBS_BULK) {
        message->rail_flags = decode_u8(in);
        decode_pair(in, &message->pair);
    }
}

struct bytes verbs_message_encode(uint8_t buffer[VERBS_MESSAGE_MAX_SIZE],
                                  const struct verbs_message *message)
{
    struct encoder out = {.capacity = VERBS_MESSAGE_MAX_SIZE};

    out.data = buffer;
    encode_u8(&out, message->type);
    switch (message->type) {
    case VERBS_START:
        encode_end(&out, &message->end);
        encode_u8(&out, message->request_kind);
        encode_mailbox(&out, &message->mailbox);
        break;
    case VERBS_ROUTE:
        encode_u16(&out, (uint16_t)message->worker);
        encode_mailbox(&out, &message->mailbox);
        break;
    case VERBS_BULK:
        encode_end(&out, &message->end);
        encode_u8(&out, message->max_reads);
        encode_u32(&out, message->max_message);
        break;
    case VERBS_STARTED:
    case VERBS_BULK_READY:
    case VERBS_SPARE_READY:
        if (encode_refusal(&out, &message->refusal, ERROR_TEXT_SIZE - 1))
            encode_end(&out, &message->end);
        break;
    case VERBS_PORTS:
        encode_ports(&out, &message->ports);
        break;
    case VERBS_SPARE:
        encode_end(&out, &message->end);
        encode_pair(&out, &message->pair);
        break;
    default:
        break;
    }
    if (message->is_extended)
        encode_extension(&out, message);
    return encoded(&out);
}

bool verbs_message_decode(struct bytes bytes, struct verbs_message *message)
{
    struct decoder in = {.rest = bytes};

    *message = (struct verbs_message){.type = decode_u8(&in)};
    switch (message->type) {
    case VERBS_START:
        decode_end(&in, &message->end);
        message->request_kind = decode_u8(&in);
        decode_mailbox(&in, &message->mailbox);
        in.failed |= message->request_kind != REQUESTS_UC && message->request_kind != REQUESTS_RC;
        break;
    case VERBS_ROUTE:
        message->worker = decode_u16(&in);
        decode_mailbox(&in, &message->mailbox);
        break;
    case VERBS_BULK:
        decode_end(&in, &message->end);
        message->max_reads = decode_u8(&in);
        message->max_message = decode_u32(&in);
        in.failed |= message->max_reads == 0 || message->max_message < WIRE_MAX_FRAME;
        break;
    case VERBS_STARTED:
    case VERBS_BULK_READY:
    case VERBS_SPARE_READY:
        if (decode_refusal(&in, &message->refusal))
            decode_end(&in, &message->end);
        break;
    case VERBS_PORTS:
        decode_ports(&in, &message->ports);
        break;
    case VERBS_SPARE:
        decode_end(&in, &message->end);
        decode_pair(&in, &message->pair);
        break;
    default:
        break;
    }
    message->is_extended = in.rest.size > 0;
    if (message->is_extended)
        decode_extension(&in, message);
    return !in.failed;
}
