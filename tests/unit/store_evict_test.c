/* when_full = "evict". */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include "tests/support/store_rig.h"

#include <cmocka.h>

/* What a cache's user does. Returns whether it was a hit. */
static bool request(struct rig *rig, uint64_t key, uint32_t size)
{
    if (rig_get(rig, key))
        return true;
    assert_int_equal(rig_put(rig, key, size), STATUS_OK);
    return false;
}

static uint64_t request_range(struct rig *rig, uint64_t first, uint64_t count, uint32_t size)
{
    uint64_t hits = 0;

    for (uint64_t key = first; key < first + count; key++)
        hits += request(rig, key, size);
    return hits;
}

static uint64_t count_for(uint64_t bytes, uint32_t size)
{
    return bytes / (16 + size);
}

static void check_scan(struct rig_config config, uint32_t hot_size, uint32_t scan_size)
{
    uint64_t memory = config.size + config.device_size;
    uint64_t hot = count_for(memory / 2, hot_size);
    struct rig rig;

    config.evict = true;
    rig_open(&rig, config);
    request_range(&rig, 0, hot, hot_size);
    request_range(&rig, 0, hot, hot_size);
    request_range(&rig, hot, count_for(10 * memory, scan_size), scan_size);
    assert_in_range(request_range(&rig, 0, hot, hot_size), hot * 9 / 10, hot);
    rig_close(&rig);
}

static void a_scan_leaves_the_hot_set_resident(void **state __attribute__((unused)))
{
    check_scan((struct rig_config){.size = 4 * MIB}, 64, 64);
    check_scan((struct rig_config){.size = 16 * MIB, .partitions = 2}, 1000, 1000);
    check_scan((struct rig_config){.size = 16 * MIB, .partitions = 3}, 30000, 30000);
    check_scan((struct rig_config){.size = 16 * MIB, .partitions = 2}, 200, 100000);
    check_scan((struct rig_config){.size = 16 * MIB, .partitions = 2}, 30000, 1000);
    check_scan((struct rig_config){.size = 64 * MIB, .partitions = 8}, MIB, MIB);
    check_scan((struct rig_config){.size = 8 * MIB, .device_size = 32 * MIB, .partitions = 2},
               100000, 100000);
}

static void a_new_working_set_of_another_size_takes_over(void **state __attribute__((unused)))
{
    static const uint32_t sizes[] = {100, 30000, 400, 300000, 5000, 2000};
    const uint64_t budget = 16 * MIB;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = budget, .partitions = 2, .evict = true});
    for (uint64_t i = 0; i < COUNT_OF(sizes); i++) {
        uint64_t count = count_for(budget * 6 / 10, sizes[i]);

        for (int round = 0; round < 4; round++)
            request_range(&rig, i * MIB, count, sizes[i]);
        assert_in_range(request_range(&rig, i * MIB, count, sizes[i]), count * 9 / 10, count);
    }
    rig_close(&rig);
}

/* Half of the requests go to a popular set, and half to keys that never come again. */
static void popular_keys_outlast_those_seen_once(void **state __attribute__((unused)))
{
    enum { SIZE = 1000, POPULAR = 5000, REQUESTS = 40000 };
    uint64_t random = rig_seed();
    uint64_t hits = 0;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 8 * MIB, .evict = true});
    for (uint64_t i = 0; i < 2 * REQUESTS; i++) {
        hits += request(&rig, rig_random(&random) % POPULAR, SIZE) && i >= REQUESTS;
        request(&rig, POPULAR + i, SIZE);
    }
    assert_in_range(hits, REQUESTS * 95 / 100, REQUESTS); /* LRU gets about 60% */
    rig_close(&rig);
}

/* A tenth of the memory on probation would lose each key before its second request. */
static void probation_grows_when_keys_return_soon_and_once(void **state __attribute__((unused)))
{
    enum { SIZE = 1000, GAP = 2000, KEYS = 40000 };
    uint64_t random = rig_seed();
    uint64_t hits = 0;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 8 * MIB, .evict = true});
    for (uint64_t key = GAP; key < 2 * KEYS; key++) {
        request(&rig, key, SIZE);
        hits += request(&rig, key - rig_random(&random) % GAP, SIZE) && key >= KEYS;
    }
    assert_in_range(hits, KEYS * 95 / 100, KEYS);
    rig_close(&rig);
}

enum { CHAT_BLOCK = 8192, CHAT_REQUESTS = 3000, CHAT_MOST_BLOCKS = 1 << 17, CHAT_LONGEST = 128 };

/* Conversations that take turns at random. Each turn asks for all its blocks so far, and more. */
struct chats {
    uint32_t at_once;
    uint32_t percent_going_on;
    uint32_t partitions;
};

/* Plain LRU as a log of uses, in which only each block's last use counts. */
struct lru {
    uint32_t last_use[CHAT_MOST_BLOCKS]; /* 0 if it is absent */
    uint32_t uses[CHAT_REQUESTS * CHAT_LONGEST + 1];
    uint32_t oldest;
    uint32_t newest;
    uint32_t room;
};

static bool lru_use(struct lru *lru, uint32_t block)
{
    bool present = lru->last_use[block] != 0;

    if (!present && lru->room > 0) {
        lru->room--;
    } else if (!present) {
        do
            lru->oldest++;
        while (lru->last_use[lru->uses[lru->oldest]] != lru->oldest);
        lru->last_use[lru->uses[lru->oldest]] = 0;
    }
    lru->last_use[block] = ++lru->newest;
    lru->uses[lru->newest] = block;
    return present;
}

/* Returns the store's leading hits as a percentage of those of an LRU that holds as many blocks. */
static uint64_t replay_chats(struct rig *rig, struct chats chats)
{
    struct chat {
        uint32_t length;
        uint32_t blocks[CHAT_LONGEST];
    } *all = calloc(chats.at_once, sizeof *all);
    struct lru *lru = calloc(1, sizeof *lru);
    uint64_t random = rig_seed();
    uint64_t hits = 0;
    uint64_t lru_hits = 0;
    uint32_t next_block = 0;

    request_range(rig, 2 * MIB, count_for(rig->config.size, CHAT_BLOCK), CHAT_BLOCK);
    lru->room = (uint32_t)rig_stats(rig).keys;
    for (uint32_t turn = 0; turn < CHAT_REQUESTS; turn++) {
        struct chat *chat = &all[rig_random(&random) % chats.at_once];
        uint64_t added = 1 + rig_random(&random) % (chat->length ? 4 : 24);
        bool leads = true;
        bool lru_leads = true;

        for (; added > 0 && chat->length < CHAT_LONGEST; added--)
            chat->blocks[chat->length++] = next_block++;
        for (uint32_t i = 0; i < chat->length; i++) {
            leads = leads && rig_get(rig, chat->blocks[i]);
            if (!leads)
                assert_int_equal(rig_put(rig, chat->blocks[i], CHAT_BLOCK), STATUS_OK);
            lru_leads &= lru_use(lru, chat->blocks[i]);
            hits += leads;
            lru_hits += lru_leads;
        }
        if (rig_random(&random) % 100 >= chats.percent_going_on)
            chat->length = 0;
    }
    free(all);
    free(lru);
    return 100 * hits / lru_hits;
}

static void conversations_do_about_as_well_as_under_lru(void **state __attribute__((unused)))
{
    static const struct chats loads[] = {{150, 40, 1}, {100, 70, 1}, {200, 50, 4}};

    for (size_t i = 0; i < COUNT_OF(loads); i++) {
        struct rig rig;

        rig_open(&rig, (struct rig_config){
                           .size = 32 * MIB, .partitions = loads[i].partitions, .evict = true});
        assert_in_range(replay_chats(&rig, loads[i]), 95, 200);
        rig_close(&rig);
    }
}

static void a_scan_after_conversations_spares_the_hot_set(void **state __attribute__((unused)))
{
    const uint64_t fit = count_for(32 * MIB, CHAT_BLOCK);
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 32 * MIB, .partitions = 2, .evict = true});
    replay_chats(&rig, (struct chats){.at_once = 300, .percent_going_on = 40});
    request_range(&rig, MIB, fit / 2, CHAT_BLOCK);
    request_range(&rig, MIB, fit / 2, CHAT_BLOCK);
    request_range(&rig, 3 * MIB, 10 * fit, CHAT_BLOCK);
    assert_in_range(request_range(&rig, MIB, fit / 2, CHAT_BLOCK), fit / 2 * 9 / 10, fit);
    rig_close(&rig);
}

/* Partition 0 gets three times as many keys at first, and then a third as many. */
static void the_oldest_keys_go_first_in_all_partitions(void **state __attribute__((unused)))
{
    const uint64_t count = count_for(32 * MIB, CHAT_BLOCK) * 3 / 2;
    uint64_t gone[2] = {0};
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 32 * MIB, .partitions = 2, .evict = true});
    for (uint64_t i = 0; i < count; i++)
        request(&rig, 2 * i + ((i % 4 == 0) == (i < count / 2)), CHAT_BLOCK);
    for (uint64_t i = 0; i < count / 2; i++) {
        if (!rig_get(&rig, 2 * i + (i % 4 == 0)))
            gone[i % 4 == 0] = i;
    }
    assert_in_range(gone[0], count / 3, count / 2);
    assert_in_range(gone[1], gone[0] - count / 50, gone[0] + count / 50);
    rig_close(&rig);
}

static void expired_keys_go_before_live_ones(void **state __attribute__((unused)))
{
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 8 * MIB, .evict = true});
    for (uint64_t key = 0; key < 7000; key++)
        rig_put_expiring(&rig, key, 1000, key < 3500 ? 0 : 10);
    rig_pass_time(&rig, 10);
    request_range(&rig, 7000, 3500, 1000);
    assert_int_equal(rig_stats(&rig).evictions, 0);
    assert_int_equal(rig_stats(&rig).keys, 7000);
    rig_close(&rig);
}

static void an_idle_partition_gives_a_busy_one_its_share(void **state __attribute__((unused)))
{
    struct store_stats busy;
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 16 * MIB, .partitions = 2, .evict = true});
    for (uint64_t key = 0; key < 40000; key += 2)
        request(&rig, key, 1000);
    rig_settle(&rig);
    for (uint64_t key = 1; key < 80000; key += 2)
        request(&rig, key, 1000);
    store_read_stats(rig.stores[1], &busy);
    assert_true(busy.live_bytes > 6 * MIB);
    rig_close(&rig);
}

static void hot_values_stay_though_one_partition_has_them_all(void **state __attribute__((unused)))
{
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 64 * MIB, .partitions = 4, .evict = true});
    for (uint64_t i = 0; i < 32; i++)
        request(&rig, i % 16 * 4, 2 * MIB);
    request_range(&rig, 100, 320, 2 * MIB);
    for (uint64_t i = 0; i < 16; i++)
        assert_true(rig_get(&rig, i * 4));
    rig_close(&rig);
}

static void both_host_and_device_turn_over(void **state __attribute__((unused)))
{
    enum { SIZE = 200000 };
    const uint64_t fit = count_for(32 * MIB, SIZE);
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = 8 * MIB, .device_size = 24 * MIB, .evict = true});
    request_range(&rig, 0, 5 * fit, SIZE);
    assert_in_range(rig_stats(&rig).device_bytes, 23 * MIB, 24 * MIB);
    assert_in_range(rig_stats(&rig).keys, fit * 9 / 10, fit);
    for (uint64_t key = 0; key < 3 * fit; key++)
        assert_false(rig_get(&rig, key));
    rig_close(&rig);
}

static bool ask_switch(void *context, struct bytes key)
{
    return key.size > 0 && *(bool *)context;
}

static void open_with_switch(struct rig *rig, bool *allowed)
{
    rig_open(rig, (struct rig_config){
                      .size = MIB, .evict = true, .may_evict = ask_switch, .context = allowed});
}

/* Puts keys from *key on until one gets the status. Each wait takes a millisecond. */
static void put_until(struct rig *rig, uint64_t *key, enum status wanted)
{
    struct item item = {.value = (const uint8_t[1000]){0}, .size = 1000};
    uint64_t start_ms = rig->now_ms;

    for (enum status status = STATUS_OK; status != wanted;) {
        struct lookup lookup = rig_lookup(rig, *key);

        status = store_put(rig->stores[0], &lookup, (struct store_rules){0}, &item);
        *key += status == STATUS_OK;
        rig_step(rig);
        rig_pass_time(rig, status == STATUS_AGAIN);
        assert_in_range(rig->now_ms, start_ms, start_ms + 3000);
    }
}

static void a_lasting_refusal_to_evict_ends_in_full(void **state __attribute__((unused)))
{
    bool allowed = false;
    uint64_t key = 0;
    struct rig rig;

    open_with_switch(&rig, &allowed);
    put_until(&rig, &key, STATUS_FULL);
    assert_int_equal(rig_stats(&rig).keys, key);
    allowed = true;
    rig_pass_time(&rig, 1000);
    assert_int_equal(rig_put(&rig, key, 1000), STATUS_OK);
    rig_close(&rig);
}

static void refusals_far_apart_are_not_a_lasting_one(void **state __attribute__((unused)))
{
    bool allowed = false;
    uint64_t key = 0;
    struct rig rig;

    open_with_switch(&rig, &allowed);
    put_until(&rig, &key, STATUS_AGAIN);
    rig_pass_time(&rig, 60000);
    uint64_t start_ms = rig.now_ms;
    put_until(&rig, &key, STATUS_FULL);
    assert_int_equal(rig.now_ms - start_ms, 2001);
    rig_close(&rig);
}

static void a_clock_set_back_does_not_stop_eviction(void **state __attribute__((unused)))
{
    bool allowed = false;
    uint64_t key = 0;
    struct rig rig;

    open_with_switch(&rig, &allowed);
    put_until(&rig, &key, STATUS_FULL);
    allowed = true;
    rig_pass_time(&rig, 1000);
    rig_set_clock_back(&rig, 3600000);
    assert_int_equal(rig_put(&rig, key, 1000), STATUS_OK);
    rig_close(&rig);
}

static void eviction_can_be_turned_on_and_off(void **state __attribute__((unused)))
{
    struct rig rig;

    rig_open(&rig, (struct rig_config){.size = MIB});
    uint64_t count = rig_fill(&rig, 0, 1, 100);
    store_set_evict(rig.stores[0], true);
    request_range(&rig, count, count, 100);
    store_set_evict(rig.stores[0], false);
    uint64_t evictions = rig_stats(&rig).evictions;
    rig_fill(&rig, 2 * count, 1, 100);
    assert_true(evictions > 0 && rig_stats(&rig).evictions == evictions);
    rig_close(&rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_scan_leaves_the_hot_set_resident),
        cmocka_unit_test(a_new_working_set_of_another_size_takes_over),
        cmocka_unit_test(popular_keys_outlast_those_seen_once),
        cmocka_unit_test(probation_grows_when_keys_return_soon_and_once),
        cmocka_unit_test(conversations_do_about_as_well_as_under_lru),
        cmocka_unit_test(a_scan_after_conversations_spares_the_hot_set),
        cmocka_unit_test(the_oldest_keys_go_first_in_all_partitions),
        cmocka_unit_test(expired_keys_go_before_live_ones),
        cmocka_unit_test(an_idle_partition_gives_a_busy_one_its_share),
        cmocka_unit_test(hot_values_stay_though_one_partition_has_them_all),
        cmocka_unit_test(both_host_and_device_turn_over),
        cmocka_unit_test(a_lasting_refusal_to_evict_ends_in_full),
        cmocka_unit_test(refusals_far_apart_are_not_a_lasting_one),
        cmocka_unit_test(a_clock_set_back_does_not_stop_eviction),
        cmocka_unit_test(eviction_can_be_turned_on_and_off),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
