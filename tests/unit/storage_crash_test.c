/*
 * Seeded lives of a store: random changes, then a clean stop, a kill or a power loss at a random
 * call to the disk, also during recovery. KVD_SEED and KVD_SEEDS choose the seeds.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>
#include <inttypes.h>

#include "proto/base/clock.h"
#include "tests/support/effort.h"
#include "tests/support/storage_rig.h"

enum { KEYS = 150, LIVES = 12, MOST_CHANGES = 600 };

static uint64_t setting(const char *name, uint64_t usual)
{
    const char *text = getenv(name);

    return text ? strtoull(text, NULL, 10) : usual;
}

static struct rig_value random_value(struct rig *rig)
{
    static const uint32_t limits[] = {1, 40, 40, 40, 300, 300, 1500, 4200, 9000, 80000};
    struct rig_value value = {.size = rig_below(rig, limits[rig_below(rig, COUNT_OF(limits))]),
                              .seed = rig_below(rig, 8) ? rig_below(rig, UINT32_MAX) : 0};

    if (rig_below(rig, 4) == 0)
        value.expires_at_ms = rig->unix_ms + 1 + rig_below(rig, 4000);
    if (rig_below(rig, 4) == 0)
        value.flags = rig_below(rig, UINT32_MAX);
    if (rig_below(rig, 8) == 0)
        value.marks = 1;
    return value;
}

static void live(struct rig *rig, bool disk_fills)
{
    for (uint64_t left = rig_below(rig, MOST_CHANGES); left > 0 && !rig->died; left--) {
        uint32_t key = rig_below(rig, KEYS);
        uint64_t what = rig_below(rig, 10);
        enum status status = what < 7   ? storage_rig_put(rig, key, random_value(rig))
                             : what < 9 ? storage_rig_delete(rig, key)
                                        : storage_rig_touch(rig, key, random_value(rig));

        if (status == STATUS_STORAGE)
            assert_true(disk_fills);
        else
            assert_true(status == STATUS_OK || status == STATUS_NOT_FOUND || rig->died);
        struct rig_value latest = rig_latest(rig, key);
        assert_true(rig_holds(rig, key, &latest));

        if (rig_below(rig, 2))
            rig_turn_workers(rig);
        if (rig_below(rig, 4) == 0)
            rig_turn_writers(rig);
        if (rig_below(rig, 100) == 0)
            rig_pass(rig, rig_below(rig, 700) * NS_PER_MS);
        if (disk_fills && rig_below(rig, 60) == 0)
            rig->disk->capacity = virtual_disk_used(rig->disk) * rig_below(rig, 4);
    }
}

static void choose_settings(struct rig *rig)
{
    static const enum storage_mode modes[] = {STORAGE_ALWAYS, STORAGE_ALWAYS, STORAGE_ALWAYS,
                                              STORAGE_SECOND, STORAGE_SECOND, STORAGE_SHUTDOWN};

    rig->config.mode = modes[rig_below(rig, COUNT_OF(modes))];
    if (rig_below(rig, 4) == 0)
        rig->config.worker_count = 1 + rig_below(rig, RIG_MAX_WORKERS);
    rig->config.slack = 1024 << rig_below(rig, 9);
}

/* Each failed start is a crash of its own. */
static enum status start(struct rig *rig)
{
    rig->disk->keeps_failing = true;
    while (rig_below(rig, 3) == 0) {
        rig->disk->fail_after = 1 + rig_below(rig, 100);

        enum status status = storage_rig_open(rig);
        if (status != STATUS_SYSTEM && status != STATUS_STORAGE)
            return status;
        if (rig_below(rig, 2))
            virtual_disk_lose_power(rig->disk);
    }
    rig->disk->capacity = UINT64_C(1) << 40;
    return storage_rig_open(rig);
}

/* Returns false, with the reason in rig->err, if a promise was broken. */
static bool survives(struct rig *rig, bool disk_fills, uint64_t *compactions)
{
    for (int life = 0; life < LIVES; life++) {
        choose_settings(rig);
        if (start(rig) != STATUS_OK || !rig_recovered(rig))
            return false;

        rig->disk->keeps_failing = rig_below(rig, 4) != 0;
        if (!rig->disk->failing)
            rig->disk->fail_after = rig_below(rig, 2) ? 1 + rig_below(rig, 500) : 0;
        live(rig, disk_fills);
        *compactions += RIG_COUNT(rig, compactions);
        if (!rig->died && rig_below(rig, 3) == 0)
            storage_rig_stop(rig);
        else
            storage_rig_kill(rig);
        if (rig_below(rig, 3) != 0)
            virtual_disk_lose_power(rig->disk);
        rig->unix_ms += rig_below(rig, 1000);
    }
    return true;
}

static void run_seeds(bool disk_fills)
{
    uint64_t first = setting("KVD_SEED", 1);
    uint64_t count = setting("KVD_SEEDS", SANITIZED ? 10 : 25);
    uint64_t compactions = 0;

    for (uint64_t seed = first; seed < first + count; seed++) {
        struct rig *rig = storage_rig_create(seed, KEYS);

        rig->disk->reserves = !disk_fills || seed % 2;
        if (!survives(rig, disk_fills, &compactions))
            fail_msg("KVD_SEED=%" PRIu64 ": %s", seed, rig->err.text);
        storage_rig_destroy(rig);
    }
    print_message("%" PRIu64 " seeds from %" PRIu64 ", %" PRIu64 " compactions\n", count, first,
                  compactions);
    assert_true(count < 10 || compactions > count);
}

static void crashes_lose_nothing_that_was_promised(void **state)
{
    (void)state;
    run_seeds(false);
}

static void nor_do_they_on_a_disk_that_fills_up(void **state)
{
    (void)state;
    run_seeds(true);
}

static void a_disk_that_ignores_syncs_is_caught(void **state)
{
    struct rig *rig = storage_rig_create(1, KEYS);
    uint64_t compactions = 0;

    (void)state;
    rig->disk->forgets_syncs = true;
    assert_false(survives(rig, false, &compactions));
    storage_rig_destroy(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(crashes_lose_nothing_that_was_promised),
        cmocka_unit_test(nor_do_they_on_a_disk_that_fills_up),
        cmocka_unit_test(a_disk_that_ignores_syncs_is_caught),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
