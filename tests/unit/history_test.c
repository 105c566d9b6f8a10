/* The simulator's judge must reject what is wrong, or its passing means nothing. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "proto/base/bytes.h"
#include "tests/support/history.h"

/* Events follow each other without overlap. Their ids count from 1. */
static struct key_history history_of(struct event *events, size_t count)
{
    static const struct event *listed[16];
    uint64_t peak_ms = 0;

    for (size_t i = 0; i < count; i++) {
        events[i].id = (uint32_t)i + 1;
        events[i].began = 2 * i + 1;
        events[i].ended = 2 * i + 2;
        events[i].latest_ms = events[i].earliest_ms;
        events[i].peak_ms = peak_ms = MAX(peak_ms, events[i].earliest_ms);
        listed[i] = &events[i];
    }
    return (struct key_history){.events = listed, .count = count};
}

enum { CLOCK_GOES_BACK = 1 << 0, FORGETS = 1 << 1 };

static bool judge(struct event *events, size_t count, int traits)
{
    struct key_history history = history_of(events, count);

    history.clock_goes_back = traits & CLOCK_GOES_BACK;
    history.forgets = traits & FORGETS;
    return history_is_linearizable(&history);
}

#define EVENTS(...) (struct event[]){__VA_ARGS__}, COUNT_OF(((struct event[]){__VA_ARGS__}))
#define RIGHT(...) assert_true(judge(EVENTS(__VA_ARGS__), 0))
#define WRONG(...) assert_false(judge(EVENTS(__VA_ARGS__), 0))

/* clang-format off */
#define DO(what, ...) {.action = ACT_##what, __VA_ARGS__}
#define MAYBE(what, ...) {.action = ACT_##what, .status = KVD_OUTCOME_UNKNOWN, __VA_ARGS__}
#define SEE(id, ...) {.action = ACT_GET, .value = (id), __VA_ARGS__}
#define MISS(...) {.action = ACT_GET, .status = KVD_NOT_FOUND, __VA_ARGS__}
/* clang-format on */

static void a_read_sees_the_last_write(void **state)
{
    (void)state;
    RIGHT(DO(PUT), DO(PUT), SEE(2));
    WRONG(DO(PUT), DO(PUT), SEE(1));
    WRONG(DO(PUT), MISS());
    WRONG(DO(PUT), DO(CLEAR), SEE(1));
}

static void an_unknown_write_lands_once_or_never(void **state)
{
    (void)state;
    RIGHT(DO(PUT), MAYBE(PUT), SEE(1), SEE(2));
    WRONG(DO(PUT), MAYBE(PUT), SEE(2), SEE(1));
    WRONG(MAYBE(PUT), SEE(1), DO(PUT), SEE(1));
}

static void an_unknown_write_must_meet_its_condition(void **state)
{
    (void)state;
    WRONG(DO(PUT), MAYBE(ADD), SEE(2));
    RIGHT(DO(PUT), MAYBE(ADD), MAYBE(DELETE), SEE(2));
    RIGHT(DO(PUT), MAYBE(SWAP, .value = 1), SEE(2));
    WRONG(DO(PUT), DO(PUT), MAYBE(SWAP, .value = 1), SEE(3));
}

static void an_eviction_explains_only_the_loss_at_its_time(void **state)
{
    (void)state;
    RIGHT(DO(PUT), DO(EVICT), MISS());
    WRONG(DO(PUT), DO(EVICT), DO(PUT), MISS());
    WRONG(DO(PUT), DO(EVICT), MISS(), SEE(1));
    RIGHT(DO(PUT), DO(EVICT), MAYBE(ADD), DO(EXISTS), SEE(3));
    WRONG(DO(PUT), DO(EVICT), DO(EXISTS), MAYBE(ADD), SEE(4));
}

static void a_crash_loses_only_what_was_not_safe(void **state)
{
    (void)state;
    RIGHT(DO(PUT, .safe = true), DO(PUT), DO(ROLLBACK), SEE(1));
    RIGHT(DO(PUT), DO(ROLLBACK), MISS());
    WRONG(DO(PUT), DO(PUT, .safe = true), DO(ROLLBACK), SEE(1));
    WRONG(DO(PUT, .safe = true), DO(PUT), DO(ROLLBACK), MISS());
    WRONG(DO(PUT), DO(WIPE), SEE(1));
}

static void a_value_expires_when_its_last_touch_says(void **state)
{
    (void)state;
    WRONG(DO(PUT, .ttl_ms = 5), MISS(.earliest_ms = 4));
    WRONG(DO(PUT, .ttl_ms = 5), SEE(1, .earliest_ms = 5));
    RIGHT(DO(PUT, .ttl_ms = 5), DO(TOUCH), SEE(1, .earliest_ms = 9));
    WRONG(DO(PUT), DO(TOUCH, .ttl_ms = 5), SEE(1, .earliest_ms = 9));
    RIGHT(DO(PUT, .ttl_ms = 5), MAYBE(TOUCH), SEE(1, .earliest_ms = 9));
    WRONG(DO(PUT, .ttl_ms = 5), MISS(.earliest_ms = 9), SEE(1));
    assert_true(
        judge(EVENTS(DO(PUT, .ttl_ms = 5), MISS(.earliest_ms = 9), SEE(1)), CLOCK_GOES_BACK));
}

static void an_unknown_write_does_not_overtake_its_handle(void **state)
{
    (void)state;
    WRONG(MAYBE(PUT, .handle = 1), DO(PUT, .handle = 1), SEE(1));
    WRONG(MAYBE(PUT, .handle = 1), MISS(.handle = 1), SEE(1));
    RIGHT(MAYBE(PUT, .handle = 1), DO(PUT, .handle = 2), SEE(1));
    RIGHT(DO(PUT), MAYBE(PUT, .handle = 1), DO(EXISTS, .handle = 1), SEE(2));
}

static void a_cache_forgets_but_never_goes_back(void **state)
{
    (void)state;
    assert_true(judge(EVENTS(DO(PUT), SEE(1), MISS(), DO(PUT), DO(ADD)), FORGETS));
    assert_false(judge(EVENTS(DO(PUT), MISS(), SEE(1)), FORGETS));
    assert_false(judge(EVENTS(DO(PUT), DO(PUT), SEE(1)), FORGETS));
}

static void a_later_value_has_a_higher_version(void **state)
{
    struct key_history history = history_of(EVENTS(DO(PUT, .version = 5), DO(PUT, .version = 6)));

    (void)state;
    assert_true(history_has_rising_versions(&history));
    history = history_of(EVENTS(DO(PUT, .version = 5), DO(DELETE), DO(PUT, .version = 4)));
    assert_false(history_has_rising_versions(&history));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_read_sees_the_last_write),
        cmocka_unit_test(an_unknown_write_lands_once_or_never),
        cmocka_unit_test(an_unknown_write_must_meet_its_condition),
        cmocka_unit_test(an_eviction_explains_only_the_loss_at_its_time),
        cmocka_unit_test(a_crash_loses_only_what_was_not_safe),
        cmocka_unit_test(a_value_expires_when_its_last_touch_says),
        cmocka_unit_test(an_unknown_write_does_not_overtake_its_handle),
        cmocka_unit_test(a_cache_forgets_but_never_goes_back),
        cmocka_unit_test(a_later_value_has_a_higher_version),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
