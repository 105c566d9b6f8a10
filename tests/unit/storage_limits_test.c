/* Persistence where something runs out: the disk's room or speed, memory, or time. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>
#include <errno.h>

#include "proto/base/clock.h"
#include "tests/support/storage_rig.h"

enum { KEYS = 120000, BYTES_PER_KEY = 32 };

static int set_up(void **state)
{
    *state = storage_rig_create(1, KEYS);
    return 0;
}

static int tear_down(void **state)
{
    storage_rig_destroy(*state);
    return 0;
}

static enum status put(struct rig *rig, uint32_t key, uint32_t size)
{
    struct rig_value value = {.size = size, .seed = 1 + rig_below(rig, UINT32_MAX)};
    enum status status = storage_rig_put(rig, key, value);

    rig_turn_workers(rig);
    return status;
}

static void assert_reopens(struct rig *rig)
{
    if (storage_rig_open(rig) != STATUS_OK || !rig_recovered(rig))
        fail_msg("%s", rig->err.text);
}

static void assert_survives_power_loss(struct rig *rig)
{
    rig_pass(rig, NS_PER_S);
    storage_rig_kill(rig);
    virtual_disk_lose_power(rig->disk);
    assert_reopens(rig);
}

static struct store_stats stats_of(const struct rig *rig)
{
    struct store_stats sum = {0};

    for (uint32_t i = 0; i < rig->config.worker_count; i++) {
        struct store_stats stats;

        store_read_stats(rig->workers[i].store, &stats);
        sum.keys += stats.keys;
        sum.live_bytes += stats.live_bytes;
        sum.evictions += stats.evictions;
        sum.pins += stats.pins;
    }
    return sum;
}

static uint64_t directory_bound(const struct rig *rig, uint32_t largest_value)
{
    struct store_stats stats = stats_of(rig);

    return 3 * (stats.live_bytes + stats.keys * BYTES_PER_KEY) +
           rig->config.worker_count *
               (rig->config.slack + 2 * rig->config.buffer_size + largest_value);
}

/* The writers run only when a write has to wait, so compaction is always behind. */
static void directory_stays_bounded_under_overwriting(void **state)
{
    static const uint32_t sizes[] = {10, 1000, 20000};
    struct rig *rig = *state;

    rig->config.worker_count = 2;
    rig->config.mode = STORAGE_SECOND;
    rig->config.slack = 128 << 10;
    assert_reopens(rig);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        uint32_t keys = (1 << 20) / (sizes[i] + 40);

        for (uint32_t key = 0; key < keys; key++)
            assert_int_equal(put(rig, key, sizes[i]), STATUS_OK);
        for (uint32_t key = keys; key < KEYS; key++)
            if (rig_latest(rig, key).present)
                assert_int_equal(storage_rig_delete(rig, key), STATUS_OK);
        rig_pass(rig, 2 * NS_PER_S);

        uint64_t compactions = RIG_COUNT(rig, compactions);
        rig->disk->peak_bytes = 0;
        for (uint32_t n = 0; n < 8 * keys; n++)
            assert_int_equal(put(rig, rig_below(rig, keys), sizes[i]), STATUS_OK);
        assert_in_range(rig->disk->peak_bytes, 1, directory_bound(rig, sizes[i]));
        assert_in_range(RIG_COUNT(rig, compactions) - compactions, 4, 24);
    }
    assert_survives_power_loss(rig);
}

static void directory_shrinks_when_keys_expire_and_nothing_is_written(void **state)
{
    struct rig *rig = *state;

    assert_reopens(rig);
    for (uint32_t key = 0; key < 4000; key++) {
        struct rig_value value = {.size = 1000, .expires_at_ms = rig->unix_ms + 5000};

        assert_int_equal(storage_rig_put(rig, key, value), STATUS_OK);
    }
    rig_pass(rig, NS_PER_S);
    assert_true(virtual_disk_used(rig->disk) > 4000000);
    assert_int_equal(RIG_COUNT(rig, compactions), 0);

    rig_pass(rig, 120 * NS_PER_S);
    assert_int_equal(stats_of(rig).keys, 0);
    assert_true(virtual_disk_used(rig->disk) < directory_bound(rig, 0));
}

static void touch_outlives_the_expiry_that_it_replaced(void **state)
{
    struct rig *rig = *state;

    assert_reopens(rig);
    for (uint32_t key = 0; key < 2; key++) {
        struct rig_value value = {.size = 10 + key * 9000, .expires_at_ms = rig->unix_ms + 100};

        assert_int_equal(storage_rig_put(rig, key, value), STATUS_OK);
        assert_int_equal(storage_rig_touch(rig, key, (struct rig_value){.flags = 7}), STATUS_OK);
    }
    assert_survives_power_loss(rig);
    assert_int_equal(stats_of(rig).keys, 2);
}

static void slow_disk_holds_writers_back(void **state)
{
    static const uint8_t bytes[100];
    struct rig *rig = *state;
    struct item item = {.value = bytes, .size = sizeof bytes};
    size_t accepted = 0;

    assert_reopens(rig);
    struct partition *partition = rig->workers[0].partition;
    struct lookup lookup;
    store_prefetch_bucket(rig->workers[0].store, bytes_of("k", 1), &lookup);
    for (; partition_put(partition, &lookup, (struct store_rules){0}, &item) == STATUS_OK;
         accepted += sizeof bytes) {
        item.value = bytes;
        assert_true(accepted < rig->config.buffer_size);
    }
    assert_int_equal(partition_admit(partition, 1, sizeof bytes), STATUS_AGAIN);
    assert_true(partition_settled(partition) < partition_mark(partition));

    rig_pass(rig, 0);
    assert_int_equal(partition_settled(partition), partition_mark(partition));
    assert_int_equal(RIG_COUNT(rig, journal_syncs), 1);
    assert_int_equal(RIG_COUNT(rig, journal_lag_bytes), 0);
    assert_int_equal(partition_admit(partition, 1, sizeof bytes), STATUS_OK);
}

static void second_takes_no_write_while_a_sync_is_a_second_late(void **state)
{
    struct rig *rig = *state;

    rig->config.mode = STORAGE_SECOND;
    assert_reopens(rig);
    assert_int_equal(put(rig, 0, 10), STATUS_OK);

    struct partition *partition = rig->workers[0].partition;
    uint64_t start_ns = rig->config.now_ns();
    partition_step(partition, start_ns + 900 * NS_PER_MS);
    assert_int_equal(partition_admit(partition, 1, 10), STATUS_OK);
    partition_step(partition, start_ns + 1100 * NS_PER_MS);
    assert_int_equal(partition_admit(partition, 1, 10), STATUS_AGAIN);
    assert_int_equal(RIG_COUNT(rig, journal_lag_ms), 1100);
    rig_turn_writers(rig);
    assert_int_equal(partition_admit(partition, 1, 10), STATUS_OK);
}

static void pinned_values_are_bounded(void **state)
{
    struct rig *rig = *state;

    rig->config.memory = 128 << 20;
    assert_reopens(rig);
    for (uint32_t key = 0; key < 5; key++) {
        assert_int_equal(put(rig, key, 12 << 20), STATUS_OK);
        assert_in_range(stats_of(rig).pins, 1, 2);
    }
    rig_pass(rig, 0);
    assert_int_equal(stats_of(rig).pins, 0);
    assert_survives_power_loss(rig);
}

static void changes_before_a_long_value_do_not_wait_for_it(void **state)
{
    struct rig *rig = *state;

    rig->config.memory = 128 << 20;
    assert_reopens(rig);
    /* Sets room aside, so that the writer meets both changes at once. */
    assert_int_equal(partition_admit(rig->workers[0].partition, 1, 80 << 20), STATUS_AGAIN);
    rig_pass(rig, 0);
    assert_int_equal(put(rig, 0, 10), STATUS_OK);
    uint64_t mark = partition_mark(rig->workers[0].partition);
    assert_int_equal(put(rig, 1, 70 << 20), STATUS_OK);

    while (partition_settled(rig->workers[0].partition) == 0)
        assert_true(rig_turn_writers(rig));
    assert_int_equal(partition_settled(rig->workers[0].partition), mark);
    assert_survives_power_loss(rig);
}

static void full_disk_refuses_writes_until_there_is_room(void **state)
{
    struct rig *rig = *state;
    uint32_t key = 0;

    rig->disk->capacity = 2 << 20;
    assert_reopens(rig);
    assert_int_equal(put(rig, 0, 3 << 20), STATUS_STORAGE);
    while (put(rig, key, 1000) == STATUS_OK)
        key++;
    assert_in_range(key, 750, 1050); /* the other half is kept for a compaction */
    /* An overwrite is refused too. It must be no smaller than the last put, whose key is longer. */
    assert_int_equal(put(rig, 0, 1000 + RIG_KEY_SIZE), STATUS_STORAGE);
    assert_int_equal(RIG_COUNT(rig, storage_full), 1);

    rig->disk->capacity = 0;
    assert_survives_power_loss(rig);
    assert_int_equal(stats_of(rig).keys, key);
    assert_int_equal(put(rig, 0, 1), STATUS_STORAGE);

    rig->disk->capacity = 12 << 20;
    rig_pass(rig, NS_PER_S);
    assert_int_equal(RIG_COUNT(rig, storage_full), 0);
    assert_int_equal(put(rig, 0, 3 << 20), STATUS_OK);
    assert_survives_power_loss(rig);
}

static void small_disk_compacts_before_it_fills(void **state)
{
    struct rig *rig = *state;

    rig->config.slack = 100 << 20;
    rig->disk->capacity = 3 << 20;
    assert_reopens(rig);
    for (uint32_t n = 0; n < 20000; n++) {
        assert_int_equal(put(rig, n % 300, 1000), STATUS_OK);
        rig_turn_writers(rig);
    }
}

static void failed_sync_stops_the_writer_and_acknowledges_nothing(void **state)
{
    struct rig *rig = *state;

    assert_reopens(rig);
    rig->disk->sync_errno = ENOSPC;
    assert_int_equal(put(rig, 0, 10), STATUS_OK);
    rig_pass(rig, 0);
    assert_true(rig->died);
    assert_non_null(strstr(rig->err.text, "cannot sync data/journal-"));
    assert_int_equal(partition_settled(rig->workers[0].partition), 0);
}

/* Overwrites with other sizes and deletes, so that the files hold far more than memory does. */
static void fill_and_churn(struct rig *rig, uint32_t largest_value)
{
    for (uint32_t refusals = 0, top = 1, n = 0; refusals < 2000 && n < KEYS - 1; n++) {
        uint32_t key = rig_below(rig, 4) ? top++ : rig_below(rig, top);

        if (rig_below(rig, 8) == 0)
            storage_rig_delete(rig, rig_below(rig, top));
        refusals += put(rig, key, rig_below(rig, largest_value)) == STATUS_FULL;
        if (rig->config.evict && stats_of(rig).evictions > 3000)
            break;
    }
}

static void full_store_fits_again(void **state)
{
    static const uint32_t sizes[] = {150, 600, 4000, 12000, 200000};

    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        storage_rig_destroy(*state);

        struct rig *rig = *state = storage_rig_create(i, KEYS);
        rig->config.worker_count = 1 + i % 2;
        rig->config.memory = 8 << 20;
        assert_reopens(rig);
        fill_and_churn(rig, sizes[i / 2]);
        assert_true(stats_of(rig).live_bytes > rig->config.memory / 2);
        assert_survives_power_loss(rig);
    }
}

static void evictions_survive(void **state)
{
    struct rig *rig = *state;

    rig->config.evict = true;
    rig->config.memory = 8 << 20;
    assert_reopens(rig);
    fill_and_churn(rig, 6000);
    assert_true(stats_of(rig).evictions > 0);

    uint64_t keys = stats_of(rig).keys;
    rig->config.memory = 64 << 20;
    assert_survives_power_loss(rig);
    assert_true(stats_of(rig).keys <= keys);
}

static void too_much_data_is_refused_untouched_or_evicted_for_good(void **state)
{
    struct rig *rig = *state;

    assert_reopens(rig);
    for (uint32_t key = 0; key < 5000; key++)
        assert_int_equal(put(rig, key, 3000), STATUS_OK);
    assert_int_equal(storage_rig_stop(rig), STATUS_OK);

    rig->config.memory = 8 << 20;
    rig->disk->changes = 0;
    assert_int_equal(storage_rig_open(rig), STATUS_FULL);
    assert_non_null(strstr(rig->err.text, "raise memory"));
    assert_int_equal(rig->disk->changes, 0);

    rig->config.evict = true;
    assert_int_equal(storage_rig_open(rig), STATUS_OK);
    struct rig_value newest = rig_latest(rig, 4999);
    assert_true(rig_holds(rig, 4999, &newest));
    uint64_t keys = stats_of(rig).keys;
    assert_in_range(keys, 1500, 2800);
    storage_rig_kill(rig);

    rig->config.memory = 64 << 20;
    assert_int_equal(storage_rig_open(rig), STATUS_OK);
    assert_int_equal(stats_of(rig).keys, keys);
}

static void data_remembers_its_members(void **state)
{
    struct rig *rig = *state;

    members_add(&rig->members, "other", &rig->err);
    assert_reopens(rig);
    assert_int_equal(storage_rig_stop(rig), STATUS_OK);
    rig->disk->changes = 0;

    rig->config.node = 1;
    assert_int_equal(storage_rig_open(rig), STATUS_WRONG_OWNER);
    rig->config.node = 0;
    members_add(&rig->members, "third", &rig->err);
    assert_int_equal(storage_rig_open(rig), STATUS_WRONG_OWNER);
    assert_non_null(strstr(rig->err.text, "node alone of the members alone,other,"));
    assert_non_null(strstr(rig->err.text, "kvctl dump"));
    assert_int_equal(rig->disk->changes, 0);
}

static void lone_node_may_change_its_name(void **state)
{
    struct rig *rig = *state;

    assert_reopens(rig);
    assert_int_equal(put(rig, 0, 10), STATUS_OK);
    assert_int_equal(storage_rig_stop(rig), STATUS_OK);
    rig->members = (struct members){0};
    members_add(&rig->members, "renamed", &rig->err);
    assert_reopens(rig);
}

static void renewal_keeps_the_version_bound_ahead(void **state)
{
    const uint64_t year_ns = NS_PER_S * 3600 * 24 * 365;
    struct rig *rig = *state;

    rig->config.mode = STORAGE_SHUTDOWN;
    assert_reopens(rig);
    assert_int_equal(storage_renew(rig->storage, rig->config.now_ns() + year_ns, &rig->err), 0);
    store_skip_versions(rig->workers[0].store, year_ns);
    assert_int_equal(put(rig, 0, 10), STATUS_OK);
    assert_survives_power_loss(rig);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(directory_stays_bounded_under_overwriting),
        TEST(directory_shrinks_when_keys_expire_and_nothing_is_written),
        TEST(touch_outlives_the_expiry_that_it_replaced),
        TEST(slow_disk_holds_writers_back),
        TEST(second_takes_no_write_while_a_sync_is_a_second_late),
        TEST(pinned_values_are_bounded),
        TEST(changes_before_a_long_value_do_not_wait_for_it),
        TEST(full_disk_refuses_writes_until_there_is_room),
        TEST(small_disk_compacts_before_it_fills),
        TEST(failed_sync_stops_the_writer_and_acknowledges_nothing),
        TEST(full_store_fits_again),
        TEST(evictions_survive),
        TEST(too_much_data_is_refused_untouched_or_evicted_for_good),
        TEST(data_remembers_its_members),
        TEST(lone_node_may_change_its_name),
        TEST(renewal_keeps_the_version_bound_ahead),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
