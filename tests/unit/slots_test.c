/* A managed cluster's map as bytes. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/placement/slots.h"
#include "tests/support/store_rig.h"

#include <cmocka.h>

static struct slot_map map;
static uint8_t encoded_map[SLOT_MAP_MOST_BYTES];
static uint64_t random_state;

static uint32_t below(uint32_t limit)
{
    return (uint32_t)(rig_random(&random_state) % limit);
}

/* Member n is in zone n % zones. Member 0 has the only copy of every slot. */
static void make_map(uint32_t members, uint32_t replicas, uint32_t zones, uint32_t slot_count)
{
    memset(&map, 0, sizeof map);
    map.cluster_id = map.epoch = 1;
    map.lease_ms = 1000;
    map.replicas = map.whole_replicas = replicas;
    map.slot_count = slot_count;
    map.member_count = members;
    for (uint32_t i = 0; i < members; i++) {
        map.members[i].workers = map.members[i].joined = 1;
        map.members[i].lease_ms = map.lease_ms;
        snprintf(map.members[i].name, sizeof map.members[i].name, "node%u", i);
        if (zones > 0)
            snprintf(map.members[i].zone, sizeof map.members[i].zone, "zone%u", i % zones);
    }
    for (uint32_t slot = 0; slot < slot_count; slot++)
        map.slots[slot] =
            (struct slot){.term = 1, .count = 1, .target_count = 1, .copies = {{.since = 1}}};
}

static void scramble_slots(uint32_t least_copies)
{
    map.epoch = 1 + below(1000000);
    for (struct slot *slot = map.slots; slot < map.slots + map.slot_count; slot++) {
        uint32_t first = below(map.member_count);
        uint32_t count = least_copies + below(SLOT_MOST_COPIES + 1 - least_copies);

        *slot = (struct slot){.term = 1 + below(map.epoch),
                              .count = (uint8_t)MIN(count, map.member_count),
                              .target_count = (uint8_t)MIN(map.replicas, map.member_count),
                              .has_witness = map.member_count > 1,
                              .witness = (uint8_t)((first + 1) % map.member_count)};
        for (uint32_t i = 0; i < slot->target_count; i++)
            slot->targets[i] = (uint8_t)((first + i) % map.member_count);
        for (uint32_t i = 0; i < slot->count; i++) {
            slot->copies[i].since = 1 + below(map.epoch);
            slot->copies[i].member = (uint16_t)((first + i) % map.member_count);
            slot->copies[i].state = i == 0 ? COPY_IN_SYNC : (uint16_t)below(COPY_LOST + 1);
        }
    }
}

static enum status decode(size_t size)
{
    struct slot_map *decoded;
    struct error err;
    enum status status = slot_map_decode(bytes_of(encoded_map, size), &decoded, &err);

    if (status == STATUS_OK) {
        assert_memory_equal(decoded, &map, offsetof(struct slot_map, members[map.member_count]));
        assert_memory_equal(decoded->slots, map.slots, map.slot_count * sizeof *map.slots);
        free(decoded);
    }
    return status;
}

static enum status round_trip(void)
{
    return decode(slot_map_encode(&map, encoded_map));
}

static void a_map_survives_its_bytes(void **state)
{
    (void)state;
    random_state = rig_seed();
    for (int i = 0; i < 50; i++) {
        uint32_t members = 1 + below(MOST_MEMBERS);

        make_map(members, 1 + members % SLOT_MOST_REPLICAS, members % 4, 1U << below(13));
        scramble_slots(1);
        assert_int_equal(round_trip(), STATUS_OK);
    }
}

static void the_largest_map_fits(void **state)
{
    (void)state;
    random_state = rig_seed();
    make_map(MOST_MEMBERS, SLOT_MOST_REPLICAS, 0, SLOT_COUNT);
    scramble_slots(SLOT_MOST_COPIES);
    for (struct slot_member *member = map.members; member < map.members + map.member_count;
         member++) {
        size_t named = strlen(member->name);

        memset(member->name + named, 'x', sizeof member->name - 1 - named);
        memset(member->zone, 'z', sizeof member->zone - 1);
        memset(member->address, 'a', sizeof member->address - 1);
    }
    assert_int_equal(round_trip(), STATUS_OK);
}

static void every_member_of_a_large_cluster_lists_its_own_name(void **state)
{
    struct members names;

    (void)state;
    make_map(MOST_MEMBERS, 2, 1, 8);
    map.members[0].status = MEMBER_FORCED;
    for (uint32_t i = 1; i < MOST_MEMBERS; i++) {
        slot_map_list_names(&map, map.members[i].name, &names);
        assert_int_equal(names.count, WIRE_MAX_MEMBERS);
        assert_true(members_find(&names, map.members[i].name) >= 0);
        assert_int_equal(members_find(&names, map.members[0].name), -1);
    }
}

static void any_flipped_bit_or_lost_end_is_refused(void **state)
{
    (void)state;
    random_state = rig_seed();
    make_map(3, 2, 2, 16);
    scramble_slots(1);
    size_t size = slot_map_encode(&map, encoded_map);
    for (size_t bit = 0; bit < 8 * size; bit++) {
        encoded_map[bit / 8] ^= 1U << bit % 8;
        assert_int_not_equal(decode(size), STATUS_OK);
        encoded_map[bit / 8] ^= 1U << bit % 8;
        assert_int_equal(decode(bit / 8), STATUS_INVALID);
    }
}

#define ASSERT_REFUSED(change)                                                                     \
    do {                                                                                           \
        make_map(3, 2, 0, 16);                                                                     \
        (change);                                                                                  \
        assert_int_equal(round_trip(), STATUS_INVALID);                                            \
    } while (0)

static void a_map_that_makes_no_sense_is_refused(void **state)
{
    (void)state;
    ASSERT_REFUSED(map.cluster_id = 0);
    ASSERT_REFUSED(map.lease_ms = SLOT_MAP_LEAST_LEASE_MS - 1);
    ASSERT_REFUSED(map.replicas = SLOT_MOST_REPLICAS + 1);
    ASSERT_REFUSED(map.slot_count = 12);
    ASSERT_REFUSED(map.members[1].workers = 0);
    ASSERT_REFUSED(map.members[1] = map.members[0]);
    ASSERT_REFUSED(map.whole_replicas = 3);
    ASSERT_REFUSED(map.members[1].lease_ms = 999);
    ASSERT_REFUSED(map.members[0].status = MEMBER_LEAVING);
    ASSERT_REFUSED((map.members[1].status = MEMBER_GONE, map.slots[5].copies[0].member = 1));
    ASSERT_REFUSED(map.slots[5].target_count = 0);
    ASSERT_REFUSED(map.slots[5].target_count = 2);
    ASSERT_REFUSED(map.slots[5].targets[0] = 3);
    ASSERT_REFUSED(map.slots[5].has_witness = true);
    ASSERT_REFUSED(map.slots[5].term = 2);
    ASSERT_REFUSED(map.slots[5].count = 0);
    ASSERT_REFUSED(map.slots[5].copies[0].member = 3);
    ASSERT_REFUSED(map.slots[5].copies[0].state = COPY_LEARNING);
    ASSERT_REFUSED(map.slots[5].copies[map.slots[5].count++] = map.slots[0].copies[0]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_map_survives_its_bytes),
        cmocka_unit_test(the_largest_map_fits),
        cmocka_unit_test(every_member_of_a_large_cluster_lists_its_own_name),
        cmocka_unit_test(any_flipped_bit_or_lost_end_is_refused),
        cmocka_unit_test(a_map_that_makes_no_sense_is_refused),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
