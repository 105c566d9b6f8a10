/* A handle on a cluster whose nodes and clock the test plays. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>

#include <cmocka.h>

#include "client/lib/api/connect.h"
#include "tests/support/played_nodes.h"

enum { KEYS = 30, TIMEOUT_MS = 4000 };

static struct played_world world;
static kvd_client *client;
static char keys[KEYS][8];

static int connect_to_a(void **state)
{
    const kvd_options options = {
        .size = sizeof options, .timeout_ms = TIMEOUT_MS, .secret_file = ""};

    (void)state;
    played_world_init(&world, "abc");
    for (int i = 0; i < KEYS; i++)
        snprintf(keys[i], sizeof keys[i], "k%d", i);
    return environment_connect(&world.environment, "tcp://a", &options, &client);
}

static int close_handle(void **state)
{
    (void)state;
    kvd_close(client);
    return 0;
}

/* Runs one batch on all the keys, and checks that each went to the node that the handle names. */
static void expect_every_key_at_its_owner(void)
{
    kvd_op ops[KEYS];

    for (int i = 0; i < KEYS; i++)
        ops[i] = (kvd_op){.type = KVD_DELETE, .key = keys[i], .key_size = strlen(keys[i])};
    assert_int_equal(kvd_batch(client, ops, KEYS), KVD_OK);
    for (int i = 0; i < KEYS; i++) {
        kvd_node_info info = {.size = sizeof info};
        kvd_node_describe(client, kvd_node_of(client, ops[i].key, ops[i].key_size), &info);
        assert_string_equal(info.name, world.nodes[ops[i].version].name);
    }
}

static void simulated_handle_reaches_every_member(void **state)
{
    (void)state;
    assert_int_equal(kvd_node_count(client), PLAYED_NODES);
    expect_every_key_at_its_owner();
    for (int i = 0; i < PLAYED_NODES; i++)
        assert_int_equal(world.nodes[i].dials, 1);
}

/* The first of the keys that the handle gives to a node. */
static const char *key_of(size_t node)
{
    int i = 0;

    while (kvd_node_of(client, keys[i], strlen(keys[i])) != node)
        i++;
    return keys[i];
}

static kvd_status delete_at(size_t node)
{
    return kvd_delete(client, key_of(node), strlen(key_of(node)));
}

static kvd_status read_at(size_t node)
{
    return kvd_exists(client, key_of(node), strlen(key_of(node)));
}

enum { SLOW_OPS = 20 };

static kvd_op *submit_to(size_t node, kvd_op_type type, kvd_op *op)
{
    static char value[8];

    *op = (kvd_op){
        .type = type, .key = key_of(node), .key_size = strlen(key_of(node)), .value = value};
    kvd_submit(client, &op, 1);
    return op;
}

/* Node a has many gets in hand. Returns once a poll has handed back b's, and kept one for c. */
static kvd_op *leave_a_get_to_gather(void)
{
    static kvd_op ops[SLOW_OPS + 2];
    kvd_op *done;

    expect_every_key_at_its_owner();
    world.nodes[0].silent = true;
    world.nodes[2].op_count = 0;
    for (int i = 0; i <= SLOW_OPS; i++)
        submit_to(i == SLOW_OPS, KVD_GET, &ops[i]);
    kvd_flush(client);
    submit_to(2, KVD_GET, &ops[SLOW_OPS + 1]);
    assert_int_equal(kvd_poll(client, &done, 1, 0), 1);
    assert_int_equal(world.nodes[2].op_count, 0);
    return &ops[SLOW_OPS + 1];
}

static void poll_with_nothing_to_hand_back_sends_every_frame(void **state)
{
    kvd_op *done;

    (void)state;
    leave_a_get_to_gather();
    kvd_poll(client, &done, 1, 0);
    assert_int_equal(world.nodes[2].op_count, 1);
}

static void time_spent_gathering_is_not_the_workers(void **state)
{
    kvd_op other;
    kvd_op *done;

    (void)state;
    kvd_op *gathered = leave_a_get_to_gather();
    world.now_ns += NS_PER_MS;
    submit_to(1, KVD_DELETE, &other);
    assert_int_equal(kvd_poll(client, &done, 1, -1), 1);
    assert_int_equal(world.nodes[2].op_count, 0);

    world.now_ns += 2 * NS_PER_MS * TIMEOUT_MS;
    while (kvd_poll(client, &done, 1, -1) > 0)
        continue;
    assert_int_equal(gathered->status, KVD_OK);
}

static void stream_of_other_operations_holds_no_frame_for_good(void **state)
{
    static kvd_op others[2];
    kvd_op *done = &others[1];

    (void)state;
    leave_a_get_to_gather();
    submit_to(1, KVD_DELETE, &others[0]);
    for (int round = 0; round < 3 * SLOW_OPS && world.nodes[2].op_count == 0; round++) {
        submit_to(1, KVD_DELETE, done);
        assert_int_equal(kvd_poll(client, &done, 1, -1), 1);
    }
    assert_int_equal(world.nodes[2].op_count, 1);
}

static void pass_ms(uint64_t ms)
{
    world.now_ns += ms * NS_PER_MS;
}

static bool error_says(const char *text)
{
    return strstr(kvd_last_error(), text) != NULL;
}

static void restart_with(const char *members)
{
    for (int i = 0; i < PLAYED_NODES; i++)
        played_node_restart(&world.nodes[i], members);
    pass_ms(1000);
}

static void only_a_write_in_doubt_is_said_to_be(void **state)
{
    (void)state;
    expect_every_key_at_its_owner();
    world.nodes[1].silent = world.nodes[2].silent = true;
    assert_int_equal(read_at(2), KVD_TIMEOUT);
    assert_true(error_says("node c: ") && !error_says("effect"));
    assert_int_equal(delete_at(1), KVD_TIMEOUT);
    assert_true(error_says("may or may not have taken effect"));

    assert_int_equal(delete_at(1), KVD_UNAVAILABLE);
    assert_false(error_says("effect"));
    kvd_node_info info = {.size = sizeof info};
    kvd_node_describe(client, 1, &info);
    assert_null(strstr(info.error, "effect"));
}

static void idle_handle_does_not_trust_an_old_dial(void **state)
{
    (void)state;
    world.nodes[1].silent = true;
    assert_int_equal(read_at(1), KVD_UNAVAILABLE);
    assert_ptr_equal(strstr(kvd_last_error(), "node b is down: "), kvd_last_error());

    /* This one fails at once, and leaves a dial behind that will never be answered. */
    pass_ms(100);
    uint64_t before_ns = world.now_ns;
    assert_int_equal(read_at(1), KVD_UNAVAILABLE);
    assert_int_equal(world.now_ns, before_ns);
    assert_int_equal(world.nodes[1].dials, 2);
    played_node_forget_link(&world.nodes[1]);

    world.nodes[1].silent = false;
    pass_ms(TIMEOUT_MS / 2);
    assert_int_equal(read_at(1), KVD_OK);
}

static void handle_follows_a_restart_with_other_members(void **state)
{
    (void)state;
    expect_every_key_at_its_owner();
    restart_with("ab");
    expect_every_key_at_its_owner();
    assert_int_equal(kvd_node_count(client), 2);
    restart_with("a");
    assert_int_equal(kvd_ping(client, 0), KVD_OK);
    assert_int_equal(kvd_node_count(client), 1);
    restart_with("abc");
    expect_every_key_at_its_owner();
    assert_int_equal(kvd_node_count(client), 3);
}

static void one_node_with_another_list_moves_no_keys(void **state)
{
    (void)state;
    expect_every_key_at_its_owner();
    played_node_restart(&world.nodes[0], "a");
    pass_ms(1000);
    assert_int_equal(delete_at(0), KVD_WRONG_OWNER);
    assert_int_equal(kvd_node_count(client), PLAYED_NODES);
    assert_int_equal(delete_at(1), KVD_OK);
}

static void scan_starts_again_when_the_members_change(void **state)
{
    kvd_scan *all;
    kvd_scan *of_c;
    kvd_key key;

    (void)state;
    world.nodes[1].down = true;
    assert_int_equal(kvd_scan_open(client, "", 0, &all), KVD_OK);
    assert_int_equal(kvd_scan_open_node(client, 2, "", 0, &of_c), KVD_OK);
    assert_int_equal(kvd_scan_next(all, &key), KVD_UNAVAILABLE);
    world.nodes[1].down = false;
    restart_with("ab");
    assert_int_equal(kvd_ping(client, 0), KVD_OK);

    assert_int_equal(kvd_scan_next(all, &key), KVD_UNAVAILABLE);
    assert_true(error_says("members changed"));
    world.nodes[0].op_count = 0;
    assert_int_equal(kvd_scan_next(all, &key), KVD_NOT_FOUND);
    assert_int_equal(world.nodes[0].op_count, PLAYED_WORKERS);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(kvd_scan_next(of_c, &key), KVD_UNAVAILABLE);
        assert_true(error_says("node c is no longer a member"));
    }
    kvd_scan_close(all);
    kvd_scan_close(of_c);
}

static void scan_of_one_node_and_clear_pass_a_node_that_is_down(void **state)
{
    kvd_scan *scan;
    kvd_key key;

    (void)state;
    world.nodes[1].down = true;
    assert_int_equal(kvd_scan_open_node(client, PLAYED_NODES, "", 0, &scan), KVD_INVALID);
    assert_null(scan);
    assert_int_equal(kvd_scan_open_node(client, 2, "", 0, &scan), KVD_OK);
    assert_int_equal(kvd_scan_next(scan, &key), KVD_NOT_FOUND);
    kvd_scan_close(scan);
    assert_int_equal(world.nodes[0].op_count, 0);
    assert_int_equal(world.nodes[2].op_count, PLAYED_WORKERS);

    assert_int_equal(kvd_clear(client, "", 0, NULL), KVD_UNAVAILABLE);
    assert_true(error_says("node b is down"));
    assert_int_equal(world.nodes[2].op_count, 2 * PLAYED_WORKERS);
}

static void count_of_available_keys_stops_at_a_node_that_is_down_or_hung(void **state)
{
    const size_t owners[] = {0, 0, 1, 0, 2, 0};
    kvd_key list[COUNT_OF(owners)];
    kvd_status stopped_by;
    size_t present;

    (void)state;
    for (size_t i = 0; i < COUNT_OF(owners); i++)
        list[i] = (kvd_key){key_of(owners[i]), strlen(key_of(owners[i]))};
    assert_int_equal(kvd_count_available(client, list, 6, &present, &stopped_by), KVD_OK);
    assert_true(present == 6 && stopped_by == KVD_OK);
    world.nodes[2].silent = true;
    assert_int_equal(kvd_count_available(client, list, 6, &present, &stopped_by), KVD_OK);
    assert_true(present == 4 && stopped_by == KVD_TIMEOUT);
    world.nodes[1].down = true;
    assert_int_equal(kvd_count_available(client, list, 6, &present, NULL), KVD_OK);
    assert_int_equal(present, 2);
    assert_int_equal(kvd_count_prefix(client, list, 6, &present), KVD_UNAVAILABLE);

    list[1].size = 0;
    assert_int_equal(kvd_count_available(client, list, 6, &present, NULL), KVD_INVALID);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, connect_to_a, close_handle)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(simulated_handle_reaches_every_member),
        TEST(poll_with_nothing_to_hand_back_sends_every_frame),
        TEST(stream_of_other_operations_holds_no_frame_for_good),
        TEST(time_spent_gathering_is_not_the_workers),
        TEST(only_a_write_in_doubt_is_said_to_be),
        TEST(idle_handle_does_not_trust_an_old_dial),
        TEST(handle_follows_a_restart_with_other_members),
        TEST(one_node_with_another_list_moves_no_keys),
        TEST(scan_starts_again_when_the_members_change),
        TEST(scan_of_one_node_and_clear_pass_a_node_that_is_down),
        TEST(count_of_available_keys_stops_at_a_node_that_is_down_or_hung),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
