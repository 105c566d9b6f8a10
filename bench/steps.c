/*
 * How long the store's own steps take while its index grows and its cleaner runs.
 *
 * A clock cannot tell a slow step from one that the machine interrupted. But the store is
 * deterministic, so this replays one load several times, and gives each step its shortest time.
 * The load is half gets and half puts of changing size, in a worker's batches, on an empty store.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "client/kvbench/key.h"
#include "client/kvbench/random.h"
#include "daemon/store/store.h"

enum { BATCH = 128, LEAST_VALUE = 8, MOST_VALUE = 56, OPS_A_KEY = 6, BYTES_A_KEY = 128 };
enum { REPLAYS = 3, HUGE_PAGE = 2 << 20, LEAST_MEMORY = 64 << 20 };

/* The shortest time so far of each step of one kind. */
struct times {
    uint64_t *ns;
    size_t capacity;
    size_t count; /* of a whole replay, or 0 during the first */
    size_t next;
};

static struct times batches;
static struct times upkeep;

static void die(const char *why)
{
    fprintf(stderr, "steps: %s\n", why);
    exit(1);
}

static void note_time(struct times *times, uint64_t start_ns)
{
    uint64_t ns = clock_now_ns() - start_ns;

    if (times->next == times->capacity) {
        times->capacity = 2 * times->capacity + 1;
        times->ns = reallocarray(times->ns, times->capacity, sizeof *times->ns);
        if (!times->ns)
            die("out of memory");
    }
    times->ns[times->next] = times->next < times->count ? MIN(times->ns[times->next], ns) : ns;
    times->next++;
}

static void end_replay(struct times *times)
{
    if (times->next == 0 || (times->count != 0 && times->next != times->count))
        die("the replays took different steps, or none");
    times->count = times->next;
    times->next = 0;
}

static void run_batch(struct store *store, uint64_t keys, uint64_t *random)
{
    static uint8_t names[BATCH][KEY_DIGITS];
    static uint8_t values[BATCH][MOST_VALUE];
    struct lookup lookups[BATCH];

    for (size_t i = 0; i < BATCH; i++) {
        key_format(names[i] + KEY_DIGITS, random_below(random_next(random), keys));
        store_prefetch_bucket(store, bytes_of(names[i], KEY_DIGITS), &lookups[i]);
    }
    for (size_t i = 0; i < BATCH; i++)
        store_prefetch_record(store, &lookups[i]);
    for (size_t i = 0; i < BATCH; i++) {
        uint64_t dice = random_next(random);
        uint64_t size = LEAST_VALUE + random_below(dice, MOST_VALUE - LEAST_VALUE + 1);
        struct item item = {.value = values[i], .size = (uint32_t)size};

        if (dice % 2 == 0) {
            if (store_get(store, &lookups[i], &item))
                copy_small(values[i], item.value, item.size);
        } else if (store_put(store, &lookups[i], (struct store_rules){0}, &item) != STATUS_OK) {
            die("a put found no room");
        }
    }
}

static struct store_stats replay(const struct pool_config *memory, uint64_t keys)
{
    struct store_config config = {.hash_seed = 1, .first_version = 1};
    struct store_stats stats;
    struct pool *pool;
    struct store *store;
    struct error err;
    uint64_t random = 1;

    memset(memory->memory, 1, memory->size); /* as `prefault` does */
    if (pool_open(memory, &pool, &err) != STATUS_OK ||
        store_open(pool, &config, &store, &err) != STATUS_OK)
        die(err.text);
    for (uint64_t done = 0; done < OPS_A_KEY * keys; done += BATCH) {
        uint64_t start_ns = clock_now_ns();
        run_batch(store, keys, &random);
        note_time(&batches, start_ns);
        /* At half its top rate, a worker has time for all its upkeep. */
        for (bool more = store_next_step_ms(store) == 0; more;) {
            start_ns = clock_now_ns();
            more = store_step(store);
            note_time(&upkeep, start_ns);
        }
    }
    end_replay(&batches);
    end_replay(&upkeep);
    store_read_stats(store, &stats);
    store_close(store);
    pool_close(pool);
    return stats;
}

static uint64_t longest_ns(const struct times *times)
{
    uint64_t longest = 0;

    for (size_t i = 0; i < times->count; i++)
        longest = MAX(longest, times->ns[i]);
    return longest;
}

int main(int argc, char **argv)
{
    uint64_t keys = argc == 2 ? strtoull(argv[1], NULL, 10) : 0;
    struct store_stats stats;

    if (keys == 0 || keys > UINT32_MAX)
        die("usage: steps KEYS");
    size_t size = ROUND_UP(MAX(keys * BYTES_A_KEY, LEAST_MEMORY), HUGE_PAGE);
    struct pool_config memory = {
        .memory = aligned_alloc(HUGE_PAGE, size), .size = size, .partitions = 1};
    if (!memory.memory)
        die("cannot allocate the pool; lower KEYS");
    madvise(memory.memory, size, MADV_HUGEPAGE);
    for (int i = 0; i < REPLAYS; i++)
        stats = replay(&memory, keys);
    printf("{\"batches\": %zu, \"batch_ns\": %" PRIu64 ", \"upkeeps\": %zu, \"upkeep_ns\": %" PRIu64
           ", \"index\": %" PRIu64 ", \"cleaned\": %" PRIu64 "}\n",
           batches.count, longest_ns(&batches), upkeep.count, longest_ns(&upkeep),
           stats.index_bytes, stats.cleaned_bytes);
    free(memory.memory);
    return 0;
}
