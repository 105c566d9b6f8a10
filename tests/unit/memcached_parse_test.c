/* The parser of memcached's protocol, and the answers that follow from what it accepts. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#include "daemon/front/memcached/commands/words.h"
#include "daemon/front/memcached/text/answer.h"
#include "daemon/front/memcached/text/parse.h"

enum { MAX_VALUE = 100 };

#define NOW_MS UINT64_C(1800000000500)

static struct mc_request request;

static struct mc_parsed parse(const char *text)
{
    return mc_parse(bytes_of(text, strlen(text)), 0, MAX_VALUE, &request);
}

static void assert_bytes(struct bytes bytes, const char *text)
{
    assert_int_equal(bytes.size, strlen(text));
    assert_memory_equal(bytes.data, text, bytes.size);
}

static void store_has_all_its_fields(void **state)
{
    (void)state;
    struct mc_parsed parsed = parse("cas key 7 -1 4 99 noreply\r\na\r\nb\r\nget next\r\n");

    assert_int_equal(parsed.verdict, MC_PARSED);
    assert_int_equal(parsed.size, 33);
    assert_int_equal(request.verb, MC_STORE);
    assert_int_equal(request.options, MC_IF_CAS | MC_NOREPLY);
    assert_bytes(request.head.key, "key");
    assert_bytes(request.head.value, "a\r\nb");
    assert_int_equal(request.flags, 7);
    assert_int_equal(request.exptime, -1);
    assert_int_equal(request.cas, 99);
}

static void get_keeps_its_keys_together(void **state)
{
    (void)state;
    assert_int_equal(parse("  gats 5  a rather-long-key  c \n").verdict, MC_PARSED);
    assert_bytes(request.head.key, "a rather-long-key  c");
    assert_int_equal(request.exptime, 5);
    assert_true(mc_has(&request, MC_MORE_KEYS) && mc_has(&request, MC_WITH_CAS));

    assert_int_equal(parse("get a \r\n").verdict, MC_PARSED);
    assert_bytes(request.head.key, "a");
    assert_false(mc_has(&request, MC_MORE_KEYS));
}

static void meta_flags_keep_their_order(void **state)
{
    uint8_t scratch[WIRE_MAX_KEY];

    (void)state;
    assert_int_equal(parse("ma YSBi t N30 b MD D5 J9 Oxy T60\r\n").verdict, MC_PARSED);
    assert_string_equal(request.letters, "tNbMDJOT");
    assert_bytes(mc_decode_key(request.head.key, scratch), "a b");
    assert_bytes(request.opaque, "xy");
    assert_int_equal(request.mode, MC_DECR);
    assert_int_equal(request.delta, 5);
    assert_int_equal(request.initial, 9);

    struct front_outcome created = {.created = true};
    assert_int_equal(mc_expiry_at(&request, &created, 't', NOW_MS), 0);
    assert_int_equal(mc_expiry_at(&request, &created, 'T', NOW_MS), NOW_MS + 30000);
    assert_int_equal(mc_expiry_at(&request, &created, 0, NOW_MS), NOW_MS + 60000);
}

static void every_prefix_is_short(void **state)
{
    static const char text[] = "set key 0 0 3\r\n\r\n\n\r\n";

    (void)state;
    for (size_t size = 0; size < sizeof text - 1; size++) {
        struct mc_parsed parsed = mc_parse(bytes_of(text, size), 0, MAX_VALUE, &request);

        assert_int_equal(parsed.verdict, size < 15 ? MC_SHORT_LINE : MC_SHORT_VALUE);
        assert_int_equal(parsed.size, size < 15 ? 0 : sizeof text - 1);
    }
}

static void oversize_value_is_skipped_before_it_comes(void **state)
{
    (void)state;
    assert_int_equal(parse("set a 0 0 100\r\n").verdict, MC_SHORT_VALUE);

    struct mc_parsed parsed = parse("set a 0 0 101\r\n");
    assert_int_equal(parsed.verdict, MC_OVERSIZE);
    assert_int_equal(parsed.size, 15 + 101 + 2);
    assert_int_equal(request.verb, MC_DELETE);

    assert_int_equal(parse("cas a 0 0 101 1\r\n").verdict, MC_OVERSIZE);
    assert_int_equal(request.verb, MC_SAY);
}

static void malformed_requests_name_their_fault(void **state)
{
    static const struct {
        const char *text;
        size_t size;
        const char *error;
    } cases[] = {
        {"\r\n", 2, "ERROR"},
        {"GET a\r\n", 7, "ERROR"},
        {"set a 0 0\r\n", 11, "ERROR"},
        {"set a 0 0 -1\r\nx\r\n", 14, "CLIENT_ERROR bad command line format"},
        {"set a 0 0 1\r\nxyz", 16, "CLIENT_ERROR bad data chunk"},
        {"incr a -1\r\n", 11, "CLIENT_ERROR invalid numeric delta argument"},
        {"touch a x\r\n", 11, "CLIENT_ERROR invalid exptime argument"},
        {"mg a v v\r\n", 10, "CLIENT_ERROR duplicate flag"},
        {"mg YQ b\r\n", 9, "CLIENT_ERROR error decoding key"},
        {"ms a 5 z\r\n", 17, "CLIENT_ERROR invalid flag"},
        {"md a Tx\r\n", 9, "CLIENT_ERROR invalid or duplicate flag"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct mc_parsed parsed = parse(cases[i].text);

        assert_int_equal(parsed.verdict, MC_MALFORMED);
        assert_int_equal(parsed.size, cases[i].size);
        assert_string_equal(request.line, cases[i].error);
    }
    assert_int_equal(parse("POST / HTTP/1.1\r\n").verdict, MC_HTTP);
}

static enum mc_verdict parse_padded(const char *start, size_t size, bool ended)
{
    char *text = malloc(size);

    memset(text, ' ', size);
    memcpy(text, start, strlen(start)); /* NOLINT(bugprone-not-null-terminated-result) */
    text[size - 1] = ended ? '\n' : ' ';
    enum mc_verdict verdict = mc_parse(bytes_of(text, size), 0, MAX_VALUE, &request).verdict;
    free(text);
    return verdict;
}

static void only_lists_of_keys_may_be_long(void **state)
{
    (void)state;
    assert_int_equal(parse_padded("mn", MC_MAX_OPEN_LINE, false), MC_SHORT_LINE);
    assert_int_equal(parse_padded("mn", MC_MAX_OPEN_LINE + 1, false), MC_LONG_LINE);
    assert_int_equal(parse_padded("mn", MC_MAX_LINE, true), MC_PARSED);
    assert_int_equal(parse_padded("mn", MC_MAX_LINE + 1, true), MC_LONG_LINE);
    assert_int_equal(parse_padded("gets a", MC_MAX_GET_LINE - 1, false), MC_SHORT_LINE);
    assert_int_equal(parse_padded("gets a", MC_MAX_GET_LINE, true), MC_PARSED);
    assert_int_equal(parse_padded("gets a", MC_MAX_GET_LINE, false), MC_LONG_LINE);
}

static void numbers_stop_at_64_bits(void **state)
{
    uint64_t wide;
    int64_t time;

    (void)state;
    assert_true(mc_read_u64(bytes_of("18446744073709551615", 20), &wide) && wide == UINT64_MAX);
    assert_false(mc_read_u64(bytes_of("18446744073709551616", 20), &wide));
    assert_true(mc_read_u64(bytes_of(" +12 x", 6), &wide) && wide == 12);
    assert_false(mc_read_u64(bytes_of("12x", 3), &wide));
    assert_false(mc_read_u64(bytes_of("-", 1), &wide));
    assert_true(mc_read_i64(bytes_of("-9223372036854775808", 20), &time) && time == INT64_MIN);
    assert_false(mc_read_i64(bytes_of("9223372036854775808", 19), &time));
}

static void expiry_is_relative_up_to_thirty_days(void **state)
{
    (void)state;
    assert_int_equal(mc_expiry_ms(0, NOW_MS), 0);
    assert_in_range(mc_expiry_ms(-1, NOW_MS), 1, NOW_MS - 1);
    assert_int_equal(mc_expiry_ms(2592000, NOW_MS), NOW_MS + UINT64_C(2592000000));
    assert_int_equal(mc_expiry_ms(2592001, NOW_MS), UINT64_C(2592001000));
    assert_int_equal(mc_expiry_ms(INT64_MAX, NOW_MS), MC_LATEST_S * 1000);
    assert_int_equal(mc_seconds_left(NOW_MS + 1, NOW_MS), 1);
    assert_int_equal(mc_seconds_left(NOW_MS + 1000, NOW_MS), 1);
    assert_int_equal(mc_seconds_left(NOW_MS - 1, NOW_MS), 0);
}

static size_t answer_size_at_worst(void)
{
    static uint8_t out[2 * FRONT_MAX_ANSWER + MAX_VALUE];
    struct front_outcome outcome = {.size = MAX_VALUE,
                                    .flags = UINT32_MAX,
                                    .marks = UINT8_MAX,
                                    .notes = MC_NOTE_WON,
                                    .version = UINT64_MAX,
                                    .expires_at_ms = UINT64_MAX};
    struct front_answer answer =
        mc_write_answer(out, &request.head, &outcome, bytes_of(NULL, 0), NOW_MS);

    return (size_t)(answer.end - out) - (answer.value ? MAX_VALUE : 0);
}

static void longest_answer_fits(void **state)
{
    char text[512];

    (void)state;
    snprintf(text, sizeof text, "mg %0248d b c f h k l s t v O%031d\r\n", 0, 0);
    assert_int_equal(parse(text).verdict, MC_PARSED);
    assert_in_range(answer_size_at_worst(), MC_MAX_KEY, FRONT_MAX_ANSWER);
}

static size_t make_junk(char *text, unsigned *seed)
{
    static const char *const names[] = {"get",    "gats",  "set",   "cas",      "incr",
                                        "delete", "mg",    "ms",    "md",       "ma",
                                        "me",     "stats", "touch", "flush_all"};
    static const char *const words[] = {
        "a",  "0",  "1",  "2",   "-1", "101", "noreply", "YQ==", "b", "k", "v", "t",
        "T1", "N0", "MA", "Oxy", "C1", "\n",  "x\r\n",   "\r\n", "q", "",  "I"};
    char *end = stpcpy(text, names[(size_t)rand_r(seed) % COUNT_OF(names)]);

    for (int count = rand_r(seed) % (rand_r(seed) % 8 ? 7 : 25); count > 0; count--)
        end = stpcpy(stpcpy(end, " "), words[(size_t)rand_r(seed) % COUNT_OF(words)]);
    end = stpcpy(end, "\r\nx\r\n");
    if (rand_r(seed) % 4 == 0)
        text[rand_r(seed) % (end - text)] = (char)rand_r(seed);
    return (size_t)(end - text);
}

/* Each input has a block of its own, so that a sanitizer sees any read beyond it. */
static struct mc_parsed parse_copy(const char *text, size_t size)
{
    uint8_t *copy = memcpy(malloc(size + (size == 0)), text, size);
    struct mc_parsed parsed = mc_parse(bytes_of(copy, size), 0, MAX_VALUE, &request);

    if (parsed.verdict == MC_PARSED)
        assert_in_range(parsed.size, 1, size);
    if (parsed.verdict <= MC_OVERSIZE)
        assert_in_range(answer_size_at_worst(), 0, FRONT_MAX_ANSWER);
    free(copy);
    return parsed;
}

static void verdict_does_not_depend_on_where_input_is_cut(void **state)
{
    const char *chosen = getenv("KVD_SEED");
    unsigned seed = chosen ? (unsigned)strtoul(chosen, NULL, 10) : 1;
    char text[512];

    (void)state;
    print_message("KVD_SEED=%u\n", seed);
    for (int round = 0; round < 100000; round++) {
        size_t size = make_junk(text, &seed);
        struct mc_parsed whole = parse_copy(text, size);
        struct mc_parsed part = parse_copy(text, (size_t)rand_r(&seed) % size);

        if (part.verdict != MC_SHORT_LINE)
            assert_int_equal(part.size, whole.size);
        if (part.verdict != MC_SHORT_LINE && part.verdict != MC_SHORT_VALUE)
            assert_int_equal(part.verdict, whole.verdict);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(store_has_all_its_fields),
        cmocka_unit_test(get_keeps_its_keys_together),
        cmocka_unit_test(meta_flags_keep_their_order),
        cmocka_unit_test(every_prefix_is_short),
        cmocka_unit_test(oversize_value_is_skipped_before_it_comes),
        cmocka_unit_test(malformed_requests_name_their_fault),
        cmocka_unit_test(only_lists_of_keys_may_be_long),
        cmocka_unit_test(numbers_stop_at_64_bits),
        cmocka_unit_test(expiry_is_relative_up_to_thirty_days),
        cmocka_unit_test(longest_answer_fits),
        cmocka_unit_test(verdict_does_not_depend_on_where_input_is_cut),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
