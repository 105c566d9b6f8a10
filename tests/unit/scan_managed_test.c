/* Scans, clears and descriptions of a managed cluster. */
#include <stdlib.h>

#include "tests/unit/router_managed_rig.h"

static int listed[KEYS];

/* Counts up to `most` keys, and returns the scan's last status. */
static kvd_status take_keys(kvd_scan *scan, int most)
{
    kvd_status status = KVD_OK;
    kvd_key key;

    while (most-- > 0 && (status = kvd_scan_next(scan, &key)) == KVD_OK) {
        char text[sizeof *keys] = "";
        memcpy(text, key.data, key.size);
        listed[strtol(text + 1, NULL, 10)]++;
    }
    return status;
}

static kvd_scan *open_scan(void)
{
    kvd_scan *scan;

    memset(listed, 0, sizeof listed);
    assert_int_equal(kvd_scan_open(client, "", 0, &scan), KVD_OK);
    return scan;
}

static void finish_scan(kvd_scan *scan)
{
    assert_int_equal(take_keys(scan, 3 * KEYS), KVD_NOT_FOUND);
    kvd_scan_close(scan);
    for (int i = 0; i < KEYS; i++)
        assert_int_equal(listed[i], 1);
}

static uint32_t clears_at(int member)
{
    const struct played_node *node = &world.nodes[member];
    uint32_t count = 0;

    for (uint32_t i = 0; i < node->op_count; i++)
        count += node->ops[i].code == OP_CLEAR && node->ops[i].status == STATUS_OK;
    return count;
}

static void a_scan_passes_a_dead_member_that_leads_nothing(void **state)
{
    (void)state;
    world.nodes[C].down = true;
    move_slots_from(C, false);
    finish_scan(open_scan());
}

static void a_scan_stays_exact_when_slots_move_to_the_member_that_it_is_at(void **state)
{
    kvd_scan *scan = open_scan();

    (void)state;
    assert_int_equal(take_keys(scan, 3), KVD_OK);
    move_slots_from(C, true);
    finish_scan(scan);
}

static void a_scan_stays_exact_when_listed_slots_move_on(void **state)
{
    kvd_scan *scan = open_scan();
    int at_a = 0;

    (void)state;
    for (int i = 0; i < KEYS; i++)
        at_a += slot_primary(&map->slots[slot_of(keys[i])]) == A;
    assert_int_equal(take_keys(scan, at_a + 1), KVD_OK);
    move_slots_from(A, true);
    finish_scan(scan);
}

static void a_scan_stays_exact_when_half_listed_slots_keep_moving(void **state)
{
    kvd_scan *scan = open_scan();

    (void)state;
    for (int i = 0; i < KEYS; i++) {
        assert_int_equal(take_keys(scan, 1), KVD_OK);
        maps[0] = *map;
        map = maps;
        move_slots_from((uint16_t)(i % PLAYED_NODES), true);
    }
    finish_scan(scan);
}

static void a_scan_stays_exact_when_its_node_restarts_with_another_order(void **state)
{
    kvd_scan *scan = open_scan();

    (void)state;
    for (int i = 0; i < 4; i++) {
        assert_int_equal(take_keys(scan, 3), KVD_OK);
        played_node_restart(&world.nodes[A], "abc");
    }
    finish_scan(scan);
}

static void a_scan_of_one_member_follows_the_slots_that_it_led(void **state)
{
    kvd_scan *scan;

    (void)state;
    memset(listed, 0, sizeof listed);
    assert_int_equal(kvd_scan_open_node(client, A, "", 0, &scan), KVD_OK);
    assert_int_equal(take_keys(scan, 3), KVD_OK);
    world.nodes[A].down = true;
    move_slots_from(A, false);
    assert_int_equal(take_keys(scan, KEYS), KVD_NOT_FOUND);
    kvd_scan_close(scan);
    for (int i = 0; i < KEYS; i++)
        assert_int_equal(listed[i], slot_primary(&maps[0].slots[slot_of(keys[i])]) == A);
}

static void a_scan_leaves_a_hung_member(void **state)
{
    uint64_t start_ms = now_ms();

    (void)state;
    world.nodes[A].silent = true;
    move_slots_from(A, false);
    finish_scan(open_scan());
    assert_in_range(now_ms() - start_ms, 0, LEASE_MS);
}

static void a_scan_lists_the_rest_before_it_fails_for_a_dead_primary(void **state)
{
    kvd_scan *scan = open_scan();

    (void)state;
    world.nodes[B].down = true;
    assert_int_equal(take_keys(scan, KEYS), KVD_UNAVAILABLE);
    assert_non_null(strstr(kvd_last_error(), "node b is down"));
    for (int i = 0; i < KEYS; i++)
        assert_int_equal(listed[i], slot_primary(&map->slots[slot_of(keys[i])]) != B);
    world.nodes[B].down = false;
    finish_scan(scan);
}

static void a_scan_of_one_member_does_not_trust_an_old_map(void **state)
{
    kvd_scan *scan;

    (void)state;
    move_slots_from(B, true);
    assert_int_equal(connect_handle(), KVD_OK);
    move_slots_from(A, true);
    memset(listed, 0, sizeof listed);
    assert_int_equal(kvd_scan_open_node(client, B, "", 0, &scan), KVD_OK);
    assert_int_equal(take_keys(scan, 2 * KEYS), KVD_NOT_FOUND);
    kvd_scan_close(scan);
    for (int i = 0; i < KEYS; i++)
        assert_int_equal(listed[i], slot_primary(&map->slots[slot_of(keys[i])]) == B);
}

static void a_clear_reaches_the_backups_of_a_primary_with_holes(void **state)
{
    (void)state;
    move_slots_from(B, true);
    assert_int_equal(kvd_clear(client, "", 0, NULL), KVD_OK);
    assert_int_equal(clears_at(B), 0);
    world.nodes[A].has_holes = true;
    assert_int_equal(kvd_clear(client, "", 0, NULL), KVD_OK);
    assert_int_equal(clears_at(B), PLAYED_WORKERS);
}

static void a_clear_reaches_a_backup_that_the_handle_did_not_know(void **state)
{
    (void)state;
    move_slots_from(B, false);
    assert_int_equal(connect_handle(), KVD_OK);
    next_map();
    map->slots[0].copies[map->slots[0].count++] = (struct slot_copy){map->epoch, B, COPY_IN_SYNC};
    played_world_manage(&world, map);
    world.nodes[A].has_holes = true;
    assert_int_equal(kvd_clear(client, "", 0, NULL), KVD_OK);
    assert_int_equal(clears_at(B), PLAYED_WORKERS);
}

static void a_clear_fails_only_for_a_dead_member_that_has_copies(void **state)
{
    (void)state;
    world.nodes[B].down = true;
    assert_int_equal(kvd_clear(client, "", 0, NULL), KVD_UNAVAILABLE);
    assert_int_equal(clears_at(C), PLAYED_WORKERS);
    move_slots_from(B, false);
    assert_int_equal(kvd_clear(client, "", 0, NULL), KVD_OK);
}

static void note_member(void *context, size_t node, const kvd_member_info *info)
{
    ((kvd_member_info *)context)[node] = *info;
    assert_int_equal(info->error[0] == '\0', info->status == KVD_OK);
}

static void a_description_has_the_newest_map_and_who_is_silent(void **state)
{
    kvd_cluster_info info = {.size = sizeof info};
    kvd_member_info members[PLAYED_NODES];

    (void)state;
    assert_int_equal(kvd_cluster_describe(client, &info, NULL, NULL), KVD_OK);
    assert_int_equal(info.slots, SLOTS);
    assert_int_equal(info.slots_leaderless + info.slots_degraded, 0);

    move_slots_from(A, true);
    world.nodes[A].map = maps;
    world.nodes[C].silent = true;
    assert_int_equal(kvd_cluster_describe(client, &info, note_member, members), KVD_OK);
    assert_int_equal(info.epoch, map->epoch);
    assert_int_equal(info.slots_leaderless, 2);
    assert_int_equal(info.slots_degraded, 5);
    assert_int_equal(members[A].status, KVD_OK);
    assert_int_equal(members[A].primaries, 0);
    assert_int_equal(members[A].backups, 5);
    assert_int_equal(members[B].primaries, 6);
    assert_int_equal(members[C].status, KVD_TIMEOUT);
}

static void a_fixed_cluster_has_no_description(void **state)
{
    kvd_cluster_info info = {.size = sizeof info};

    (void)state;
    for (int i = 0; i < PLAYED_NODES; i++)
        world.nodes[i].managed = false;
    assert_int_equal(connect_handle(), KVD_OK);
    assert_int_equal(kvd_cluster_describe(client, &info, NULL, NULL), KVD_UNSUPPORTED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_scan_passes_a_dead_member_that_leads_nothing),
        TEST(a_scan_stays_exact_when_slots_move_to_the_member_that_it_is_at),
        TEST(a_scan_stays_exact_when_listed_slots_move_on),
        TEST(a_scan_stays_exact_when_half_listed_slots_keep_moving),
        TEST(a_scan_stays_exact_when_its_node_restarts_with_another_order),
        TEST(a_scan_of_one_member_follows_the_slots_that_it_led),
        TEST(a_scan_leaves_a_hung_member),
        TEST(a_scan_lists_the_rest_before_it_fails_for_a_dead_primary),
        TEST(a_scan_of_one_member_does_not_trust_an_old_map),
        TEST(a_clear_reaches_the_backups_of_a_primary_with_holes),
        TEST(a_clear_reaches_a_backup_that_the_handle_did_not_know),
        TEST(a_clear_fails_only_for_a_dead_member_that_has_copies),
        TEST(a_description_has_the_newest_map_and_who_is_silent),
        TEST(a_fixed_cluster_has_no_description),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
