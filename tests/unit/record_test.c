/* The registry's records as bytes: what is taken, and the reason given for what is not. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#include "proto/registry/record.h"

#define NOW_MS UINT64_C(1800000000000)
#define KEY "kvd:blue:node:b"

static const struct secret no_secret;
static struct secret secret;
static struct secret other_secret;
static uint8_t buffer[RECORD_MAX_SIZE];

static int make_secrets(void **state)
{
    struct error err;

    (void)state;
    return secret_from_bytes(&secret, bytes_of("0123456789abcdef", 16), &err) != STATUS_OK ||
           secret_from_bytes(&other_secret, bytes_of("0123456789abcdeF", 16), &err) != STATUS_OK;
}

static struct node_record sample_node(void)
{
    struct node_record node = {.name = "b",
                               .instance = 77,
                               .address_count = 2,
                               .addresses = {{"127.0.0.1", 7611}, {"::1", 9}},
                               .rdma = {3, {1, 2, 3}}};
    struct error err;

    assert_int_equal(members_add(&node.members, "b", &err), STATUS_OK);
    assert_int_equal(members_add(&node.members, "a", &err), STATUS_OK);
    return node;
}

static struct record_context context_with(const struct secret *with)
{
    return (struct record_context){RECORD_NODE, KEY, with, false, NOW_MS, false};
}

static struct bytes encode_sample(struct record_context context)
{
    struct node_record node = sample_node();
    struct bytes bytes = record_encode(buffer, &context, &node);

    assert_true(bytes.size > 0);
    return bytes;
}

static void expect(struct bytes bytes, struct record_context context, enum status status,
                   const char *reason)
{
    struct record record;
    struct error err = {0};

    assert_int_equal(record_decode(bytes, &context, &record, &err), status);
    if (!strstr(err.text, reason))
        fail_msg("\"%s\" is not in \"%s\"", reason, err.text);
}

/* As someone who can write to memcached, and has no secret, would. */
static void mend_checksum(size_t size)
{
    store_u64(buffer + size - 8, placement_hash(bytes_of(buffer, size - 8)));
}

static void node_record_comes_back_whole(void **state)
{
    struct record_context context = context_with(&secret);
    struct node_record node = sample_node();
    struct record record;
    struct error err;

    (void)state;
    assert_int_equal(record_decode(encode_sample(context), &context, &record, &err), STATUS_OK);
    assert_int_equal(record.dated_ms, NOW_MS);
    assert_string_equal(record.node.name, "b");
    assert_int_equal(record.node.instance, 77);
    assert_true(members_equal(&record.node.members, &node.members));
    assert_int_equal(record.node.address_count, 2);
    assert_memory_equal(record.node.addresses, node.addresses, sizeof node.addresses);
    assert_memory_equal(&record.node.rdma, &node.rdma, sizeof node.rdma);
}

static void layout_is_fixed(void **state)
{
    static const char expected[] = "kvdR\1\0\2\0"
                                   "\0\x50\x5c\x18\xa3\1\0\0"
                                   "\x0f\0" KEY "\1\0b"
                                   "\2\1\0a\1\0b"
                                   "\x4d\0\0\0\0\0\0\0"
                                   "\2\x09\0"
                                   "127.0.0.1\xbb\x1d\3\0::1\x09\0"
                                   "\3\0\1\2\3";
    struct bytes bytes = encode_sample(context_with(&no_secret));

    (void)state;
    assert_int_equal(bytes.size, sizeof expected - 1 + SECRET_MAC_SIZE + 8);
    assert_memory_equal(bytes.data, expected, sizeof expected - 1);
}

static void largest_record_fits(void **state)
{
    char key[RECORD_KEY_SIZE];
    struct record_context context = context_with(&secret);
    struct node_record node = {.address_count = REGISTRY_MAX_ADDRESSES, .rdma.size = QP_BYTES_MOST};
    struct error err;

    (void)state;
    for (int i = 0; i < WIRE_MAX_MEMBERS; i++) {
        snprintf(node.name, sizeof node.name, "%064d", i);
        assert_int_equal(members_add(&node.members, node.name, &err), STATUS_OK);
    }
    for (int i = 0; i < REGISTRY_MAX_ADDRESSES; i++) {
        memset(node.addresses[i].host, 'h', HOST_SIZE - 1);
        node.addresses[i].port = 1;
    }
    snprintf(key, sizeof key, "kvd:%s:node:%s", node.name, node.name);
    context.key = key;
    expect(record_encode(buffer, &context, &node), context, STATUS_OK, "");
}

static void secrets_must_match(void **state)
{
    (void)state;
    expect(encode_sample(context_with(&secret)), context_with(&other_secret), STATUS_DENIED,
           "another secret");
    expect(encode_sample(context_with(&secret)), context_with(&no_secret), STATUS_DENIED,
           "needs a secret");
    expect(encode_sample(context_with(&no_secret)), context_with(&secret), STATUS_DENIED,
           "not signed");
    expect(encode_sample(context_with(&no_secret)), context_with(&no_secret), STATUS_OK, "");
}

static void anonymous_clients_pass_only_where_allowed(void **state)
{
    struct record_context open_node = context_with(&secret);
    struct record_context anonymous = context_with(&no_secret);

    (void)state;
    open_node.allow_anonymous = true;
    expect(encode_sample(open_node), anonymous, STATUS_OK, "");
    expect(encode_sample(open_node), context_with(&other_secret), STATUS_DENIED, "another secret");
    expect(encode_sample(anonymous), open_node, STATUS_DENIED, "not signed");

    open_node.kind = anonymous.kind = RECORD_CLIENT;
    expect(encode_sample(anonymous), open_node, STATUS_OK, "");
    open_node.allow_anonymous = false;
    expect(encode_sample(anonymous), open_node, STATUS_DENIED, "not signed");
}

static void record_is_bound_to_its_key_and_kind(void **state)
{
    struct record_context reader = context_with(&secret);

    (void)state;
    reader.key = "kvd:green:node:b";
    expect(encode_sample(context_with(&secret)), reader, STATUS_NOT_FOUND, "for the key \"" KEY);
    reader.key = KEY;
    reader.kind = RECORD_MEMBERS;
    expect(encode_sample(context_with(&secret)), reader, STATUS_NOT_FOUND, "foreign");
}

static void clocks_may_differ_within_a_bound(void **state)
{
    struct bytes bytes = encode_sample(context_with(&secret));
    struct record_context reader = context_with(&secret);

    (void)state;
    reader.unix_ms = NOW_MS + RECORD_MAX_SKEW_MS;
    expect(bytes, reader, STATUS_OK, "");
    reader.unix_ms++;
    expect(bytes, reader, STATUS_NOT_FOUND, "stale: it is dated 300 s in the past");
    reader.unix_ms = NOW_MS - RECORD_MAX_SKEW_MS;
    expect(bytes, reader, STATUS_OK, "");
    reader.unix_ms--;
    expect(bytes, reader, STATUS_NOT_FOUND, "in the future");
}

static void every_flipped_byte_and_every_cut_is_named(void **state)
{
    struct record_context context = context_with(&no_secret);
    struct bytes bytes = encode_sample(context);

    (void)state;
    for (size_t at = 0; at < bytes.size; at++) {
        buffer[at] ^= 0x10;
        expect(bytes, context, STATUS_NOT_FOUND,
               at < 4   ? "foreign"
               : at < 6 ? "format version"
                        : "damaged");
        buffer[at] ^= 0x10;
        expect(bytes_of(buffer, at), context, STATUS_NOT_FOUND, at < 6 ? "foreign" : "damaged");
    }
}

static void signature_covers_every_field(void **state)
{
    struct record_context context = context_with(&secret);

    (void)state;
    for (size_t at = 6, size = encode_sample(context).size; at < size - 8; at++) {
        struct bytes bytes = encode_sample(context);

        buffer[at] ^= 1;
        mend_checksum(size);
        expect(bytes, context, STATUS_DENIED, "secret");
    }
}

static void random_fields_stay_in_bounds(void **state)
{
    const char *given = getenv("KVD_SEED");
    unsigned seed = given ? (unsigned)strtoul(given, NULL, 10) : 1;
    struct record_context context = context_with(&no_secret);
    size_t taken = 0;

    (void)state;
    print_message("KVD_SEED=%u\n", seed);
    for (int round = 0; round < 20000; round++) {
        struct bytes bytes = encode_sample(context);
        struct record record;
        struct error err;

        for (int changes = 1 + rand_r(&seed) % 3; changes > 0; changes--)
            buffer[(size_t)rand_r(&seed) % bytes.size] = (uint8_t)rand_r(&seed);
        mend_checksum(bytes.size);
        if (record_decode(bytes, &context, &record, &err) != STATUS_OK)
            continue;
        taken++;
        assert_true(members_find(&record.node.members, record.node.name) >= 0);
        assert_in_range(record.node.address_count, 0, REGISTRY_MAX_ADDRESSES);
        assert_in_range(record.node.rdma.size, 0, QP_BYTES_MOST);
    }
    assert_true(taken > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(node_record_comes_back_whole),
        cmocka_unit_test(layout_is_fixed),
        cmocka_unit_test(largest_record_fits),
        cmocka_unit_test(secrets_must_match),
        cmocka_unit_test(anonymous_clients_pass_only_where_allowed),
        cmocka_unit_test(record_is_bound_to_its_key_and_kind),
        cmocka_unit_test(clocks_may_differ_within_a_bound),
        cmocka_unit_test(every_flipped_byte_and_every_cut_is_named),
        cmocka_unit_test(signature_covers_every_field),
        cmocka_unit_test(random_fields_stay_in_bounds),
    };

    return cmocka_run_group_tests(tests, make_secrets, NULL);
}
