/* The window of an RDMA rail, on model links of many speeds. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "daemon/link/verbs/pace.h"

#define SLOW UINT64_C(1000000) /* bytes a second */
#define FAST UINT64_C(12000000000)

static struct pace pace;
static uint64_t now_ns;

/* Sends a whole window and waits for it, a number of times. Returns how long the last one took. */
static uint64_t send_windows(int count, uint64_t rate, uint64_t round_trip_ns)
{
    uint64_t took_ns = 0;

    for (int i = 0; i < count; i++) {
        pace_resume(&pace, now_ns);
        took_ns = round_trip_ns + pace.window * NS_PER_S / rate;
        pace_complete(&pace, pace.window, now_ns, now_ns + took_ns);
        now_ns += took_ns;
    }
    return took_ns;
}

static int start_afresh(void **state)
{
    (void)state;
    pace = (struct pace){0};
    now_ns = NS_PER_S;
    return 0;
}

static void a_fast_link_gets_the_whole_window_even_across_a_continent(void **state)
{
    for (uint64_t round_trip_ns = NS_PER_US; round_trip_ns <= 100 * NS_PER_MS;
         round_trip_ns *= 10) {
        start_afresh(state);
        send_windows(6, FAST, round_trip_ns);
        assert_int_equal(pace.window, PACE_MOST_WINDOW);
    }
}

static void the_window_follows_a_link_that_slows_down_and_recovers(void **state)
{
    (void)state;
    send_windows(5, FAST, NS_PER_US);
    assert_in_range(send_windows(2, SLOW, NS_PER_US), PACE_QUEUEING_NS / 2, 2 * PACE_QUEUEING_NS);
    send_windows(2, SLOW / 1000, NS_PER_US);
    assert_int_equal(pace.window, PACE_LEAST_WINDOW);
    send_windows(7, FAST, NS_PER_US);
    assert_int_equal(pace.window, PACE_MOST_WINDOW);
}

static void a_rail_starts_small_again_after_a_pause(void **state)
{
    (void)state;
    send_windows(5, FAST, NS_PER_US);
    pace_resume(&pace, now_ns + PACE_FORGET_NS + 1);
    assert_int_equal(pace.window, PACE_FIRST_WINDOW);
}

#define TEST(name) cmocka_unit_test_setup(name, start_afresh)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_fast_link_gets_the_whole_window_even_across_a_continent),
        TEST(the_window_follows_a_link_that_slows_down_and_recovers),
        TEST(a_rail_starts_small_again_after_a_pause),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
