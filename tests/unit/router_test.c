/* A handle on a cluster whose nodes and clock the test plays. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>

#include <cmocka.h>

#include "client/lib/api/connect.h"
#include "tests/support/played_nodes.h"

enum { KEYS = 30, TIMEOUT_MS = 1000 };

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

#define TEST(name) cmocka_unit_test_setup_teardown(name, connect_to_a, close_handle)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(simulated_handle_reaches_every_member),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
