/* Submitting and polling, alone and inside an event loop. */
#include "tests/behaviour/suite.h"

#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

/* Waits only in epoll, so a wake-up that goes missing fails the test. */
static size_t next_from_event_loop(int loop, kvd_op **done, size_t capacity)
{
    struct epoll_event event;
    size_t count;

    while ((count = kvd_poll(client, done, capacity, 0)) == 0)
        if (kvd_arm(client))
            assert_int_equal(epoll_wait(loop, &event, 1, PATIENCE_MS / 2), 1);
    return count;
}

/* Each chain puts a value, reads it back, and starts again with another. */
static void run_chains(size_t chains, size_t steps, size_t largest)
{
    int loop = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event readable = {.events = EPOLLIN};
    kvd_op *ops = scratch(chains * sizeof *ops);
    size_t *progress = scratch(chains * sizeof *progress);

    assert_int_equal(epoll_ctl(loop, EPOLL_CTL_ADD, kvd_fd(client), &readable), 0);
    for (size_t i = 0; i < chains; i++) {
        ops[i] = op_on(KVD_PUT, key_of("%zu", i), scratch(largest), 0);
        ops[i].context = &progress[i];
        submit_one(client, &ops[i]);
    }
    while (kvd_pending(client) > 0) {
        kvd_op *done[7];
        size_t count = next_from_event_loop(loop, done, COUNT_OF(done));

        for (size_t i = 0; i < count; i++) {
            kvd_op *op = done[i];
            size_t *step = op->context;

            expect_ok(op->status);
            if (op->type == KVD_PUT) {
                memset(op->value, 0, op->size);
            } else {
                assert_int_equal(op->value_size, op->size);
                assert_true(is_pattern(op->value, op->size, (*step)++));
                op->size = random_below(largest + 1);
                fill_pattern(op->value, op->size, *step);
            }
            op->type = op->type == KVD_PUT ? KVD_GET : KVD_PUT;
            if (*step < steps)
                submit_one(client, op);
        }
    }
    for (size_t i = 0; i < chains; i++)
        assert_int_equal(progress[i], steps);
    close(loop);
}

DEFINE(an_event_loop_is_woken_for_each_lone_reply)
{
    run_chains(1, 1 + rounds(100), SMALL_SIZE);
}

DEFINE(an_event_loop_drives_small_and_large_values)
{
    run_chains(40, 1 + rounds(10), 12000);
}

DEFINE(an_event_loop_drives_values_of_many_moves)
{
    run_chains(2, 3, capped(5 * MIB));
}

/* A poll leaves frames in the ring once it has enough, and nothing signals those again. */
DEFINE(an_event_loop_is_not_put_to_sleep_on_replies_that_it_had_no_room_for)
{
    enum { COUNT = 300 };
    int loop = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event readable = {.events = EPOLLIN};
    kvd_op *ops = scratch(COUNT * sizeof *ops);
    kvd_key key = key_of("value");

    assert_int_equal(epoll_ctl(loop, EPOLL_CTL_ADD, kvd_fd(client), &readable), 0);
    put_pattern(key, 8, 1);
    for (size_t i = 0; i < COUNT; i++) {
        ops[i] = op_on(KVD_GET, key, scratch(8), 8);
        submit_one(client, &ops[i]);
    }
    kvd_flush(client);
    for (size_t i = 0; i < COUNT; i++) {
        kvd_op *done;
        if (kvd_arm(client))
            assert_int_equal(epoll_wait(loop, &readable, 1, PATIENCE_MS / 2), 1);
        assert_int_equal(next_from_event_loop(loop, &done, 1), 1);
        assert_ptr_equal(done, &ops[i]);
        assert_true(done->status == KVD_OK && is_pattern(done->value, 8, 1));
    }
    close(loop);
}

DEFINE(an_idle_handle_does_not_wake_its_loop)
{
    struct pollfd watched = {kvd_fd(client), POLLIN, 0};
    kvd_op *done;
    int wakes = 0;

    put_pattern(key_of("value"), LARGE_SIZE, 1);
    assert_int_equal(kvd_poll(client, &done, 1, -1), 0);
    /* A late signal or acknowledgement may still come, but not for ever. */
    do {
        assert_true(++wakes < 10);
        assert_int_equal(kvd_poll(client, &done, 1, 0), 0);
    } while (!kvd_arm(client) || poll(&watched, 1, 30) > 0);
}

DEFINE(a_deep_pipeline_returns_each_operation_once_and_in_order)
{
    size_t count = rounds(50000);
    kvd_key keys[] = {key_of("a"), key_of("b"), key_of("c")};
    kvd_op *ops = scratch(count * sizeof *ops);
    kvd_op **list = scratch(count * sizeof(kvd_op *));

    for (size_t i = 0; i < count; i++) {
        ops[i] = op_on(KVD_INCR, keys[i % 3], NULL, 0);
        ops[i].number = 1;
        list[i] = &ops[i];
    }
    kvd_submit(client, list, count);
    for (size_t left = count; left > 0;) {
        assert_int_equal(kvd_pending(client), left);
        size_t got = kvd_poll(client, list, 1 + random_below(MIN(count, 300)), -1);

        assert_in_range(got, 1, left);
        for (size_t i = 0; i < got; i++) {
            expect_ok(list[i]->status);
            assert_null(list[i]->context);
            list[i]->context = list;
            assert_int_equal(list[i]->number, (list[i] - ops) / 3 + 1);
        }
        left -= got;
    }
}

DEFINE(a_wrong_operation_comes_back_too)
{
    kvd_op op = op_on(KVD_GET, (kvd_key){"", 0}, NULL, 0);
    kvd_op *done = NULL;

    submit_one(client, &op);
    assert_int_equal(kvd_pending(client), 1);
    assert_int_equal(kvd_arm(client), 0);
    assert_int_equal(kvd_poll(client, &done, 1, 0), 1);
    assert_ptr_equal(done, &op);
    expect(op.status, KVD_INVALID);
    assert_non_null(strstr(kvd_op_error(client, &op), "key"));
}

DEFINE(blocking_calls_follow_submitted_ones_and_leave_them_to_poll)
{
    kvd_key key = key_of("value");
    kvd_op op = op_on(KVD_PUT, key, scratch(LARGE_SIZE), LARGE_SIZE);
    kvd_op *done = NULL;

    fill_pattern(op.value, op.size, 1);
    submit_one(client, &op);
    expect(op.status, KVD_PENDING);
    expect_pattern(key, LARGE_SIZE, 1);
    assert_int_equal(kvd_pending(client), 1);
    assert_int_equal(kvd_poll(client, &done, 1, -1), 1);
    assert_ptr_equal(done, &op);
}

DEFINE(a_flush_sends_without_polling)
{
    kvd_client *other = connect_another(PATIENCE_MS);
    kvd_key key = key_of("value");
    kvd_op op = op_on(KVD_PUT, key, "x", 1);

    expect(kvd_exists(other, KEY(key)), KVD_NOT_FOUND);
    submit_one(other, &op);
    kvd_flush(other);
    for (int ms = 0; kvd_exists(client, KEY(key)) != KVD_OK; ms++, sleep_ms(1))
        assert_true(ms < PATIENCE_MS);
    kvd_close(other);
}

DEFINE(closing_abandons_operations_and_their_memory)
{
    kvd_client *other = connect_another(PATIENCE_MS);
    kvd_key key = key_of("value");
    size_t size = capped(3 * MIB);
    kvd_op ops[6];
    kvd_op *done;

    put_pattern(key, size, 1);
    for (size_t i = 0; i < COUNT_OF(ops); i++) {
        ops[i] = op_on(KVD_GET, key, i % 2 ? scratch(size) : NULL, i % 2 ? size : 0);
        ops[i].flags = i % 2 ? 0 : KVD_ALLOCATE;
        submit_one(other, &ops[i]);
    }
    assert_int_equal(kvd_poll(other, &done, 1, -1), 1);
    if (done->flags)
        kvd_free(done->value);
    kvd_close(other);
    for (size_t i = 1; i < COUNT_OF(ops); i += 2)
        memset(ops[i].value, 0, size);
    expect_pattern(key, size, 1);
    for (size_t i = 1; i < COUNT_OF(ops); i += 2)
        assert_true(is_all(ops[i].value, size, 0));
}

DEFINE(closing_frees_values_that_were_never_handed_back)
{
    kvd_client *other = connect_another(PATIENCE_MS);
    kvd_key key = key_of("value");
    kvd_op op = op_on(KVD_GET, key, NULL, 0);

    put_pattern(key, SMALL_SIZE, 1);
    op.flags = KVD_ALLOCATE;
    submit_one(other, &op);
    for (int ms = 0; op.status == KVD_PENDING && ms < PATIENCE_MS; ms++, sleep_ms(1))
        expect_ok(kvd_exists(other, KEY(key)));
    expect_ok(op.status);
    kvd_close(other);
    assert_null(op.value);
    expect(op.status, KVD_UNAVAILABLE);
}

GROUP(async, NULL, TEST(an_event_loop_is_woken_for_each_lone_reply),
      TEST(an_event_loop_drives_small_and_large_values),
      TEST(an_event_loop_drives_values_of_many_moves),
      TEST(an_event_loop_is_not_put_to_sleep_on_replies_that_it_had_no_room_for),
      TEST(an_idle_handle_does_not_wake_its_loop),
      TEST(a_deep_pipeline_returns_each_operation_once_and_in_order),
      TEST(a_wrong_operation_comes_back_too),
      TEST(blocking_calls_follow_submitted_ones_and_leave_them_to_poll),
      TEST(a_flush_sends_without_polling), TEST(closing_abandons_operations_and_their_memory),
      TEST(closing_frees_values_that_were_never_handed_back));
