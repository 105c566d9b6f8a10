/* The front's waits, on a server with no threads whose two clocks move only when told. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

#include <cmocka.h>

#include "daemon/base/log.h"
#include "daemon/front/engine/front.h"
#include "daemon/front/memcached/memcached.h"
#include "proto/base/clock.h"

enum { HOUR_MS = 3600 * 1000, TURNS = 50 };

/* The budget for buffers is half of sessions.memory, so it has room for one such value. */
#define LARGE_SET "set key 0 0 700000\r\n"
static const struct settings settings = {.memcached_listen.count = 1,
                                         .memcached_max_value = 1 << 20,
                                         .sessions_max = 4,
                                         .sessions_memory = 2 << 20};

static struct service_host host = {.settings = &settings};
static void *service;
static uint64_t now_ns;
static uint64_t unix_ms;
static int hog;    /* has taken the budget */
static int waiter; /* waits for it */

static uint64_t read_now_ns(void)
{
    return now_ns;
}

static uint64_t read_unix_ms(void)
{
    return unix_ms;
}

static void pass(uint64_t ms, int64_t wall_ms)
{
    struct worker *worker = host.server->workers[0];

    now_ns += ms * NS_PER_MS;
    unix_ms += (uint64_t)wall_ms;
    for (int i = 0; i < TURNS; i++) {
        worker_turn(worker, now_ns, unix_ms);
        loop_run_watches(&worker->loop, 0);
    }
}

static void say(int fd, const char *text)
{
    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
    pass(0, 0);
}

static const char *heard(int fd)
{
    static char text[4096];
    ssize_t size = read(fd, text, sizeof text - 1);

    text[MAX(size, 0)] = '\0';
    return size == 0 ? "<closed>" : text;
}

static int connect_and_say(const char *text)
{
    int ends[2];

    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    front_adopt(memcached_front(service), ends[1], "a test", "127.0.0.1:11211");
    say(ends[0], text);
    return ends[0];
}

static int start(void **state)
{
    struct server_config config = {.memory = 4 << 20,
                                   .workers = 1,
                                   .max_sessions = 4,
                                   .sessions_memory = 4 << 20,
                                   .now_ns = read_now_ns,
                                   .unix_ms = read_unix_ms};
    struct error err;

    (void)state;
    log_set_level(LOG_LEVEL_ERROR);
    now_ns = NS_PER_S;
    unix_ms = UINT64_C(1800000000000);
    assert_int_equal(members_add(&config.members, "node", &err), STATUS_OK);
    assert_int_equal(server_open(&config, &host.server, &err), STATUS_OK);
    assert_int_equal(memcached_service.open(&host, &service, &err), STATUS_OK);
    hog = connect_and_say(LARGE_SET);
    waiter = connect_and_say(LARGE_SET);
    return 0;
}

static int stop(void **state)
{
    struct error err;

    (void)state;
    close(hog);
    close(waiter);
    memcached_service.stop(service);
    server_end_sessions(host.server);
    memcached_service.close(service, &err);
    server_close(host.server);
    return 0;
}

static void step_forward_ends_no_wait(void **state)
{
    (void)state;
    pass(100, HOUR_MS);
    pass(100, 100);
    assert_string_equal(heard(hog), "");
    assert_string_equal(heard(waiter), "");

    int observer = connect_and_say("stats conns\r\n");
    assert_null(strstr(heard(observer), "secs_since_last_cmd 3600"));
    close(observer);
}

static void step_back_does_not_shelter_a_stalled_client(void **state)
{
    (void)state;
    pass(1000, -HOUR_MS);
    assert_string_equal(heard(hog), "");
    pass(1100, 1100);
    assert_string_equal(heard(hog), "<closed>");
}

static void step_back_does_not_prolong_a_wait_for_memory(void **state)
{
    (void)state;
    pass(0, -HOUR_MS);
    for (int second = 0; second < 10; second++) {
        assert_string_equal(heard(waiter), "");
        say(hog, "x");
        pass(1000, 1000);
    }
    assert_string_equal(heard(waiter), "SERVER_ERROR out of memory storing object\r\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(step_forward_ends_no_wait, start, stop),
        cmocka_unit_test_setup_teardown(step_back_does_not_shelter_a_stalled_client, start, stop),
        cmocka_unit_test_setup_teardown(step_back_does_not_prolong_a_wait_for_memory, start, stop),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
