#include "tests/support/store_rig.h"

#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <cmocka.h>

enum { MOST_TRIES = 1000000, STAMP_STRIDE = 1024, HUGE_PAGE = 2 << 20 };

static void wake(void *context, uint32_t partition)
{
    ((struct rig *)context)->awake[partition] = true;
}

static uint8_t *map(uint64_t size)
{
    uint8_t *memory = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    assert_ptr_not_equal(memory, MAP_FAILED);
    madvise(memory, size + HUGE_PAGE, MADV_HUGEPAGE);
    return memory;
}

static uint8_t *pool_memory(const struct rig *rig)
{
    return rig->memory + (HUGE_PAGE - (uintptr_t)rig->memory % HUGE_PAGE) % HUGE_PAGE;
}

void rig_open(struct rig *rig, struct rig_config config)
{
    struct error err;

    config.partitions = MAX(config.partitions, 1);
    config.key_size = config.key_size ? config.key_size : 16;
    *rig = (struct rig){.config = config,
                        .memory = map(config.size),
                        .device = map(config.device_size),
                        .now_ms = RIG_START_MS};
    struct pool_config pool = {.memory = pool_memory(rig),
                               .size = config.size,
                               .partitions = config.partitions,
                               .device_address = RIG_DEVICE_ADDRESS,
                               .device_size = config.device_size,
                               .device_min_value = RIG_DEVICE_MIN_VALUE,
                               .wake = wake,
                               .context = rig};
    assert_int_equal(pool_open(&pool, &rig->pool, &err), STATUS_OK);
    for (uint32_t i = 0; i < config.partitions; i++) {
        struct store_config store = {.partition = i,
                                     .hash_seed = 0x9e3779b97f4a7c15 * (i + 1),
                                     .first_version = 1,
                                     .evict = config.evict,
                                     .may_evict = config.may_evict,
                                     .context = config.context};

        assert_int_equal(store_open(rig->pool, &store, &rig->stores[i], &err), STATUS_OK);
        store_set_time(rig->stores[i], rig->now_ms);
    }
}

void rig_close(struct rig *rig)
{
    for (uint32_t i = 0; i < rig->config.partitions; i++)
        store_close(rig->stores[i]);
    pool_close(rig->pool);
    munmap(rig->memory, rig->config.size + HUGE_PAGE);
    munmap(rig->device, rig->config.device_size + HUGE_PAGE);
}

uint64_t rig_seed(void)
{
    const char *text = getenv("KVD_SEED");
    uint64_t seed = text ? strtoull(text, NULL, 0) : 1;

    print_message("KVD_SEED=%" PRIu64 "\n", seed);
    return seed;
}

uint64_t rig_random(uint64_t *state)
{
    ++*state;
    return XXH3_64bits(state, sizeof *state);
}

bool rig_step(struct rig *rig)
{
    bool more = false;

    for (uint32_t i = 0; i < rig->config.partitions; i++) {
        if (rig->awake[i])
            rig->awake[i] = store_step(rig->stores[i]);
    }
    for (uint32_t i = 0; i < rig->config.partitions; i++)
        more |= rig->awake[i];
    return more;
}

void rig_settle(struct rig *rig)
{
    for (uint32_t steps = 0; rig_step(rig); steps++)
        assert_in_range(steps, 0, MOST_TRIES);
}

void rig_pass_time(struct rig *rig, uint64_t ms)
{
    rig->now_ms += ms;
    for (uint32_t i = 0; i < rig->config.partitions; i++) {
        store_set_time(rig->stores[i], rig->now_ms);
        rig->awake[i] |= store_next_step_ms(rig->stores[i]) <= rig->now_ms;
    }
}

void rig_set_clock_back(struct rig *rig, uint64_t ms)
{
    rig->now_ms -= ms;
    rig_pass_time(rig, 0);
}

bool rig_retry(struct rig *rig, enum status status, uint32_t *tries)
{
    if (status != STATUS_AGAIN)
        return false;
    assert_in_range(++*tries, 0, MOST_TRIES);
    rig_step(rig);
    return true;
}

struct store *rig_store(struct rig *rig, uint64_t key)
{
    rig->awake[key % rig->config.partitions] = true;
    return rig->stores[key % rig->config.partitions];
}

struct lookup rig_lookup(struct rig *rig, uint64_t key)
{
    struct store *store = rig_store(rig, key);
    struct lookup lookup;

    memset(rig->key, '0', rig->config.key_size);
    for (uint32_t at = rig->config.key_size; key > 0 && at > 0; key /= 10)
        rig->key[--at] = '0' + key % 10;
    store_prefetch_bucket(store, bytes_of(rig->key, rig->config.key_size), &lookup);
    store_prefetch_record(store, &lookup);
    return lookup;
}

uint64_t rig_key_number(struct bytes key)
{
    uint64_t number = 0;

    for (size_t i = 0; i < key.size; i++)
        number = number * 10 + (key.data[i] - '0');
    return number;
}

void rig_fill_small(uint8_t *value, uint32_t size, uint64_t stamp)
{
    uint64_t word = rig_random(&stamp) | 0x80; /* never a decimal */
    uint32_t at = 0;

    for (; at + sizeof word <= size; at += sizeof word)
        store_u64(value + at, word + ((uint64_t)at << 8));
    memset(value + at, (uint8_t)word, size - at);
}

static uint8_t *run_bytes(struct rig *rig, struct run run)
{
    uint64_t base = run.on_device ? RIG_DEVICE_ADDRESS : (uintptr_t)pool_memory(rig);
    uint64_t size = run.on_device ? rig->config.device_size : rig->config.size;

    assert_true(run.size > 0 && run.address >= base && run.address + run.size <= base + size);
    return (run.on_device ? rig->device : pool_memory(rig)) + (run.address - base);
}

static void stamp_extent(struct rig *rig, const struct extent *extent, uint32_t size,
                         uint64_t stamp, bool check)
{
    for (uint32_t start = 0; start < size;) {
        struct run run = extent_run(extent, start);
        uint8_t *bytes = run_bytes(rig, run);

        assert_true(run.size <= size - start);
        for (uint32_t at = ROUND_UP(start, STAMP_STRIDE); at < start + run.size;
             at += STAMP_STRIDE) {
            uint64_t word = stamp << 32 | at;
            size_t length = MIN(sizeof word, start + run.size - at);

            if (!check)
                memcpy(bytes + (at - start), &word, length);
            else if (memcmp(bytes + (at - start), &word, length) != 0)
                fail_msg("a large value is wrong at byte %u of %u", at, size);
        }
        start += run.size;
    }
}

void rig_fill_extent(struct rig *rig, const struct extent *extent, uint32_t size, uint64_t stamp)
{
    stamp_extent(rig, extent, size, stamp, false);
}

void rig_check_value(struct rig *rig, const struct item *item, uint64_t stamp)
{
    uint8_t expected[STORE_MAX_SMALL];

    if (item->size > STORE_MAX_SMALL) {
        assert_non_null(item->extent);
        stamp_extent(rig, item->extent, item->size, stamp, true);
        return;
    }
    rig_fill_small(expected, item->size, stamp);
    assert_null(item->extent);
    assert_true(bytes_equal(bytes_of(item->value, item->size), bytes_of(expected, item->size)));
}

enum status rig_reserve(struct rig *rig, uint64_t key, uint32_t size, struct extent **extent)
{
    enum status status;
    uint32_t tries = 0;

    do
        status = store_reserve(rig_store(rig, key), size, extent);
    while (rig_retry(rig, status, &tries));
    return status;
}

enum status rig_write(struct rig *rig, uint64_t key, uint64_t stamp, struct store_rules rules,
                      struct item *item)
{
    static uint8_t value[STORE_MAX_SMALL];
    struct extent *extent = NULL;
    enum status status;
    uint32_t tries = 0;

    if (item->size > STORE_MAX_SMALL) {
        status = rig_reserve(rig, key, item->size, &extent);
        if (status != STATUS_OK)
            return status;
        rig_fill_extent(rig, extent, item->size, stamp);
    } else {
        rig_fill_small(value, item->size, stamp);
    }
    item->value = extent ? NULL : value;
    item->extent = extent;
    struct lookup lookup = rig_lookup(rig, key);
    do
        status = store_put(rig_store(rig, key), &lookup, rules, item);
    while (rig_retry(rig, status, &tries));
    if (extent)
        store_unpin(rig_store(rig, key), extent);
    return status;
}

enum status rig_put_expiring(struct rig *rig, uint64_t key, uint32_t size, uint64_t in_ms)
{
    struct item item = {.size = size, .expires_at_ms = in_ms ? rig->now_ms + in_ms : 0};
    enum status status = rig_write(rig, key, key, (struct store_rules){0}, &item);

    rig_step(rig);
    return status;
}

enum status rig_put(struct rig *rig, uint64_t key, uint32_t size)
{
    return rig_put_expiring(rig, key, size, 0);
}

enum status rig_delete(struct rig *rig, uint64_t key)
{
    struct lookup lookup = rig_lookup(rig, key);

    return store_delete(rig_store(rig, key), &lookup, (struct store_rules){0});
}

uint64_t rig_fill(struct rig *rig, uint64_t first, uint64_t stride, uint32_t size)
{
    uint64_t count = 0;
    enum status status;

    while ((status = rig_put(rig, first + count * stride, size)) == STATUS_OK)
        assert_true(++count * size <= rig->config.size + rig->config.device_size);
    assert_int_equal(status, STATUS_FULL);
    return count;
}

bool rig_get(struct rig *rig, uint64_t key)
{
    struct lookup lookup = rig_lookup(rig, key);
    struct item item;

    if (!store_get(rig_store(rig, key), &lookup, &item))
        return false;
    rig_check_value(rig, &item, key);
    return true;
}

struct store_stats rig_stats(const struct rig *rig)
{
    struct store_stats sum = {0};

    for (uint32_t i = 0; i < rig->config.partitions; i++) {
        struct store_stats stats;

        store_read_stats(rig->stores[i], &stats);
        sum.keys += stats.keys;
        sum.live_bytes += stats.live_bytes;
        sum.index_bytes += stats.index_bytes;
        sum.log_bytes += stats.log_bytes;
        sum.extent_bytes += stats.extent_bytes;
        sum.device_bytes += stats.device_bytes;
        sum.evictions += stats.evictions;
        sum.expirations += stats.expirations;
        sum.cleaned_bytes += stats.cleaned_bytes;
        sum.pins += stats.pins;
    }
    return sum;
}
