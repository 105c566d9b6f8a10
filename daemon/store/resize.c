/*
 * The index's size, by linear hashing. Buckets that are not split yet carry a double load, and
 * overflow costs a cache miss, so while memory is plentiful a doubling is finished at once.
 */
#include <sys/mman.h>

#include "daemon/store/private.h"

enum {
    DOUBLE_AT_QUARTER_KEYS = 17, /* 4.25 keys a bucket */
    PLENTY_SHARE = 8,            /* of the pool is free */
    SPLIT_BATCH = 16,
    MERGE_BATCH = 128,
    CROWDED_MS = 2000
};

static size_t directory_size(const struct store *store)
{
    return store->pool->arenas[TIER_HOST].end * sizeof(void *);
}

/* The buckets that there were when the last doubling ended. */
static uint64_t round_size(uint64_t buckets)
{
    return UINT64_C(1) << (63 - __builtin_clzll(buckets));
}

static void set_buckets(struct store *store, uint64_t buckets)
{
    store->hot.buckets = buckets;
    store->most_buckets = MAX(store->most_buckets, buckets);
    store->hot.mask = 2 * round_size(buckets) - 1;
}

bool index_open(struct store *store)
{
    void *directory = mmap(NULL, directory_size(store), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (directory == MAP_FAILED)
        return false;
    store->hot.directory = directory;
    uint8_t *block = blocks_take(store, TAKER_WRITE);
    if (!block)
        return false;
    memset(block, 0, BLOCK_SIZE_BYTES);
    store->hot.directory[0] = (struct index_bucket *)block;
    set_buckets(store, STORE_BLOCK_BUCKETS);
    return true;
}

void index_close(struct store *store)
{
    if (store->hot.directory)
        munmap(store->hot.directory, directory_size(store));
}

bool index_wants_growth(const struct store *store)
{
    const struct arena *host = &store->pool->arenas[TIER_HOST];

    if (store->hot.buckets < evict_buckets_wanted(store))
        return true;
    return 4 * store->stats.keys > DOUBLE_AT_QUARTER_KEYS * round_size(store->hot.buckets) &&
           arena_available(host) > arena_capacity(host) / PLENTY_SHARE;
}

static struct index_bucket *twin_of(const struct store *store, uint64_t bucket)
{
    return store_bucket_at(&store->hot, bucket - round_size(bucket));
}

static void split(struct store *store, const struct slot_entry *entries, uint32_t count)
{
    uint64_t added = store->hot.buckets;

    index_clear(store, twin_of(store, added));
    *store_bucket_at(&store->hot, added) = (struct index_bucket){0};
    set_buckets(store, added + 1);
    for (uint32_t i = 0; i < count; i++) {
        uint64_t hash =
            store_hash(&store->hot, record_key(store_record_at(&store->hot, entries[i].reference)));

        index_insert(store, store_bucket_of(&store->hot, hash), entries[i]);
    }
}

bool index_grow(struct store *store, uint32_t buckets)
{
    struct slot_entry entries[SPLIT_BATCH][CHAIN_MAX_KEYS];
    uint32_t counts[SPLIT_BATCH];
    uint64_t first = store->hot.buckets;
    uint32_t room = STORE_BLOCK_BUCKETS - (uint32_t)(first % STORE_BLOCK_BUCKETS);

    if (!blocks_restock(store))
        return false;
    if (room == STORE_BLOCK_BUCKETS) {
        uint8_t *block = blocks_take(store, TAKER_WRITE);

        if (!block)
            return false;
        store->hot.directory[first / STORE_BLOCK_BUCKETS] = (struct index_bucket *)block;
    }
    buckets = MIN(MIN(buckets, SPLIT_BATCH), room);
    for (uint32_t i = 0; i < buckets; i++) {
        counts[i] = index_list(store, twin_of(store, first + i), entries[i]);
        for (uint32_t j = 0; j < counts[i]; j++)
            store_prefetch_lines(store_record_at(&store->hot, entries[i][j].reference));
    }
    for (uint32_t i = 0; i < buckets; i++)
        split(store, entries[i], counts[i]);
    return true;
}

/*
 * One step for a key whose chain is full. Keys that return in the order of an earlier scan, as a
 * dump's do, crowd a few chains of an index that has shrunk since. Its old size parts them again.
 */
enum status index_spread(struct store *store)
{
    if (store->hot.buckets == store->most_buckets)
        return STATUS_FULL;
    store->crowded_until_ms = store->hot.now_ms + CROWDED_MS;
    upkeep_note_change(store);
    return index_grow(store, SPLIT_BATCH) ? STATUS_AGAIN : upkeep_want_room(store, TIER_HOST, 1);
}

static uint64_t buckets_without_last_block(const struct store *store)
{
    return (store->hot.buckets - 1) / STORE_BLOCK_BUCKETS * STORE_BLOCK_BUCKETS;
}

uint64_t index_excess_blocks(const struct store *store, enum urge urge)
{
    static const uint64_t keys_in_eight_buckets[] = {
        [URGE_IDLE] = 8, [URGE_SOON] = 32, [URGE_NOW] = 32, [URGE_LAST] = 47};
    uint64_t fewer = buckets_without_last_block(store);

    if (8 * store->stats.keys >= keys_in_eight_buckets[urge] * fewer ||
        store->hot.now_ms < store->crowded_until_ms || store->spare_count < SPARE_BLOCKS - 1 ||
        store->stats.keys == store->unmergeable_at_keys)
        return 0;
    uint64_t for_keys = 8 * store->stats.keys / keys_in_eight_buckets[urge];
    uint64_t for_ghosts = 2 * evict_buckets_wanted(store);
    uint64_t needed = MIN(MAX(for_keys, for_ghosts), fewer);

    return fewer / STORE_BLOCK_BUCKETS - needed / STORE_BLOCK_BUCKETS;
}

static bool merge_last(struct store *store)
{
    struct slot_entry entries[CHAIN_MAX_KEYS];
    uint64_t last = store->hot.buckets - 1;
    struct index_bucket *from = store_bucket_at(&store->hot, last);
    struct index_bucket *to = twin_of(store, last);
    uint32_t staying = index_list(store, to, entries);
    uint32_t moving = index_list(store, from, entries);

    if (staying + moving > CHAIN_MAX_KEYS)
        return false;
    index_clear(store, from);
    for (uint32_t i = 0; i < moving; i++)
        index_insert(store, to, entries[i]);
    set_buckets(store, last);
    return true;
}

/* Overflow may take a spare meanwhile, which the freed block then replaces. */
uint32_t index_shrink_step(struct store *store)
{
    uint64_t target = buckets_without_last_block(store);

    for (uint32_t merges = 0; store->hot.buckets > target; merges++) {
        if (merges == MERGE_BATCH)
            return MERGE_BATCH;
        if (!merge_last(store)) {
            store->unmergeable_at_keys = store->stats.keys;
            return 1;
        }
    }
    store->unmergeable_at_keys = UINT64_MAX;
    store->hot.epoch += 2;
    blocks_give(store, block_number(store, store_bucket_at(&store->hot, target)));
    return MERGE_BATCH;
}
