/* Large values, on the host and on a device. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include "tests/support/store_rig.h"

#include <cmocka.h>

enum { BLOCK = 64 << 10 };

static uint32_t count_runs(const struct extent *extent, uint32_t size)
{
    uint32_t runs = 0;

    for (uint32_t at = 0; at < size; at += extent_run(extent, at).size)
        runs++;
    return runs;
}

static struct extent *extent_of(struct rig *rig, uint64_t key)
{
    struct lookup lookup = rig_lookup(rig, key);
    struct item item = {0};

    assert_true(store_peek(rig_store(rig, key), &lookup, &item));
    return item.extent;
}

static void every_offset_lies_in_the_run_that_holds_it(void **state __attribute__((unused)))
{
    static const uint32_t sizes[] = {
        4097, 4608, 4609, BLOCK - 1, BLOCK, BLOCK + 1, 9 * BLOCK + 50000};
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 4 * MIB});
    uint64_t count = rig_fill(&rig, 0, 1, BLOCK + 9000);
    for (uint64_t key = 0; key < count; key += 2)
        rig_delete(&rig, key);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct run expected = {0};

        assert_int_equal(rig_put(&rig, 1000 + i, sizes[i]), STATUS_OK);
        const struct extent *extent = extent_of(&rig, 1000 + i);
        for (uint32_t at = 0; at < sizes[i]; at++, expected.address++, expected.size--) {
            struct run run = extent_run(extent, at);

            expected = expected.size > 0 ? expected : run;
            assert_true(run.address == expected.address && run.size == expected.size);
        }
        assert_int_equal(expected.size, 0);
    }
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        assert_true(rig_get(&rig, 1000 + i));
    rig_close(&rig);
}

static void a_gibibyte_lies_in_few_runs_again_and_again(void **state __attribute__((unused)))
{
    struct extent *extent;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 1028 * MIB});
    for (int round = 0; round < 3; round++) {
        assert_int_equal(store_reserve(rig.stores[0], 1 << 30, &extent), STATUS_OK);
        assert_in_range(count_runs(extent, 1 << 30), 1, 3);
        store_unpin(rig.stores[0], extent);
    }
    rig_close(&rig);
}

/* Returns the extent that the key now has. */
static struct extent *put_briefly(struct rig *rig, uint64_t key, uint32_t size)
{
    struct lookup lookup = rig_lookup(rig, key);
    struct item item = {0};

    assert_int_equal(store_reserve_briefly(rig->stores[0], size, &item.extent), STATUS_OK);
    assert_int_equal(store_put(rig->stores[0], &lookup, (struct store_rules){0}, &item), STATUS_OK);
    assert_int_equal(item.size, size);
    store_unpin(rig->stores[0], item.extent);
    return item.extent;
}

static void replaced_extent_is_reused_unless_pinned_and_soon_freed(void **state
                                                                   __attribute__((unused)))
{
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 4 * MIB});
    struct extent *first = put_briefly(&rig, 0, BLOCK + 10);
    struct extent *second = put_briefly(&rig, 0, BLOCK + 10);
    store_pin(rig.stores[0], second);
    assert_ptr_equal(put_briefly(&rig, 0, BLOCK + 20), first);
    assert_ptr_not_equal(put_briefly(&rig, 0, BLOCK + 20), second);
    store_unpin(rig.stores[0], second);

    /* The same number of pages, but only one of the two is a whole block. */
    put_briefly(&rig, 0, BLOCK - 1);
    put_briefly(&rig, 0, BLOCK - 1);
    assert_int_equal(extent_run(put_briefly(&rig, 0, BLOCK), 0).size, BLOCK);

    assert_int_equal(rig_delete(&rig, 0), STATUS_OK);
    store_step(rig.stores[0]);
    assert_int_equal(store_next_step_ms(rig.stores[0]), rig.now_ms + 1);
    store_set_time(rig.stores[0], rig.now_ms + 1);
    store_step(rig.stores[0]);
    assert_int_equal(rig_stats(&rig).extent_bytes, 0);
    rig_close(&rig);
}

static void little_is_wasted_at_any_size(void **state __attribute__((unused)))
{
    static const uint32_t percent_by_size[][2] = {{4097, 83},  {8192, 95},  {20000, 94},
                                                  {30000, 96}, {40000, 96}, {BLOCK + 1, 96}};

    for (size_t i = 0; i < COUNT_OF(percent_by_size); i++) {
        uint32_t size = percent_by_size[i][0];
        struct rig rig;

        rig_open(&rig, (struct rig_config){.size = 64 * MIB});
        assert_in_range(rig_fill(&rig, 0, 1, size) * size * 100 / (64 * MIB), percent_by_size[i][1],
                        100);
        rig_close(&rig);
    }
}

/* Nine keys in ten go each time, so that no block comes free by itself. */
static void scattered_holes_serve_any_other_size(void **state __attribute__((unused)))
{
    static const uint32_t sizes[] = {5000, 1000, 30000, 300, 100000, 5000};
    const uint64_t budget = 32 * MIB;
    uint64_t counts[COUNT_OF(sizes)];
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = budget, .partitions = 2});
    for (uint64_t i = 0; i < COUNT_OF(sizes); i++) {
        counts[i] = rig_fill(&rig, i * MIB, 1, sizes[i]);
        assert_in_range(rig_stats(&rig).live_bytes, budget * 85 / 100, budget);
        for (uint64_t key = 0; key < counts[i]; key++) {
            if (key / 2 % 10 != 0)
                rig_delete(&rig, i * MIB + key);
        }
    }
    assert_int_equal(rig_put(&rig, 10 * MIB, budget * 85 / 100 - rig_stats(&rig).live_bytes),
                     STATUS_OK);
    for (uint64_t i = 0; i < COUNT_OF(sizes); i++) {
        for (uint64_t key = 0; key < counts[i]; key++)
            assert_int_equal(rig_get(&rig, i * MIB + key), key / 2 % 10 == 0);
    }
    rig_close(&rig);
}

static void a_pinned_value_stays_put_through_packing_and_delete(void **state
                                                                __attribute__((unused)))
{
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 4 * MIB});
    uint64_t count = rig_fill(&rig, 0, 1, 5000);
    struct item item = {.extent = extent_of(&rig, 0), .size = 5000};
    uint64_t address = extent_run(item.extent, 0).address;
    store_pin(rig.stores[0], item.extent);
    for (uint64_t key = 0; key < count; key++) {
        if (key % 12 != 0 || key == 0)
            rig_delete(&rig, key);
    }
    assert_true(rig_fill(&rig, count, 1, 1000) > 2500);
    assert_int_equal(extent_run(item.extent, 0).address, address);
    rig_check_value(&rig, &item, 0);
    assert_int_equal(rig_stats(&rig).pins, 1);
    store_unpin(rig.stores[0], item.extent);
    rig_close(&rig);
}

static void one_partition_takes_nearly_the_whole_budget_from_the_others(void **state
                                                                        __attribute__((unused)))
{
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 64 * MIB, .partitions = 4, .evict = true});
    for (uint64_t key = 0; key < 100000; key++)
        rig_put(&rig, key, key % 50 ? 300 : 20000);
    assert_int_equal(rig_put(&rig, 1, 61 * MIB), STATUS_OK);
    assert_true(rig_get(&rig, 1));
    rig_close(&rig);
}

static void a_write_waits_for_memory_that_only_the_disk_holds(void **state __attribute__((unused)))
{
    for (int evict = 0; evict <= 1; evict++) {
        struct rig rig;
        struct item item = {.size = 5 * MIB};
        struct extent *extent;

        rig_open(&rig, (struct rig_config){.size = 8 * MIB, .partitions = 2, .evict = evict});
        assert_int_equal(rig_write(&rig, 0, 1, (struct store_rules){0}, &item), STATUS_OK);
        store_pin_for_reader(rig.stores[0], item.extent);
        store_pin(rig.stores[0], item.extent);
        assert_int_equal(rig_delete(&rig, 0), STATUS_OK);
        assert_int_equal(rig_reserve(&rig, 1, 5 * MIB, &extent), STATUS_FULL);

        store_unpin(rig.stores[0], item.extent);
        for (int i = 0; i < 100; i++) {
            assert_int_equal(store_reserve(rig.stores[1], 5 * MIB, &extent), STATUS_AGAIN);
            rig_step(&rig);
        }
        store_unpin_for_reader(rig.stores[0], item.extent);
        assert_int_equal(rig_put(&rig, 1, 5 * MIB), STATUS_OK);
        assert_int_equal(rig_put(&rig, 3, 9 * MIB), STATUS_FULL);
        rig_close(&rig);
    }
}

static void a_value_that_cannot_fit_evicts_nothing(void **state __attribute__((unused)))
{
    struct extent *pinned;
    struct extent *extent;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 16 * MIB, .evict = true});
    for (uint64_t key = 0; key < 1000; key++)
        rig_put(&rig, key, 1000);
    assert_int_equal(store_reserve(rig.stores[0], 16 * MIB, &extent), STATUS_FULL);
    assert_int_equal(store_reserve(rig.stores[0], 9 * MIB, &pinned), STATUS_OK);
    assert_int_equal(store_reserve(rig.stores[0], 9 * MIB, &extent), STATUS_FULL);
    rig_settle(&rig);
    assert_int_equal(rig_stats(&rig).keys, 1000);
    store_unpin(rig.stores[0], pinned);
    rig_close(&rig);
}

static void other_writers_do_not_starve_a_large_value(void **state __attribute__((unused)))
{
    struct extent *extent;
    uint64_t key = 0;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 16 * MIB, .partitions = 2, .evict = true});
    while (key < 10000)
        rig_put(&rig, key++, 4000);
    while (store_reserve(rig_store(&rig, 0), 8 * MIB, &extent) != STATUS_OK) {
        rig_step(&rig);
        assert_int_equal(rig_put(&rig, key++, 4000), STATUS_OK);
        assert_int_equal(rig_put(&rig, key++, 2 * BLOCK), STATUS_OK);
        assert_in_range(key, 0, 20000);
    }
    store_unpin(rig.stores[0], extent);
    rig_close(&rig);
}

static void a_value_with_no_room_is_refused_while_others_go_on_writing(void **state
                                                                       __attribute__((unused)))
{
    uint64_t random = rig_seed();
    enum status status = STATUS_AGAIN;
    struct extent *extent;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 32 * MIB, .partitions = 2});
    for (uint64_t i = 0; status == STATUS_AGAIN; i++) {
        uint64_t key = i < 16000 ? i : rig_random(&random) % 16000;

        assert_int_equal(rig_put_expiring(&rig, key, rig_random(&random) % 2000, key % 50 ? 0 : 99),
                         STATUS_OK);
        rig_pass_time(&rig, 1);
        if (i > 20000)
            status = store_reserve(rig_store(&rig, 0), 20 * MIB, &extent);
        assert_in_range(i, 0, 40000);
    }
    assert_int_equal(status, STATUS_FULL);
    rig_close(&rig);
}

static void memory_gathered_for_an_abandoned_value_comes_back(void **state __attribute__((unused)))
{
    struct extent *extent;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 16 * MIB, .evict = true});
    for (uint64_t key = 0; key < 8; key++)
        rig_put(&rig, key, MIB);
    size_t used = pool_used(rig.pool);
    assert_int_equal(store_reserve(rig_store(&rig, 0), 14 * MIB, &extent), STATUS_AGAIN);
    rig_settle(&rig);
    rig_pass_time(&rig, 1000);
    rig_settle(&rig);
    assert_in_range(pool_used(rig.pool), used - MIB, used);
    rig_close(&rig);
}

static void a_clock_set_back_does_not_keep_what_was_gathered(void **state __attribute__((unused)))
{
    struct extent *extent;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 16 * MIB, .evict = true});
    for (uint64_t key = 0; key < 8; key++)
        rig_put(&rig, key, MIB);
    size_t used = pool_used(rig.pool);
    assert_int_equal(store_reserve(rig_store(&rig, 0), 14 * MIB, &extent), STATUS_AGAIN);
    rig_settle(&rig);
    rig_set_clock_back(&rig, 3600000);
    rig_pass_time(&rig, 1000);
    rig_settle(&rig);
    assert_in_range(pool_used(rig.pool), used - MIB, used);
    rig_close(&rig);
}

/* Every other block stays taken, so the value has a run for each of its own. */
static void a_value_in_many_runs_is_freed_in_steps(void **state __attribute__((unused)))
{
    enum { RUNS = 2000, SIZE = RUNS * BLOCK };
    static struct extent *blocks[2 * RUNS];
    struct extent *extent;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 252 * MIB, .partitions = 2});
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        assert_int_equal(store_reserve(rig.stores[0], BLOCK, &blocks[i]), STATUS_OK);
    for (size_t i = 0; i < COUNT_OF(blocks); i += 2)
        store_unpin(rig.stores[0], blocks[i]);
    size_t used = pool_used(rig.pool);
    assert_int_equal(store_reserve(rig.stores[0], SIZE, &extent), STATUS_OK);
    assert_in_range(count_runs(extent, SIZE), RUNS - 50, RUNS);

    store_unpin(rig_store(&rig, 0), extent);
    for (size_t left = SIZE; left > 0;) {
        assert_int_equal(pool_used(rig.pool) - used, left);
        store_step(rig.stores[0]);
        assert_in_range(used + left - pool_used(rig.pool), BLOCK, 550 * BLOCK);
        left = pool_used(rig.pool) - used;
    }

    /* Meanwhile a write that needs the memory waits for it, and a close frees what is left. */
    assert_int_equal(store_reserve(rig.stores[0], SIZE, &extent), STATUS_OK);
    store_unpin(rig_store(&rig, 0), extent);
    assert_int_equal(store_reserve(rig.stores[1], SIZE, &extent), STATUS_AGAIN);
    assert_int_equal(rig_reserve(&rig, 1, SIZE, &extent), STATUS_OK);
    store_unpin(rig.stores[1], extent);
    rig_close(&rig);
}

static void large_values_go_to_the_device_until_it_is_full(void **state __attribute__((unused)))
{
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 8 * MIB, .device_size = 4 * MIB});
    assert_int_equal(rig_put(&rig, 100, RIG_DEVICE_MIN_VALUE - 1), STATUS_OK);
    assert_false(extent_run(extent_of(&rig, 100), 0).on_device);
    assert_int_equal(rig_fill(&rig, 0, 1, MIB), 4 + 7);
    for (uint64_t key = 0; key < 11; key++) {
        assert_int_equal(extent_run(extent_of(&rig, key), 0).on_device, key < 4);
        assert_true(rig_get(&rig, key));
    }
    assert_int_equal(rig_stats(&rig).device_bytes, 4 * MIB);
    rig_delete(&rig, 2);
    assert_int_equal(rig_put(&rig, 50, 100000), STATUS_OK);
    assert_true(extent_run(extent_of(&rig, 50), 99999).on_device);
    rig_close(&rig);
}

static void values_under_way_leave_a_cache_room_for_keys(void **state __attribute__((unused)))
{
    static const uint32_t sizes[] = {5000, 60000, 64 << 10, 300000};
    static struct extent *extents[2048];

    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct rig rig;
        uint64_t count = 0;

        rig_open(&rig, (struct rig_config){.size = 8 * MIB, .partitions = 2, .evict = true});
        while (rig_reserve(&rig, 0, sizes[i], &extents[count]) == STATUS_OK)
            assert_true(++count < COUNT_OF(extents));
        assert_true(count * sizes[i] > 5 * MIB);
        for (uint64_t key = 0; key < 2000; key++)
            assert_int_equal(rig_put(&rig, key, 1000), STATUS_OK);
        while (count > 0)
            store_unpin(rig_store(&rig, 0), extents[--count]);
        rig_close(&rig);
    }
}

static void a_caches_small_write_waits_for_gathered_memory(void **state __attribute__((unused)))
{
    struct extent *read, *wanted;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 16 * MIB, .partitions = 2, .evict = true});
    assert_int_equal(rig_put(&rig, 0, 8 * MIB), STATUS_OK);
    assert_int_equal(store_reserve(rig.stores[0], 12 * MIB, &wanted), STATUS_AGAIN);
    /* A get begins, so evicting the value frees nothing, and all the rest has been gathered. */
    store_pin(rig.stores[0], read = extent_of(&rig, 0));
    assert_int_equal(rig_delete(&rig, 0), STATUS_OK);
    rig_settle(&rig);

    struct lookup lookup = rig_lookup(&rig, 1);
    struct item item = {.value = (const uint8_t *)"v", .size = 1};
    assert_int_equal(store_put(rig.stores[1], &lookup, (struct store_rules){0}, &item),
                     STATUS_AGAIN);
    assert_int_equal(store_reserve(rig.stores[0], 12 * MIB, &wanted), STATUS_FULL);
    assert_int_equal(rig_put(&rig, 1, 1), STATUS_OK);
    store_unpin(rig.stores[0], read);
    rig_close(&rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_offset_lies_in_the_run_that_holds_it),
        cmocka_unit_test(a_gibibyte_lies_in_few_runs_again_and_again),
        cmocka_unit_test(replaced_extent_is_reused_unless_pinned_and_soon_freed),
        cmocka_unit_test(little_is_wasted_at_any_size),
        cmocka_unit_test(scattered_holes_serve_any_other_size),
        cmocka_unit_test(values_under_way_leave_a_cache_room_for_keys),
        cmocka_unit_test(a_caches_small_write_waits_for_gathered_memory),
        cmocka_unit_test(a_pinned_value_stays_put_through_packing_and_delete),
        cmocka_unit_test(one_partition_takes_nearly_the_whole_budget_from_the_others),
        cmocka_unit_test(a_write_waits_for_memory_that_only_the_disk_holds),
        cmocka_unit_test(a_value_that_cannot_fit_evicts_nothing),
        cmocka_unit_test(other_writers_do_not_starve_a_large_value),
        cmocka_unit_test(a_value_with_no_room_is_refused_while_others_go_on_writing),
        cmocka_unit_test(memory_gathered_for_an_abandoned_value_comes_back),
        cmocka_unit_test(a_clock_set_back_does_not_keep_what_was_gathered),
        cmocka_unit_test(a_value_in_many_runs_is_freed_in_steps),
        cmocka_unit_test(large_values_go_to_the_device_until_it_is_full),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
