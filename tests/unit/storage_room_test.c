/* Persistence on a disk that is too small: what is refused, and how kvd gets out again. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>
#include <errno.h>

#include "daemon/persist/files/reserve.h"
#include "proto/base/clock.h"
#include "tests/support/effort.h"
#include "tests/support/storage_rig.h"

enum { KEYS = 60000, DISK = 4 << 20, SEEDS = SANITIZED ? 6 : 24 };

static const enum storage_mode modes[] = {STORAGE_ALWAYS, STORAGE_SECOND, STORAGE_SHUTDOWN};

static int tear_down(void **state)
{
    if (*state)
        storage_rig_destroy(*state);
    *state = NULL;
    return 0;
}

static void assert_reopens(struct rig *rig)
{
    if (storage_rig_open(rig) != STATUS_OK || !rig_recovered(rig))
        fail_msg("%s", rig->err.text);
}

static void assert_restarts(struct rig *rig)
{
    if (storage_rig_stop(rig) != STATUS_OK)
        fail_msg("%s", rig->err.text);
    assert_reopens(rig);
}

static struct rig *small_disk(void **state, uint64_t seed, enum storage_mode mode, uint32_t workers)
{
    tear_down(state);

    struct rig *rig = *state = storage_rig_create(seed, KEYS);
    rig->config.mode = mode;
    rig->config.worker_count = workers;
    rig->config.slack = 100 << 20;
    rig->disk->capacity = DISK;
    assert_reopens(rig);
    return rig;
}

static enum status put_until(struct rig *rig, uint32_t key, uint32_t size, uint64_t expires_at_ms)
{
    struct rig_value value = {
        .size = size, .seed = 1 + rig_below(rig, UINT32_MAX), .expires_at_ms = expires_at_ms};
    enum status status = storage_rig_put(rig, key, value);

    rig_turn_workers(rig);
    return status;
}

static enum status put(struct rig *rig, uint32_t key, uint32_t size)
{
    return put_until(rig, key, size, 0);
}

/* Puts new keys from `key` on until the disk is full, and returns the first that is unused. */
static uint32_t fill(struct rig *rig, uint32_t key, uint32_t size, uint64_t expires_at_ms)
{
    for (uint32_t refusals = 0; refusals < 200; key++) {
        enum status status = put_until(rig, key, size, expires_at_ms);

        assert_true(key + 1 < KEYS && (status == STATUS_OK || status == STATUS_STORAGE));
        refusals += status == STATUS_STORAGE;
    }
    assert_true(RIG_COUNT(rig, storage_full) > 0);
    return key;
}

static void delete_all(struct rig *rig)
{
    for (uint32_t key = 0; key < KEYS; key++) {
        if (rig_latest(rig, key).present) {
            enum status status = storage_rig_delete(rig, key);

            assert_true(status == STATUS_OK || status == STATUS_NOT_FOUND);
        }
    }
}

static uint64_t live_bytes(const struct rig *rig)
{
    uint64_t sum = 0;

    for (uint32_t i = 0; i < rig->config.worker_count; i++) {
        struct store_stats stats;

        store_read_stats(rig->workers[i].store, &stats);
        sum += stats.live_bytes;
    }
    return sum;
}

static void assert_takes_writes(struct rig *rig)
{
    rig_pass(rig, 3 * NS_PER_S);
    assert_int_equal(RIG_COUNT(rig, storage_full), 0);
    for (uint32_t key = 0; key < 100; key++)
        assert_int_equal(put(rig, key, 1000), STATUS_OK);
}

static void another_program_fills_the_disk(struct rig *rig)
{
    rig->disk->capacity = virtual_disk_used(rig->disk);
}

static void every_accepted_write_survives_clean_stops(void **state)
{
    for (size_t i = 0; i < 2 * COUNT_OF(modes); i++) {
        struct rig *rig = small_disk(state, i, modes[i / 2], 2);

        rig->disk->reserves = i % 2;
        for (uint32_t round = 0, key = 0; round < 3; round++) {
            key = fill(rig, key, 1000, 0);
            assert_in_range(live_bytes(rig), DISK * 4 / 10, DISK);
            assert_int_equal(storage_rig_delete(rig, round), STATUS_OK);
            assert_restarts(rig);
        }
    }
}

/* The writers have the changes in their buffers, and the disk still shows that room as free. */
static void burst_is_refused_in_time_where_no_room_is_set_aside(void **state)
{
    for (uint32_t workers = 1; workers <= 4; workers++) {
        struct rig *rig = small_disk(state, workers, STORAGE_SECOND, workers);

        rig->disk->reserves = false;
        rig->disk->capacity = 2 << 20;
        assert_restarts(rig);
        fill(rig, 0, 1000, 0);
        assert_restarts(rig);
        delete_all(rig);
        assert_takes_writes(rig);
    }
}

static void save_keeps_its_room_from_other_programs(void **state)
{
    struct rig *rig = small_disk(state, 1, STORAGE_SHUTDOWN, 3);

    for (uint32_t key = 0; key < 1000; key++)
        assert_int_equal(put(rig, key, 1000), STATUS_OK);
    another_program_fills_the_disk(rig);
    fill(rig, 1000, 1000, 0);
    assert_restarts(rig);

    another_program_fills_the_disk(rig);
    assert_int_equal(storage_rig_delete(rig, 0), STATUS_OK);
    rig_pass(rig, NS_PER_S);
    assert_int_equal(RIG_COUNT(rig, journal_bytes), 0);
    assert_restarts(rig);
}

static void save_is_tried_even_if_the_reserve_cannot_be_emptied(void **state)
{
    struct rig *rig = small_disk(state, 1, STORAGE_SHUTDOWN, 1);

    assert_int_equal(put(rig, 0, 1000), STATUS_OK);
    rig->disk->fail_errno = ENOMEM;
    rig->disk->fail_after = 1;
    assert_restarts(rig);
}

/* As on a copy-on-write file system, where a write may need new blocks all the same. */
static void journal_loses_its_room(struct rig *rig, const char *prefix)
{
    struct disk *disk = &rig->disk->disk;
    struct disk_file *file;
    uint64_t size;

    assert_int_equal(disk->open(disk, rig_file(rig, prefix), DISK_UPDATE, &file), 0);
    assert_int_equal(disk->size(file, &size), 0);
    assert_int_equal(disk->truncate(file, size), 0);
    disk->close(file);
}

static void accepted_changes_come_before_the_reserve(void **state)
{
    for (uint64_t waits = 0; waits < 2; waits++) {
        struct rig *rig = small_disk(state, 1, STORAGE_SECOND, 2);

        for (uint32_t key = 0; key < 1000; key++)
            assert_int_equal(put(rig, key, 1000), STATUS_OK);
        journal_loses_its_room(rig, "journal-001");
        another_program_fills_the_disk(rig);
        if (waits) {
            fill(rig, 1000, 1000, 0);
            rig_pass(rig, 3 * NS_PER_S);
            assert_int_equal(RIG_COUNT(rig, journal_lag_bytes), 0);
        }
        assert_restarts(rig);
    }
}

static void overwrites_need_no_more_room_for_a_save(void **state)
{
    struct rig *rig = small_disk(state, 1, STORAGE_SHUTDOWN, 2);

    for (uint32_t n = 0; n < 20000; n++)
        assert_int_equal(put(rig, n % 1000, 1000), STATUS_OK);
    assert_int_equal(RIG_COUNT(rig, journal_bytes), 0);
    assert_restarts(rig);
}

static void data_too_large_to_save_twice_is_kept_by_journals(void **state)
{
    struct rig *rig = small_disk(state, 1, STORAGE_SHUTDOWN, 4);

    rig->disk->capacity = UINT32_MAX;
    for (uint32_t key = 0; key < 2400; key++)
        assert_int_equal(put(rig, key, 1000), STATUS_OK);
    assert_int_equal(storage_rig_stop(rig), STATUS_OK);

    rig->disk->capacity = DISK;
    assert_reopens(rig);
    assert_int_equal(put(rig, 2400, 1000), STATUS_OK);
    assert_int_equal(storage_rig_delete(rig, 0), STATUS_OK);
    assert_restarts(rig);
}

static void more_workers_leave_more_of_the_disk_to_the_data(void **state)
{
    struct rig *rig = small_disk(state, 1, STORAGE_SECOND, 4);

    fill(rig, 0, 1000, 0);
    assert_in_range(live_bytes(rig), DISK * 6 / 10, DISK * 8 / 10);
}

static void disk_full_of_expired_keys_comes_free(void **state)
{
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        struct rig *rig = small_disk(state, i, modes[i], 2);

        for (uint32_t key = 0; key < 500; key++)
            assert_int_equal(put(rig, key, 1000), STATUS_OK);
        fill(rig, 500, 1000, rig->unix_ms + 30000);
        rig_pass(rig, 120 * NS_PER_S);
        assert_takes_writes(rig);
        assert_restarts(rig);
    }
}

static void overwrites_go_on_while_the_live_data_fits(void **state)
{
    for (uint32_t workers = 1; workers <= 4; workers++) {
        struct rig *rig = small_disk(state, workers, STORAGE_SECOND, workers);

        for (uint32_t n = 0; n < 20000; n++)
            assert_int_equal(put(rig, n % 1200, 1000), STATUS_OK);
        assert_restarts(rig);
    }
}

/* Tiny keys are the worst case: their deletes take nearly as much room as they do. */
static void every_key_can_be_deleted_from_a_full_disk(void **state)
{
    for (uint64_t seed = 0; seed < 6; seed++) {
        struct rig *rig = small_disk(state, seed, modes[seed % 3], seed < 3 ? 1 : 4);

        rig->disk->capacity = 2 << 20;
        fill(rig, 0, 1, 0);
        another_program_fills_the_disk(rig);
        if (seed % 2)
            assert_restarts(rig);
        delete_all(rig);
        assert_int_equal(live_bytes(rig), 0);
        assert_takes_writes(rig);
        assert_restarts(rig);
    }
}

/* Their records are larger than the estimate says, which must not pass for garbage. */
static void full_disk_is_not_compacted_over_and_over(void **state)
{
    struct rig *rig = small_disk(state, 1, STORAGE_SECOND, 1);

    fill(rig, 0, 10, rig->unix_ms + UINT32_MAX);
    rig_pass(rig, 60 * NS_PER_S);
    assert_in_range(RIG_COUNT(rig, compactions), 0, 2);
}

static void disk_that_filled_with_no_reserve_is_freed_by_deletes(void **state)
{
    struct rig *rig = small_disk(state, 1, STORAGE_SECOND, 2);

    rig->disk->capacity = UINT32_MAX;
    for (uint32_t n = 0; n < 8000; n++)
        assert_int_equal(put(rig, n % 2000, 1000), STATUS_OK);
    assert_int_equal(storage_rig_stop(rig), STATUS_OK);
    assert_int_equal(rig->disk->disk.remove(&rig->disk->disk, RESERVE_NAME), 0);
    rig->disk->capacity = virtual_disk_used(rig->disk) + (256 << 10);

    assert_reopens(rig);
    assert_int_equal(put(rig, 0, 1000), STATUS_STORAGE);
    delete_all(rig);
    assert_takes_writes(rig);
    assert_restarts(rig);
}

static void random_step(struct rig *rig, uint32_t keys, uint32_t largest)
{
    uint32_t key = rig_below(rig, keys);
    uint64_t choice = rig_below(rig, 4000);
    enum status status = STATUS_OK;

    if (choice == 0) {
        storage_rig_kill(rig);
        virtual_disk_lose_power(rig->disk);
        assert_reopens(rig);
    } else if (choice == 1) {
        assert_restarts(rig);
    } else if (choice < 10) {
        rig_pass(rig, NS_PER_S / 3);
    } else if (choice < 600) {
        assert_int_not_equal(storage_rig_delete(rig, key), STATUS_STORAGE);
    } else if (choice < 800) {
        status = storage_rig_touch(rig, key, (struct rig_value){.flags = 1});
    } else {
        status = put_until(rig, key, rig_below(rig, largest),
                           rig_below(rig, 4) ? 0 : rig->unix_ms + rig_below(rig, 3000));
    }
    assert_true(status == STATUS_OK || status == STATUS_STORAGE || status == STATUS_NOT_FOUND);
    if (rig_below(rig, 8) == 0)
        rig_turn_writers(rig);
}

static void no_history_leaves_the_disk_full_for_good(void **state)
{
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        struct rig *rig = small_disk(state, seed, modes[seed % 3], 1 + (uint32_t)(seed % 4));
        uint32_t largest = 100U << rig_below(rig, 10);
        uint32_t keys = MIN((uint32_t)KEYS, 4U * DISK / largest);

        print_message("seed %d\n", (int)seed);
        rig->disk->capacity = (1 << 20) + rig_below(rig, 2 << 20);
        for (uint32_t n = 0; n < MIN(4 * keys + 1000, 20000U); n++)
            random_step(rig, keys, largest);
        another_program_fills_the_disk(rig);
        delete_all(rig);
        rig->disk->capacity = MAX(rig->disk->capacity, 1U << 20);
        assert_takes_writes(rig);
        assert_restarts(rig);
    }
}

static void shortage_of_descriptors_or_memory_only_puts_a_compaction_off(void **state)
{
    static const int shortages[] = {EMFILE, ENFILE, ENOMEM};

    for (size_t i = 0; i < COUNT_OF(shortages); i++) {
        struct rig *rig = small_disk(state, i, STORAGE_ALWAYS, 1);

        rig->disk->open_errno = shortages[i];
        for (uint32_t n = 0; n < 2500; n++)
            assert_int_equal(put(rig, n % 10, 1000), STATUS_OK);
        rig_pass(rig, 5 * NS_PER_S);
        assert_false(rig->died);
        assert_int_equal(RIG_COUNT(rig, compactions), 0);

        rig->disk->open_errno = 0;
        rig_pass(rig, 5 * NS_PER_S);
        assert_int_equal(RIG_COUNT(rig, compactions), 1);
        assert_restarts(rig);
    }
}

#define TEST(name) cmocka_unit_test_teardown(name, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(every_accepted_write_survives_clean_stops),
        TEST(burst_is_refused_in_time_where_no_room_is_set_aside),
        TEST(save_is_tried_even_if_the_reserve_cannot_be_emptied),
        TEST(save_keeps_its_room_from_other_programs),
        TEST(accepted_changes_come_before_the_reserve),
        TEST(overwrites_need_no_more_room_for_a_save),
        TEST(data_too_large_to_save_twice_is_kept_by_journals),
        TEST(more_workers_leave_more_of_the_disk_to_the_data),
        TEST(disk_full_of_expired_keys_comes_free),
        TEST(overwrites_go_on_while_the_live_data_fits),
        TEST(every_key_can_be_deleted_from_a_full_disk),
        TEST(full_disk_is_not_compacted_over_and_over),
        TEST(disk_that_filled_with_no_reserve_is_freed_by_deletes),
        TEST(no_history_leaves_the_disk_full_for_good),
        TEST(shortage_of_descriptors_or_memory_only_puts_a_compaction_off),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
