/* What a node proposes, case by case. The simulator has them together, with real nodes. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#include "daemon/cluster/planner.h"
#include "daemon/cluster/roster.h"

enum { A, B, C, D, MOST_ROUNDS = 100 };

static struct slot_map *map;
static struct standing standings[MOST_MEMBERS];
static member_set stopping;
static bool is_cache;
static struct error err;

static int tear_down(void **state)
{
    (void)state;
    free(map);
    stopping = NO_MEMBERS;
    is_cache = false;
    return 0;
}

static member_set just(uint32_t member)
{
    member_set set = NO_MEMBERS;

    member_add(&set, member);
    return set;
}

static enum status enter_with(uint32_t member, enum copy_state standing, uint64_t room)
{
    struct slot_member self = {.incarnation = map->epoch + 1, .workers = 1};
    struct rooms rooms = {slot_map_members(map, MEMBER_LEAVING), standings};

    snprintf(self.name, sizeof self.name, "node%u", member);
    member_put(&stopping, member, false);
    standings[member] = (struct standing){.memory_room = room, .disk_room = UINT64_MAX};
    if (map->member_count > 0)
        return roster_enter(map, &self, standing, 0, &rooms, room, &err);
    roster_found(map, &self);
    return STATUS_OK;
}

static void enter(uint32_t member, enum copy_state standing)
{
    assert_int_equal(enter_with(member, standing, UINT64_MAX), STATUS_OK);
}

/* A refusal leaves the map as it was. */
static enum status amend(enum amendment_kind kind, uint32_t member, uint32_t number,
                         member_set dead)
{
    struct amendment amendment = {.kind = kind, .number = number};
    struct rooms rooms = {member_except(slot_map_members(map, MEMBER_LEAVING), dead), standings};
    struct slot_map *next = slot_map_clone(map);

    snprintf(amendment.name, sizeof amendment.name, "node%u", member);
    enum status status = roster_amend(next, &amendment, &rooms, &err);
    free(status == STATUS_OK ? map : next);
    map = status == STATUS_OK ? next : map;
    assert_true(status != STATUS_OK || roster_has(map, &amendment));
    return status;
}

/* All members are well, and each learner has learnt. */
static struct sight all_is_well(uint32_t self)
{
    member_set all = slot_map_members(map, MEMBER_LEAVING);
    struct sight sight = {.self = (uint16_t)self,
                          .min_copies = (uint16_t)MAX(map->whole_replicas - 1, 1U),
                          .heard = all,
                          .steady = member_except(all, just(self)),
                          .roomy = all,
                          .lapsed_before_restart = ALL_MEMBERS,
                          .is_cache = is_cache,
                          .is_stopping = member_has(&stopping, self),
                          .has_emptied = true};

    memset(&sight.learnt, 0xff, sizeof sight.learnt);
    memset(sight.doubts_epochs, 0xff, sizeof sight.doubts_epochs);
    return sight;
}

static struct sight without(uint32_t self, member_set dead)
{
    struct sight sight = all_is_well(self);

    sight.heard = member_except(sight.heard, dead);
    sight.steady = member_except(sight.steady, dead);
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
        for (uint32_t member = 0; member < map->member_count; member++)
            if (map->members[member].status < MEMBER_FORCED && !member_has(&dead, member))
                copies += propose(without(member, dead)).learners;
    }
    return copies;
}

static void begin(uint32_t members, uint32_t replicas, uint32_t slots)
{
    map = calloc(1, sizeof *map);
    map->replicas = replicas;
    map->lease_ms = 1000;
    map->slot_count = slots;
    for (uint32_t member = 0; member < members; member++)
        enter(member, COPY_LOST);
    settle(NO_MEMBERS);
}

/* One slot, which A leads, with the others as its backups. */
static const struct slot *begin_with_one_slot(uint16_t copies)
{
    begin(copies, copies, 1);
    for (uint16_t member = 0; member < copies; member++)
        map->slots[0].copies[member] = (struct slot_copy){1, member, COPY_IN_SYNC};
    for (uint16_t member = 0; member < copies; member++)
        map->slots[0].targets[member] = (uint8_t)member;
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

    uint32_t copies = settle(NO_MEMBERS);
    assert_int_equal(copies, slots_of(3, false));
    for (uint32_t member = 0; member < 4; member++) {
        assert_in_range(slots_of(member, true), SLOT_COUNT / 4 - 1, SLOT_COUNT / 4 + 1);
        assert_int_equal(propose(all_is_well(member)).unsettled, 0);
    }
}

static void member_that_returns_gets_back_what_it_had(void **state)
{
    (void)state;
    begin(4, 3, 256);

    uint32_t primaries = slots_of(B, true);
    uint32_t copies = slots_of(B, false);
    assert_int_equal(settle(just(B)), 0);
    assert_int_equal(slots_of(B, false), 0);

    enter(B, COPY_PARTIAL);
    assert_int_equal(settle(NO_MEMBERS), copies);
    assert_int_equal(slots_of(B, true), primaries);
}

static void copies_of_a_member_that_stays_away_are_made_elsewhere(void **state)
{
    (void)state;
    begin(3, 2, 256);

    uint32_t missing = slots_of(C, false);
    settle(just(C));
    assert_int_equal(amend(AMEND_AWAY, C, 0, just(C)), STATUS_OK);
    assert_int_equal(settle(just(C)), missing);
    assert_int_equal(slots_of(A, false) + slots_of(B, false), 2 * 256);

    /* It was only cut off, and returns once the way is open in both directions. */
    struct sight sight = all_is_well(C);
    sight.lapsed[0] = just(A);
    assert_int_equal(propose(sight).notes, 0);
    assert_false(plan_changes_map((struct plan[]){propose(without(C, just(A)))}));
    settle(NO_MEMBERS);
    assert_in_range(slots_of(C, false), missing - 1, missing + 1);
}

static void backup_waits_out_the_lease_that_it_granted(void **state)
{
    (void)state;
    begin_with_one_slot(2);

    struct sight sight = without(B, just(A));
    memset(sight.lapsed, 0, sizeof sight.lapsed);
    assert_int_equal(propose(sight).taken_over, 0);

    struct plan plan = propose(without(B, just(A)));
    assert_true(member_has(&plan.deposed, A));
    assert_int_equal(map->slots[0].count, 1);
    assert_int_equal(map->slots[0].term, map->epoch);
}

static void incomplete_copy_waits_for_a_complete_one_that_is_away(void **state)
{
    (void)state;
    begin_with_one_slot(2);
    enter(A, COPY_PARTIAL);
    assert_int_equal(propose(without(A, just(B))).resumed, 0);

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

static bool can_give_away(uint32_t member, member_set dead)
{
    struct sight sight = without(member, dead);

    return planner_can_give_away(map, &sight);
}

static void stopping_member_leaves_all_lists_and_no_copy_is_made(void **state)
{
    (void)state;
    begin(3, 2, 256);
    stopping = just(B);
    assert_true(can_give_away(B, NO_MEMBERS));
    assert_int_equal(settle(NO_MEMBERS), 0);
    assert_int_equal(slots_of(B, false), 0);
    assert_false(can_give_away(B, NO_MEMBERS));
}

static void last_copy_waits_for_a_learner_or_stays_listed(void **state)
{
    (void)state;
    begin_with_one_slot(2);
    settle(just(B));
    stopping = just(A);
    settle(just(B));
    assert_false(can_give_away(A, just(B)));
    assert_true(slot_is_in_sync(map->slots, A));

    enter(B, COPY_LOST);
    assert_true(can_give_away(A, NO_MEMBERS));
    assert_int_equal(settle(NO_MEMBERS), 1);
    assert_true(slot_is_in_sync(map->slots, B) && map->slots[0].count == 1);
}

static void cluster_that_stops_as_a_whole_keeps_its_copies(void **state)
{
    (void)state;
    begin_with_one_slot(2);
    stopping = ALL_MEMBERS;
    settle(NO_MEMBERS);
    assert_int_equal(slot_count_in(map->slots, COPY_IN_SYNC), 2);
    assert_false(can_give_away(A, NO_MEMBERS) || can_give_away(B, NO_MEMBERS));
}

static void removal_survives_a_restart_and_frees_the_index(void **state)
{
    (void)state;
    begin(4, 2, 256);

    uint32_t copies = slots_of(B, false);
    assert_int_equal(amend(AMEND_REMOVE, B, 0, NO_MEMBERS), STATUS_OK);
    enter(B, COPY_RESTARTED);
    assert_int_equal(settle(NO_MEMBERS), copies);
    assert_int_equal(map->members[B].status, MEMBER_GONE);

    enter(9, COPY_LOST);
    assert_int_equal(slot_map_find(map, "node9"), B);
}

static void changes_that_cannot_work_are_refused(void **state)
{
    (void)state;
    begin(3, 2, 256);
    assert_int_equal(amend(AMEND_REMOVE, D, 0, NO_MEMBERS), STATUS_NOT_FOUND);
    assert_int_equal(amend(AMEND_REMOVE, B, 0, just(B)), STATUS_UNAVAILABLE);
    assert_int_equal(amend(AMEND_REMOVE, B, 0, just(C)), STATUS_UNAVAILABLE);
    assert_int_equal(amend(AMEND_FORCE, B, 0, NO_MEMBERS), STATUS_EXISTS);
    assert_int_equal(amend(AMEND_REPLICAS, 0, 4, NO_MEMBERS), STATUS_INVALID);
    assert_int_equal(amend(AMEND_LEASE, 0, 99, NO_MEMBERS), STATUS_INVALID);
    assert_int_equal(amend(AMEND_REPLICAS, 0, 3, just(C)), STATUS_UNAVAILABLE);
    assert_int_equal(amend(AMEND_REMOVE, B, 0, NO_MEMBERS), STATUS_OK);
    assert_int_equal(amend(AMEND_REMOVE, C, 0, NO_MEMBERS), STATUS_LIMIT);
    assert_int_equal(amend(AMEND_REPLICAS, 0, 3, NO_MEMBERS), STATUS_LIMIT);
}

static void change_that_would_not_fit_is_refused(void **state)
{
    (void)state;
    begin(3, 2, 256);
    for (uint32_t member = A; member <= C; member++) {
        standings[member].memory_used = 100 << 20;
        standings[member].memory_room = 45 << 20;
    }
    assert_int_equal(amend(AMEND_REMOVE, C, 0, NO_MEMBERS), STATUS_FULL);
    assert_int_equal(amend(AMEND_AWAY, C, 0, just(C)), STATUS_FULL);
    assert_int_equal(amend(AMEND_REPLICAS, 0, 3, NO_MEMBERS), STATUS_FULL);
    standings[A].memory_room = standings[B].memory_room = 55 << 20;
    assert_int_equal(amend(AMEND_REMOVE, C, 0, NO_MEMBERS), STATUS_OK);
    assert_int_equal(enter_with(D, COPY_LOST, 90 << 20), STATUS_FULL);
}

static void force_gives_up_only_what_the_operator_was_told_of(void **state)
{
    (void)state;
    begin(3, 1, 256);

    uint32_t lost = slots_of(B, true);
    settle(just(B));
    assert_int_equal(amend(AMEND_FORCE, B, lost - 1, just(B)), STATUS_VERSION_MISMATCH);
    assert_int_equal(amend(AMEND_FORCE, B, lost, just(B)), STATUS_OK);

    struct sight sight = without(A, just(B));
    sight.lapsed_before_restart = NO_MEMBERS;
    assert_int_equal(propose(sight).emptied, 0);
    assert_int_equal(settle(just(B)), 0);
    assert_int_equal(slots_of(A, true) + slots_of(C, true), 256);
    assert_int_equal(map->members[B].status, MEMBER_GONE);
}

static void force_counts_a_partial_copy_that_is_the_last(void **state)
{
    (void)state;
    begin_with_one_slot(2);
    enter(A, COPY_PARTIAL);
    enter(B, COPY_LOST);
    assert_int_equal(amend(AMEND_FORCE, A, 0, just(A)), STATUS_VERSION_MISMATCH);
}

static void disk_that_comes_back_empty_does_not_hold_up_a_forced_removal(void **state)
{
    (void)state;
    begin(3, 2, 16);
    assert_int_equal(amend(AMEND_FORCE, A, 0, just(A)), STATUS_OK);
    enter(B, COPY_LOST);
    settle(just(A));
    assert_int_equal(map->members[A].status, MEMBER_GONE);
    assert_true(propose(all_is_well(B)).stranded > 0);
}

static void witness_takes_over_a_cache_with_one_copy(void **state)
{
    (void)state;
    is_cache = true;
    begin(3, 1, 256);

    uint32_t lost = slots_of(B, true);
    struct sight sight = without(A, just(B));
    sight.has_emptied = false;
    assert_int_equal(propose(sight).emptied, 0);
    assert_int_equal(propose(without(A, just(B))).emptied + propose(without(C, just(B))).emptied,
                     lost);
    settle(just(B));
    for (const struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++)
        assert_true(slot->count == 1 && slot->has_witness &&
                    slot->witness == A + C - slot_primary(slot));
}

static void writes_need_more_copies_only_once_all_slots_have_them(void **state)
{
    (void)state;
    begin(3, 1, 256);
    assert_int_equal(amend(AMEND_REPLICAS, 0, 3, NO_MEMBERS), STATUS_OK);
    settle(just(C));
    assert_int_equal(map->whole_replicas, 1);
    settle(NO_MEMBERS);
    assert_int_equal(map->whole_replicas, 3);

    assert_int_equal(amend(AMEND_REPLICAS, 0, 1, NO_MEMBERS), STATUS_OK);
    assert_int_equal(map->whole_replicas, 1);
    assert_in_range(settle(NO_MEMBERS), 0, 2);
    assert_int_equal(slots_of(A, false) + slots_of(B, false) + slots_of(C, false), 256);
}

static void member_owes_the_longer_lease_until_it_has_run_out(void **state)
{
    (void)state;
    begin(2, 2, 16);
    assert_int_equal(amend(AMEND_LEASE, 0, 200, NO_MEMBERS), STATUS_OK);
    enter(A, COPY_RESTARTED);
    settle(NO_MEMBERS);
    assert_int_equal(map->members[A].lease_ms, 1000);

    struct sight sight = all_is_well(A);
    sight.old_leases_over = true;
    propose(sight);
    assert_true(map->members[A].lease_ms == 200 && map->members[B].lease_ms == 1000);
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
        TEST(stopping_member_leaves_all_lists_and_no_copy_is_made),
        TEST(last_copy_waits_for_a_learner_or_stays_listed),
        TEST(cluster_that_stops_as_a_whole_keeps_its_copies),
        TEST(removal_survives_a_restart_and_frees_the_index),
        TEST(changes_that_cannot_work_are_refused),
        TEST(change_that_would_not_fit_is_refused),
        TEST(force_gives_up_only_what_the_operator_was_told_of),
        TEST(force_counts_a_partial_copy_that_is_the_last),
        TEST(disk_that_comes_back_empty_does_not_hold_up_a_forced_removal),
        TEST(witness_takes_over_a_cache_with_one_copy),
        TEST(writes_need_more_copies_only_once_all_slots_have_them),
        TEST(member_owes_the_longer_lease_until_it_has_run_out),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
