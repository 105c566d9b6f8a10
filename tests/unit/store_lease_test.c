/* Leases: keys that eviction spares for a while. */
#include <setjmp.h>
#include <stdarg.h>

#include "tests/support/store_rig.h"

#include <cmocka.h>

enum { MEMORY = 16 << 20, FLOOD_FIRST = 1000000, LATEST_END_MS = 256 };

/* With no hit, so that only the lease can keep the key. */
static void put_and_lease(struct rig *rig, uint64_t key, uint32_t size, uint64_t lease_ms)
{
    struct item item;

    assert_int_equal(rig_put(rig, key, size), STATUS_OK);
    struct lookup lookup = rig_lookup(rig, key);
    assert_true(store_peek(rig_store(rig, key), &lookup, &item));
    store_lease(rig_store(rig, key), &lookup, &item, lease_ms);
}

static uint64_t count_present(struct rig *rig, uint64_t count)
{
    uint64_t present = 0;
    struct item item;

    for (uint64_t key = 0; key < count; key++) {
        struct lookup lookup = rig_lookup(rig, key);

        present += store_peek(rig_store(rig, key), &lookup, &item);
    }
    return present;
}

/* Turns the memory over three times, with keys that are each read once. */
static void flood(struct rig *rig, uint32_t size)
{
    static uint64_t key = FLOOD_FIRST;

    for (uint64_t i = 0; i < 3 * (MEMORY + rig->config.device_size) / size; i++, key++) {
        assert_int_equal(rig_put(rig, key, size), STATUS_OK);
        rig_get(rig, key);
    }
}

static struct store_stats stats_of(struct rig *rig)
{
    struct store_stats sum = {0};

    rig_settle(rig);
    for (uint32_t i = 0; i < MAX(rig->config.partitions, 1U); i++) {
        struct store_stats stats;

        store_read_stats(rig->stores[i], &stats);
        sum.leases += stats.leases;
        sum.leases_refused += stats.leases_refused;
        sum.leases_broken += stats.leases_broken;
        sum.leased_bytes += stats.leased_bytes;
    }
    return sum;
}

static void check_lease(struct rig_config config, uint32_t size, uint64_t asked_ms)
{
    enum { COUNT = 20 };
    struct rig rig;

    config.size = MEMORY;
    config.evict = true;
    rig_open(&rig, config);
    for (uint64_t key = 0; key < COUNT; key++)
        put_and_lease(&rig, key, size, asked_ms);
    rig_pass_time(&rig, MIN(asked_ms, (uint64_t)STORE_MAX_LEASE_MS) - 1);
    flood(&rig, size);
    assert_int_equal(count_present(&rig, COUNT), COUNT);
    rig_pass_time(&rig, 1 + LATEST_END_MS);
    assert_int_equal(stats_of(&rig).leased_bytes, 0);
    flood(&rig, size);
    assert_int_equal(count_present(&rig, COUNT), 0);
    rig_close(&rig);
}

static void a_key_is_spared_until_its_lease_ends(void **state __attribute__((unused)))
{
    check_lease((struct rig_config){0}, 1000, 1);
    check_lease((struct rig_config){.partitions = 3}, 100000, 5000);
    check_lease((struct rig_config){.device_size = MEMORY}, 100000, UINT64_MAX);
}

static void leases_cover_a_quarter_of_the_memory_at_most(void **state __attribute__((unused)))
{
    enum { SIZE = 100000, COUNT = 100 };
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = MEMORY, .partitions = 2, .evict = true});
    for (uint64_t key = 0; key < COUNT; key++)
        put_and_lease(&rig, 2 * key, SIZE, 1000);
    struct store_stats stats = stats_of(&rig);
    assert_in_range(stats.leased_bytes, MEMORY / 4 - 2 * SIZE, MEMORY / 4);
    assert_int_equal(stats.leases + stats.leases_refused, COUNT);
    flood(&rig, SIZE);
    assert_int_equal(count_present(&rig, 2 * COUNT), stats.leases);
    rig_close(&rig);
}

static void a_put_that_needs_leased_memory_gets_it(void **state __attribute__((unused)))
{
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = MEMORY, .partitions = 2, .evict = true});
    for (uint64_t key = 0; key < 40; key++)
        put_and_lease(&rig, key, 100000, 1000);
    flood(&rig, 100000);
    assert_int_equal(rig_put(&rig, 100, MEMORY / 2), STATUS_OK);
    assert_int_equal(count_present(&rig, 40), 40);
    assert_int_equal(rig_put(&rig, 101, MEMORY * 7 / 8), STATUS_OK);
    assert_in_range(stats_of(&rig).leases_broken, 1, 39);
    assert_int_equal(count_present(&rig, 40) + stats_of(&rig).leases_broken, 40);
    rig_close(&rig);
}

static void a_lease_ends_with_its_key_and_covers_no_more(void **state __attribute__((unused)))
{
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = MEMORY, .evict = true});
    put_and_lease(&rig, 9, 50000, 1000);
    assert_int_equal(rig_delete(&rig, 9), STATUS_OK);
    assert_int_equal(stats_of(&rig).leased_bytes, 0);
    for (uint64_t key = 0; key < 2; key++) {
        put_and_lease(&rig, key, 50000, 1000);
        assert_int_equal(rig_put(&rig, key, key == 0 ? 50000 : 60000), STATUS_OK);
    }
    flood(&rig, 50000);
    assert_true(rig_get(&rig, 0));
    assert_false(rig_get(&rig, 1));
    rig_close(&rig);
}

static void a_renewal_or_a_clock_set_back_keeps_the_end(void **state __attribute__((unused)))
{
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = MEMORY, .evict = true});
    put_and_lease(&rig, 0, 50000, 2000);
    put_and_lease(&rig, 0, 50000, 1);
    rig_set_clock_back(&rig, 3600000);
    rig_settle(&rig);
    rig_pass_time(&rig, 1999);
    assert_in_range(stats_of(&rig).leased_bytes, 50000, 50100);
    rig_pass_time(&rig, 1 + LATEST_END_MS);
    assert_int_equal(stats_of(&rig).leased_bytes, 0);
    rig_close(&rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_key_is_spared_until_its_lease_ends),
        cmocka_unit_test(leases_cover_a_quarter_of_the_memory_at_most),
        cmocka_unit_test(a_put_that_needs_leased_memory_gets_it),
        cmocka_unit_test(a_lease_ends_with_its_key_and_covers_no_more),
        cmocka_unit_test(a_renewal_or_a_clock_set_back_keeps_the_end),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
