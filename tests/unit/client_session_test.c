/* A session by itself, with no handle or router, as an event loop would own it. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "client/lib/session/session.h"
#include "tests/support/played_nodes.h"

enum { MOST_BACK = 256, TIMEOUT_MS = 100 };

static struct owner {
    struct played_world world;
    struct session_group group;
    struct session_sink sink;
    struct client_session *session;
    enum status verdict; /* on the welcome */
    size_t completed;
    size_t abandoned;
    kvd_op *back[MOST_BACK]; /* in the order in which they came */
    enum op_reach reach[MOST_BACK];
    struct error cause;
} owner;

static struct played_node *const node = &owner.world.nodes[1];

static void complete(struct session_sink *sink, struct op_queue *ops, size_t count)
{
    (void)sink;
    for (kvd_op *op; (op = op_queue_pop(ops)); count--)
        owner.back[owner.completed++ + owner.abandoned] = op;
    assert_int_equal(count, 0);
}

static void abandon(struct session_sink *sink, kvd_op *op, enum op_reach reach)
{
    (void)sink;
    owner.reach[owner.completed + owner.abandoned] = reach;
    owner.back[owner.completed + owner.abandoned++] = op;
}

static enum status admit(struct session_sink *sink, const struct dialed *connection,
                         struct error *err)
{
    (void)sink;
    assert_int_equal(connection->welcome.workers, PLAYED_WORKERS);
    return owner.verdict == STATUS_OK ? STATUS_OK : FAIL(err, owner.verdict, "not that one");
}

static void ended(struct session_sink *sink, const struct session_end *end)
{
    (void)sink;
    assert_int_equal(owner.cause.status, STATUS_OK);
    owner.cause = end->cause;
}

static int open_session(void **state)
{
    struct error err;

    (void)state;
    owner = (struct owner){.sink = {complete, abandon, admit, ended, NULL},
                           .group = {.environment = &owner.world.environment,
                                     .timeout_ns = TIMEOUT_MS * NS_PER_MS,
                                     .buffers = buffers_open(),
                                     .wanted = SIZE_MAX}};
    played_world_init(&owner.world, "abc");
    node->silent = true;
    return client_session_open(&owner.group, &owner.sink, &(struct target){.name = "b"},
                               &owner.session, &err);
}

static int close_session(void **state)
{
    (void)state;
    client_session_close(owner.session, false);
    buffers_close(owner.group.buffers, false);
    return owner.world.waits != 0 || node->link != NULL;
}

/* Turns the loop until the session would sleep, and returns when it wants to wake. */
static uint64_t settle(void)
{
    uint64_t due_ns;
    uint64_t sent;

    /* A played node has no descriptor to turn readable, and answers a frame at once. */
    do {
        sent = owner.group.counters.frames_sent;
        due_ns = client_session_arm(owner.session);
        client_session_disarm(owner.session);
    } while (due_ns == 0 || sent != owner.group.counters.frames_sent);
    return due_ns;
}

static void submit(kvd_op *op)
{
    assert_int_equal(client_session_submit(owner.session, &op, 1), 1);
}

static void expect_abandoned(size_t place, const kvd_op *op, enum op_reach reach, kvd_status status)
{
    assert_ptr_equal(owner.back[place], op);
    assert_int_equal(owner.reach[place], reach);
    assert_int_equal(op->status, status);
}

static void calls_wait_for_the_dial_and_are_pipelined_to_their_worker(void **state)
{
    static struct call calls[100];

    (void)state;
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        calls[i] = (struct call){.worker = 1,
                                 .request = {.code = OP_PING, .options = OP_NUMBER, .number = i}};
        client_session_submit_call(owner.session, &calls[i]);
    }
    settle();
    assert_true(client_session_is_busy(owner.session));
    assert_int_equal(node->op_count, 0);

    node->silent = false;
    assert_int_equal(settle(), NEVER);
    assert_false(client_session_is_busy(owner.session));
    assert_int_equal(owner.completed, COUNT_OF(calls));
    assert_int_equal(owner.group.counters.frames_sent, 2);
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        assert_ptr_equal(owner.back[i], &calls[i].op);
        assert_int_equal(calls[i].op.status, KVD_OK);
        assert_int_equal(calls[i].reply.number, i);
        assert_int_equal(node->ops[i].worker, 1);
    }
}

static void call_can_follow_its_key_to_a_worker(void **state)
{
    /* The keys' hashes have their top bits clear and set. */
    struct call calls[] = {
        {.worker = CALL_OWNER_OF_KEY, .request = {.code = OP_STAT, .key = bytes_of("greeting", 8)}},
        {.worker = CALL_OWNER_OF_KEY, .request = {.code = OP_STAT, .key = bytes_of("key", 3)}}};

    (void)state;
    node->silent = false;
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        client_session_submit_call(owner.session, &calls[i]);
        settle();
        assert_int_equal(calls[i].op.status, KVD_OK);
        assert_int_equal(node->ops[i].worker, i);
    }
}

static void broken_session_says_how_far_each_operation_came_in_their_order(void **state)
{
    static uint8_t large[PLAYED_LARGE];
    const kvd_op on_key = {.key = "k", .key_size = 1, .value = large};
    kvd_op ops[] = {on_key, on_key, on_key, on_key, on_key, on_key};
    const uint16_t types[] = {KVD_GET, KVD_PUT, KVD_GET, KVD_GET, KVD_PUT, KVD_DELETE};
    const size_t sizes[] = {sizeof large, 1, sizeof large, 1, sizeof large, 0};

    (void)state;
    for (size_t i = 0; i < COUNT_OF(ops); i++) {
        ops[i].type = types[i];
        ops[i].size = sizes[i];
    }
    node->silent = false;
    submit(&ops[0]);
    settle();
    node->silent = true;
    for (size_t i = 1; i < COUNT_OF(ops); i++)
        submit(&ops[i]);
    settle();
    node->down = true;
    assert_int_equal(settle(), NEVER);

    assert_int_equal(owner.cause.status, STATUS_UNAVAILABLE);
    assert_int_equal(owner.abandoned, COUNT_OF(ops));
    expect_abandoned(0, &ops[0], REACH_ANSWERED, KVD_UNAVAILABLE);
    expect_abandoned(1, &ops[1], REACH_NODE, KVD_OUTCOME_UNKNOWN);
    expect_abandoned(2, &ops[2], REACH_NODE, KVD_UNAVAILABLE);
    expect_abandoned(3, &ops[3], REACH_NODE, KVD_UNAVAILABLE);
    expect_abandoned(4, &ops[4], REACH_NOWHERE, KVD_UNAVAILABLE);
    expect_abandoned(5, &ops[5], REACH_NOWHERE, KVD_UNAVAILABLE);
    assert_int_equal(client_session_submit(owner.session, (kvd_op *[]){&ops[1]}, 1), 0);
}

static void dial_that_gets_no_answer_ends_at_its_deadline(void **state)
{
    kvd_op op = {.type = KVD_DELETE, .key = "k", .key_size = 1};
    uint64_t start_ns = owner.world.now_ns;

    (void)state;
    submit(&op);
    owner.world.now_ns = settle();
    assert_int_equal(owner.world.now_ns - start_ns, TIMEOUT_MS * NS_PER_MS);
    assert_int_equal(settle(), NEVER);
    expect_abandoned(0, &op, REACH_NOWHERE, KVD_UNAVAILABLE);
    assert_non_null(strstr(owner.cause.text, "no answer in time"));
}

static void nothing_leaves_for_a_node_that_the_owner_refuses(void **state)
{
    kvd_op op = {.type = KVD_DELETE, .key = "k", .key_size = 1};

    (void)state;
    owner.verdict = STATUS_WRONG_OWNER;
    submit(&op);
    node->silent = false;
    settle();
    expect_abandoned(0, &op, REACH_NOWHERE, KVD_WRONG_OWNER);
    assert_int_equal(owner.cause.status, STATUS_WRONG_OWNER);
    assert_int_equal(node->op_count, 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_session, close_session)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(calls_wait_for_the_dial_and_are_pipelined_to_their_worker),
        TEST(call_can_follow_its_key_to_a_worker),
        TEST(broken_session_says_how_far_each_operation_came_in_their_order),
        TEST(dial_that_gets_no_answer_ends_at_its_deadline),
        TEST(nothing_leaves_for_a_node_that_the_owner_refuses),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
