/* The life of allocated and registered buffers. */
#include "tests/behaviour/memory.h"

DEFINE(an_allocated_buffer_needs_no_staging)
{
    struct memory memory = memory_make(ALLOCATED, LARGE_SIZE);
    kvd_key key = key_of("value");
    size_t size;

    expect_ok(kvd_put(client, KEY(key), memory.data, LARGE_SIZE, NULL));
    expect_ok(kvd_get(client, KEY(key), memory.data, LARGE_SIZE, &size));
    assert_int_equal(client_counter("bytes_staged"), 0);
    assert_int_equal(client_counter("bytes_direct"), 2 * LARGE_SIZE);
}

DEFINE(a_shared_buffer_needs_no_staging_and_outlives_its_first_handle)
{
    kvd_client *first = connect_another(0);
    kvd_key key = key_of("value");
    void *whole;
    size_t size;

    expect_ok(kvd_buffer_alloc(first, 2 * (size_t)LARGE_SIZE, &whole));
    uint8_t *half = (uint8_t *)whole + LARGE_SIZE;
    expect_ok(kvd_buffer_register(client, half, LARGE_SIZE));
    fill_pattern(whole, LARGE_SIZE, 7);
    expect_ok(kvd_put(first, KEY(key), whole, LARGE_SIZE, NULL));
    kvd_close(first);

    expect_ok(kvd_get(client, KEY(key), half, LARGE_SIZE, &size));
    assert_true(is_pattern(half, LARGE_SIZE, 7));
    assert_int_equal(client_counter("bytes_direct"), LARGE_SIZE);
    expect_ok(kvd_buffer_release(client, half));
}

DEFINE(a_buffer_in_use_cannot_be_released)
{
    struct memory memory = memory_make(KIND, LARGE_SIZE);
    kvd_op op = op_on(KVD_PUT, key_of("value"), memory.data, LARGE_SIZE);

    submit_one(client, &op);
    expect(kvd_buffer_release(client, memory.data), KVD_INVALID);
    drain(client);
    expect_ok(op.status);
    expect_ok(kvd_buffer_wait(client, memory.data + 1, 0));
    expect_ok(kvd_buffer_release(client, memory.data));
    expect(kvd_buffer_release(client, memory.data), KVD_INVALID);
}

DEFINE(wrong_buffers_are_refused)
{
    struct memory memory = memory_make(REGISTERED, LARGE_SIZE);
    void *buffer;

    expect(kvd_buffer_alloc(client, 0, &buffer), KVD_INVALID);
    assert_int_not_equal(kvd_buffer_alloc(client, SIZE_MAX, &buffer), KVD_OK);
    expect(kvd_buffer_alloc_gpu(client, -1, 1, &buffer), KVD_INVALID);
    expect(kvd_buffer_alloc_gpu(client, 63, 1, &buffer), KVD_UNSUPPORTED);
    expect_error_mentions("no GPU");
    expect(kvd_buffer_register(client, NULL, 1), KVD_INVALID);
    expect(kvd_buffer_register(client, memory.data + 1, 10), KVD_INVALID);
    expect(kvd_buffer_register(client, memory.data - 1, 10), KVD_INVALID);
    expect(kvd_buffer_release(client, memory.data + 1), KVD_INVALID);
}

DEFINE(a_value_may_run_past_the_end_of_a_registration)
{
    uint8_t *data = scratch(LARGE_SIZE);
    kvd_key key = key_of("value");
    size_t size;

    expect_ok(kvd_buffer_register(client, data, LARGE_SIZE / 2));
    put_pattern(key, LARGE_SIZE, 1);
    expect_ok(kvd_get(client, KEY(key), data, LARGE_SIZE, &size));
    assert_true(is_pattern(data, LARGE_SIZE, 1));
}

DEFINE(a_buffer_inside_a_value_in_use_cannot_be_released)
{
    uint8_t *data = scratch(LARGE_SIZE);
    uint8_t *inner = data + LARGE_SIZE / 2;
    kvd_op op = op_on(KVD_PUT, key_of("value"), data, LARGE_SIZE);

    expect_ok(kvd_buffer_register(client, inner, LARGE_SIZE / 4));
    submit_one(client, &op);
    kvd_status while_in_use = kvd_buffer_release(client, inner);
    drain(client);
    expect(while_in_use, KVD_INVALID);
    expect_ok(kvd_buffer_release(client, inner));
}

/* A new buffer tends to get the last one's address, and must not get its pages. */
DEFINE(buffers_come_and_go_at_the_same_address)
{
    kvd_key key = key_of("value");

    for (size_t round = 0; round < 3 + rounds(40); round++) {
        void *buffer;

        expect_ok(kvd_buffer_alloc(client, LARGE_SIZE, &buffer));
        fill_pattern(buffer, LARGE_SIZE, round);
        expect_ok(kvd_put(client, KEY(key), buffer, LARGE_SIZE, NULL));
        expect_ok(kvd_buffer_release(client, buffer));
        expect_pattern(key, LARGE_SIZE, round);
    }
}

DEFINE(each_piece_may_have_a_buffer_of_its_own)
{
    enum { SIZE = 5000 };
    size_t count = MIN(1 + rounds(100), KVD_MAX_PIECES);
    kvd_piece pieces[KVD_MAX_PIECES];
    kvd_key key = key_of("value");
    size_t size;

    for (size_t i = 0; i < count; i++)
        pieces[i] = (kvd_piece){memory_make(ALLOCATED, SIZE).data, SIZE};
    put_pattern(key, count * SIZE, 1);
    expect_ok(kvd_getv(client, KEY(key), pieces, count, &size));
    expect_ok(kvd_putv(client, KEY(key_of("copy")), pieces, count, NULL));
    expect_pattern(key_of("copy"), count * SIZE, 1);
}

/* In a cluster, only the handle's own node is reached through shared memory. */
static kvd_key key_over_shared_memory(void)
{
    for (size_t i = 0;; i++) {
        kvd_key key = key_of("%zu", i);
        kvd_node_info info = {.size = sizeof info};

        assert_true(i < 1000);
        expect(kvd_exists(client, KEY(key)), KVD_NOT_FOUND);
        expect_ok(kvd_node_describe(client, kvd_node_of(client, KEY(key)), &info));
        if (strcmp(info.transport, "shm") == 0)
            return key;
    }
}

/* Shared memory maps a value's buffers one by one, and no reply frame comes meanwhile. */
DEFINE(sharing_buffers_counts_as_progress)
{
    enum { COUNT = 100, SIZE = 5000, TIMEOUT_MS = 1000 };
    kvd_piece pieces[COUNT];
    kvd_op *done;

    if (strcmp(kvd_transport(client), "shm") != 0) {
        print_message("only shared memory asks kvd to map each buffer\n");
        skip();
    }
    kvd_key key = key_over_shared_memory();
    kvd_op op = op_on(KVD_PUT, key, NULL, 0);
    kvd_client *handle = connect_another(TIMEOUT_MS);

    /* The put must not be waiting for its session or its lane when the sleeps begin. */
    expect(kvd_exists(handle, KEY(key)), KVD_NOT_FOUND);
    for (size_t i = 0; i < COUNT; i++) {
        pieces[i].size = SIZE;
        expect_ok(kvd_buffer_alloc(handle, SIZE, &pieces[i].data));
    }
    op.pieces = pieces;
    op.piece_count = COUNT;
    submit_one(handle, &op);
    for (int i = 0; i < 2 && kvd_poll(handle, &done, 1, 0) == 0; i++)
        sleep_ms(TIMEOUT_MS + 50);
    drain(handle);
    kvd_close(handle);
    expect_ok(op.status);
}

GROUP(buffers, NULL, TEST(an_allocated_buffer_needs_no_staging),
      TEST(a_shared_buffer_needs_no_staging_and_outlives_its_first_handle),
      TEST_IN(ALLOCATED, a_buffer_in_use_cannot_be_released),
      TEST_IN(REGISTERED, a_buffer_in_use_cannot_be_released), TEST(wrong_buffers_are_refused),
      TEST(a_value_may_run_past_the_end_of_a_registration),
      TEST(a_buffer_inside_a_value_in_use_cannot_be_released),
      TEST(buffers_come_and_go_at_the_same_address), TEST(each_piece_may_have_a_buffer_of_its_own),
      TEST(sharing_buffers_counts_as_progress));
