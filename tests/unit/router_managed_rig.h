/* A handle on a managed cluster of played nodes, for the test programs that include this. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>

#include <cmocka.h>

#include "client/lib/api/connect.h"
#include "proto/wire/cluster.h"
#include "tests/support/played_nodes.h"

enum { A, B, C };
enum { KEYS = 60, SLOTS = 8, TIMEOUT_MS = 4000, LEASE_MS = 1000, MAPS = 4 };

static struct played_world world;
static struct slot_map maps[MAPS];
static struct slot_map *map; /* the newest of them */
static kvd_client *client;
static char keys[KEYS][8];

static inline void make_first_map(struct slot_map *first, uint64_t cluster_id, uint32_t epoch)
{
    *first = (struct slot_map){.cluster_id = cluster_id,
                               .epoch = epoch,
                               .lease_ms = LEASE_MS,
                               .replicas = 2,
                               .whole_replicas = 2,
                               .slot_count = SLOTS,
                               .member_count = PLAYED_NODES};
    for (int i = 0; i < PLAYED_NODES; i++)
        first->members[i] = (struct slot_member){.name = {(char)('a' + i)},
                                                 .address = {(char)('a' + i)},
                                                 .workers = PLAYED_WORKERS,
                                                 .joined = 1,
                                                 .lease_ms = LEASE_MS};
    for (uint16_t i = 0; i < (uint16_t)SLOTS; i++)
        first->slots[i] = (struct slot){
            .term = 1,
            .count = 2,
            .target_count = 2,
            .targets = {(uint8_t)(i % PLAYED_NODES), (uint8_t)((i + 1) % PLAYED_NODES)},
            .copies = {{1, i % PLAYED_NODES, 0}, {1, (i + 1) % PLAYED_NODES, 0}}};
}

static inline kvd_status connect_handle(void)
{
    const kvd_options options = {
        .size = sizeof options, .timeout_ms = TIMEOUT_MS, .secret_file = ""};

    kvd_close(client);
    return environment_connect(&world.environment, "tcp://a", &options, &client);
}

static inline int set_up(void **state)
{
    (void)state;
    played_world_init(&world, "abc");
    make_first_map(map = maps, 7, 5);
    played_world_manage(&world, map);
    for (int i = 0; i < KEYS; i++)
        snprintf(keys[i], sizeof keys[i], "k%d", i);
    world.keys = (const char(*)[8])keys;
    world.key_count = KEYS;
    return connect_handle();
}

static inline int tear_down(void **state)
{
    (void)state;
    kvd_close(client);
    client = NULL;
    return 0;
}

static inline void next_map(void)
{
    map[1] = map[0];
    map++;
    map->epoch++;
}

/* The backups take a member's slots. Unless it `stays`, it loses all its copies. */
static inline void move_slots_from(uint16_t member, bool stays)
{
    next_map();
    for (struct slot *slot = map->slots; slot < map->slots + SLOTS; slot++) {
        if (slot_primary(slot) == member) {
            struct slot_copy old = slot->copies[0];
            slot->copies[0] = slot->copies[1];
            slot->copies[1] = old;
            slot->term = map->epoch;
        }
        if (!stays && slot->copies[1].member == member) {
            slot->copies[1] = (struct slot_copy){0};
            slot->count = 1;
        }
    }
    played_world_manage(&world, map);
}

static inline uint32_t slot_of(const char *key)
{
    return slot_map_slot_of(map, placement_hash(bytes_of(key, strlen(key))));
}

/* One of the keys that a member leads in the newest map. */
static inline const char *key_at(uint32_t member, int skipped)
{
    for (int i = 0; i < KEYS; i++)
        if (slot_primary(&map->slots[slot_of(keys[i])]) == member && skipped-- == 0)
            return keys[i];
    fail();
    return NULL;
}

static inline kvd_op op_on(kvd_op_type type, const char *key)
{
    return (kvd_op){.type = (uint16_t)type, .key = key, .key_size = strlen(key)};
}

static inline void submit(kvd_op *op)
{
    kvd_submit(client, &op, 1);
    kvd_flush(client);
}

static inline uint64_t now_ms(void)
{
    return world.now_ns / NS_PER_MS;
}

static inline void poll_for_ms(uint64_t ms)
{
    kvd_op *done[KEYS];

    for (uint64_t end = now_ms() + ms; now_ms() < end; world.now_ns += NS_PER_MS)
        kvd_poll(client, done, KEYS, 0);
}

static inline void finish_all(void)
{
    kvd_op *done[KEYS];

    while (kvd_pending(client) > 0)
        kvd_poll(client, done, KEYS, -1);
}

static inline void expect_every_key_at_its_primary(void)
{
    kvd_op ops[KEYS];

    for (int i = 0; i < KEYS; i++)
        ops[i] = op_on(KVD_DELETE, keys[i]);
    assert_int_equal(kvd_batch(client, ops, KEYS), KVD_OK);
    for (int i = 0; i < KEYS; i++) {
        assert_int_equal(ops[i].version, slot_primary(&map->slots[slot_of(keys[i])]));
        assert_int_equal(ops[i].version, kvd_node_of(client, ops[i].key, ops[i].key_size));
    }
}

static inline void expect_error(const kvd_op *op, kvd_status status, const char *text)
{
    assert_int_equal(op->status, status);
    if (!strstr(kvd_op_error(client, op), text))
        fail_msg("\"%s\" lacks \"%s\"", kvd_op_error(client, op), text);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
