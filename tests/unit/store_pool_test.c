/* The pool: its limits, where it places memory, and partitions on threads of their own. */
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "proto/base/clock.h"
#include "tests/support/store_rig.h"

#include <cmocka.h>

enum { HUGE_PAGE = 2 << 20, PAGE = 4096, THREADS = 4, KEYS = 400, WRITES = 4000, PATIENCE_S = 120 };

struct fixture {
    uint8_t *memory;
    size_t size;
    struct pool *pool;
    struct store *stores[THREADS];
    uint32_t partitions;
    bool evict;
    uint64_t seed;
    atomic_uint cold_calls;
    atomic_uint started;
    atomic_uint finished;
    atomic_uint faults;
    atomic_uint refusals;
    atomic_bool woken[THREADS];
};

static void on_wake(void *context, uint32_t partition)
{
    ((struct fixture *)context)->woken[partition] = true;
}

static void on_cold(void *context, uint32_t node)
{
    ((struct fixture *)context)->cold_calls += 1 + node;
}

static void open_fixture(struct fixture *fixture, const uint32_t *numa_nodes)
{
    struct error err;

    fixture->memory = mmap(NULL, fixture->size, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_ptr_not_equal(fixture->memory, MAP_FAILED);
    madvise(fixture->memory, fixture->size, MADV_NOHUGEPAGE);
    struct pool_config config = {.memory = fixture->memory,
                                 .size = fixture->size,
                                 .partitions = fixture->partitions,
                                 .numa_nodes = numa_nodes,
                                 .wake = on_wake,
                                 .cold = on_cold,
                                 .context = fixture};
    assert_int_equal(pool_open(&config, &fixture->pool, &err), STATUS_OK);
    for (uint32_t i = 0; i < fixture->partitions; i++) {
        struct store_config store = {.partition = i, .hash_seed = i, .evict = fixture->evict};

        assert_int_equal(store_open(fixture->pool, &store, &fixture->stores[i], &err), STATUS_OK);
    }
}

static void close_fixture(struct fixture *fixture)
{
    for (uint32_t i = 0; i < fixture->partitions; i++)
        store_close(fixture->stores[i]);
    pool_close(fixture->pool);
    munmap(fixture->memory, fixture->size);
}

static uint64_t touched_bytes(const struct fixture *fixture)
{
    unsigned char *pages = malloc(fixture->size / PAGE);
    size_t page = (size_t)getpagesize();
    uint64_t touched = 0;

    assert_int_equal(mincore(fixture->memory, fixture->size, pages), 0);
    for (size_t i = 0; i < fixture->size / page; i++)
        touched += pages[i] & 1 ? page : 0;
    free(pages);
    return touched;
}

static void too_small_a_budget_names_the_least_that_would_do(void **state __attribute__((unused)))
{
    struct pool_config config = {.size = 16 * MIB, .partitions = 64};
    struct pool *pool;
    struct error err;

    assert_int_equal(pool_open(&config, &pool, &err), STATUS_INVALID);
    assert_string_equal(
        err.text, "memory: too small for 64 workers; set it to at least 64M, or lower workers");
    assert_int_equal(pool_check_size(64 * MIB - 1, 64, &err), STATUS_INVALID);
    assert_int_equal(pool_check_size(64 * MIB, 64, &err), STATUS_OK);
    assert_int_equal(pool_most_partitions(16 * MIB), 2);
    assert_int_equal(pool_most_partitions(MIB), 1);
}

static void a_large_budget_is_touched_only_as_needed(void **state __attribute__((unused)))
{
    struct fixture fixture = {.size = 16384 * MIB, .partitions = 1};

    open_fixture(&fixture, NULL);
    assert_in_range(touched_bytes(&fixture), 1, MIB);
    assert_int_equal(fixture.cold_calls, 1);
    if (madvise(fixture.memory, PAGE, MADV_POPULATE_WRITE) == 0) {
        pool_warm(fixture.pool, 0);
        assert_in_range(touched_bytes(&fixture), 8 * MIB, 16 * MIB);
    }
    close_fixture(&fixture);
}

static void numa_nodes_share_no_huge_page_until_memory_runs_out(void **state
                                                                __attribute__((unused)))
{
    enum { PAGES = 16, SIZE = 64 << 10 };
    struct fixture fixture = {.size = (size_t)PAGES * HUGE_PAGE, .partitions = 2};
    struct extent *extents[400];
    uint32_t users[PAGES] = {0};

    open_fixture(&fixture, (const uint32_t[]){0, 3});
    for (uint32_t i = 0; i < 3 * COUNT_OF(extents); i++) {
        struct extent **extent = &extents[i * 7 % COUNT_OF(extents)];

        if (i >= COUNT_OF(extents))
            store_unpin(fixture.stores[i % 2], *extent);
        assert_int_equal(store_reserve(fixture.stores[i % 2], SIZE, extent), STATUS_OK);
        users[(extent_run(*extent, 0).address - (uintptr_t)fixture.memory) / HUGE_PAGE] |= 1U
                                                                                           << i % 2;
    }
    for (uint32_t page = 0; page < PAGES; page++)
        assert_int_not_equal(users[page], 3);
    for (uint32_t i = 0; i < COUNT_OF(extents); i++)
        store_unpin(fixture.stores[i % 2], extents[i]);
    assert_int_equal(store_reserve(fixture.stores[1], 30 * MIB, &extents[0]), STATUS_OK);
    close_fixture(&fixture);
}

static void numa_nodes_divide_the_pool_by_their_partitions(void **state __attribute__((unused)))
{
    struct fixture fixture = {.size = 64 * MIB, .partitions = 4};
    const struct pool_range on_node_1 = {0, 16 * MIB};
    const struct pool_range on_node_3 = {16 * MIB, 48 * MIB};

    open_fixture(&fixture, (const uint32_t[]){3, 1, 3, 3});
    for (uint32_t i = 0; i < fixture.partitions; i++) {
        struct pool_range range = pool_range_of(fixture.pool, i);
        struct extent *extent;

        assert_memory_equal(&range, i == 1 ? &on_node_1 : &on_node_3, sizeof range);
        assert_int_equal(store_reserve(fixture.stores[i], MIB, &extent), STATUS_OK);
        assert_in_range(extent_run(extent, 0).address - (uintptr_t)fixture.memory, range.offset,
                        range.offset + range.size - MIB);
    }
    close_fixture(&fixture);
}

static uint8_t *first_byte(const struct fixture *fixture, const struct extent *extent)
{
    return fixture->memory + (extent_run(extent, 0).address - (uintptr_t)fixture->memory);
}

static bool is_pending(struct store *store, enum status status, uint64_t deadline_ns)
{
    store_set_time(store, clock_now_ns() / NS_PER_MS);
    if (!store_step(store) && status == STATUS_AGAIN)
        sched_yield();
    return status == STATUS_AGAIN && clock_now_ns() < deadline_ns;
}

static enum status write_value(struct fixture *fixture, struct store *store,
                               const struct lookup *lookup, uint32_t size, uint8_t mark)
{
    uint64_t deadline_ns = clock_now_ns() + PATIENCE_S * NS_PER_S;
    uint8_t small[STORE_MAX_SMALL] = {mark};
    struct item item = {.value = small, .size = size};
    enum status status;

    if (size > STORE_MAX_SMALL) {
        do
            status = store_reserve(store, size, &item.extent);
        while (is_pending(store, status, deadline_ns));
        if (status != STATUS_OK)
            return status;
        *first_byte(fixture, item.extent) = mark;
    }
    do
        status = store_put(store, lookup, (struct store_rules){0}, &item);
    while (is_pending(store, status, deadline_ns));
    if (item.extent)
        store_unpin(store, item.extent);
    return status;
}

static void *work(void *context)
{
    struct fixture *fixture = context;
    uint32_t partition = fixture->started++;
    struct store *store = fixture->stores[partition];
    uint64_t random = (fixture->seed * THREADS + partition) << 32;
    uint8_t marks[KEYS] = {0};

    for (uint32_t i = 0; i < WRITES; i++) {
        uint64_t key = rig_random(&random) % KEYS;
        uint32_t size = 1 + rig_random(&random) % (i % 8 ? STORE_MAX_SMALL : 300000);
        struct lookup lookup;
        struct item item;

        store_prefetch_bucket(store, bytes_of(&key, sizeof key), &lookup);
        if (store_get(store, &lookup, &item))
            fixture->faults +=
                *(item.extent ? first_byte(fixture, item.extent) : item.value) != marks[key];
        else
            fixture->faults += marks[key] != 0 && !fixture->evict;
        enum status status = write_value(fixture, store, &lookup, size, (uint8_t)i | 1);
        marks[key] = status == STATUS_OK ? (uint8_t)i | 1 : marks[key];
        fixture->refusals += status == STATUS_FULL;
        fixture->faults += status != STATUS_OK && status != STATUS_FULL;
    }
    /* From here it sleeps as a worker would, so a lost wake-up leaves another thread waiting. */
    for (fixture->finished++; fixture->finished < THREADS; sched_yield()) {
        for (bool more = atomic_exchange(&fixture->woken[partition], false); more;)
            more = store_step(store);
    }
    return NULL;
}

static void run_threads(struct fixture *fixture)
{
    pthread_t threads[THREADS];

    fixture->size = 12 * MIB;
    fixture->partitions = THREADS;
    fixture->seed = rig_seed();
    open_fixture(fixture, (const uint32_t[]){0, 1, 0, 1});
    for (size_t i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, work, fixture), 0);
    pool_warm(fixture->pool, 1);
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(fixture->faults, 0);
    close_fixture(fixture);
}

static void threads_share_a_full_pool(void **state __attribute__((unused)))
{
    struct fixture fixture = {0};

    run_threads(&fixture);
    assert_true(fixture.refusals > 0);
}

static void threads_evict_for_each_other(void **state __attribute__((unused)))
{
    struct fixture fixture = {.evict = true};

    run_threads(&fixture);
    assert_int_equal(fixture.refusals, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(too_small_a_budget_names_the_least_that_would_do),
        cmocka_unit_test(a_large_budget_is_touched_only_as_needed),
        cmocka_unit_test(numa_nodes_divide_the_pool_by_their_partitions),
        cmocka_unit_test(numa_nodes_share_no_huge_page_until_memory_runs_out),
        cmocka_unit_test(threads_share_a_full_pool),
        cmocka_unit_test(threads_evict_for_each_other),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
