/* Which pairs of ports get rails, on made-up fabrics. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "client/lib/link/verbs/pairs.h"
#include "proto/base/clock.h"

static struct pairs pairs;

/* With a subnet of -1, the ports are InfiniBand's, all under the default prefix. */
static struct place place_in(int subnet, uint8_t host)
{
    if (subnet < 0)
        return (struct place){.gid = {0xfe, 0x80, [15] = host}, .gid_type = IBV_GID_TYPE_IB};
    return (struct place){.gid = {[10] = 0xff, 0xff, 10, 0, subnet, host},
                          .gid_type = IBV_GID_TYPE_ROCE_V2};
}

static void add_local(int subnet)
{
    struct local_port *port = &pairs.locals[pairs.local_count++];

    *port = (struct local_port){
        .usable = true, .ethernet = subnet >= 0, .gid_count = 1, .prefix_bits = {120}};
    memcpy(port->gids[0], place_in(subnet, pairs.local_count).gid, 16);
}

static void add_remote(int subnet)
{
    int index = __builtin_popcount(pairs.remote_mask);

    pairs.remotes[index].offered.place = place_in(subnet, 100 + index);
    pairs.remote_mask |= 1U << index;
}

struct outcome {
    struct pair_cover cover;
    uint32_t rails;
    uint32_t failures;
    uint32_t most_on_a_local;
};

/* Tries pairs until none is left, where reaches() says which of them work. */
static struct outcome plan(bool (*reaches)(struct pair_index index))
{
    uint32_t load[PAIRS_MOST_LOCAL] = {0};
    struct outcome outcome = {0};
    struct pair_index index;

    pairs_rate(&pairs);
    while (pairs_next(&pairs, outcome.cover, 0, 1, &index)) {
        if (reaches && !reaches(index)) {
            pairs_note_failure(&pairs, index, 1);
            outcome.failures++;
            continue;
        }
        pair_cover_add(&outcome.cover, index);
        outcome.rails++;
        load[index.local]++;
        outcome.most_on_a_local = MAX(outcome.most_on_a_local, load[index.local]);
    }
    return outcome;
}

static bool same_number(struct pair_index index)
{
    return index.local == index.remote;
}

static void eight_ports_on_one_fabric_get_eight_rails(void **state)
{
    (void)state;
    for (int i = 0; i < 8; i++) {
        add_local(-1);
        add_remote(-1);
    }
    struct outcome outcome = plan(same_number);
    assert_int_equal(outcome.rails, 8);
    assert_int_equal(outcome.failures, 0);
}

static bool numbered_backwards(struct pair_index index)
{
    return index.local + index.remote == 7;
}

static void separate_fabrics_with_one_prefix_are_found_by_trying(void **state)
{
    (void)state;
    for (int i = 0; i < 8; i++) {
        add_local(-1);
        add_remote(-1);
    }
    struct outcome outcome = plan(numbered_backwards);
    assert_int_equal(outcome.rails, 8);
    assert_int_equal(outcome.cover.locals & outcome.cover.remotes, 0xff);
}

static void subnets_tell_which_ports_belong_together(void **state)
{
    (void)state;
    for (int i = 0; i < 8; i++) {
        add_local(i);
        add_remote(7 - i);
    }
    assert_int_equal(pairs_rate(&pairs), 8);
    assert_int_equal(plan(numbered_backwards).failures, 0);
}

static void two_ports_share_eight_evenly_across_a_router(void **state)
{
    (void)state;
    add_local(100);
    add_local(101);
    for (int i = 0; i < 8; i++)
        add_remote(i);
    struct outcome outcome = plan(NULL);
    assert_int_equal(outcome.cover.remotes, 0xff);
    assert_int_equal(outcome.most_on_a_local, 4);
}

static void infiniband_never_pairs_with_ethernet(void **state)
{
    (void)state;
    add_local(-1);
    add_remote(1);
    assert_int_equal(pairs_rate(&pairs), 0);
}

static void a_failed_pair_is_tried_again_within_eight_seconds(void **state)
{
    struct pair_index index = {0, 0};
    uint64_t now_ns = 1;

    (void)state;
    add_local(1);
    add_remote(1);
    pairs_rate(&pairs);
    for (int i = 0; i < 10; i++, now_ns += 8 * NS_PER_S) {
        assert_true(pairs_next(&pairs, (struct pair_cover){0}, 0, now_ns, &index));
        pairs_note_failure(&pairs, index, now_ns);
        assert_false(pairs_next(&pairs, (struct pair_cover){0}, 0, now_ns + NS_PER_MS, &index));
    }
}

static void sessions_spread_over_the_ports_of_both_ends(void **state)
{
    struct pair_cover used = {0};
    struct pair_index index;

    (void)state;
    for (int i = 0; i < 8; i++)
        add_local(-1);
    add_remote(-1);
    add_remote(-1);
    pairs_rate(&pairs);
    for (pairs.seed = 0; pairs.seed < 16; pairs.seed++) {
        assert_true(pairs_next(&pairs, (struct pair_cover){0}, pairs.seed / 8, 1, &index));
        pair_cover_add(&used, index);
    }
    assert_int_equal(used.locals, 0xff);
    assert_int_equal(used.remotes, 3);
}

static int forget(void **state)
{
    (void)state;
    memset(&pairs, 0, sizeof pairs);
    return 0;
}

#define TEST(name) cmocka_unit_test_setup(name, forget)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(eight_ports_on_one_fabric_get_eight_rails),
        TEST(separate_fabrics_with_one_prefix_are_found_by_trying),
        TEST(subnets_tell_which_ports_belong_together),
        TEST(two_ports_share_eight_evenly_across_a_router),
        TEST(infiniband_never_pairs_with_ethernet),
        TEST(a_failed_pair_is_tried_again_within_eight_seconds),
        TEST(sessions_spread_over_the_ports_of_both_ends),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
