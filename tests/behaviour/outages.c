/* A daemon that stalls, dies and comes back. */
#include "tests/behaviour/memory.h"

#include <poll.h>

enum { SHORT_TIMEOUT_MS = 300, MINE = 0x5a, LATE_MS = 10000 };

static bool is_outage(kvd_status status)
{
    return status == KVD_TIMEOUT || status == KVD_UNAVAILABLE || status == KVD_OUTCOME_UNKNOWN;
}

/* With so short a timeout, a busy machine can fail any one attempt. */
static void repeat_until_served(const struct memory *memory, kvd_op op)
{
    uint64_t deadline_ns = clock_now_ns() + PATIENCE_MS * NS_PER_MS;

    while (memory_run(memory, &op) != KVD_OK) {
        if (op.status == KVD_BUFFER_LENT)
            expect_ok(kvd_buffer_wait(client, memory->data, PATIENCE_MS));
        else if (!is_outage(op.status) || clock_now_ns() > deadline_ns)
            expect_ok(op.status);
        sleep_ms(5);
    }
}

static kvd_client *patient;

/* Swaps the test's handle for one with a short timeout, and back again. */
static void become_impatient(void)
{
    kvd_options impatient = {.size = sizeof impatient, .timeout_ms = SHORT_TIMEOUT_MS};

    patient = client;
    /* An emulated guest on a busy machine may never get through a handshake in so short a time. */
    while (kvd_connect(NULL, &impatient, &client) != KVD_OK) {
        client = patient;
        impatient.timeout_ms += impatient.timeout_ms / 8;
        assert_true(impatient.timeout_ms < LATE_MS / 2);
    }
}

static void become_patient(void)
{
    kvd_close(client);
    client = patient;
}

/* Lets the operation run for a while, stops the daemon, and sees the operation to its end. */
static void run_into_a_stall(kvd_op *op, int lead_ms)
{
    kvd_op *done;

    if (lead_ms == 0)
        control_daemon("pause");
    submit_one(client, op);
    if (lead_ms > 0) {
        kvd_poll(client, &done, 1, lead_ms);
        control_daemon("pause");
    }
    drain(client);
}

/* The daemon goes on from where it stood, and must leave alone a buffer that is ours again. */
static void stall_a_transfer(const struct memory *memory, kvd_op_type type, int lead_ms)
{
    kvd_key key = key_of("value");
    kvd_op op = op_on(KVD_PUT, key, memory->data, memory->size);
    bool may_be_lent = memory->kind != ORDINARY && memory->kind != GPU_ORDINARY;

    fill_pattern(memory->view, memory->size, 1);
    memory_commit(memory, memory->size);
    repeat_until_served(memory, op);
    op.type = type;
    run_into_a_stall(&op, lead_ms);

    bool lent = op.status == KVD_BUFFER_LENT;
    if (lent) {
        expect(kvd_buffer_wait(client, memory->data, 1), KVD_BUFFER_LENT);
        expect(kvd_buffer_release(client, memory->data), KVD_BUFFER_LENT);
        control_daemon("resume");
        expect_ok(kvd_buffer_wait(client, memory->data, PATIENCE_MS));
    }
    memset(memory->view, MINE, memory->size);
    memory_commit(memory, memory->size);
    control_daemon("resume");
    print_message("after %d ms: %s\n", lead_ms, kvd_strerror(op.status));
    assert_true(lent ? may_be_lent : is_outage(op.status) || (lead_ms > 0 && op.status == KVD_OK));

    kvd_client *impatient = client;
    client = patient;
    await_server_counter("pins", 0);
    expect_pattern(key, memory->size, 1);
    client = impatient;
    memory_fetch(memory, memory->size);
    assert_true(is_all(memory->view, memory->size, MINE));
}

DEFINE(a_buffer_is_left_alone_after_a_timeout)
{
    become_impatient();
    struct memory memory = memory_make(KIND, options.max_size);

    for (size_t round = 0; round < rounds(2); round++) {
        bool under_way = (round + round / 2 + options.seed) % 2;

        stall_a_transfer(&memory, round % 2 ? KVD_PUT : KVD_GET, under_way);
    }
    become_patient();
}

DEFINE(an_event_loop_hears_of_a_timeout)
{
    char buffer[8] = "mine";
    kvd_op get = op_on(KVD_GET, key_of("value"), buffer, sizeof buffer);
    kvd_op *done;

    put_pattern(key_of("value"), sizeof buffer, 1);
    become_impatient();
    struct pollfd watched = {kvd_fd(client), POLLIN, 0};
    struct memory memory = memory_make(ORDINARY, 1);
    repeat_until_served(&memory, op_on(KVD_STAT, key_of("value"), NULL, 0));

    control_daemon("pause");
    uint64_t start_ns = clock_now_ns();
    submit_one(client, &get);
    while (kvd_poll(client, &done, 1, 0) == 0)
        if (kvd_arm(client) && poll(&watched, 1, LATE_MS) == 0)
            break;
    uint64_t waited_ms = (clock_now_ns() - start_ns) / NS_PER_MS;
    control_daemon("resume");
    expect(get.status, KVD_TIMEOUT);
    assert_in_range(waited_ms, SHORT_TIMEOUT_MS - 20, LATE_MS);
    repeat_until_served(&memory, op_on(KVD_STAT, key_of("value"), NULL, 0));
    assert_string_equal(buffer, "mine");
    become_patient();
}

#define CONTROL "control of an empty kvd that nobody else uses"

GROUP(stalled, CONTROL, TEST_ON_HOST(a_buffer_is_left_alone_after_a_timeout),
      TEST(an_event_loop_hears_of_a_timeout));

GROUP(gpu_stalled, CONTROL ", and a GPU",
      TEST_IN(GPU_ORDINARY, a_buffer_is_left_alone_after_a_timeout),
      TEST_IN(GPU_REGISTERED, a_buffer_is_left_alone_after_a_timeout));

DEFINE(a_handle_and_its_buffers_outlive_a_restart)
{
    struct memory memory = memory_make(KIND, LARGE_SIZE);
    kvd_key key = key_of("value");
    kvd_op put = op_on(KVD_PUT, key, memory.data, memory.size);
    int fd = kvd_fd(client);

    expect_ok(memory_run(&memory, &put));
    control_daemon("kill");
    kvd_status while_down = kvd_exists(client, KEY(key));
    control_daemon("start");
    expect(while_down, KVD_UNAVAILABLE);

    fill_pattern(memory.data, memory.size, 2);
    repeat_until_served(&memory, put);
    expect_pattern(key, memory.size, 2);
    assert_int_not_equal(stat_of(key).version, put.version);
    assert_int_equal(client_counter("reconnects"), 1);
    assert_int_equal(kvd_fd(client), fd);
}

DEFINE(a_restart_while_idle_costs_no_operation)
{
    kvd_key key = key_of("value");

    put_pattern(key, SMALL_SIZE, 1);
    control_daemon("kill");
    control_daemon("start");
    sleep_ms(100);
    put_pattern(key, SMALL_SIZE, 2);
    expect_pattern(key, SMALL_SIZE, 2);
}

DEFINE(writes_cut_off_by_a_kill_say_so_and_are_not_repeated)
{
    struct memory memory = memory_make(ALLOCATED, LARGE_SIZE);
    kvd_key key = key_of("value");
    kvd_op ops[] = {op_on(KVD_INCR, key, NULL, 0), op_on(KVD_GET, key, memory.data, memory.size),
                    op_on(KVD_PUT, key, memory.data, memory.size)};

    expect_ok(kvd_incr(client, KEY(key), 1, NULL));
    control_daemon("pause");
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        submit_one(client, &ops[i]);
    kvd_flush(client);
    control_daemon("kill");
    control_daemon("start");
    drain(client);
    expect(ops[0].status, KVD_OUTCOME_UNKNOWN);
    assert_true(is_outage(ops[1].status) || ops[1].status == KVD_NOT_FOUND);
    assert_true(is_outage(ops[2].status) || ops[2].status == KVD_OK);
    repeat_until_served(&memory, op_on(KVD_PUT, key_of("other"), NULL, 0));
    if (ops[2].status != KVD_OK)
        expect(kvd_exists(client, KEY(key)), KVD_NOT_FOUND);
}

DEFINE(a_kill_at_any_moment_ends_every_operation)
{
    enum { KEYS = 8 };
    size_t part = capped(2 * MIB); /* each key's own, since workers copy side by side */
    struct memory memory = memory_make(KIND, KEYS * part);
    kvd_op ops[64];
    kvd_op *done;

    for (size_t round = 0; round < rounds(2); round++) {
        for (size_t i = 0; i < COUNT_OF(ops); i++) {
            size_t key = i / 2 % KEYS;

            ops[i] = op_on(i % 2 ? KVD_GET : KVD_PUT, key_of("%zu", key), memory.data + key * part,
                           key % 2 ? part : SMALL_SIZE);
            submit_one(client, &ops[i]);
        }
        for (size_t finished = random_below(COUNT_OF(ops)); finished > 0; finished--)
            kvd_poll(client, &done, 1, -1);
        control_daemon("kill");
        uint64_t start_ns = clock_now_ns();
        drain(client);
        uint64_t waited_ms = (clock_now_ns() - start_ns) / NS_PER_MS;
        control_daemon("start");
        assert_true(waited_ms < PATIENCE_MS);
        for (size_t i = 0; i < COUNT_OF(ops); i++)
            if (!is_outage(ops[i].status))
                expect_ok(ops[i].status);
        repeat_until_served(&memory, op_on(KVD_PUT, key_of("other"), NULL, 0));
    }
}

GROUP(restarts, CONTROL ", without storage",
      TEST_IN(ORDINARY, a_handle_and_its_buffers_outlive_a_restart),
      TEST_IN(ALLOCATED, a_handle_and_its_buffers_outlive_a_restart),
      TEST(a_restart_while_idle_costs_no_operation),
      TEST(writes_cut_off_by_a_kill_say_so_and_are_not_repeated),
      TEST_IN(ORDINARY, a_kill_at_any_moment_ends_every_operation),
      TEST_IN(ALLOCATED, a_kill_at_any_moment_ends_every_operation));
