/* A real server stops cleanly under a real session, over shared memory and over TCP. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/un.h>
#include <unistd.h>

#include "client/lib/session/session.h"
#include "daemon/link/shm/session.h"
#include "daemon/link/tcp/session.h"
#include "proto/base/clock.h"

enum { LARGE = 8 << 10, HUGE = 4 << 20 /* more than a session's staging buffer */ };

static struct rig {
    struct server *server;
    struct session_group group;
    struct session_sink sink;
    struct client_session *session;
    size_t in_doubt; /* operations that came back with any reach but REACH_NOWHERE */
    bool ended;
} rig;

static uint8_t value[HUGE];

static void complete(struct session_sink *sink, struct op_queue *ops, size_t count)
{
    (void)sink;
    (void)count;
    op_queue_init(ops);
}

static void abandon(struct session_sink *sink, kvd_op *op, enum op_reach reach)
{
    (void)sink;
    (void)op;
    rig.in_doubt += reach != REACH_NOWHERE;
}

static enum status admit(struct session_sink *sink, const struct dialed *connection,
                         struct error *err)
{
    (void)sink;
    (void)connection;
    (void)err;
    return STATUS_OK;
}

static void ended(struct session_sink *sink, const struct session_end *end)
{
    (void)sink;
    (void)end;
    rig.ended = true;
}

static bool watch(struct session_sink *sink, int fd, uint32_t before, uint32_t events)
{
    (void)sink;
    (void)fd;
    (void)before;
    (void)events;
    return true;
}

static void start_shm_session(void *fd)
{
    shm_session_start(rig.server, *(int *)fd);
}

static void connect_over(enum transport transport)
{
    struct sockaddr_in tcp = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr_un shm = {.sun_family = AF_UNIX};
    char directory[] = "/tmp/kvd-test-XXXXXX";
    char address[sizeof shm.sun_path];
    struct target target = {0};
    struct error err;
    int listener;

    assert_non_null(mkdtemp(directory));
    if (transport == TRANSPORT_TCP) {
        listener = socket(AF_INET, SOCK_STREAM, 0);
        assert_int_equal(bind(listener, (struct sockaddr *)&tcp, sizeof tcp), 0);
        getsockname(listener, (struct sockaddr *)&tcp, &(socklen_t){sizeof tcp});
        snprintf(address, sizeof address, "tcp://127.0.0.1:%u", ntohs(tcp.sin_port));
    } else {
        listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
        snprintf(address, sizeof address, "%s/socket", directory);
        memcpy(shm.sun_path, address, sizeof address);
        assert_int_equal(bind(listener, (struct sockaddr *)&shm, sizeof shm), 0);
    }
    assert_int_equal(listen(listener, 1), 0);
    assert_int_equal(address_parse(address, &target.address, &err), STATUS_OK);
    assert_int_equal(client_session_open(&rig.group, &rig.sink, &target, &rig.session, &err), 0);

    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK);
    if (transport == TRANSPORT_TCP)
        tcp_session_start(rig.server->workers[0], NULL, fd, "the test");
    else
        loop_call(&rig.server->control, start_shm_session, &fd);
    close(listener);
    unlink(shm.sun_path);
    rmdir(directory);
}

static void submit(kvd_op *op, kvd_op_type type, void *bytes, size_t size)
{
    *op = (kvd_op){.type = type, .key = "k", .key_size = 1, .value = bytes, .size = size};
    assert_int_equal(client_session_submit(rig.session, &op, 1), 1);
}

static void turn(void)
{
    client_session_send(rig.session, SEND_ALL);
    client_session_receive(rig.session, true);
    sched_yield();
}

static void finish(void)
{
    while (client_session_is_busy(rig.session))
        turn();
}

static void open_rig(enum transport transport)
{
    struct server_config config = {.cluster = "test",
                                   .memory = 64 << 20,
                                   .workers = 1,
                                   .max_sessions = 1,
                                   .sessions_memory = 16 << 20};
    struct error err;
    kvd_op op;

    rig = (struct rig){
        .sink = {complete, abandon, admit, ended, watch},
        .group = {.timeout_ns = 60 * NS_PER_S, .buffers = buffers_open(), .wanted = SIZE_MAX}};
    assert_int_equal(members_add(&config.members, "node", &err), STATUS_OK);
    assert_int_equal(server_open(&config, &rig.server, &err), STATUS_OK);
    assert_int_equal(server_start(rig.server, &err), STATUS_OK);
    connect_over(transport);
    memset(value, 'v', sizeof value);
    submit(&op, KVD_PUT, value, HUGE);
    finish();
    assert_int_equal(op.status, KVD_OK);
}

/* Returns how many puts the server has run, beside open_rig()'s. */
static uint64_t close_rig(void)
{
    server_stop(rig.server);

    uint64_t puts = counter_read(&rig.server->workers[0]->counters.puts);
    server_close(rig.server);
    client_session_close(rig.session, false);
    buffers_close(rig.group.buffers, false);
    assert_int_equal(rig.in_doubt, 0);
    return puts - 1;
}

static void *end_sessions(void *unused)
{
    server_end_sessions(rig.server);
    return unused;
}

static void writes_into_a_closed_session_have_not_run(void **state)
{
    kvd_op ops[4];
    size_t count = 0;

    open_rig(*(enum transport *)*state);
    server_end_sessions(rig.server);
    /* Over TCP the first send draws a reset, and a later one fails before anything is read. */
    for (; count < COUNT_OF(ops) && !rig.ended; count++) {
        submit(&ops[count], count % 2 ? KVD_INCR : KVD_PUT, value, 1);
        client_session_send(rig.session, SEND_ALL);
    }
    finish();
    assert_true(rig.ended);
    for (size_t i = 0; i < count; i++)
        assert_int_equal(ops[i].status, KVD_UNAVAILABLE);
    assert_int_equal(close_rig(), 0);
}

static void large_put_that_is_cut_off_at_any_step_has_a_known_outcome(void **state)
{
    for (uint64_t frames = 0; frames <= 3; frames++) {
        kvd_op op;

        open_rig(*(enum transport *)*state);
        uint64_t before = rig.group.counters.frames_sent;
        submit(&op, KVD_PUT, value, LARGE);
        while (rig.group.counters.frames_sent < before + frames && op.status == KVD_PENDING)
            turn();
        server_end_sessions(rig.server);
        /* A receive that is not thorough sends the commit, and finds no farewell. */
        client_session_receive(rig.session, false);
        finish();
        assert_true(op.status == KVD_OK || op.status == KVD_UNAVAILABLE);
        assert_int_equal(close_rig(), op.status == KVD_OK);
    }
}

static void busy_client_learns_exactly_which_writes_ran(void **state)
{
    static kvd_op ops[256];
    uint64_t stored = 0;
    pthread_t stopper;

    open_rig(*(enum transport *)*state);
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        submit(&ops[i], KVD_PUT, value, i * 16);
    while (ops[0].status == KVD_PENDING)
        turn();
    assert_int_equal(pthread_create(&stopper, NULL, end_sessions, NULL), 0);
    for (size_t i = 0; !rig.ended; i = (i + 1) % COUNT_OF(ops)) {
        if (ops[i].status == KVD_OK) {
            stored++;
            submit(&ops[i], KVD_PUT, value, i * 16);
        }
        if (i % 16 == 0)
            turn();
    }
    pthread_join(stopper, NULL);
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        stored += ops[i].status == KVD_OK;
    assert_int_equal(close_rig(), stored);
}

static void large_get_that_was_answered_finishes(void **state)
{
    static uint8_t copy[HUGE];
    pthread_t stopper;
    kvd_op op;

    open_rig(*(enum transport *)*state);
    memset(copy, 0, sizeof copy);
    submit(&op, KVD_GET, copy, sizeof copy);
    while (op.value_size == 0)
        turn();
    assert_int_equal(pthread_create(&stopper, NULL, end_sessions, NULL), 0);
    /* A server that did not wait would most likely be gone after this. */
    nanosleep(&(struct timespec){.tv_nsec = 20 * NS_PER_MS}, NULL);
    finish();
    pthread_join(stopper, NULL);
    assert_int_equal(op.status, KVD_OK);
    assert_memory_equal(copy, value, sizeof copy);
    close_rig();
}

static enum transport over_shm = TRANSPORT_SHM;
static enum transport over_tcp = TRANSPORT_TCP;

#define TEST(name)                                                                                 \
    cmocka_unit_test_prestate(name, &over_shm), cmocka_unit_test_prestate(name, &over_tcp)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(writes_into_a_closed_session_have_not_run),
        TEST(large_put_that_is_cut_off_at_any_step_has_a_known_outcome),
        TEST(busy_client_learns_exactly_which_writes_ran),
        TEST(large_get_that_was_answered_finishes),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
