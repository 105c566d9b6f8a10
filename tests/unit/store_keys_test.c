/* Single keys, the index and scans. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include "tests/support/store_rig.h"

#include <cmocka.h>

static const struct store_rules PLAIN;

static enum status put_text(struct rig *rig, const char *text)
{
    struct lookup lookup = rig_lookup(rig, 1);
    struct item item = {.value = (const uint8_t *)text, .size = strlen(text), .flags = 7};

    return store_put(rig->stores[0], &lookup, PLAIN, &item);
}

static void vector_and_portable_tag_matching_agree(void **state __attribute__((unused)))
{
    uint64_t random = rig_seed();

    for (int round = 0; round < 10000; round++) {
        static const uint16_t tags[] = {0, 1, 0x100, 0x7fff, 0x8000, 0xffff};
        struct index_bucket bucket;
        uint64_t offsets[BUCKET_SLOTS];
        uint16_t wanted = tags[rig_random(&random) % COUNT_OF(tags)];

        for (size_t slot = 0; slot < BUCKET_SLOTS; slot++) {
            offsets[slot] = rig_random(&random) >> 16;
            bucket_set(&bucket, slot, tags[rig_random(&random) % COUNT_OF(tags)], offsets[slot]);
        }
        assert_int_equal(bucket_match(&bucket, wanted), bucket_match_portable(&bucket, wanted));
        for (size_t slot = 0; slot < BUCKET_SLOTS; slot++)
            assert_int_equal(bucket_offset(&bucket, slot), offsets[slot]);
    }
}

/* The other key's lookup stands for one whose tag happens to match. */
static void every_byte_of_a_key_is_compared(void **state __attribute__((unused)))
{
    for (uint32_t size = 1; size <= 56; size++) {
        struct rig rig;
        struct item item;

        rig_open(&rig, (struct rig_config){.size = MIB, .key_size = size});
        assert_int_equal(rig_put(&rig, 1, 8), STATUS_OK);
        struct lookup lookup = rig_lookup(&rig, 1);
        for (uint32_t at = 0; at < size; at++) {
            rig.key[at] ^= 0x80;
            assert_false(store_get(rig.stores[0], &lookup, &item));
            rig.key[at] ^= 0x80;
        }
        assert_true(store_get(rig.stores[0], &lookup, &item));
        lookup.key.size--;
        assert_false(store_get(rig.stores[0], &lookup, &item));
        rig_close(&rig);
    }
}

static void a_hint_into_reused_memory_is_not_trusted(void **state __attribute__((unused)))
{
    uint8_t name[16];
    uint8_t forged[200] = {0};
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = MIB});
    rig_put(&rig, 1, 32);
    rig_put(&rig, 2, 32);
    struct lookup stale = rig_lookup(&rig, 2);
    stale.key.data = memcpy(name, rig.key, sizeof name);
    /* The next record starts where key 1's did; its value has key 2's record where that was. */
    memcpy(forged + 58 - 28, stale.hint, 58);
    rig_delete(&rig, 1);
    rig_delete(&rig, 2);
    struct lookup lookup = rig_lookup(&rig, 3);
    struct item item = {.value = forged, .size = sizeof forged};
    assert_int_equal(store_put(rig.stores[0], &lookup, PLAIN, &item), STATUS_OK);

    assert_memory_equal((uint8_t *)stale.hint + RECORD_SHORT_HEADER, name, sizeof name);
    assert_false(store_get(rig.stores[0], &stale, &item));
    rig_close(&rig);
}

static const uint8_t *place_of(struct rig *rig, uint64_t key)
{
    struct lookup lookup = rig_lookup(rig, key);
    struct item item = {0};

    assert_true(rig_get(rig, key));
    assert_true(store_peek(rig->stores[0], &lookup, &item));
    return item.record;
}

/* Another key's hint may name any record that had a key, so only slack can be written over. */
static void a_value_grows_back_into_its_own_room_and_no_further(void **state
                                                                __attribute__((unused)))
{
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = MIB});
    for (uint64_t key = 1; key <= 3; key++)
        rig_put(&rig, key, 300);
    const uint8_t *place = place_of(&rig, 1);
    for (const uint32_t *size = (const uint32_t[]){100, 8, 299, 200, 300, 0}; *size; size++) {
        assert_int_equal(rig_put(&rig, 1, *size), STATUS_OK);
        assert_ptr_equal(place_of(&rig, 1), place);
        assert_int_equal(rig_stats(&rig).live_bytes, 3 * 16 + 600 + *size);
    }
    rig_delete(&rig, 2);
    rig_put(&rig, 1, 302);
    assert_ptr_not_equal(place_of(&rig, 1), place);
    assert_true(rig_get(&rig, 3));
    rig_close(&rig);
}

static void values_may_change_size_between_the_steps_of_a_sweep(void **state
                                                                __attribute__((unused)))
{
    enum { KEYS = 3000 };
    uint64_t random = rig_seed();
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 16 * MIB});
    for (uint64_t key = 0; key < KEYS; key++)
        rig_put_expiring(&rig, key, 300, key % 300 == 0 ? 1000 : 1000000);
    store_set_time(rig.stores[0], rig.now_ms += 2000);
    for (int round = 0; round < 100; round++) {
        for (uint64_t key = 0; key < KEYS; key++) {
            struct lookup lookup = rig_lookup(&rig, key);
            uint8_t value[300];
            struct item item = {.value = memset(value, 0xff, sizeof value),
                                .size = 200 + (uint32_t)(rig_random(&random) % 100),
                                .expires_at_ms = rig.now_ms + 1000000};

            if (key % 300 != 0)
                assert_int_equal(store_put(rig.stores[0], &lookup, PLAIN, &item), STATUS_OK);
        }
        store_step(rig.stores[0]);
    }
    assert_int_equal(rig_stats(&rig).keys, KEYS - KEYS / 300);
    rig_close(&rig);
}

static void an_overwrite_with_an_earlier_expiry_is_swept_in_time(void **state
                                                                 __attribute__((unused)))
{
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = MIB});
    rig_put_expiring(&rig, 1, 32, 1000000);
    rig_put_expiring(&rig, 2, 32, 1000);
    rig_put_expiring(&rig, 2, 32, 1000000);
    rig_pass_time(&rig, 2000);
    rig_settle(&rig);
    rig_put_expiring(&rig, 1, 32, 1000);
    rig_pass_time(&rig, 2000);
    rig_settle(&rig);
    assert_int_equal(rig_stats(&rig).keys, 1);
    assert_true(rig_get(&rig, 2));
    rig_close(&rig);
}

static void a_miss_leaves_the_item_alone(void **state __attribute__((unused)))
{
    struct rig rig;
    struct item item = {.expires_at_ms = 7};

    rig_open(&rig, (struct rig_config){.size = MIB});
    rig_put_expiring(&rig, 1, 32, 10);
    struct lookup lookup = rig_lookup(&rig, 1);
    store_set_time(rig.stores[0], rig.now_ms + 10);
    assert_false(store_peek(rig.stores[0], &lookup, &item));
    assert_int_equal(item.expires_at_ms, 7);
    rig_close(&rig);
}

static void a_lookup_that_missed_early_finds_a_later_put(void **state __attribute__((unused)))
{
    struct rig rig;
    struct item item;

    rig_open(&rig, (struct rig_config){.size = MIB});
    struct lookup early = rig_lookup(&rig, 1);
    assert_false(store_get(rig.stores[0], &early, &item));
    rig_put(&rig, 1, 32);
    assert_true(store_get(rig.stores[0], &early, &item));
    rig_close(&rig);
}

static void sizes_beyond_the_limits_are_refused(void **state __attribute__((unused)))
{
    static const uint8_t bytes[STORE_MAX_SMALL + 1];
    struct item item = {.value = bytes};
    struct extent *extent;
    struct lookup lookup;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = MIB});
    store_prefetch_bucket(rig.stores[0], bytes_of(bytes, 0), &lookup);
    assert_int_equal(store_put(rig.stores[0], &lookup, PLAIN, &item), STATUS_INVALID);
    store_prefetch_bucket(rig.stores[0], bytes_of(bytes, RIG_MAX_KEY + 1), &lookup);
    assert_int_equal(store_put(rig.stores[0], &lookup, PLAIN, &item), STATUS_INVALID);
    lookup = rig_lookup(&rig, 1);
    item.size = sizeof bytes;
    assert_int_equal(store_put(rig.stores[0], &lookup, PLAIN, &item), STATUS_TOO_LARGE);
    assert_int_equal(store_reserve(rig.stores[0], (1 << 30) + 1, &extent), STATUS_TOO_LARGE);
    rig_close(&rig);
}

static void incr_takes_signed_decimals_only(void **state __attribute__((unused)))
{
    static const struct {
        const char *before;
        int64_t by;
        enum status status;
        const char *after;
    } cases[] = {
        {"9", 1, STATUS_OK, "10"},
        {"007", -8, STATUS_OK, "-1"},
        {"-9223372036854775808", 1, STATUS_OK, "-9223372036854775807"},
        {"-9223372036854775807", -1, STATUS_OK, "-9223372036854775808"},
        {"9223372036854775807", 1, STATUS_OVERFLOW, "9223372036854775807"},
        {"9223372036854775808", -1, STATUS_NOT_A_NUMBER, "9223372036854775808"},
        {"", 1, STATUS_NOT_A_NUMBER, ""},
        {"-", 1, STATUS_NOT_A_NUMBER, "-"},
        {"1 ", 1, STATUS_NOT_A_NUMBER, "1 "},
    };
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = MIB});
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct item item = {.expires_at_ms = rig.now_ms + 5};
        int64_t sum = 0;

        assert_int_equal(put_text(&rig, cases[i].before), STATUS_OK);
        struct lookup lookup = rig_lookup(&rig, 1);
        assert_int_equal(store_incr(rig.stores[0], &lookup, cases[i].by, &sum, &item),
                         cases[i].status);
        assert_int_equal(sum, cases[i].status == STATUS_OK ? strtoll(cases[i].after, NULL, 10) : 0);
        assert_true(store_peek(rig.stores[0], &lookup, &item));
        assert_int_equal(item.size, strlen(cases[i].after));
        assert_memory_equal(item.value, cases[i].after, item.size);
        assert_true(item.flags == 7 && item.expires_at_ms == 0);
    }
    rig_close(&rig);
}

static void incr_starts_a_missing_key_at_zero(void **state __attribute__((unused)))
{
    struct item item = {.expires_at_ms = RIG_START_MS + 5};
    struct rig rig;
    int64_t sum;

    rig_open(&rig, (struct rig_config){.size = MIB});
    struct lookup lookup = rig_lookup(&rig, 1);
    assert_int_equal(store_incr(rig.stores[0], &lookup, -3, &sum, &item), STATUS_OK);
    assert_true(sum == -3 && item.size == 2 && item.expires_at_ms == RIG_START_MS + 5);
    rig_pass_time(&rig, 5);
    assert_false(store_peek(rig.stores[0], &lookup, &item));
    rig_close(&rig);
}

static void a_restored_version_is_kept_and_never_given_again(void **state __attribute__((unused)))
{
    const uint64_t versions[] = {UINT64_MAX - 100, 3};
    struct store_rules restore = {.bits = STORE_RESTORE};
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = MIB});
    for (uint64_t key = 0; key < COUNT_OF(versions); key++) {
        struct item item = {.size = 32, .version = versions[key]};

        assert_int_equal(rig_write(&rig, key, key, restore, &item), STATUS_OK);
        struct lookup lookup = rig_lookup(&rig, key);
        assert_true(store_get(rig.stores[0], &lookup, &item));
        assert_int_equal(item.version, versions[key]);
    }
    store_skip_versions(rig.stores[0], 5);
    assert_int_equal(store_next_version(rig.stores[0]), versions[0] + 1);
    rig_close(&rig);
}

enum { STEADY_KEYS = 2000, PASSING_KEYS = 40000 };

struct listing {
    uint32_t room;
    uint8_t visits[STEADY_KEYS];
};

static bool list_key(void *context, struct bytes key, const struct item *item)
{
    struct listing *listing = context;

    if (listing->room == 0)
        return false;
    listing->room--;
    if (rig_key_number(key) < STEADY_KEYS)
        listing->visits[rig_key_number(key)]++;
    return item->size == 8;
}

static void a_scan_visits_each_key_once_while_the_index_grows_and_shrinks(void **state
                                                                          __attribute__((unused)))
{
    uint64_t random = rig_seed();
    struct listing listing = {0};
    uint64_t cursor = 0;
    uint64_t churn = 0;
    uint64_t shrinks = 0;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 16 * MIB});
    for (uint64_t key = 0; key < STEADY_KEYS; key++)
        rig_put(&rig, key, 8);
    do {
        uint64_t index_bytes = rig_stats(&rig).index_bytes;

        for (int i = 0; i < 20; i++, churn++) {
            if (churn / PASSING_KEYS % 2 == 0)
                rig_put(&rig, STEADY_KEYS + churn % PASSING_KEYS, 8);
            else
                rig_delete(&rig, STEADY_KEYS + churn % PASSING_KEYS);
        }
        rig_step(&rig);
        shrinks += rig_stats(&rig).index_bytes < index_bytes;
        listing.room = rig_random(&random) % 4;
    } while (store_scan(rig.stores[0], &cursor, 3, list_key, &listing));

    assert_true(shrinks > 10);
    for (size_t key = 0; key < STEADY_KEYS; key++)
        assert_int_equal(listing.visits[key], 1);
    rig_close(&rig);
}

static void a_scan_from_any_cursor_ends(void **state __attribute__((unused)))
{
    uint64_t random = rig_seed();
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = MIB});
    for (uint64_t key = 0; key < STEADY_KEYS; key++)
        rig_put(&rig, key, 8);
    for (uint64_t round = 0; round < 100; round++) {
        struct listing listing = {.room = STEADY_KEYS};
        uint64_t cursor = round < 2 ? UINT64_MAX - round : rig_random(&random);

        assert_false(store_scan(rig.stores[0], &cursor, 1024, list_key, &listing));
        assert_null(memchr(listing.visits, 2, sizeof listing.visits));
    }
    rig_close(&rig);
}

enum { RETURNING_KEYS = 300000 };

static bool note_order(void *context, struct bytes key,
                       const struct item *item __attribute__((unused)))
{
    uint64_t **next = context;

    *(*next)++ = rig_key_number(key);
    return true;
}

static void keys_that_return_in_the_order_of_a_scan_all_fit(void **state __attribute__((unused)))
{
    static uint64_t order[RETURNING_KEYS];

    for (int evict = 0; evict <= 1; evict++) {
        uint64_t *next = order;
        uint64_t cursor = 0;
        struct rig rig;

        rig_open(&rig, (struct rig_config){.size = 32 * MIB, .evict = evict});
        for (uint64_t key = 0; key < RETURNING_KEYS; key++)
            rig_put(&rig, key, 8);
        assert_false(store_scan(rig.stores[0], &cursor, UINT32_MAX, note_order, &next));
        for (size_t i = 0; i < RETURNING_KEYS; i++)
            assert_int_equal(rig_delete(&rig, order[i]), STATUS_OK);
        rig_settle(&rig);
        for (size_t i = 0; i < RETURNING_KEYS; i++) {
            assert_int_equal(rig_put(&rig, order[i], 8), STATUS_OK);
            rig_step(&rig);
        }
        assert_int_equal(rig_stats(&rig).keys, RETURNING_KEYS);
        rig_close(&rig);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(vector_and_portable_tag_matching_agree),
        cmocka_unit_test(every_byte_of_a_key_is_compared),
        cmocka_unit_test(a_hint_into_reused_memory_is_not_trusted),
        cmocka_unit_test(a_value_grows_back_into_its_own_room_and_no_further),
        cmocka_unit_test(values_may_change_size_between_the_steps_of_a_sweep),
        cmocka_unit_test(an_overwrite_with_an_earlier_expiry_is_swept_in_time),
        cmocka_unit_test(a_miss_leaves_the_item_alone),
        cmocka_unit_test(a_lookup_that_missed_early_finds_a_later_put),
        cmocka_unit_test(sizes_beyond_the_limits_are_refused),
        cmocka_unit_test(incr_takes_signed_decimals_only),
        cmocka_unit_test(incr_starts_a_missing_key_at_zero),
        cmocka_unit_test(a_restored_version_is_kept_and_never_given_again),
        cmocka_unit_test(a_scan_visits_each_key_once_while_the_index_grows_and_shrinks),
        cmocka_unit_test(a_scan_from_any_cursor_ends),
        cmocka_unit_test(keys_that_return_in_the_order_of_a_scan_all_fit),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
