/* Values above 4096 bytes that travel with their operations, on every link. */
#include "tests/behaviour/memory.h"

/* Runs an operation, and demands that no frame leaves after those that start it. */
static void run_in_one_round_trip(kvd_op *op)
{
    submit_one(client, op);
    kvd_flush(client);

    uint64_t frames = client_counter("frames_sent");
    drain(client);
    expect_ok(op->status);
    assert_int_equal(client_counter("frames_sent"), frames);
}

DEFINE(a_value_just_above_4096_bytes_takes_one_round_trip)
{
    static const size_t sizes[] = {4097, 5000, 8000};
    struct memory memory = memory_make(KIND, LARGE_SIZE);
    kvd_key key = key_of("value");

    put_pattern(key, sizes[0], 0);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        kvd_op put = op_on(KVD_PUT, key, memory.data, sizes[i]);
        kvd_op get = op_on(KVD_GET, key, memory.data, sizes[i]);
        kvd_op allocate = op_on(KVD_GET, key, NULL, 0);

        fill_pattern(memory.data, sizes[i], i);
        run_in_one_round_trip(&put);
        memset(memory.data, 0, sizes[i]);
        run_in_one_round_trip(&get);
        assert_true(get.value_size == sizes[i] && is_pattern(memory.data, sizes[i], i));
        allocate.flags = KVD_ALLOCATE;
        run_in_one_round_trip(&allocate);
        assert_true(allocate.value_size == sizes[i] && is_pattern(allocate.value, sizes[i], i));
        kvd_free(allocate.value);
    }
    assert_int_equal(client_counter("bytes_staged"), 0);
}

/* More bytes than any ring or inbox holds, and more values than a lane may have attached. */
DEFINE(a_long_pipeline_of_every_size_keeps_each_keys_order)
{
    enum { KEYS = 3, LARGEST = 66000 };
    size_t pairs = rounds(600);
    kvd_op *ops = scratch(2 * pairs * sizeof *ops);

    for (size_t i = 0; i < pairs; i++) {
        kvd_key key = key_of("%zu", (size_t)random_below(KEYS));
        size_t size = 4000 + random_below(random_below(4) ? 5000 : LARGEST - 4000);
        size_t capacity = random_below(8) ? size : LARGEST;

        ops[2 * i] = op_on(KVD_PUT, key, scratch(size), size);
        ops[2 * i + 1] = op_on(KVD_GET, key, scratch(capacity), capacity);
        fill_pattern(ops[2 * i].value, size, i);
    }
    expect_ok(kvd_batch(client, ops, 2 * pairs));
    for (size_t i = 0; i < pairs; i++) {
        const kvd_op *get = &ops[2 * i + 1];

        assert_int_equal(get->version, ops[2 * i].version);
        assert_int_equal(get->value_size, ops[2 * i].size);
        assert_true(is_pattern(get->value, get->value_size, i));
    }
}

DEFINE(refusals_leave_the_values_around_them_whole)
{
    enum { SIZE = 6000 };
    kvd_key key = key_of("value");
    kvd_op ops[] = {op_on(KVD_PUT, key, scratch(SIZE), SIZE),
                    op_on(KVD_GET, key, scratch(SIZE), SIZE - 1),
                    op_on(KVD_GET, key_of("missing"), scratch(SIZE), SIZE),
                    op_on(KVD_GET, key, scratch(SIZE), SIZE)};

    put_pattern(key, SIZE, 1);
    ops[0].flags = KVD_IF_ABSENT;
    kvd_batch(client, ops, COUNT_OF(ops));
    expect(ops[0].status, KVD_EXISTS);
    expect(ops[1].status, KVD_BUFFER_TOO_SMALL);
    assert_true(ops[1].value_size == SIZE && is_all(ops[1].value, SIZE, 0));
    expect(ops[2].status, KVD_NOT_FOUND);
    expect_ok(ops[3].status);
    assert_true(is_pattern(ops[3].value, SIZE, 1));
}

GROUP(carried, NULL, TEST_ON_HOST(a_value_just_above_4096_bytes_takes_one_round_trip),
      TEST(a_long_pipeline_of_every_size_keeps_each_keys_order),
      TEST(refusals_leave_the_values_around_them_whole));
