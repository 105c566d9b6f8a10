/* The parts of the verbs link that need no device. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "proto/link/verbs/messages.h"
#include "proto/link/verbs/spool.h"

enum { CONNECT_PRIVATE_DATA = 56 };

static const struct place roce = {
    .gid = {[10] = 0xff, 0xff, 192, 0, 2, 1}, .gid_type = IBV_GID_TYPE_ROCE_V2, .mtu = 1024};

static void an_offer_keeps_its_bytes_and_may_be_padded(void **state)
{
    static const uint8_t wanted[] = "kvd\1"
                                    "\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\2\1\2\0\0\0\4"
                                    "\x11\0\0\0\3\2\1\0"
                                    "\x12\0\0\0\7\0\0\0";
    struct offer offer = {roce, {0x11, 0x010203}, {0x12, 7}};
    uint8_t buffer[MEETING_MAX_SIZE] = {0};
    struct bytes bytes = offer_encode(buffer, &offer);

    (void)state;
    assert_true(bytes_equal(bytes, bytes_of(wanted, sizeof wanted - 1)));
    assert_true(offer_decode(bytes_of(buffer, CONNECT_PRIVATE_DATA), &offer));
    assert_int_equal(offer.control.psn, 0x010203);
    for (size_t size = 0; size < bytes.size; size++)
        assert_false(offer_decode(bytes_of(buffer, size), &offer));
}

static void an_offer_that_a_device_would_misread_is_refused(void **state)
{
    struct offer bad[] = {{roce, {1 << 24, 0}, {1, 1}},
                          {roce, {1, 0}, {0xffffff, 1}},
                          {roce, {1, 0}, {1, 1U << 31}},
                          {{.mtu = 1500}, {1, 0}, {1, 1}},
                          {{.mtu = 8192}, {1, 0}, {1, 1}}};
    uint8_t buffer[MEETING_MAX_SIZE];
    struct offer offer;

    (void)state;
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(offer_decode(offer_encode(buffer, &bad[i]), &offer));
    assert_false(offer_decode(meet_request_encode(buffer, 1), &offer));
}

static void a_long_refusal_is_cut_to_fit_a_rejection(void **state)
{
    uint8_t buffer[MEETING_MAX_SIZE];
    struct answer sent = {.request_id = 9};
    struct answer got;

    (void)state;
    error_set(&sent.refusal, STATUS_LIMIT, "no room %0500d", 0);
    assert_true(answer_decode(answer_encode(buffer, &sent), &got));
    assert_int_equal(got.request_id, 9);
    assert_int_equal(got.refusal.status, STATUS_LIMIT);
    assert_memory_equal(got.refusal.text, sent.refusal.text, 100);
}

static void the_most_listeners_fit_a_record(void **state)
{
    struct listener_addresses sent = {.count = MEETING_MAX_LISTENERS};
    struct listener_addresses got;
    struct qp_bytes bytes;

    (void)state;
    for (uint32_t i = 0; i < sent.count; i++)
        sent.items[i] = (struct listener_address){roce, {104, 3, 0x8001}, {i, i}};
    listener_addresses_encode(&bytes, &sent);
    assert_true(listener_addresses_decode(&bytes, &got));
    assert_int_equal(got.items[MEETING_MAX_LISTENERS - 1].mailbox.qpn, MEETING_MAX_LISTENERS - 1);
    assert_int_equal(got.items[0].fabric.pkey, 0x8001);
    bytes.size--;
    assert_false(listener_addresses_decode(&bytes, &got));
}

static void cut_control_messages_are_refused_and_later_types_pass(void **state)
{
    struct verbs_message sent = {.request_kind = REQUESTS_RC, .max_reads = 1, .max_message = 8192};
    uint8_t buffer[VERBS_MESSAGE_MAX_SIZE];
    struct verbs_message got;

    (void)state;
    for (sent.type = VERBS_START; sent.type <= VERBS_GOODBYE + 1; sent.type++) {
        struct bytes bytes = verbs_message_encode(buffer, &sent);

        assert_true(verbs_message_decode(bytes, &got));
        assert_int_equal(got.type, sent.type);
        assert_false(verbs_message_decode(bytes_of(buffer, bytes.size - 1), &got));
    }
}

static void messages_survive_any_fragment_size_and_a_spool_is_bounded(void **state)
{
    static uint8_t text[WIRE_MAX_CONTROL];
    struct spool out = {0};
    struct spool in = {0};
    struct bytes message;

    (void)state;
    for (size_t i = 0; i < sizeof text; i++)
        text[i] = (uint8_t)(i * 7);
    for (size_t fragment = 1; fragment < 600; fragment += 85) {
        size_t next = 1;

        for (size_t size = 1; size <= sizeof text; size *= 2)
            assert_true(spool_add_message(&out, bytes_of(text, size)));
        while (spool_size(&out) > 0) {
            assert_true(spool_add_bytes(&in, spool_take_bytes(&out, fragment)));
            for (; spool_take_message(&in, &message); next *= 2)
                assert_true(bytes_equal(message, bytes_of(text, next)));
        }
        assert_int_equal(next, 2 * sizeof text);
    }
    while (spool_add_message(&out, bytes_of(text, sizeof text)))
        assert_true(spool_size(&out) <= SPOOL_MAX_SIZE);
    spool_free(&out);
    spool_free(&in);
}

/* Soft-RoCE cannot show what InfiniBand's addresses look like. */
static void infiniband_has_a_global_header_only_where_it_needs_one(void **state)
{
    struct port port = {.number = 2, .place = {.gid = {0xfe, 0x80}, .lid = 4, .mtu = 4096}};
    struct place peer = {.gid = {0xfe, 0x80, [15] = 1}, .lid = 9, .mtu = 2048};
    struct path path = port_path(&port, &peer, &(struct fabric){.service_level = 5}, 3);

    (void)state;
    assert_false(path.address.is_global);
    assert_int_equal(path.address.dlid, 9);
    assert_int_equal(path.address.sl, 5);
    assert_int_equal(path.address.port_num, 2);
    assert_int_equal(path.mtu, 2048);
    assert_int_equal(path.pkey_index, 3);
    assert_true(port_path(&port, &peer, &(struct fabric){.traffic_class = 8}, 0).address.is_global);
    peer.gid[7] = 1;
    assert_true(port_path(&port, &peer, &(struct fabric){0}, 0).address.is_global);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_offer_keeps_its_bytes_and_may_be_padded),
        cmocka_unit_test(an_offer_that_a_device_would_misread_is_refused),
        cmocka_unit_test(a_long_refusal_is_cut_to_fit_a_rejection),
        cmocka_unit_test(the_most_listeners_fit_a_record),
        cmocka_unit_test(cut_control_messages_are_refused_and_later_types_pass),
        cmocka_unit_test(messages_survive_any_fragment_size_and_a_spool_is_bounded),
        cmocka_unit_test(infiniband_has_a_global_header_only_where_it_needs_one),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
