/* Many operations in one blocking call. */
#include "tests/behaviour/suite.h"

DEFINE(each_operation_has_its_own_status)
{
    kvd_key key = key_of("value");
    kvd_key missing = key_of("missing");
    char buffer[4];
    kvd_op ops[] = {op_on(KVD_PUT, key, "41", 2),      op_on(KVD_GET, missing, buffer, 4),
                    op_on(KVD_INCR, key, NULL, 0),     op_on(KVD_GET, key, buffer, 4),
                    op_on(KVD_STAT, key, NULL, 0),     op_on(KVD_PUT, key, "x", 1),
                    op_on(KVD_EXISTS_OP, key, NULL, 0)};
    kvd_status wanted[] = {KVD_OK, KVD_NOT_FOUND, KVD_OK, KVD_OK, KVD_OK, KVD_EXISTS, KVD_OK};

    ops[2].number = 1;
    ops[5].flags = KVD_IF_ABSENT;
    expect_ok(kvd_batch(client, ops, COUNT_OF(ops)));
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        expect(ops[i].status, wanted[i]);
    assert_int_equal(ops[2].number, 42);
    assert_memory_equal(buffer, "42", 2);
    assert_int_equal(ops[3].version, ops[2].version);
    assert_int_equal(ops[4].version, ops[2].version);
    assert_int_equal(ops[4].value_size, 2);
    expect_ok(kvd_batch(client, NULL, 0));
}

DEFINE(a_wrong_operation_does_not_stop_the_others)
{
    kvd_key key = key_of("value");
    kvd_op ops[] = {op_on(KVD_PUT, (kvd_key){"", 0}, "x", 1), op_on(99, key, NULL, 0),
                    op_on(KVD_PUT, key, "x", KVD_MAX_VALUE_SIZE + 1), op_on(KVD_PUT, key, "x", 1)};

    expect(kvd_batch(client, ops, COUNT_OF(ops)), KVD_INVALID);
    expect(ops[1].status, KVD_INVALID);
    expect(ops[2].status, KVD_TOO_LARGE);
    expect_ok(ops[3].status);
    assert_non_null(strstr(kvd_op_error(client, &ops[2]), "1 GiB"));
    assert_int_equal(stat_of(key).value_size, 1);
}

static void put_and_get_in_batches(size_t count, size_t least, size_t most)
{
    kvd_op *ops = scratch(count * sizeof *ops);

    for (size_t i = 0; i < count; i++) {
        size_t size = least + random_below(most - least + 1);

        ops[i] = op_on(KVD_PUT, key_of("%zu", i), scratch(size), size);
        fill_pattern(ops[i].value, size, i);
    }
    expect_ok(kvd_batch(client, ops, count));
    for (size_t i = 0; i < count; i++) {
        ops[i].type = KVD_GET;
        ops[i].flags = i % 2 ? KVD_ALLOCATE : 0;
        memset(ops[i].value, 0, ops[i].size);
    }
    expect_ok(kvd_batch(client, ops, count));
    for (size_t i = 0; i < count; i++) {
        expect_ok(ops[i].status);
        assert_true(is_pattern(ops[i].value, ops[i].value_size, i));
        assert_in_range(ops[i].value_size, least, most);
        if (ops[i].flags)
            kvd_free(ops[i].value);
    }
}

DEFINE(a_batch_may_be_far_longer_than_the_rings)
{
    put_and_get_in_batches(rounds(20000), 0, 64);
}

DEFINE(a_batch_may_fill_the_rings_with_its_replies)
{
    put_and_get_in_batches(rounds(1000), 3000, 4096);
}

DEFINE(a_batch_may_have_many_large_values)
{
    put_and_get_in_batches(40 + rounds(160), 4000, 20000);
}

DEFINE(the_prefix_count_stops_at_the_first_gap)
{
    size_t count = 10 + rounds(3000);
    size_t gaps[] = {count - 1, count / 2, 1, 0};
    kvd_key *keys = scratch(count * sizeof *keys);
    kvd_op *ops = scratch(count * sizeof *ops);
    size_t present = 1;

    for (size_t i = 0; i < count; i++) {
        keys[i] = key_of("%zu", i);
        ops[i] = op_on(KVD_PUT, keys[i], NULL, 0);
    }
    expect_ok(kvd_batch(client, ops, count));
    put_pattern(keys[2], LARGE_SIZE, 1);
    expect_ok(kvd_count_prefix(client, keys, 0, &present));
    assert_int_equal(present, 0);
    expect_ok(kvd_count_prefix(client, keys, count, &present));
    assert_int_equal(present, count);
    for (size_t i = 0; i < COUNT_OF(gaps); i++) {
        expect_ok(kvd_delete(client, KEY(keys[gaps[i]])));
        expect_ok(kvd_count_prefix(client, keys, count, &present));
        assert_int_equal(present, gaps[i]);
    }
    keys[0].size = 0;
    expect(kvd_count_prefix(client, keys, count, &present), KVD_INVALID);
}

DEFINE(a_lookup_counts_a_prefix_and_changes_no_key)
{
    enum { COUNT = 300, GAP = 280 };
    const uint64_t leases_ms[] = {0, 1, UINT64_MAX};
    kvd_key keys[COUNT];
    kvd_op ops[COUNT];
    kvd_status stopped_by;
    size_t present;

    for (size_t i = 0; i < COUNT; i++) {
        keys[i] = key_of("%zu", i);
        ops[i] = op_on(KVD_PUT, keys[i], "x", 1);
    }
    expect_ok(kvd_batch(client, ops, COUNT));
    for (size_t i = 0; i < COUNT_OF(leases_ms); i++) {
        expect_ok(kvd_lookup_prefix(client, keys, GAP - i, leases_ms[i], &present, &stopped_by));
        assert_int_equal(present, GAP - i);
        expect_ok(stopped_by);
        expect_ok(kvd_delete(client, KEY(keys[GAP - i - 1])));
        expect_ok(kvd_lookup_prefix(client, keys, COUNT, leases_ms[i], &present, &stopped_by));
        assert_int_equal(present, GAP - i - 1);
        expect(stopped_by, KVD_NOT_FOUND);
    }
    assert_int_equal(stat_of(keys[0]).version, ops[0].version);
    assert_int_equal(stat_of(keys[0]).expires_at_ms, 0);
    expect(kvd_lookup_prefix(client, keys, COUNT, 1, NULL, NULL), KVD_INVALID);
}

GROUP(batches, NULL, TEST(each_operation_has_its_own_status),
      TEST(a_lookup_counts_a_prefix_and_changes_no_key),
      TEST(a_wrong_operation_does_not_stop_the_others),
      TEST(a_batch_may_be_far_longer_than_the_rings),
      TEST(a_batch_may_fill_the_rings_with_its_replies), TEST(a_batch_may_have_many_large_values),
      TEST(the_prefix_count_stops_at_the_first_gap));
