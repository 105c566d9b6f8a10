/* The bytes of protocol version 1. Released clients depend on every literal in this file. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "proto/auth/proof.h"
#include "proto/link/packer.h"
#include "proto/placement/map.h"
#include "proto/wire/op_fields.h"

static void assert_bytes(struct bytes got, const char *hex)
{
    char text[2 * WIRE_MAX_CONTROL + 1] = "";

    for (size_t i = 0; i < got.size; i++) {
        text[2 * i] = "0123456789abcdef"[got.data[i] >> 4];
        text[2 * i + 1] = "0123456789abcdef"[got.data[i] & 15];
    }
    assert_string_equal(text, hex);
}

static struct bytes text_bytes(const char *text)
{
    return bytes_of(text, strlen(text));
}

static void operation_has_its_fields_in_order(void **state)
{
    (void)state;
    struct wire_op op = {.code = OP_PUT,
                         .options = OP_KNOWN_OPTIONS,
                         .key = text_bytes("key"),
                         .value = text_bytes("v"),
                         .if_version = 1,
                         .ttl_ms = 2,
                         .expires_at_ms = 3,
                         .flags = 4,
                         .marks = 5,
                         .number = 6,
                         .offset = 7,
                         .length = 8,
                         .hold = 9};
    uint8_t buffer[128];
    struct wire_op back;
    size_t size = op_size(&op);

    op_encode(buffer, &op);
    assert_bytes(bytes_of(buffer, size), "c200ff3f"
                                         "0100"
                                         "0100000000000000"
                                         "0200000000000000"
                                         "0300000000000000"
                                         "0400000005"
                                         "0600000000000000"
                                         "0700000008000000"
                                         "09"
                                         "6b6579"
                                         "76");
    assert_int_equal(op_decode(bytes_of(buffer, size), &back), size);
    assert_true(bytes_equal(back.key, op.key) && bytes_equal(back.value, op.value));
    assert_int_equal(back.expires_at_ms, 3);
    assert_int_equal(back.hold, 9);
    for (size_t cut = 0; cut < size; cut++)
        assert_int_equal(op_decode(bytes_of(buffer, cut), &back), 0);
    buffer[3] |= 0x80;
    assert_int_equal(op_decode(bytes_of(buffer, size), &back), 0);
}

static void key_follows_the_fields_of_any_options(void **state)
{
    uint8_t out[64];

    (void)state;
    for (uint32_t options = 0; options <= OP_KNOWN_OPTIONS; options++)
        assert_int_equal(op_encode_fields(out, &(struct wire_op){.options = (uint16_t)options}) -
                             out,
                         op_key_at(options));
}

static void reply_has_its_fields_in_order(void **state)
{
    (void)state;
    struct wire_reply reply = {.status = STATUS_FULL,
                               .fields = REPLY_KNOWN_FIELDS,
                               .version = 1,
                               .size = 2,
                               .expires_at_ms = 3,
                               .flags = 4,
                               .marks = 5,
                               .number = 6,
                               .payload = text_bytes("hi")};
    uint8_t buffer[128];
    struct wire_reply back;
    size_t size = reply_size(&reply);

    reply_encode(buffer, &reply);
    assert_bytes(bytes_of(buffer, size), "057f0200"
                                         "0100000000000000"
                                         "02000000"
                                         "0300000000000000"
                                         "0400000005"
                                         "0600000000000000"
                                         "6869");
    assert_int_equal(reply_decode(bytes_of(buffer, size), &back), size);
    assert_int_equal(back.number, 6);
    assert_true(size - reply.payload.size <= WIRE_MAX_REPLY - WIRE_MAX_INLINE);
    for (size_t cut = 0; cut < size; cut++)
        assert_int_equal(reply_decode(bytes_of(buffer, cut), &back), 0);
}

static void placement_is_fixed(void **state)
{
    (void)state;
    static const struct {
        const char *key;
        uint64_t hash;
        const char *node;
        uint32_t worker;
    } vectors[] = {
        {"a", UINT64_C(0xe6c632b61e964e1f), "beta", 57},
        {"key", UINT64_C(0xbbea0d63a05165e3), "beta", 46},
        {"greeting", UINT64_C(0x1fc809e0902f8741), "gamma", 7},
        {"0000000000000042", UINT64_C(0x991c42e3ae88d65c), "alpha", 38},
        {"user:1000:profile", UINT64_C(0x1a84625c2ea288c9), "alpha", 6},
        {"the quick brown fox jumps over the lazy dog", UINT64_C(0xe4541a9cacf545aa), "alpha", 57},
    };
    struct members members = {0};
    struct placement_map *map;
    struct error err;

    assert_int_equal(members_add(&members, "gamma", &err), STATUS_OK);
    assert_int_equal(members_add(&members, "alpha", &err), STATUS_OK);
    assert_int_equal(members_add(&members, "beta", &err), STATUS_OK);
    assert_int_equal(members_add(&members, "beta", &err), STATUS_INVALID);
    assert_int_equal(members_add(&members, "a b", &err), STATUS_INVALID);
    assert_int_equal(placement_map_of_members(&members, 0, &map, &err), STATUS_OK);
    for (size_t i = 0; i < COUNT_OF(vectors); i++) {
        uint64_t hash = placement_hash(text_bytes(vectors[i].key));
        assert_int_equal(hash, vectors[i].hash);
        assert_string_equal(placement_map_name(map, placement_map_owner(map, hash)),
                            vectors[i].node);
        assert_int_equal(placement_worker(hash, 64), vectors[i].worker);
    }
    placement_map_free(map);
}

static void map_outlives_the_list_that_it_was_made_from(void **state)
{
    (void)state;
    struct members members = {0};
    struct placement_map *map;
    struct error err;
    char text[16];

    assert_int_equal(placement_map_of_members(&members, 0, &map, &err), STATUS_INVALID);
    assert_int_equal(members_add(&members, "c", &err), STATUS_OK);
    assert_int_equal(members_add(&members, "b", &err), STATUS_OK);
    assert_int_equal(placement_map_of_members(&members, 7, &map, &err), STATUS_OK);
    assert_true(placement_map_matches(map, &members));

    assert_int_equal(members_add(&members, "a", &err), STATUS_OK);
    assert_false(placement_map_matches(map, &members));
    assert_int_equal(placement_map_epoch(map), 7);
    assert_int_equal(placement_map_node_count(map), 2);
    assert_int_equal(placement_map_find(map, "c"), 1);
    assert_int_equal(placement_map_find(map, "a"), -1);
    assert_string_equal(placement_map_format(text, sizeof text, map), "b,c");
    placement_map_free(map);
}

static void handshake_and_proofs_are_fixed(void **state)
{
    (void)state;
    struct control hello = {.type = CONTROL_HELLO, .hello = {1, 1, 0, {0xaa}}};
    struct challenge challenge = {.version = 1, .nonce = {0xbb}};
    uint8_t buffer[WIRE_MAX_CONTROL];
    struct secret secret;
    struct secret other;
    struct error err;

    assert_bytes(control_encode(buffer, &hello),
                 "01"
                 "6b766400"
                 "01000100"
                 "0000000000000000"
                 "aa00000000000000000000000000000000000000000000000000000000000000");
    assert_int_equal(secret_from_bytes(&secret, text_bytes("0123456789abcdef\r\n"), &err),
                     STATUS_OK);
    assert_int_equal(secret_from_bytes(&other, text_bytes("0123456789abcde\n"), &err),
                     STATUS_INVALID);
    assert_int_equal(secret_from_bytes(&other, text_bytes("0123456789abcdeF"), &err), STATUS_OK);

    struct transcript transcript = {.hello = hello.hello, .challenge = challenge};
    struct secret_pair both = {other, secret};
    struct proof proof = proof_make(&secret, PROVER_CLIENT, &transcript);
    assert_bytes(bytes_of(proof.mac, sizeof proof.mac),
                 "54d17fde895dc2f625526bc7770969300428e2915baf69ba5d9779d7493edf63");
    assert_ptr_equal(proof_check(&proof, &both, PROVER_CLIENT, &transcript), &both.second);
    assert_null(proof_check(&proof, &both, PROVER_SERVER, &transcript));
    assert_null(
        proof_check(&proof, &(struct secret_pair){.first = other}, PROVER_CLIENT, &transcript));

    struct transcript changed[] = {transcript, transcript, transcript};
    changed[0].challenge.nonce[1] = 1;
    changed[1].user[0] = 'u';
    changed[2].is_bound = true;
    for (size_t i = 0; i < COUNT_OF(changed); i++)
        assert_null(proof_check(&proof, &both, PROVER_CLIENT, &changed[i]));

    /* An absent secret is a key of zeros, with which anyone could sign. */
    proof = proof_make(&(struct secret){.present = true}, PROVER_CLIENT, &transcript);
    assert_null(
        proof_check(&proof, &(struct secret_pair){.first = other}, PROVER_CLIENT, &transcript));
}

static void longest_welcome_fits_and_may_grow(void **state)
{
    (void)state;
    struct control message = {.type = CONTROL_WELCOME,
                              .welcome = {.workers = 256, .frame_size = 256, .cluster = "c"}};
    struct control back;
    uint8_t buffer[WIRE_MAX_CONTROL] = {0};
    struct error err;

    memset(message.welcome.registry, 'r', WIRE_ADDRESS_SIZE - 1);
    for (int i = 0; i < WIRE_MAX_MEMBERS; i++) {
        char name[WIRE_NAME_SIZE] = {(char)('a' + i / 8), (char)('a' + i % 8)};
        memset(name + 2, 'x', WIRE_NAME_SIZE - 3);
        assert_int_equal(members_add(&message.welcome.members, name, &err), STATUS_OK);
    }
    struct bytes whole = control_encode(buffer, &message);
    assert_true(control_decode(bytes_of(buffer, whole.size + 10), &back));
    assert_true(members_equal(&back.welcome.members, &message.welcome.members));
    assert_false(control_decode(bytes_of(buffer, whole.size - 1), &back));
}

static void grant_without_limits_carries_nothing(void **state)
{
    (void)state;
    struct control grant = {.type = CONTROL_LANE,
                            .lane = {.request_slots = 1, .reply_slots = 2, .carries = {3, 4}}};
    uint8_t buffer[WIRE_MAX_CONTROL];
    struct bytes bytes = control_encode(buffer, &grant);
    struct control back;

    assert_bytes(bytes, "07"
                        "00000000010000000200000000000000"
                        "0000000000000000"
                        "000000"
                        "0300000004000000");
    assert_true(control_decode(bytes, &back));
    assert_true(back.lane.carries.in_frames == 3 && back.lane.carries.attached == 4);
    assert_true(control_decode(bytes_of(bytes.data, bytes.size - 8), &back));
    assert_true(back.lane.carries.in_frames == 0 && back.lane.carries.attached == 0);
}

static void farewell_is_fixed_and_counts_only_whole(void **state)
{
    (void)state;
    struct control message = {.type = CONTROL_FAREWELL, .farewell = {2, {0x0102, 0}}};
    struct control back;
    uint8_t buffer[WIRE_MAX_CONTROL] = {0};
    struct bytes whole = control_encode(buffer, &message);

    assert_bytes(whole, "08"
                        "02000000"
                        "02010000"
                        "00000000");
    assert_true(control_decode(whole, &back));
    assert_int_equal(back.farewell.last_replies[0], 0x0102);
    assert_false(control_decode(bytes_of(buffer, whole.size - 1), &back));
    store_u32(buffer + 1, WIRE_MAX_WORKERS + 1);
    assert_false(control_decode(bytes_of(buffer, sizeof buffer), &back));
}

struct lane_ends {
    struct rings rings;
    struct packer packer;
    void *memory;
    uint8_t copy[RING_COLLECT_SIZE];
    struct group group;
};

static void open_ends(struct lane_ends *ends, uint32_t frame_size)
{
    ends->rings =
        (struct rings){.requests = {NULL, WIRE_MIN_REQUEST_RING / frame_size, frame_size}};
    ends->memory = rings_allocate(&ends->rings);
    packer_init(&ends->packer, &ends->rings.requests, 0x1122334455667788, 3, true);
}

static enum status collect(struct lane_ends *ends, uint32_t seq)
{
    return ring_collect(&ends->rings.requests, seq, ends->packer.session, true, ends->copy,
                        &ends->group);
}

static void frame_with_any_wrong_byte_is_not_run(void **state)
{
    (void)state;
    struct lane_ends ends;

    open_ends(&ends, 1024);
    assert_true(packer_append_op(&ends.packer,
                                 &(struct wire_op){.code = OP_GET, .key = text_bytes("k")}, 0));
    packer_seal(&ends.packer, 7);
    struct bytes frame = packer_publish(&ends.packer, 1);
    assert_bytes(frame, "dcb155f2"
                        "01000000"
                        "07000000"
                        "1d00"
                        "01"
                        "03"
                        "8877665544332211"
                        "410000006b");
    for (size_t i = 0; i < frame.size; i++) {
        ((uint8_t *)frame.data)[i] ^= 0x10;
        assert_int_equal(collect(&ends, 1), STATUS_AGAIN);
        ((uint8_t *)frame.data)[i] ^= 0x10;
    }
    assert_int_equal(collect(&ends, 1), STATUS_OK);
    free(ends.memory);
}

static void largest_operation_crosses_the_smallest_ring_and_the_wrap(void **state)
{
    (void)state;
    static uint8_t bytes[WIRE_MAX_OP];

    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)(i * 7);
    for (uint32_t frame_size = WIRE_MIN_FRAME; frame_size <= WIRE_MAX_FRAME; frame_size *= 2) {
        struct lane_ends ends;
        uint32_t before = UINT32_MAX - 1;

        open_ends(&ends, frame_size);
        ring_publish(&ends.rings.requests, 0 - ends.rings.requests.slots);
        ends.packer.sealed = ends.packer.acked = before;
        assert_true(packer_append(&ends.packer, bytes_of(bytes, sizeof bytes), 0));
        assert_false(packer_fits(&ends.packer, sizeof bytes));
        for (uint32_t seq = ends.packer.sealed; seq != before; seq--) {
            assert_int_equal(collect(&ends, before + 1), STATUS_AGAIN);
            packer_publish(&ends.packer, seq);
        }
        assert_int_equal(collect(&ends, before + 1), STATUS_OK);
        assert_true(bytes_equal(ends.group.payload, bytes_of(bytes, sizeof bytes)));
        assert_false(packer_take_ack(&ends.packer, ends.packer.sealed + 1, ends.packer.sealed));
        assert_true(packer_take_ack(&ends.packer, ends.group.last_seq, ends.packer.sealed));
        assert_true(packer_fits(&ends.packer, sizeof bytes));
        free(ends.memory);
    }
}

static void delivery_refuses_duplicates_and_frames_outside_the_window(void **state)
{
    (void)state;
    struct lane_ends ends;
    uint8_t frame[FRAME_HEADER_SIZE];
    static const struct {
        uint32_t seq;
        bool taken;
    } cases[] = {{10, false}, {11, true}, {11, false}, {14, true}, {15, false}};

    open_ends(&ends, 4096);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        frame_write_header(frame,
                           &(struct frame_header){.seq = cases[i].seq, .size = sizeof frame});
        assert_int_equal(ring_deliver(&ends.rings.requests, 10, bytes_of(frame, sizeof frame)),
                         cases[i].taken);
    }
    free(ends.memory);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(operation_has_its_fields_in_order),
        cmocka_unit_test(key_follows_the_fields_of_any_options),
        cmocka_unit_test(reply_has_its_fields_in_order),
        cmocka_unit_test(placement_is_fixed),
        cmocka_unit_test(map_outlives_the_list_that_it_was_made_from),
        cmocka_unit_test(handshake_and_proofs_are_fixed),
        cmocka_unit_test(longest_welcome_fits_and_may_grow),
        cmocka_unit_test(grant_without_limits_carries_nothing),
        cmocka_unit_test(farewell_is_fixed_and_counts_only_whole),
        cmocka_unit_test(frame_with_any_wrong_byte_is_not_run),
        cmocka_unit_test(largest_operation_crosses_the_smallest_ring_and_the_wrap),
        cmocka_unit_test(delivery_refuses_duplicates_and_frames_outside_the_window),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
