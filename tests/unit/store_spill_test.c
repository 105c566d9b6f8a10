/* A cache whose evicted values stay pinned until a disk has written them. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include "daemon/store/stub.h"
#include "tests/support/store_rig.h"

#include <cmocka.h>

enum { MEMORY = 8 << 20, VALUE_SIZE = 256 << 10, UPLOAD_SIZE = 64 << 10 };
enum { MOST_WRITES = MEMORY / VALUE_SIZE, TRIES = 1000 };

static struct {
    struct rig rig;
    struct extent *writes[MOST_WRITES];
    uint32_t write_count;
    bool hangs;
} disk;

static enum spill_result spill(struct store_disk *hooks __attribute__((unused)),
                               struct bytes key __attribute__((unused)), const struct item *item,
                               struct disk_place *place)
{
    assert_in_range(disk.write_count, 0, MOST_WRITES - 1);
    store_pin(disk.rig.stores[0], item->extent);
    disk.writes[disk.write_count++] = item->extent;
    place->at = disk.write_count;
    return SPILL_DONE;
}

static bool frees_soon(const struct store_disk *hooks __attribute__((unused)))
{
    return disk.write_count > 0 && !disk.hangs;
}

static void finish_writes(void)
{
    while (disk.write_count > 0)
        store_unpin(disk.rig.stores[0], disk.writes[--disk.write_count]);
}

/* Unlike rig_put(), it gives up waiting after a while, and then returns STATUS_AGAIN. */
static enum status try_small_put(uint64_t key)
{
    enum status status = STATUS_AGAIN;

    for (int i = 0; i < TRIES && status == STATUS_AGAIN; i++) {
        struct lookup lookup = rig_lookup(&disk.rig, key);
        struct item item = {.value = (const uint8_t *)"small", .size = 5};

        status = store_put_any(disk.rig.stores[0], &lookup, (struct store_rules){0}, &item);
        store_step(disk.rig.stores[0]);
    }
    return status;
}

static void a_small_put_waits_for_the_disk_unless_it_hangs(void **state __attribute__((unused)))
{
    struct store_disk hooks = {.spill = spill, .frees_soon = frees_soon, .min_value = VALUE_SIZE};
    struct extent *uploads[MEMORY / UPLOAD_SIZE];

    rig_open(&disk.rig, (struct rig_config){.size = MEMORY, .evict = true});
    store_set_disk(disk.rig.stores[0], &hooks);
    for (uint64_t key = 0; key < MOST_WRITES / 2; key++)
        assert_int_equal(rig_put(&disk.rig, key, VALUE_SIZE), STATUS_OK);
    /* Uploads take all that is free, and ask for more until every value is on its way to disk. */
    struct store *store = disk.rig.stores[0];
    size_t count = 0;
    for (int i = 0; i < TRIES; i++) {
        if (store_reserve_briefly(store, UPLOAD_SIZE, &uploads[count]) == STATUS_OK)
            count++;
        else
            store_step(store);
    }
    assert_int_equal(disk.write_count, MOST_WRITES / 2);

    uint64_t key = MOST_WRITES;
    assert_int_equal(try_small_put(key), STATUS_AGAIN);
    disk.hangs = true;
    assert_int_equal(try_small_put(key), STATUS_FULL);
    finish_writes();
    assert_int_equal(try_small_put(key), STATUS_OK);

    while (count > 0)
        store_unpin(store, uploads[--count]);
    rig_close(&disk.rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_small_put_waits_for_the_disk_unless_it_hangs),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
