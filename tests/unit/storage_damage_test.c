/* Files that are cut, flipped, zeroed, missing or from elsewhere, and their salvage. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>
#include <stdio.h>

#include "daemon/persist/files/manifest.h"
#include "proto/base/clock.h"
#include "tests/support/storage_rig.h"

enum { KEYS = 12, LARGE_KEY = 5, ZERO_KEY = KEYS - 1 };

struct fixture {
    struct rig *rig;
    struct virtual_disk *original;
    char journal[DISK_NAME_SIZE];
    char snapshot[DISK_NAME_SIZE];
    struct rig_value old[KEYS]; /* what the snapshot has */
    size_t ends[KEYS];          /* of each key's one change in the journal */
};

static size_t size_of(struct virtual_disk *disk, const char *name)
{
    size_t size;

    assert_non_null(virtual_disk_bytes(disk, name, &size));
    return size;
}

static void change_key(struct rig *rig, uint32_t key)
{
    struct rig_value value = {.size = 7 * key, .seed = 100 + key, .flags = key % 2};

    if (key == LARGE_KEY)
        value.size = STORE_MAX_SMALL + 1;
    if (key == ZERO_KEY) /* holds whole sectors of zeros, as a torn write does */
        value = (struct rig_value){.size = 3 * DISK_SECTOR};
    if (key == 2)
        assert_int_equal(storage_rig_delete(rig, key), STATUS_OK);
    else if (key == 3)
        assert_int_equal(storage_rig_touch(rig, key, value), STATUS_OK);
    else
        assert_int_equal(storage_rig_put(rig, key, value), STATUS_OK);
}

/* A snapshot of every key, and a journal with a change to each, left by a kill. */
static int set_up(void **state)
{
    struct fixture *f = *state = calloc(1, sizeof *f);
    struct rig *rig = f->rig = storage_rig_create(1, KEYS);

    rig->config.memory = 8 << 20;
    rig->config.mode = STORAGE_SHUTDOWN;
    assert_int_equal(storage_rig_open(rig), STATUS_OK);
    for (uint32_t key = 0; key < KEYS; key++) {
        assert_int_equal(storage_rig_put(rig, key, (struct rig_value){.size = 9, .seed = 1 + key}),
                         0);
        f->old[key] = rig_latest(rig, key);
    }
    assert_int_equal(storage_rig_stop(rig), STATUS_OK);

    rig->config.mode = STORAGE_ALWAYS;
    assert_int_equal(storage_rig_open(rig), STATUS_OK);
    snprintf(f->journal, sizeof f->journal, "%s", rig_file(rig, "journal"));
    snprintf(f->snapshot, sizeof f->snapshot, "%s", rig_file(rig, "snapshot"));

    /* Three changes share each commit. */
    size_t start = 0;
    uint64_t mark = 0;
    for (uint32_t key = 0; key < KEYS; key++) {
        if (key % 3 == 0) {
            start = size_of(rig->disk, f->journal);
            mark = partition_mark(rig->workers[0].partition);
        }
        change_key(rig, key);
        f->ends[key] = start + partition_mark(rig->workers[0].partition) - mark +
                       change_parts_bytes(rig_latest(rig, key).size);
        if (key % 3 == 2)
            rig_pass(rig, 0);
    }
    storage_rig_kill(rig);
    f->original = virtual_disk_copy(rig->disk);
    return 0;
}

static int tear_down(void **state)
{
    struct fixture *f = *state;

    storage_rig_destroy(f->rig);
    virtual_disk_destroy(f->original);
    free(f);
    return 0;
}

/* Puts the original files back, and returns one's bytes. */
static uint8_t *fresh(struct fixture *f, const char *name)
{
    size_t size;

    virtual_disk_destroy(f->rig->disk);
    f->rig->disk = virtual_disk_copy(f->original);
    return virtual_disk_bytes(f->rig->disk, name, &size);
}

static void cut(struct fixture *f, const char *name, size_t size)
{
    virtual_disk_put(f->rig->disk, name, fresh(f, name), size);
}

static void assert_refused(struct rig *rig, enum status status, const char *words)
{
    rig->disk->changes = 0;
    assert_int_equal(storage_rig_open(rig), status);
    assert_int_equal(rig->disk->changes, 0);
    if (!strstr(rig->err.text, words))
        fail_msg("\"%s\" lacks \"%s\"", rig->err.text, words);
}

static size_t assert_damaged(struct rig *rig, const char *name)
{
    static const char words[] = "is damaged at offset ";

    assert_refused(rig, STATUS_INVALID, name);
    assert_non_null(strstr(rig->err.text, "--salvage"));
    assert_non_null(strstr(rig->err.text, words));
    return strtoul(strstr(rig->err.text, words) + strlen(words), NULL, 10);
}

static void assert_changed(struct fixture *f, uint32_t key, bool changed)
{
    struct rig_value expected = changed ? rig_latest(f->rig, key) : f->old[key];

    assert_true(rig_holds(f->rig, key, &expected));
}

static void salvage_and_open(struct rig *rig)
{
    rig->config.mode = STORAGE_SALVAGE;
    assert_int_equal(storage_rig_open(rig), STATUS_OK);
    rig->config.mode = STORAGE_ALWAYS;
    assert_int_equal(storage_rig_open(rig), STATUS_OK);
}

/* Every byte, but for the inside of the large value. */
static size_t next_offset(const struct fixture *f, size_t at)
{
    bool inside = at > f->ends[LARGE_KEY - 1] + 100 && at < f->ends[LARGE_KEY] - 100;

    return at + (inside && !getenv("KVD_SEEDS") ? 37 : 1);
}

static void journal_cut_at_any_byte_keeps_all_before(void **state)
{
    struct fixture *f = *state;

    for (size_t at = 0; at <= size_of(f->original, f->journal); at = next_offset(f, at)) {
        cut(f, f->journal, at);
        assert_int_equal(storage_rig_open(f->rig), STATUS_OK);
        for (uint32_t key = 0; key < KEYS; key++)
            assert_changed(f, key, f->ends[key] <= at);
        storage_rig_kill(f->rig);
    }
}

static void writes_go_on_after_a_cut(void **state)
{
    struct fixture *f = *state;
    size_t cuts[] = {0, FILE_HEADER_SIZE - 1, f->ends[1] - 1, f->ends[LARGE_KEY] - 1};

    for (size_t i = 0; i < COUNT_OF(cuts); i++) {
        cut(f, f->journal, cuts[i]);
        assert_int_equal(storage_rig_open(f->rig), STATUS_OK);
        assert_int_equal(storage_rig_put(f->rig, 0, (struct rig_value){.size = 5, .seed = 5 + i}),
                         0);
        assert_int_equal(storage_rig_stop(f->rig), STATUS_OK);
        assert_int_equal(storage_rig_open(f->rig), STATUS_OK);
        assert_changed(f, 0, true);
        assert_changed(f, LARGE_KEY, false);
        storage_rig_kill(f->rig);
    }
}

static void any_flipped_byte_stops_the_start(void **state)
{
    struct fixture *f = *state;
    const char *names[] = {f->journal, f->snapshot, MANIFEST_NAME};

    for (size_t i = 0; i < COUNT_OF(names); i++) {
        uint8_t *bytes = fresh(f, names[i]);

        for (size_t at = 0; at < size_of(f->original, names[i]); at = next_offset(f, at)) {
            uint8_t flip = at % 3 == 0 ? 0xff : 1 << rig_below(f->rig, 8);

            bytes[at] ^= flip;
            assert_in_range(at - assert_damaged(f->rig, names[i]), 0, CHANGE_MAX_SIZE);
            bytes[at] ^= flip;
        }
    }
}

static void flipped_size_in_an_unsynced_tail_is_no_cut(void **state)
{
    struct fixture *f = *state;
    size_t start = f->ends[KEYS - 3];

    for (size_t at = start; at < start + CHANGE_HEAD_SIZE; at++) {
        for (int bit = 0; bit < 8; bit++) {
            size_t size;

            cut(f, f->journal, f->ends[KEYS - 2]);
            virtual_disk_bytes(f->rig->disk, f->journal, &size)[at] ^= 1 << bit;
            assert_int_equal(assert_damaged(f->rig, f->journal), start);
        }
    }
}

static void zeroed_sector_before_a_sync_is_damage(void **state)
{
    struct fixture *f = *state;

    memset(fresh(f, f->journal) + 2 * (size_t)DISK_SECTOR, 0, DISK_SECTOR);
    assert_damaged(f->rig, f->journal);
}

static void cut_snapshot_or_manifest_stops_the_start(void **state)
{
    struct fixture *f = *state;
    const char *names[] = {f->snapshot, MANIFEST_NAME};

    for (size_t i = 0; i < COUNT_OF(names); i++) {
        for (size_t at = 0; at < size_of(f->original, names[i]); at++) {
            cut(f, names[i], at);
            assert_true(assert_damaged(f->rig, names[i]) <= at);
        }
    }
}

static void missing_file_is_named_and_salvaged(void **state)
{
    struct fixture *f = *state;
    const char *names[] = {f->journal, f->snapshot, MANIFEST_NAME};

    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char words[2 * DISK_NAME_SIZE];

        fresh(f, names[i]);
        f->rig->disk->disk.remove(&f->rig->disk->disk, names[i]);
        snprintf(words, sizeof words, "%s is missing", names[i]);
        assert_refused(f->rig, STATUS_INVALID, words);

        salvage_and_open(f->rig);
        assert_changed(f, LARGE_KEY, names[i] != f->journal);
        assert_changed(f, 2, names[i] != f->journal);
        storage_rig_kill(f->rig);
    }
}

static void file_in_the_place_of_another_is_noticed(void **state)
{
    struct fixture *f = *state;
    const uint8_t *snapshot = fresh(f, f->snapshot);

    virtual_disk_put(f->rig->disk, f->journal, snapshot, size_of(f->original, f->snapshot));
    assert_int_equal(assert_damaged(f->rig, f->journal), 0);
}

static void newer_format_is_refused_even_by_salvage(void **state)
{
    struct fixture *f = *state;
    const char *names[] = {f->journal, f->snapshot, MANIFEST_NAME};

    for (size_t i = 0; i < 2 * COUNT_OF(names); i++) {
        uint8_t *header = fresh(f, names[i / 2]);

        store_u32(header + 8, FORMAT_VERSION + 1);
        store_u64(header + FILE_HEADER_SIZE - 8, format_checksum(header, FILE_HEADER_SIZE - 8));
        f->rig->config.mode = i % 2 ? STORAGE_SALVAGE : STORAGE_ALWAYS;
        assert_refused(f->rig, STATUS_UNSUPPORTED, "newer");
    }
}

static void salvage_loses_only_the_damaged_change(void **state)
{
    struct fixture *f = *state;
    size_t size = size_of(f->original, f->journal);

    for (size_t at = 0; at < size; at += 1 + rig_below(f->rig, 2 * (at / 100 + 1))) {
        char aside[2 * DISK_NAME_SIZE];
        size_t kept_size;
        uint8_t flipped = fresh(f, f->journal)[at] ^= 0x40;

        salvage_and_open(f->rig);
        for (uint32_t key = 0; key < KEYS; key++) {
            size_t start =
                key == 0 ? FILE_HEADER_SIZE : f->ends[key - 1] + (key % 3 ? 0 : RECORD_SYNCED_SIZE);

            assert_changed(f, key, at < start || at >= f->ends[key]);
        }
        snprintf(aside, sizeof aside, "damaged-1/%s", f->journal);
        assert_int_equal(virtual_disk_bytes(f->rig->disk, aside, &kept_size)[at], flipped);
        assert_int_equal(kept_size, size);
        storage_rig_kill(f->rig);
    }
}

static void salvage_may_lose_power_at_any_call(void **state)
{
    struct fixture *f = *state;
    struct rig *rig = f->rig;

    for (uint64_t calls = 1, done = false; !done; calls++) {
        fresh(f, f->journal);
        virtual_disk_put(rig->disk, MANIFEST_NAME, "junk", 4);
        rig->disk->keeps_failing = true;
        rig->disk->fail_after = calls;
        rig->config.mode = STORAGE_SALVAGE;
        done = storage_rig_open(rig) == STATUS_OK;
        virtual_disk_lose_power(rig->disk);

        salvage_and_open(rig);
        for (uint32_t key = 0; key < KEYS; key++)
            assert_changed(f, key, true);
        storage_rig_kill(rig);
    }
}

static void salvage_leaves_sound_data_alone(void **state)
{
    struct fixture *f = *state;

    fresh(f, f->journal);
    f->rig->config.mode = STORAGE_SALVAGE;
    assert_int_equal(storage_rig_open(f->rig), STATUS_OK);
    assert_int_equal(f->rig->disk->changes, 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(journal_cut_at_any_byte_keeps_all_before),
        TEST(writes_go_on_after_a_cut),
        TEST(any_flipped_byte_stops_the_start),
        TEST(flipped_size_in_an_unsynced_tail_is_no_cut),
        TEST(zeroed_sector_before_a_sync_is_damage),
        TEST(cut_snapshot_or_manifest_stops_the_start),
        TEST(missing_file_is_named_and_salvaged),
        TEST(file_in_the_place_of_another_is_noticed),
        TEST(newer_format_is_refused_even_by_salvage),
        TEST(salvage_loses_only_the_damaged_change),
        TEST(salvage_may_lose_power_at_any_call),
        TEST(salvage_leaves_sound_data_alone),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
