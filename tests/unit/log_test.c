#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/base/log.h"

static char captured[1 << 16];

/* Runs the function, and leaves in `captured` what it logged. Returns the number of lines. */
static int capture(void (*function)(void))
{
    int file = memfd_create("log", 0);
    int saved = dup(STDERR_FILENO);
    int lines = 0;

    dup2(file, STDERR_FILENO);
    function();
    dup2(saved, STDERR_FILENO);
    ssize_t size = pread(file, captured, sizeof captured - 1, 0);
    assert_true(size >= 0);
    captured[size] = '\0';
    close(file);
    close(saved);
    for (ssize_t i = 0; i < size; i++)
        lines += captured[i] == '\n';
    return lines;
}

static void log_odd_text(void)
{
    errno = ENOSPC;
    log_warning("%s: %m", "a\n<3>forged\033[2J \\x00 \xc3\xa9 \xff");
}

static void a_message_is_one_safe_line(void **state)
{
    (void)state;
    assert_int_equal(capture(log_odd_text), 1);
    assert_non_null(strstr(captured, "Z warning: a\\n<3>forged\\x1b[2J \\x00 \xc3\xa9 \\xff: No"));
}

static void log_long_text(void)
{
    char text[5000] = "";

    for (size_t i = 0; i < sizeof text - 1; i++)
        text[i] = i % 50 ? '\1' : '\\';
    log_error("long: %s", text);
}

static void a_long_message_is_cut(void **state)
{
    (void)state;
    assert_int_equal(capture(log_long_text), 1);
    assert_in_range(strlen(captured), 1000, 2048);
}

static void log_a_flood(void)
{
    for (int i = 0; i < 1000; i++)
        log_info("flood %d", i);
    log_info("something else");
}

static void a_flood_silences_only_its_own_site(void **state)
{
    (void)state;
    assert_in_range(capture(log_a_flood), 31, 61);
    assert_non_null(strstr(captured, "something else"));
}

static void log_a_flood_and_then_the_same_format(void)
{
    for (int i = 0; i < 1000; i++)
        log_warning("%s", "a client's fault");
    log_error("%s", "the last sync failed");
}

static void sites_with_one_format_are_limited_apart(void **state)
{
    (void)state;
    capture(log_a_flood_and_then_the_same_format);
    assert_non_null(strstr(captured, "error: the last sync failed\n"));
}

static void log_each_level(void)
{
    log_set_level(LOG_LEVEL_WARNING);
    log_debug("one");
    log_info("two");
    log_warning("three");
    log_error("four");
    log_set_level(LOG_LEVEL_INFO);
}

static void the_level_leaves_out_the_less_serious(void **state)
{
    (void)state;
    assert_int_equal(capture(log_each_level), 2);
    assert_non_null(strstr(captured, "error: four"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_message_is_one_safe_line),
        cmocka_unit_test(a_long_message_is_cut),
        cmocka_unit_test(a_flood_silences_only_its_own_site),
        cmocka_unit_test(sites_with_one_format_are_limited_apart),
        cmocka_unit_test(the_level_leaves_out_the_less_serious),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
