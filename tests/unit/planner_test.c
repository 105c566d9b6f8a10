/* What a node proposes, case by case. The simulator has them together, with real nodes. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#include "daemon/cluster/planner.h"

enum { A, B, C, MOST_ROUNDS = 100 };

static struct slot_map *map;

static int tear_down(void **state)
{
    (void)state;
    free(map);
    return 0;
}

static void enter(uint32_t member, enum copy_state standing)
{
    struct slot_member self = {.incarnation = map->epoch + 1, .workers = 1};

    snprintf(self.name, sizeof self.name, "node%u", member);
    if (map->member_count == 0)
        planner_found(map, &self);
    else
        assert_true(planner_enter(map, &self, standing, 0));
}

/* All members are well, and each learner has learnt. */
static struct sight all_is_well(uint32_t self)
{
    member_set all = slot_map_everyone(map);
    struct sight sight = {.self = self,
                          .heard = all,
                          .steady = all,
                          .roomy = all,
                          .lapsed_before_restart = all,
                          .has_emptied = true};

    memset(&sight.learnt, 0xff, sizeof sight.learnt);
    memset(sight.doubts_epochs, 0xff, sizeof sight.doubts_epochs);
    return sight;
}

static struct sight without(uint32_t self, member_set dead)
{
    struct sight sight = all_is_well(self);

    sight.heard &= ~dead;
    sight.steady &= ~dead;
    sight.failed = sight.lapsed[0] = sight.lapsed[1] = sight.lapsed[2] = dead;
    return sight;
}

static struct plan propose(struct sight sight)
{
    struct slot_map *next = slot_map_clone(map);
    struct plan plan = planner_next(next, &sight, 0);

    free(plan_changes_map(&plan) ? map : next);
    map = plan_changes_map(&plan) ? next : map;
    return plan;
}

/* Lets the live members propose until none has more to. Returns the copies that were made. */
static uint32_t settle(member_set dead)
{
    uint32_t copies = 0;

    for (uint32_t rounds = 0, epoch = 0; epoch != map->epoch; rounds++) {
        assert_true(rounds < MOST_ROUNDS);
        epoch = map->epoch;
        for (member_set live = slot_map_everyone(map) & ~dead; live != 0;)
            copies += propose(without(member_pop(&live), dead)).learners;
    }
    return copies;
}

static void begin(uint32_t members, uint32_t replicas, uint32_t slots)
{
    map = calloc(1, sizeof *map);
    map->replicas = replicas;
    map->slot_count = slots;
    for (uint32_t member = 0; member < members; member++)
        enter(member, COPY_LOST);
    settle(0);
}

/* One slot, which A leads, with the others as its backups. */
static const struct slot *begin_with_one_slot(uint16_t copies)
{
    begin(copies, copies, 1);
    for (uint16_t member = 0; member < copies; member++)
        map->slots[0].copies[member] = (struct slot_copy){1, member, COPY_IN_SYNC};
    return map->slots;
}

static uint32_t slots_of(uint32_t member, bool as_primary)
{
    uint32_t count = 0;

    for (const struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++)
        count += as_primary ? slot_primary(slot) == member : slot_copy_of(slot, member) != NULL;
    return count;
}

static void newcomer_gets_its_share_and_nothing_else_moves(void **state)
{
    (void)state;
    begin(3, 2, SLOT_COUNT);
    enter(3, COPY_LOST);

    uint32_t copies = settle(0);
    assert_int_equal(copies, slots_of(3, false));
    for (uint32_t member = 0; member < 4; member++) {
        assert_in_range(slots_of(member, true), SLOT_COUNT / 4 * 9 / 10, SLOT_COUNT / 4 * 11 / 10);
        assert_int_equal(propose(all_is_well(member)).unsettled, 0);
    }
}

static void member_that_returns_gets_back_what_it_had(void **state)
{
    (void)state;
    begin(4, 3, 256);

    uint32_t primaries = slots_of(B, true);
    uint32_t copies = slots_of(B, false);
    assert_int_equal(settle(member_bit(B)), 0);
    assert_int_equal(slots_of(B, false), 0);

    enter(B, COPY_PARTIAL);
    assert_int_equal(settle(0), copies);
    assert_int_equal(slots_of(B, true), primaries);
}

static void copies_of_a_member_that_stays_away_are_made_elsewhere(void **state)
{
    (void)state;
    begin(3, 2, 256);

    uint32_t missing = slots_of(C, false);
    settle(member_bit(C));
    for (uint32_t member = A; member <= B; member++) {
        struct sight sight = without(member, member_bit(C));

        sight.away = member_bit(C);
        missing -= propose(sight).learners;
    }
    assert_int_equal(missing, 0);
}

static void backup_waits_out_the_lease_that_it_granted(void **state)
{
    (void)state;
    begin_with_one_slot(2);

    struct sight sight = without(B, member_bit(A));
    memset(sight.lapsed, 0, sizeof sight.lapsed);
    assert_int_equal(propose(sight).taken_over, 0);

    struct plan plan = propose(without(B, member_bit(A)));
    assert_int_equal(plan.deposed, member_bit(A));
    assert_int_equal(map->slots[0].count, 1);
    assert_int_equal(map->slots[0].term, map->epoch);
}

static void incomplete_copy_waits_for_a_complete_one_that_is_away(void **state)
{
    (void)state;
    begin_with_one_slot(2);
    enter(A, COPY_PARTIAL);
    assert_int_equal(propose(without(A, member_bit(B))).resumed, 0);

    enter(B, COPY_RESTARTED);
    assert_int_equal(propose(all_is_well(A)).resumed, 0);
    assert_int_equal(propose(all_is_well(B)).resumed, 1);
    assert_int_equal(slot_primary(map->slots), B);
    assert_true(map->version_floor > 0);
}

static void clean_stop_does_not_make_up_for_an_earlier_crash(void **state)
{
    (void)state;
    begin_with_one_slot(2);
    enter(B, COPY_PARTIAL);
    enter(B, COPY_RESTARTED);
    assert_int_equal(slot_copy_of(map->slots, B)->state, COPY_PARTIAL);
}

static void empty_disks_leave_a_store_down_and_a_cache_empty(void **state)
{
    (void)state;
    begin_with_one_slot(1);
    enter(A, COPY_LOST);

    struct sight sight = all_is_well(A);
    struct plan plan = propose(sight);
    assert_true(plan.stranded == 1 && !plan_changes_map(&plan));

    sight.is_cache = true;
    sight.has_emptied = false;
    assert_int_equal(propose(sight).resumed, 0);
    sight.has_emptied = true;
    assert_int_equal(propose(sight).emptied, 1);
}

#define TEST(name) cmocka_unit_test_teardown(name, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(newcomer_gets_its_share_and_nothing_else_moves),
        TEST(member_that_returns_gets_back_what_it_had),
        TEST(copies_of_a_member_that_stays_away_are_made_elsewhere),
        TEST(backup_waits_out_the_lease_that_it_granted),
        TEST(incomplete_copy_waits_for_a_complete_one_that_is_away),
        TEST(clean_stop_does_not_make_up_for_an_earlier_crash),
        TEST(empty_disks_leave_a_store_down_and_a_cache_empty),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
