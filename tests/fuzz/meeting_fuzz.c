/*
 * What the two ends say before any frame: control messages, the verbs link's, and the registry's
 * records. What decodes is within bounds, and encodes to bytes that decode to the same again.
 */
#include <stdlib.h>

#include "proto/link/verbs/messages.h"
#include "proto/registry/record.h"
#include "tests/fuzz/fuzz.h"

#define RECORD_KEY "kvd:cluster:node"
#define NOW_MS UINT64_C(1800000000000)

enum { CONTROL, VERBS, OFFER, ANSWER, REQUEST, LISTENERS, RECORD };

/* The rest of a record's tag. */
enum { KIND_SHIFT = 3, WITH_SECRET = 1 << 5, ANONYMOUS = 1 << 6, UNSEALED = 1 << 7 };

enum { RECORD_TRAILER = SECRET_MAC_SIZE + sizeof(uint64_t), BUFFER_SIZE = 2 * RECORD_MAX_SIZE };

static struct record_context context_of(uint8_t tag)
{
    static const struct secret none;
    static const struct secret secret = {.present = true, .key = {1, 2, 3}};

    return (struct record_context){.kind = RECORD_MEMBERS + (tag >> KIND_SHIFT & 3) % 3,
                                   .key = RECORD_KEY,
                                   .secret = tag & WITH_SECRET ? &secret : &none,
                                   .allow_anonymous = tag & ANONYMOUS,
                                   .unix_ms = NOW_MS};
}

/* Each of these decodes and encodes again. The result is empty if the bytes are refused. */

static struct bytes recode_control(struct bytes in, uint8_t *out)
{
    struct control message;

    if (!control_decode(in, &message))
        return bytes_of(out, 0);
    if (message.type == CONTROL_WELCOME) {
        const struct welcome *welcome = &message.welcome;
        CHECK(welcome->workers >= 1 && welcome->workers <= WIRE_MAX_WORKERS);
        CHECK(welcome->frame_size >= WIRE_MIN_FRAME && welcome->frame_size <= WIRE_MAX_FRAME);
        CHECK(welcome->node < welcome->members.count && welcome->members.count <= WIRE_MAX_MEMBERS);
    }
    return control_encode(out, &message);
}

static struct bytes recode_listeners(struct bytes in, uint8_t *out)
{
    struct qp_bytes qps = {.size = (uint16_t)MIN(in.size, sizeof qps.data)};
    struct listener_addresses signs;

    copy_small(qps.data, in.data, qps.size);
    if (!listener_addresses_decode(&qps, &signs))
        return bytes_of(out, 0);
    CHECK(signs.count <= MEETING_MAX_LISTENERS);
    listener_addresses_encode(&qps, &signs);
    return bytes_of(memcpy(out, qps.data, qps.size), qps.size);
}

static struct bytes recode_record(uint8_t tag, struct bytes in, uint8_t *out)
{
    struct record_context context = context_of(tag);
    struct record record;
    struct error err;
    enum status status = record_decode(in, &context, &record, &err);

    if (status != STATUS_OK) {
        fuzz_check_error(status, &err);
        return bytes_of(out, 0);
    }
    CHECK(record.dated_ms - (NOW_MS - RECORD_MAX_SKEW_MS) <= 2 * (uint64_t)RECORD_MAX_SKEW_MS);
    struct bytes again = record_encode(out, &context, &record.node);
    CHECK(again.size > 0);
    return again;
}

static struct bytes recode(uint8_t tag, struct bytes in, uint8_t *out)
{
    struct bytes refused = bytes_of(out, 0);
    struct verbs_message message;
    struct offer offer;
    struct answer answer;
    uint64_t id;

    switch (tag % (1 << KIND_SHIFT)) {
    case CONTROL:
        return recode_control(in, out);
    case VERBS:
        return verbs_message_decode(in, &message) ? verbs_message_encode(out, &message) : refused;
    case OFFER:
        return offer_decode(in, &offer) ? offer_encode(out, &offer) : refused;
    case ANSWER:
        return answer_decode(in, &answer) ? answer_encode(out, &answer) : refused;
    case REQUEST:
        return meet_request_decode(in, &id) ? meet_request_encode(out, id) : refused;
    case LISTENERS:
        return recode_listeners(in, out);
    default:
        return recode_record(tag, in, out);
    }
}

/* Gives a record the signature and checksum that no mutation would find. */
static struct bytes seal(uint8_t tag, struct bytes body, uint8_t *out)
{
    struct encoder sealed = {.capacity = BUFFER_SIZE};
    uint8_t mac[SECRET_MAC_SIZE] = {0};

    sealed.data = out;
    encode_bytes(&sealed, body.data, MIN(body.size, RECORD_MAX_SIZE));
    if (tag & WITH_SECRET)
        secret_sign(context_of(tag).secret, "registry record", encoded(&sealed), mac);
    encode_bytes(&sealed, mac, sizeof mac);
    encode_u64(&sealed, placement_hash(encoded(&sealed)));
    return encoded(&sealed);
}

/* Returns whether the bytes were taken. */
static bool try_message(uint8_t tag, struct bytes in)
{
    static uint8_t first[BUFFER_SIZE];
    static uint8_t second[BUFFER_SIZE];

    if (tag % (1 << KIND_SHIFT) >= RECORD && !(tag & UNSEALED))
        in = seal(tag, in, first);
    uint8_t *copy = fuzz_copy(in);
    struct bytes once = recode(tag, bytes_of(copy, in.size), first);
    CHECK(once.size <= in.size);
    CHECK(once.size == 0 || bytes_equal(recode(tag, once, second), once));
    free(copy);
    return once.size > 0;
}

void fuzz_one(struct bytes input)
{
    if (input.size > 0)
        try_message(input.data[0], bytes_of(input.data + 1, input.size - 1));
}

static void seed(uint8_t tag, struct bytes message)
{
    CHECK(try_message(tag, message));
    seed_part(tag, message);
    seed_end();
}

static void seed_control(const struct members *members)
{
    const struct control messages[] = {
        {.type = CONTROL_HELLO, .hello = {.least_version = 1, .most_version = 1}},
        {.type = CONTROL_CHALLENGE, .challenge.version = 1},
        {.type = CONTROL_PROOF},
        {.type = CONTROL_WELCOME,
         .welcome = {.workers = 2, .frame_size = 1024, .cluster = "c", .members = *members}},
        {.type = CONTROL_REFUSAL, .refusal = {STATUS_DENIED, "no"}},
        {.type = CONTROL_OPEN_LANE},
        {.type = CONTROL_LANE, .lane = {.request_slots = 4, .reply_slots = 2}},
        {.type = CONTROL_FAREWELL, .farewell.workers = 2}};
    uint8_t out[WIRE_MAX_CONTROL];

    for (size_t i = 0; i < COUNT_OF(messages); i++)
        seed(CONTROL, control_encode(out, &messages[i]));
}

void fuzz_make_seeds(void)
{
    static struct node_record node = {
        .name = "a", .address_count = 1, .addresses = {{"localhost", 7611}}};
    struct place place = {.mtu = 1024};
    uint8_t out[RECORD_MAX_SIZE];
    struct error err;

    members_add(&node.members, "a", &err);
    members_add(&node.members, "b", &err);
    seed_control(&node.members);
    for (int type = VERBS_START; type <= VERBS_BULK_GONE; type++)
        seed(VERBS, verbs_message_encode(out, &(struct verbs_message){
                                                  .type = (uint8_t)type,
                                                  .request_kind = REQUESTS_UC,
                                                  .max_reads = 1,
                                                  .max_message = 1 << 20,
                                                  .is_extended = true,
                                                  .pair = {0, place, place},
                                                  .ports = {.count = 1, .items[0].place = place}}));
    seed(OFFER, offer_encode(out, &(struct offer){.place = place}));
    seed(ANSWER, answer_encode(out, &(struct answer){.place = place}));
    seed(ANSWER, answer_encode(out, &(struct answer){.refusal = {STATUS_LIMIT, "full"}}));
    seed(REQUEST, meet_request_encode(out, 1));
    listener_addresses_encode(&node.rdma,
                              &(struct listener_addresses){.count = 1, .items[0].place = place});
    seed(LISTENERS, bytes_of(node.rdma.data, node.rdma.size));
    for (int i = 0; i < 6; i++) {
        uint8_t tag = RECORD | (i % 3) << KIND_SHIFT | (i < 3 ? WITH_SECRET : 0);
        struct record_context context = context_of(tag);
        seed(tag, bytes_of(out, record_encode(out, &context, &node).size - RECORD_TRAILER));
    }
}
