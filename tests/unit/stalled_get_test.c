/* A get that has to wait for room for its reply is still one use of its key, for eviction. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "daemon/link/in_process.h"
#include "daemon/serve/server.h"
#include "proto/link/packer.h"

enum { KEYS = 64, VALUE_SIZE = 4000 }; /* more than a reply ring holds */

static void stop(struct session *session)
{
    (void)session;
}

static struct lookup find(struct partition *partition, const uint64_t *key)
{
    struct lookup lookup;

    store_prefetch_bucket(partition_store(partition), bytes_of(key, sizeof *key), &lookup);
    return lookup;
}

static uint64_t uses_of_all_keys(struct partition *partition)
{
    uint64_t uses = 0;

    for (uint64_t key = 0; key < KEYS; key++) {
        struct lookup lookup = find(partition, &key);
        struct item item;

        if (partition_peek(partition, &lookup, &item) == STATUS_OK)
            uses += record_hits(item.record);
    }
    return uses;
}

static void only_answered_gets_count_as_uses(void **state)
{
    static const struct session_link link = {.park_ns = 60 * NS_PER_S,
                                             .open_lane = in_process_open_lane,
                                             .stop = stop,
                                             .destroy = in_process_free_lanes};
    static const uint8_t value[VALUE_SIZE];
    static struct session session;
    struct server_config config = {.memory = 8 << 20,
                                   .evict = true,
                                   .workers = 1,
                                   .max_sessions = 1,
                                   .sessions_memory = 16 << 20};
    struct packer requests;
    struct server *server;
    struct counters sum;
    struct error err;

    (void)state;
    assert_int_equal(members_add(&config.members, "node", &err), STATUS_OK);
    assert_int_equal(server_open(&config, &server, &err), STATUS_OK);
    struct session_config client = {
        .link = &link, .owner = &server->control, .frame_size = 4096, .peer = "the test"};
    assert_int_equal(session_start(&session, server, &client, &err), STATUS_OK);
    assert_int_equal(session_open_internal(&session, WIRE_MAX_REPLY_RING, &err), STATUS_OK);

    struct partition *partition = server->workers[0]->partition;
    packer_init(&requests, &session.lanes[0]->rings.requests, session.id, 0, false);
    for (uint64_t key = 0; key < KEYS; key++) {
        struct lookup lookup = find(partition, &key);
        struct item item = {.value = value, .size = sizeof value};

        assert_int_equal(partition_put(partition, &lookup, (struct store_rules){0}, &item), 0);
        assert_true(
            packer_append_op(&requests, &(struct wire_op){.code = OP_GET, .key = lookup.key}, 0));
    }
    packer_seal(&requests, 0);
    packer_publish(&requests, requests.sealed);
    for (int turn = 0; turn < 4; turn++)
        worker_turn(server->workers[0], clock_now_ns(), clock_unix_ms());

    server_read_counters(server, &sum);
    assert_in_range(sum.hits, 1, KEYS - 1);
    assert_int_equal(uses_of_all_keys(partition), sum.hits);
    server_end_sessions(server);
    server_close(server);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(only_answered_gets_count_as_uses)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
