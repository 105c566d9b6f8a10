/*
 * A managed cluster's map, and the note that holds one on a node's disk. Whatever is accepted is
 * safe to route and plan by, and survives being written and read again.
 */
#include <stdlib.h>

#include "daemon/cluster/balance.h"
#include "daemon/cluster/note.h"
#include "tests/fuzz/fuzz.h"

/* The first byte. A bare input does not get the checksum that its reader expects. */
enum { IS_NOTE = 1 << 0, BARE = 1 << 1 };

static uint8_t encoded_map[SLOT_MAP_MOST_BYTES];
static uint8_t encoded_again[SLOT_MAP_MOST_BYTES];

static void check_slot(const struct slot_map *map, uint32_t number)
{
    const struct slot *slot = &map->slots[number];

    CHECK(slot->count >= 1 && slot->count <= SLOT_MOST_COPIES && slot->term <= map->epoch);
    CHECK(slot->copies[0].state != COPY_LEARNING);
    for (const struct slot_copy *copy = slot->copies; copy < slot->copies + slot->count; copy++)
        CHECK(copy->member < map->member_count && slot_copy_of(slot, copy->member) == copy);
    CHECK(slot->target_count >= 1 && slot->target_count <= map->replicas);
    for (uint32_t i = 0; i < slot->target_count; i++)
        CHECK(slot->targets[i] < map->member_count &&
              map->members[slot->targets[i]].status == MEMBER_ACTIVE);
    CHECK(slot->witness < map->member_count);
}

static void read_map(struct bytes bytes)
{
    struct slot_map *map;
    struct slot_map *again;
    struct error err;
    enum status status = slot_map_decode(bytes, &map, &err);

    if (status != STATUS_OK) {
        fuzz_check_error(status, &err);
        return;
    }
    CHECK(slot_map_slot_of(map, UINT64_MAX) == map->slot_count - 1);
    for (uint32_t number = 0; number < map->slot_count; number++)
        check_slot(map, number);
    for (uint32_t member = 0; member < map->member_count; member++)
        CHECK(slot_map_find(map, map->members[member].name) ==
              (map->members[member].status == MEMBER_GONE ? -1 : (int)member));
    size_t size = slot_map_encode(map, encoded_map);
    CHECK(size <= bytes.size);
    CHECK(slot_map_decode(bytes_of(encoded_map, size), &again, &err) == STATUS_OK);
    CHECK(memcmp(map->slots, again->slots, map->slot_count * sizeof *map->slots) == 0);
    CHECK(slot_map_encode(again, encoded_again) == size);
    CHECK(memcmp(encoded_map, encoded_again, size) == 0);
    free(again);

    balance_targets(map);
    size = slot_map_encode(map, encoded_map);
    CHECK(slot_map_decode(bytes_of(encoded_map, size), &again, &err) == STATUS_OK);
    free(again);
    free(map);
}

static void read_note(struct bytes bytes)
{
    struct note note;
    struct note again;
    struct error err;
    enum status status = note_decode(bytes, &note, &err);

    if (status != STATUS_OK) {
        fuzz_check_error(status, &err);
        return;
    }
    CHECK(fuzz_lies_within(note.sealed_map, bytes));
    CHECK(note.standing >= COPY_RESTARTED && note.standing <= COPY_LOST);
    struct bytes written = note_encode(&note);
    CHECK(note_decode(written, &again, &err) == STATUS_OK);
    CHECK(again.cluster_id == note.cluster_id && again.tentative == note.tentative &&
          again.starts == note.starts && again.joined == note.joined &&
          again.standing == note.standing && bytes_equal(again.sealed_map, note.sealed_map));
    free((void *)written.data);
}

void fuzz_one(struct bytes input)
{
    if (input.size == 0)
        return;

    struct bytes bytes = bytes_of(input.data + 1, input.size - 1);
    uint8_t *copy = fuzz_copy(bytes);
    if (!(input.data[0] & BARE) && bytes.size >= 8)
        store_u64(copy + bytes.size - 8, placement_hash(bytes_of(copy, bytes.size - 8)));
    (input.data[0] & IS_NOTE ? read_note : read_map)(bytes_of(copy, bytes.size));
    free(copy);
}

void fuzz_make_seeds(void)
{
    static const struct slot_map map = {
        .cluster_id = 7,
        .epoch = 9,
        .lease_ms = 1000,
        .replicas = 2,
        .whole_replicas = 1,
        .slot_count = 4,
        .member_count = 4,
        .members = {{"a", "east", "tcp://127.0.0.1", 1, 1, 2, 1, 1000, MEMBER_ACTIVE, false},
                    {"b", "east", "tcp://127.0.0.2", 2, 1, 1, 2, 2000, MEMBER_LEAVING, false},
                    {"c", "", "tcp://127.0.0.3", 3, 5, 4, 3, 1000, MEMBER_ACTIVE, true},
                    {.status = MEMBER_GONE}},
        .slots = {{1, 1, 2, {0, 2}, true, 1, {{1, 0, COPY_IN_SYNC}}},
                  {4,
                   3,
                   2,
                   {2, 0},
                   false,
                   0,
                   {{2, 1, COPY_PARTIAL}, {3, 0, COPY_LOST}, {9, 2, COPY_LEARNING}}},
                  {1, 1, 2, {0, 2}, true, 1, {{1, 0, COPY_IN_SYNC}}},
                  {8, 2, 2, {2, 0}, false, 0, {{5, 2, COPY_IN_SYNC}, {1, 0, COPY_RESTARTED}}}}};
    struct bytes bytes = bytes_of(encoded_map, slot_map_encode(&map, encoded_map));
    struct bytes note = note_encode(&(struct note){7, false, 3, COPY_PARTIAL, bytes, 1});

    seed_part(0, bytes);
    seed_end();
    seed_part(IS_NOTE, note);
    seed_end();
    free((void *)note.data);
}
