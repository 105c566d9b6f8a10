#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "proto/base/bytes.h"
#include "proto/base/units.h"

#define GIB (UINT64_C(1) << 30)

struct example {
    const char *text;
    uint64_t value;
};

static void sizes_take_every_spelling(void **state)
{
    static const struct example examples[] = {
        {"0", 0},
        {"4096", 4096},
        {"010", 10},
        {"64b", 64},
        {"4G", 4 * GIB},
        {"4g", 4 * GIB},
        {"4 GiB", 4 * GIB},
        {" 4\tgb ", 4 * GIB},
        {"1.5m", 1536 << 10},
        {".5K", 512},
        {"1T", 1024 * GIB},
        {"0.1K", 102},
        {"2.0", 2},
        {"4294967296", 4 * GIB},
        {"18446744073709551615", UINT64_MAX},
        {"2Ki", 2048},
        {"512Mi", GIB / 2},
        {"1.5Gi", 3 * GIB / 2},
        {"1Ti", 1024 * GIB},
    };
    struct error err;
    uint64_t size;

    (void)state;
    for (size_t i = 0; i < COUNT_OF(examples); i++) {
        assert_int_equal(units_parse_size(examples[i].text, &size, &err), STATUS_OK);
        assert_int_equal(size, examples[i].value);
    }
}

static void doubtful_sizes_are_refused(void **state)
{
    /* clang-format off */
    static const char *const texts[] = {
        "", " ", "G", "-1", "+1", "1,5G", "1,024", "1 024", "1e9", "1.", ".", "1.5", "4 G B", "4Gx",
        "4P", "0x10", "16777216T", "18446744073709551616", "340282366920938463463374607431768211457",
        "4i", "4Bi", "4GBi", "4Pi",
    };
    /* clang-format on */
    struct error err;
    uint64_t size = 7;

    (void)state;
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        assert_int_equal(units_parse_size(texts[i], &size, &err), STATUS_INVALID);
        assert_non_null(strstr(err.text, texts[i]));
    }
    assert_int_equal(size, 7);
}

static void times_are_seconds_unless_they_say(void **state)
{
    static const struct example examples[] = {
        {"0", 0},       {"10", 10000},   {"0.25", 250},     {"250ms", 250},   {"10 S", 10000},
        {"5m", 300000}, {"2h", 7200000}, {"1.5h", 5400000}, {"1d", 86400000},
    };
    static const char *const wrong[] = {"", "-1s", "1w", "1h30m", "0.1ms", "0.0001", "1e20"};
    struct error err;
    uint64_t ms;

    (void)state;
    for (size_t i = 0; i < COUNT_OF(examples); i++) {
        assert_int_equal(units_parse_time(examples[i].text, &ms, &err), STATUS_OK);
        assert_int_equal(ms, examples[i].value);
    }
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_int_equal(units_parse_time(wrong[i], &ms, &err), STATUS_INVALID);
}

static void cpu_lists_take_ranges(void **state)
{
    static const char *const wrong[] = {"", "1,", ",1", "3-1", "1-", "a", "1 2", "1.5", "0-1024"};
    struct error err;
    cpu_set_t cpus;

    (void)state;
    assert_int_equal(units_parse_cpus("0-3, 8,1023", &cpus, &err), STATUS_OK);
    assert_int_equal(CPU_COUNT(&cpus), 6);
    assert_true(CPU_ISSET(3, &cpus) && CPU_ISSET(8, &cpus) && CPU_ISSET(1023, &cpus));
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_int_equal(units_parse_cpus(wrong[i], &cpus, &err), STATUS_INVALID);
}

static void exact_sizes_read_back(void **state)
{
    char text[UNITS_TEXT_SIZE];
    struct error err;
    uint64_t back;

    (void)state;
    assert_string_equal(units_format_size(text, 608 << 20), "608M");
    for (int shift = 0; shift < 64; shift++) {
        for (uint64_t n = 0; n < 1030; n += 103) {
            assert_int_equal(units_parse_size(units_format_size(text, n << shift), &back, &err), 0);
            assert_int_equal(back, n << shift);
        }
    }
}

static void rounded_sizes_pick_their_unit(void **state)
{
    static const struct example examples[] = {
        {"1023 B", 1023},
        {"1 KiB", 1024},
        {"1.5 GiB", 3 * GIB / 2},
        {"1 MiB", (1 << 20) - 1},
        {"16777216 TiB", UINT64_MAX},
    };
    char text[UNITS_TEXT_SIZE];

    (void)state;
    for (size_t i = 0; i < COUNT_OF(examples); i++)
        assert_string_equal(units_format_bytes(text, examples[i].value), examples[i].text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_take_every_spelling),
        cmocka_unit_test(doubtful_sizes_are_refused),
        cmocka_unit_test(times_are_seconds_unless_they_say),
        cmocka_unit_test(cpu_lists_take_ranges),
        cmocka_unit_test(exact_sizes_read_back),
        cmocka_unit_test(rounded_sizes_pick_their_unit),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
