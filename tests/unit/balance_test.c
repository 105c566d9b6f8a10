/* Where slots belong, in clusters of up to 256 members in up to 8 zones. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/cluster/balance.h"
#include "daemon/cluster/roster.h"
#include "tests/support/store_rig.h"

#include <cmocka.h>

enum { MOST_ZONES = 8, MOST_MAP_BYTES = 160 << 10 };

static struct slot_map map;
static uint32_t zones;

static void add_member(uint32_t index)
{
    struct slot_member *member = &map.members[index];

    *member = (struct slot_member){.workers = 1, .joined = 1, .lease_ms = map.lease_ms};
    snprintf(member->name, sizeof member->name, "kvd-%u", index);
    snprintf(member->zone, sizeof member->zone, "zone-%u", index % zones);
    snprintf(member->address, sizeof member->address, "kvd-%u.kvd.production.example:7611", index);
    map.member_count = MAX(map.member_count, index + 1);
}

/* Balances, and puts the copies on their targets. Returns how many had to be made. */
static uint32_t move(void)
{
    uint32_t made = 0;

    map.epoch++;
    balance_targets(&map);
    for (struct slot *slot = map.slots; slot < map.slots + map.slot_count; slot++) {
        struct slot before = *slot;

        memset(slot->copies, 0, sizeof slot->copies);
        for (slot->count = 0; slot->count < slot->target_count; slot->count++) {
            const struct slot_copy *old = slot_copy_of(&before, slot->targets[slot->count]);

            slot->copies[slot->count] =
                old ? *old
                    : (struct slot_copy){map.epoch, slot->targets[slot->count], COPY_IN_SYNC};
            made += !old;
        }
    }
    return made;
}

static void begin(uint32_t members, uint32_t replicas, uint32_t zone_count)
{
    memset(&map, 0, sizeof map);
    map.cluster_id = 1;
    map.lease_ms = 1000;
    map.replicas = replicas;
    map.slot_count = SLOT_COUNT;
    zones = zone_count;
    add_member(0);
    roster_found(&map, &map.members[0]);
    for (uint32_t i = 1; i < members; i++)
        add_member(i);
    move();
}

struct shares {
    uint32_t copies[MOST_MEMBERS];
    uint32_t primaries[MOST_MEMBERS];
};

/* Also checks that each slot has all its targets, in as many zones as there are. */
static struct shares count_shares(void)
{
    member_set active = slot_map_members(&map, MEMBER_ACTIVE);
    uint32_t wanted = MIN(map.replicas, member_total(&active));
    struct shares shares = {0};
    uint32_t all_zones = 0;

    EACH_MEMBER (member, active)
        all_zones |= 1U << member % zones;
    for (const struct slot *slot = map.slots; slot < map.slots + map.slot_count; slot++) {
        member_set targets = NO_MEMBERS;
        uint32_t used = 0;

        for (uint32_t i = 0; i < slot->target_count; i++) {
            member_put(&targets, slot->targets[i], member_has(&active, slot->targets[i]));
            used |= 1U << slot->targets[i] % zones;
            shares.copies[slot->targets[i]]++;
        }
        shares.primaries[slot->targets[0]]++;
        assert_true(member_total(&targets) == wanted && slot->target_count == wanted);
        assert_int_equal(__builtin_popcount(used),
                         MIN(wanted, (uint32_t)__builtin_popcount(all_zones)));
    }
    return shares;
}

/* A small zone's members must hold more than a large one's, so copies are compared within zones. */
static void assert_balanced(void)
{
    member_set active = slot_map_members(&map, MEMBER_ACTIVE);
    struct shares shares = count_shares();
    uint32_t share = SLOT_COUNT / member_total(&active);

    EACH_MEMBER (member, active) {
        assert_in_range(shares.primaries[member], share - 1, share + 2);
        for (uint32_t other = member % zones; other < member; other += zones)
            if (member_has(&active, other))
                assert_in_range(shares.copies[other], shares.copies[member] - 1,
                                shares.copies[member] + 1);
    }
}

static void assert_small(void)
{
    static uint8_t bytes[SLOT_MAP_MOST_BYTES];
    size_t size = slot_map_encode(&map, bytes);
    struct slot_map *decoded;
    struct error err;

    assert_in_range(size, 1, MOST_MAP_BYTES);
    assert_int_equal(slot_map_decode(bytes_of(bytes, size), &decoded, &err), STATUS_OK);
    free(decoded);
}

static void grow_and_shrink(uint32_t members, uint32_t replicas, uint32_t zone_count,
                            uint32_t leaver)
{
    begin(members - 1, replicas, zone_count);
    assert_balanced();

    add_member(members - 1);
    uint32_t made = move();
    assert_in_range(made, 1, count_shares().copies[members - 1] * 11 / 10);
    assert_balanced();
    assert_small();
    assert_int_equal(move(), 0);

    uint32_t had = count_shares().copies[leaver];
    map.members[leaver].status = MEMBER_LEAVING;
    assert_in_range(move(), 0, had * 11 / 10);
    assert_balanced();
}

static void a_change_moves_little_and_leaves_even_shares(void **state)
{
    static const uint32_t sizes[] = {2, 3, 4, 5, 9, 16, 50, 129, MOST_MEMBERS};
    uint64_t random = rig_seed();

    (void)state;
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        for (uint32_t zone_count = 1; zone_count <= MOST_ZONES; zone_count++)
            grow_and_shrink(sizes[i], 1 + (uint32_t)(rig_random(&random) % SLOT_MOST_REPLICAS),
                            zone_count, (uint32_t)(rig_random(&random) % sizes[i]));
}

static void a_cluster_that_grows_a_node_at_a_time_stays_even(void **state)
{
    (void)state;
    begin(1, SLOT_MOST_REPLICAS, 5);
    for (uint32_t member = 1; member < MOST_MEMBERS; member++) {
        add_member(member);
        uint32_t made = move();
        assert_in_range(made, 1, count_shares().copies[member] * 11 / 10);
    }
    assert_balanced();
    assert_small();
}

static void the_slots_of_a_member_that_fails_go_to_all_the_others(void **state)
{
    uint32_t heirs[8] = {0};

    (void)state;
    begin(COUNT_OF(heirs), 2, 1);
    for (const struct slot *slot = map.slots; slot < map.slots + map.slot_count; slot++)
        heirs[slot->targets[1]] += slot->targets[0] == 3;
    for (uint32_t member = 0; member < COUNT_OF(heirs); member++)
        assert_in_range(heirs[member], member != 3, SLOT_COUNT / COUNT_OF(heirs) / 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_change_moves_little_and_leaves_even_shares),
        cmocka_unit_test(a_cluster_that_grows_a_node_at_a_time_stays_even),
        cmocka_unit_test(the_slots_of_a_member_that_fails_go_to_all_the_others),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
