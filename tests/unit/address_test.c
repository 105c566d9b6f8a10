#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "proto/base/bytes.h"
#include "proto/base/text.h"
#include "proto/link/address.h"

static void each_form_of_address_is_understood(void **state)
{
    (void)state;
    static const struct {
        const char *text;
        enum transport transport;
        const char *endpoint;
    } cases[] = {
        {"host", TRANSPORT_ANY, "host:7611"},
        {"host:1", TRANSPORT_ANY, "host:1"},
        {"::1", TRANSPORT_ANY, "[::1]:7611"},
        {"[::1]", TRANSPORT_ANY, "[::1]:7611"},
        {"tcp://[fe80::1%eth0]:65535", TRANSPORT_TCP, "[fe80::1%eth0]:65535"},
        {"TCP://127.0.0.1/", TRANSPORT_TCP, "127.0.0.1:7611"},
        {"rdma://host:9", TRANSPORT_RDMA, "host:9"},
    };
    char text[ENDPOINT_TEXT_SIZE];
    struct address address;
    struct error err;

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(address_parse(cases[i].text, &address, &err), STATUS_OK);
        assert_int_equal(address.transport, cases[i].transport);
        assert_string_equal(endpoint_format(text, &address.endpoint), cases[i].endpoint);
    }
    assert_int_equal(address_parse("./kvd.sock", &address, &err), STATUS_OK);
    assert_int_equal(address.transport, TRANSPORT_SHM);
    assert_string_equal(address.path, "./kvd.sock");

    assert_int_equal(address_parse("registry://a,b:5/prod?transport=tcp", &address, &err),
                     STATUS_OK);
    assert_int_equal(address.transport, TRANSPORT_TCP);
    assert_string_equal(address.cluster, "prod");
    assert_int_equal(address.registry_count, 2);
    assert_string_equal(endpoint_format(text, &address.registries[0]), "a:11211");
    assert_string_equal(endpoint_format(text, &address.registries[1]), "b:5");
}

static void an_address_may_list_hosts(void **state)
{
    static const char *const hosts[] = {"a:1", "b:7611", "[::1]:3"};
    char text[WIRE_ADDRESS_SIZE] = "a";
    struct address address;
    struct error err;

    (void)state;
    for (int i = 1; i <= ADDRESS_MAX_HOSTS; i++) {
        assert_int_equal(address_parse(text, &address, &err), STATUS_OK);
        assert_int_equal(address.host_count, i);
        memcpy(text + strlen(text), ",a", sizeof ",a");
    }
    assert_int_equal(address_parse(text, &address, &err), STATUS_INVALID);

    assert_int_equal(address_parse("rdma://a:1,b,[::1]:3/", &address, &err), STATUS_OK);
    assert_int_equal(address.transport, TRANSPORT_RDMA);
    assert_int_equal(address.host_count, COUNT_OF(hosts));
    for (uint32_t i = 0; i < address.host_count; i++) {
        struct endpoint host = address_host(&address, i);
        assert_string_equal(endpoint_format(text, &host), hosts[i]);
    }
}

static void wrong_address_says_what_would_be_right(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "empty"},
        {"host:", "port from 1 to 65535"},
        {"host:0", "port from 1 to 65535"},
        {"host:65536", "port from 1 to 65535"},
        {"host:12x", "port from 1 to 65535"},
        {":7611", "does not name a host"},
        {"tcp://", "does not name a host"},
        {"a b\033", "\"a b\\x1b\" does not name a host"},
        {"a,", "does not name a host"},
        {"tcp://a,b:0", "port from 1 to 65535"},
        {"tcp://a,tcp://b", "write tcp://a,b,c"},
        {"[::1", "[::1]:PORT"},
        {"http://host", "rdma://HOST"},
        {"registry://host", "the cluster's name"},
        {"registry://host/a/b", "the cluster's name"},
        {"registry://host/a?transport=udp", "?transport=rdma"},
        {"registry://a,b,c,d,e,f,g,h,i/x", "at most 8"},
    };
    struct address address;
    struct error err;

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(address_parse(cases[i][0], &address, &err), STATUS_INVALID);
        if (!strstr(err.text, cases[i][1]))
            fail_msg("%s gave: %s", cases[i][0], err.text);
    }
}

static void users_bytes_stay_text(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"a\\b\n", "a\\\\b\\n"},
        {"caf\xc3\xa9", "caf\xc3\xa9"},
        {"\xc2\x9b", "\\xc2\\x9b"},
        {"\xc0\xaf", "\\xc0\\xaf"},
        {"\xe2\x82", "\\xe2\\x82"},
        {"0123456789abcde", "0123456789abcde"},
        {"0123456789abcdef", "0123456789ab..."},
        {"0123456789\x01\x02", "0123456789..."},
    };
    char out[16];

    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_string_equal(text_escape(out, sizeof out, cases[i][0], strlen(cases[i][0])),
                            cases[i][1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_form_of_address_is_understood),
        cmocka_unit_test(an_address_may_list_hosts),
        cmocka_unit_test(wrong_address_says_what_would_be_right),
        cmocka_unit_test(users_bytes_stay_text),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
