/* Children of a process that has a handle: those that behave, and those that are killed. */
#include "tests/behaviour/memory.h"

#include <inttypes.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static void expect_exit(pid_t child, int wanted)
{
    int status;

    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, wanted);
}

DEFINE(a_child_closes_its_copy_and_connects_anew)
{
    struct memory memory = memory_make(ALLOCATED, LARGE_SIZE);
    kvd_key key = key_of("value");
    kvd_key from_child = key_of("child");
    kvd_op get = op_on(KVD_GET, key, memory.data, memory.size);

    put_pattern(key, LARGE_SIZE, 1);
    submit_one(client, &get);
    kvd_flush(client);
    pid_t child = fork();
    if (child == 0) {
        kvd_close(client);
        _exit(kvd_connect(NULL, NULL, &client) || kvd_put(client, KEY(from_child), "x", 1, NULL));
    }
    expect_exit(child, 0);
    drain(client);
    expect_ok(get.status);
    assert_true(is_pattern(memory.data, LARGE_SIZE, 1));
    expect_ok(kvd_exists(client, KEY(from_child)));
    expect_pattern(key, LARGE_SIZE, 1);
    assert_int_equal(client_counter("reconnects"), 0);
}

GROUP(fork, NULL, TEST(a_child_closes_its_copy_and_connects_anew));

/* Overwrites and reads the key for ever, with values whose seed is their first bytes. */
static void work_until_killed(kvd_key key, size_t size, bool allocated, int started)
{
    void *value = scratch(size);
    size_t got;

    kvd_close(client);
    (void)!write(started, "", 1);
    alarm(PATIENCE_MS / 1000);
    if (kvd_connect(NULL, NULL, &client) || (allocated && kvd_buffer_alloc(client, size, &value)))
        _exit(1);
    for (uint64_t seed = 1;; seed++) {
        fill_pattern(value, size, seed);
        if (kvd_put(client, KEY(key), value, size, NULL) ||
            kvd_get(client, KEY(key), value, size, &got))
            _exit(1);
    }
}

static void kill_a_worker_after(unsigned us, kvd_key key, size_t size, bool allocated)
{
    int started[2];
    char byte;

    assert_int_equal(pipe(started), 0);
    pid_t child = fork();
    if (child == 0)
        work_until_killed(key, size, allocated, started[1]);
    assert_int_equal(read(started[0], &byte, 1), 1);
    usleep(us);
    kill(child, SIGKILL);
    expect_exit(child, SIGKILL);
    close(started[0]);
    close(started[1]);
}

static void expect_nothing_left_behind(void)
{
    await_server_counter("sessions", 1);
    await_server_counter("pins", 0);
    expect_ok(kvd_clear(client, KEY(key_of("%s", "")), NULL));
    await_server_counter("memory_extents", 0);
    await_server_counter("gpu_used", 0);
}

static void kill_workers(kvd_key key, size_t size)
{
    void *value = scratch(size);
    uint64_t seed;

    for (size_t round = 0; round < rounds(16); round++) {
        kill_a_worker_after(random_below(round % 4 ? 40000 : 2000), key, size, round % 2);
        expect_ok(kvd_get(client, KEY(key), value, size, &size));
        memcpy(&seed, value, sizeof seed);
        assert_true(is_pattern(value, size, seed));
    }
}

static uint64_t await_session_bytes_of_at_most(uint64_t most)
{
    uint64_t bytes;

    for (int ms = 0; (bytes = server_counter("sessions_memory")) > most; ms++, sleep_ms(1))
        if (ms == PATIENCE_MS)
            fail_msg("sessions_memory stays at %" PRIu64 ", above %" PRIu64, bytes, most);
    return bytes;
}

DEFINE(clients_killed_at_any_moment_leave_nothing)
{
    enum { MOST_PASSES = 4 };
    size_t size = capped(5 * MIB);
    kvd_key key = key_of("value");

    put_pattern(key, size, 0);
    expect_pattern(key, size, 0);
    await_server_counter("sessions", 1);

    /*
     * An earlier client's session gives its memory back some time after it has stopped counting.
     * So if the figure falls, the first one was too high, and another pass must end where it began.
     */
    uint64_t bytes = server_counter("sessions_memory");
    for (uint64_t pass = 0, before = 0; bytes != before; pass++) {
        assert_true(pass < MOST_PASSES);
        before = bytes;
        kill_workers(key, size);
        bytes = await_session_bytes_of_at_most(before);
    }
    expect_nothing_left_behind();
}

DEFINE(a_put_that_is_cut_off_leaves_the_old_value)
{
    size_t size = capped(9 * MIB);
    kvd_client *writer = connect_another(PATIENCE_MS);
    kvd_key key = key_of("value");
    kvd_op put = op_on(KVD_PUT, key, scratch(size), size);

    put_pattern(key, SMALL_SIZE, 1);
    expect_ok(kvd_exists(writer, KEY(key)));
    submit_one(writer, &put);
    kvd_flush(writer);
    for (int ms = 0; server_counter("pins") == 0; ms++, sleep_ms(1))
        assert_true(ms < PATIENCE_MS);
    expect_pattern(key, SMALL_SIZE, 1);
    kvd_close(writer);
    await_server_counter("pins", 0);
    expect_pattern(key, SMALL_SIZE, 1);
    expect_nothing_left_behind();
}

GROUP(abandoned, "an empty kvd that nobody else uses",
      TEST(clients_killed_at_any_moment_leave_nothing),
      TEST(a_put_that_is_cut_off_leaves_the_old_value));
