/* pool_available() is honest: about that many bytes can then be stored, and no more. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include "tests/support/effort.h"
#include "tests/support/store_rig.h"

#include <cmocka.h>

enum { PARTITIONS = 3, KEY_SIZE = 16, NEW_KEYS = 30000000, TTL_MS = 1000 };

#define BUDGET (32 * MIB)
#define MOST_SHORTFALL (BUDGET / 32)
#define MOST_SURPLUS (BUDGET / 12) /* short values also fit in the ends of segments */

static const uint32_t sizes[] = {32, 4096, 5000, 600000};

/* What a key takes, by docs/settings.md. */
static uint64_t cost_of(uint32_t size)
{
    return KEY_SIZE + 14 + (size <= STORE_MAX_SMALL ? size + 12 : ROUND_UP(size, 512) + 160);
}

static void check_promise(struct rig *rig, uint32_t size)
{
    rig_settle(rig);
    uint64_t promised = pool_available(rig->pool);
    uint64_t keys = rig_stats(rig).keys;
    uint64_t added = rig_fill(rig, NEW_KEYS, 1, size);

    assert_true(promised > BUDGET / 5);
    assert_in_range(added * cost_of(size), promised - MOST_SHORTFALL, promised + MOST_SURPLUS);
    rig_settle(rig);
    assert_int_equal(rig_stats(rig).keys, keys + added);
    assert_in_range(pool_available(rig->pool), 0, MOST_SHORTFALL);
}

/* Memory that values of one size have left must serve every other. */
static void for_each_pair_of_sizes(void (*prepare)(struct rig *rig, uint32_t size))
{
    for (size_t before = 0; before < COUNT_OF(sizes); before++) {
        for (size_t after = 0; after < COUNT_OF(sizes); after++) {
            if (SANITIZED && after != (before + 1) % COUNT_OF(sizes))
                continue;

            struct rig rig;

            rig_open(&rig, (struct rig_config){.size = BUDGET, .partitions = PARTITIONS});
            prepare(&rig, sizes[before]);
            check_promise(&rig, sizes[after]);
            rig_close(&rig);
        }
    }
}

static void overwrite_with_other_sizes(struct rig *rig, uint32_t size)
{
    uint64_t count = BUDGET * 6 / 10 / cost_of(size);
    uint64_t random = size;

    for (uint64_t i = 0; i < 3 * count; i++) {
        uint64_t key = i < count ? i : rig_random(&random) % count;
        uint32_t less = (uint32_t)(rig_random(&random) % (size / 4));

        assert_int_equal(rig_put(rig, key, size - less), STATUS_OK);
    }
}

/* Too few for the cleaner to start by itself, and spread over every segment and partition. */
static bool is_to_go(uint64_t key)
{
    return key % 7 < 2;
}

static void fill_and_delete_some(struct rig *rig, uint32_t size)
{
    uint64_t count = rig_fill(rig, 0, 1, size);

    for (uint64_t key = 0; key < count; key++) {
        if (is_to_go(key))
            assert_int_equal(rig_delete(rig, key), STATUS_OK);
    }
}

static void fill_and_let_some_expire(struct rig *rig, uint32_t size)
{
    uint64_t key = 0;

    while ((is_to_go(key) ? rig_put_expiring(rig, key, size, TTL_MS) : rig_put(rig, key, size)) ==
           STATUS_OK)
        key++;
    rig_pass_time(rig, 2 * (uint64_t)TTL_MS);
}

static void what_is_available_after_overwrites_can_be_stored(void **state __attribute__((unused)))
{
    for_each_pair_of_sizes(overwrite_with_other_sizes);
}

static void what_is_available_after_deletes_can_be_stored(void **state __attribute__((unused)))
{
    for_each_pair_of_sizes(fill_and_delete_some);
}

static void what_is_available_after_expiry_can_be_stored(void **state __attribute__((unused)))
{
    for_each_pair_of_sizes(fill_and_let_some_expire);
}

static void one_value_can_take_nearly_all_that_is_available(void **state __attribute__((unused)))
{
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct rig rig;

        rig_open(&rig, (struct rig_config){.size = BUDGET, .partitions = PARTITIONS});
        fill_and_delete_some(&rig, sizes[i]);
        rig_settle(&rig);
        uint32_t size = (uint32_t)(pool_available(rig.pool) - MOST_SHORTFALL);
        assert_int_equal(rig_put(&rig, NEW_KEYS, size), STATUS_OK);
        rig_close(&rig);
    }
}

static void the_margin_and_values_under_way_are_not_available(void **state __attribute__((unused)))
{
    struct extent *extent;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = BUDGET});
    size_t empty = pool_available(rig.pool);
    assert_in_range(empty, BUDGET - MIB, BUDGET);

    assert_int_equal(rig_reserve(&rig, 0, 8 * MIB, &extent), STATUS_OK);
    assert_in_range(empty - pool_available(rig.pool), 8 * MIB, 9 * MIB);
    store_unpin(rig_store(&rig, 0), extent);
    pool_keep_margin(rig.pool);
    assert_in_range(empty - pool_available(rig.pool), BUDGET / 64, MIB);
    rig_close(&rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_is_available_after_overwrites_can_be_stored),
        cmocka_unit_test(what_is_available_after_deletes_can_be_stored),
        cmocka_unit_test(what_is_available_after_expiry_can_be_stored),
        cmocka_unit_test(one_value_can_take_nearly_all_that_is_available),
        cmocka_unit_test(the_margin_and_values_under_way_are_not_available),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
