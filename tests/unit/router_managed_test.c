/* How a handle routes and repeats operations in a managed cluster. */
#include "tests/unit/router_managed_rig.h"

static void each_lane_is_told_the_epoch_once_and_first(void **state)
{
    (void)state;
    assert_int_equal(kvd_node_count(client), PLAYED_NODES);
    assert_int_equal(world.nodes[B].dials, 0);
    expect_every_key_at_its_primary();
    expect_every_key_at_its_primary();
    for (const struct played_node *node = world.nodes; node < world.nodes + PLAYED_NODES; node++) {
        uint32_t epochs = 0;
        for (uint32_t i = 0; i < node->op_count; i++) {
            assert_int_equal(node->ops[i].status, STATUS_OK);
            epochs += node->ops[i].code == OP_EPOCH;
        }
        assert_int_equal(epochs, PLAYED_WORKERS);
        assert_int_equal(node->dials, 1);
    }
}

static void a_new_session_names_the_same_handle_with_a_higher_number(void **state)
{
    const struct played_node *node = &world.nodes[A];

    (void)state;
    expect_every_key_at_its_primary();
    uint32_t before = node->op_count;
    played_node_restart(&world.nodes[A], "abc");
    poll_for_ms(1);
    expect_every_key_at_its_primary();
    assert_int_equal(node->ops[before].code, OP_EPOCH);
    assert_int_equal(node->ops[before].request.if_version, node->ops[0].request.if_version);
    assert_true(node->ops[before].request.offset > node->ops[0].request.offset);
}

static void refused_writes_are_repeated_in_order(void **state)
{
    const char *key = key_at(A, 0);
    kvd_op ops[20];

    (void)state;
    expect_every_key_at_its_primary();
    move_slots_from(A, true);
    world.nodes[B].op_count = 0;
    for (int i = 0; i < (int)COUNT_OF(ops); i++) {
        ops[i] = op_on(KVD_INCR, key);
        ops[i].number = i;
        /* Some are refused, some are in flight when the map comes, and some come after it. */
        world.nodes[A].silent = i >= 3 && i < 12;
        world.nodes[B].silent = i < 6;
        submit(&ops[i]);
        poll_for_ms(30);
    }
    finish_all();

    uint64_t next = 0;
    for (uint32_t i = 0; i < world.nodes[B].op_count; i++)
        if (world.nodes[B].ops[i].code == OP_INCR)
            assert_int_equal(world.nodes[B].ops[i].request.number, next++);
    assert_int_equal(next, COUNT_OF(ops));
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        assert_int_equal(ops[i].status, KVD_OK);
}

static void a_crash_fails_only_writes_in_flight_and_the_reads_before_them(void **state)
{
    kvd_op ops[] = {op_on(KVD_STAT, key_at(A, 0)), op_on(KVD_STAT, key_at(A, 1)),
                    op_on(KVD_DELETE, key_at(A, 1)), op_on(KVD_STAT, key_at(A, 1))};
    kvd_op late = op_on(KVD_DELETE, key_at(A, 0));

    (void)state;
    expect_every_key_at_its_primary();
    world.nodes[A].silent = true;
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        submit(&ops[i]);
    world.nodes[A].down = true;
    poll_for_ms(LEASE_MS);
    submit(&late);
    move_slots_from(A, false);
    uint64_t moved_ms = now_ms();
    finish_all();

    assert_in_range(now_ms() - moved_ms, 0, 100);
    assert_int_equal(ops[0].status, KVD_OK);
    expect_error(&ops[1], KVD_UNAVAILABLE, "was not repeated");
    expect_error(&ops[2], KVD_OUTCOME_UNKNOWN, "node a is down");
    assert_int_equal(ops[3].status, KVD_OK);
    assert_int_equal(late.status, KVD_OK);
    assert_int_equal(late.version, B);
}

static void a_large_read_is_repeated_only_if_nothing_has_followed_it(void **state)
{
    static uint8_t buffers[2][PLAYED_LARGE];
    int other = 1;

    (void)state;
    while (slot_of(key_at(A, other)) == slot_of(key_at(A, 0)))
        other++;
    kvd_op ops[] = {op_on(KVD_GET, key_at(A, 0)), op_on(KVD_GET, key_at(A, other)),
                    op_on(KVD_DELETE, key_at(A, other))};
    for (int i = 0; i < 2; i++) {
        ops[i].value = buffers[i];
        ops[i].size = PLAYED_LARGE;
    }
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        submit(&ops[i]);
    poll_for_ms(5);
    assert_int_equal(ops[2].status, KVD_OK);
    world.nodes[A].down = true;
    world.nodes[B].refusal = STATUS_NOT_FOUND;
    move_slots_from(A, false);
    finish_all();
    assert_int_equal(ops[0].status, KVD_NOT_FOUND);
    expect_error(&ops[1], KVD_UNAVAILABLE, "was not repeated");
}

static void a_hung_node_is_left_even_while_the_others_lanes_wait(void **state)
{
    kvd_op ops[] = {op_on(KVD_STAT, key_at(A, 0)), op_on(KVD_DELETE, key_at(A, 1)),
                    op_on(KVD_STAT, key_at(B, 0)), op_on(KVD_STAT, key_at(C, 0))};

    (void)state;
    expect_every_key_at_its_primary();
    world.nodes[A].silent = true;
    played_node_forget_link(&world.nodes[B]);
    played_node_forget_link(&world.nodes[C]);
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        submit(&ops[i]);
    poll_for_ms(LEASE_MS);
    assert_int_equal(ops[1].status, KVD_PENDING);
    move_slots_from(A, false);
    poll_for_ms(100);
    expect_error(&ops[1], KVD_OUTCOME_UNKNOWN, "other nodes have taken its slots");
    assert_int_equal(ops[0].status, KVD_PENDING);
    assert_int_equal(ops[2].status, KVD_PENDING);
    kvd_close(client);
    client = NULL;
    assert_int_equal(ops[0].status, KVD_UNAVAILABLE);
}

static void a_slow_hand_over_costs_no_write(void **state)
{
    kvd_op op = op_on(KVD_DELETE, key_at(A, 0));

    (void)state;
    expect_every_key_at_its_primary();
    move_slots_from(A, true);
    world.nodes[A].silent = true;
    submit(&op);
    poll_for_ms(2 * LEASE_MS);
    world.nodes[A].silent = false;
    finish_all();
    assert_int_equal(op.status, KVD_OK);
    assert_int_equal(op.version, B);
}

static void a_slot_without_a_primary_holds_up_no_other(void **state)
{
    kvd_op op = op_on(KVD_DELETE, key_at(C, 0));
    uint64_t start_ms = now_ms();

    (void)state;
    world.nodes[C].down = true;
    submit(&op);
    assert_int_equal(kvd_delete(client, key_at(B, 0), strlen(key_at(B, 0))), KVD_OK);
    assert_in_range(now_ms() - start_ms, 0, 20);
    finish_all();
    assert_in_range(now_ms() - start_ms, TIMEOUT_MS - 20, TIMEOUT_MS + 100);
    expect_error(&op, KVD_UNAVAILABLE, "node c is down");

    /* From then on its keys fail at once, until it is back. */
    poll_for_ms(50);
    start_ms = now_ms();
    assert_int_equal(kvd_batch(client, &op, 1), KVD_UNAVAILABLE);
    assert_int_equal(now_ms(), start_ms);
    world.nodes[C].down = false;
    poll_for_ms(200);
    expect_every_key_at_its_primary();
}

static void a_restarted_primary_is_sent_nothing_until_it_leads_again(void **state)
{
    const char *key = key_at(B, 0);
    kvd_op op = op_on(KVD_DELETE, key);

    (void)state;
    next_map();
    map->slots[slot_of(key)].copies[0].state = COPY_RESTARTED;
    played_world_manage(&world, map);
    assert_int_equal(connect_handle(), KVD_OK);
    kvd_batch(client, &op, 1);
    expect_error(&op, KVD_UNAVAILABLE, "no primary that serves it");
    assert_int_equal(world.nodes[B].op_count, 0);
}

static void a_nodes_unavailable_is_final_and_explained(void **state)
{
    kvd_op op = op_on(KVD_DELETE, key_at(A, 0));

    (void)state;
    world.nodes[A].refusal = STATUS_UNAVAILABLE;
    kvd_batch(client, &op, 1);
    expect_error(&op, KVD_UNAVAILABLE, "cluster.min_copies");
    expect_error(&op, KVD_UNAVAILABLE, "two leases");
    assert_int_equal(world.nodes[A].op_count, 2);
}

static void a_refused_epoch_fails_what_follows_it_and_ends_the_session(void **state)
{
    kvd_op op = op_on(KVD_DELETE, key_at(A, 0));

    (void)state;
    world.nodes[A].epoch_refusal = STATUS_UNAVAILABLE;
    kvd_batch(client, &op, 1);
    expect_error(&op, KVD_UNAVAILABLE, "newest map");
    world.nodes[A].epoch_refusal = STATUS_OK;
    expect_every_key_at_its_primary();
    assert_int_equal(world.nodes[A].dials, 2);
}

static void a_map_that_changes_between_pages_is_fetched_again(void **state)
{
    (void)state;
    move_slots_from(B, false);
    world.nodes[A].map = maps;
    world.nodes[A].next_map = map;
    assert_int_equal(connect_handle(), KVD_OK);
    for (int i = 0; i < KEYS; i++)
        assert_int_not_equal(kvd_node_of(client, keys[i], strlen(keys[i])), B);
}

static void a_damaged_map_is_refused(void **state)
{
    (void)state;
    world.nodes[A].damages_map = true;
    assert_int_equal(connect_handle(), KVD_PROTOCOL);
    assert_non_null(strstr(kvd_last_error(), "malformed map"));
}

static void a_node_without_a_map_can_be_pinged_and_later_serves(void **state)
{
    kvd_op op = op_on(KVD_DELETE, keys[0]);

    (void)state;
    played_world_manage(&world, NULL);
    assert_int_equal(connect_handle(), KVD_OK);
    assert_int_equal(kvd_ping(client, 0), KVD_OK);
    kvd_batch(client, &op, 1);
    expect_error(&op, KVD_UNAVAILABLE, "does not have the cluster's map yet");
    played_world_manage(&world, map);
    poll_for_ms(100);
    expect_every_key_at_its_primary();
}

static void neither_an_older_map_nor_a_foreign_one_is_adopted(void **state)
{
    kvd_op op = op_on(KVD_DELETE, key_at(C, 0));

    (void)state;
    move_slots_from(A, true);
    assert_int_equal(connect_handle(), KVD_OK);
    world.nodes[B].map = maps;
    make_first_map(&maps[2], 8, 100);
    world.nodes[C].map = &maps[2];
    kvd_batch(client, &op, 1);
    expect_error(&op, KVD_UNAVAILABLE, "another cluster");
    assert_int_equal(world.nodes[C].op_count, 0);
    for (int i = 0; i < KEYS; i++)
        assert_int_not_equal(kvd_node_of(client, keys[i], strlen(keys[i])), A);
}

static void restart_all(void)
{
    for (int i = 0; i < PLAYED_NODES; i++)
        played_node_restart(&world.nodes[i], "abc");
    poll_for_ms(1);
}

static void a_handle_follows_a_cluster_that_was_replaced(void **state)
{
    (void)state;
    expect_every_key_at_its_primary();
    make_first_map(++map, 8, 1);
    move_slots_from(C, false);
    restart_all();
    expect_every_key_at_its_primary();
}

static void a_handle_follows_a_cluster_to_fixed_and_back(void **state)
{
    (void)state;
    for (int i = 0; i < PLAYED_NODES; i++)
        world.nodes[i].managed = false;
    restart_all();
    for (int i = 0; i < KEYS; i++)
        assert_int_equal(kvd_delete(client, keys[i], strlen(keys[i])), KVD_OK);
    played_world_manage(&world, map);
    restart_all();
    expect_every_key_at_its_primary();
}

static void a_member_that_joins_is_reached(void **state)
{
    (void)state;
    move_slots_from(C, false);
    for (struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++) {
        slot->target_count = 1;
        slot->targets[0] = (uint8_t)slot_primary(slot);
    }
    map->member_count = 2;
    assert_int_equal(connect_handle(), KVD_OK);
    assert_int_equal(kvd_node_count(client), 2);
    expect_every_key_at_its_primary();
    next_map();
    map->member_count = 3;
    map->slots[0] = (struct slot){map->epoch, 1, 1, {C}, .copies = {{map->epoch, C, COPY_IN_SYNC}}};
    played_world_manage(&world, map);
    expect_every_key_at_its_primary();
    assert_int_equal(kvd_node_count(client), 3);
}

static void a_buffer_is_in_use_while_its_operation_waits(void **state)
{
    kvd_op op = op_on(KVD_PUT, key_at(C, 0));

    (void)state;
    world.nodes[C].down = true;
    op.size = 8;
    assert_int_equal(kvd_buffer_alloc(client, PLAYED_LARGE, &op.value), KVD_OK);
    submit(&op);
    assert_int_equal(kvd_buffer_release(client, op.value), KVD_INVALID);
    finish_all();
    assert_int_equal(kvd_buffer_release(client, op.value), KVD_OK);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(each_lane_is_told_the_epoch_once_and_first),
        TEST(a_new_session_names_the_same_handle_with_a_higher_number),
        TEST(refused_writes_are_repeated_in_order),
        TEST(a_crash_fails_only_writes_in_flight_and_the_reads_before_them),
        TEST(a_large_read_is_repeated_only_if_nothing_has_followed_it),
        TEST(a_hung_node_is_left_even_while_the_others_lanes_wait),
        TEST(a_slow_hand_over_costs_no_write),
        TEST(a_slot_without_a_primary_holds_up_no_other),
        TEST(a_restarted_primary_is_sent_nothing_until_it_leads_again),
        TEST(a_nodes_unavailable_is_final_and_explained),
        TEST(a_refused_epoch_fails_what_follows_it_and_ends_the_session),
        TEST(a_map_that_changes_between_pages_is_fetched_again),
        TEST(a_damaged_map_is_refused),
        TEST(a_node_without_a_map_can_be_pinged_and_later_serves),
        TEST(neither_an_older_map_nor_a_foreign_one_is_adopted),
        TEST(a_handle_follows_a_cluster_that_was_replaced),
        TEST(a_handle_follows_a_cluster_to_fixed_and_back),
        TEST(a_member_that_joins_is_reached),
        TEST(a_buffer_is_in_use_while_its_operation_waits),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
