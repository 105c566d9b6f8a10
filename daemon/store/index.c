/* Buckets and their overflow. In a chain, every bucket but the last is full. */
#include "daemon/store/private.h"

enum {
    ALL_SLOTS = (1 << BUCKET_SLOTS) - 1,
    /* Keys a bucket at which an insert splits buckets itself, and at which it waits for that. */
    LOAD_HIGH = 6,
    LOAD_LIMIT = 8,
    SPLITS_IN_INSERT = 8
};

struct slot {
    struct index_bucket *bucket;
    uint32_t number;
};

uint64_t store_hash_long(const uint8_t *key, size_t size, uint64_t seed)
{
    return XXH3_64bits_withSeed(key, size, seed);
}

static struct index_bucket *next_bucket(const struct store *store,
                                        const struct index_bucket *bucket)
{
    uint64_t link = bucket_link(bucket);

    return link ? (struct index_bucket *)(store->hot.base + link) : NULL;
}

static uint32_t slots_with_keys(const struct index_bucket *bucket)
{
    return bucket_match(bucket, 0) ^ ALL_SLOTS;
}

static uint32_t first_slot(uint32_t slots)
{
    return (uint32_t)__builtin_ctz(slots);
}

static uint8_t *first_record(const struct store *store, const struct index_bucket *bucket,
                             uint32_t slots)
{
    return store_record_at(&store->hot, bucket_offset(bucket, first_slot(slots)));
}

uint8_t *index_find(const struct store *store, const struct lookup *lookup)
{
    const struct index_bucket *bucket = store_bucket_of(&store->hot, lookup->hash);
    uint16_t tag = bucket_tag(lookup->hash);

    for (; bucket; bucket = next_bucket(store, bucket)) {
        for (uint32_t slots = bucket_match(bucket, tag); slots; slots &= slots - 1) {
            uint8_t *record = first_record(store, bucket, slots);

            if (store_record_has_key(record, record_form_of(record), lookup->key))
                return record;
        }
    }
    return NULL;
}

/* The record is in the index. */
STORE_INLINE struct slot slot_of(const struct store *store, uint64_t hash, const uint8_t *record)
{
    struct index_bucket *bucket = store_bucket_of(&store->hot, hash);

    for (;; bucket = (struct index_bucket *)(store->hot.base + bucket_link(bucket))) {
        for (uint32_t slots = bucket_match(bucket, bucket_tag(hash)); slots; slots &= slots - 1) {
            if (first_record(store, bucket, slots) == record)
                return (struct slot){bucket, first_slot(slots)};
        }
    }
}

enum status index_prepare(struct store *store, uint64_t hash)
{
    uint64_t keys = store->stats.keys;

    if (keys >= LOAD_HIGH * store->hot.buckets && !index_grow(store, SPLITS_IN_INSERT) &&
        keys >= LOAD_LIMIT * store->hot.buckets)
        return STATUS_AGAIN;

    const struct index_bucket *bucket = store_bucket_of(&store->hot, hash);
    uint32_t most_keys = BUCKET_SLOTS;
    for (const struct index_bucket *next; (next = next_bucket(store, bucket)); bucket = next)
        most_keys += BUCKET_LAST;
    if (slots_with_keys(bucket) != ALL_SLOTS)
        return STATUS_OK;
    if (most_keys + BUCKET_LAST > CHAIN_MAX_KEYS)
        return STATUS_FULL;
    return slab_stock(store, &store->overflow, TAKER_WRITE) ? STATUS_OK : STATUS_AGAIN;
}

static void free_overflow(struct store *store, struct index_bucket *bucket)
{
    store->hot.epoch += 2;
    slab_give(store, &store->overflow, bucket);
}

static void move_slot(struct slot to, struct slot from)
{
    uint16_t tag = from.bucket->tags[from.number];
    uint64_t offset = bucket_offset(from.bucket, from.number);

    bucket_set(from.bucket, from.number, 0, 0);
    bucket_set(to.bucket, to.number, tag, offset);
}

void index_insert(struct store *store, struct index_bucket *bucket, struct slot_entry entry)
{
    for (struct index_bucket *next; (next = next_bucket(store, bucket));)
        bucket = next;

    uint32_t free_slots = bucket_match(bucket, 0);
    if (free_slots) {
        uint32_t slot = store->hot.evict ? ghost_oldest_slot(store, bucket, free_slots)
                                         : first_slot(free_slots);

        bucket_set(bucket, slot, entry.tag, entry.reference);
        return;
    }
    /* Upkeep has made sure of a spare, for the chains that it rebuilds. */
    bool stocked = slab_stock(store, &store->overflow, TAKER_UPKEEP);
    ASSERT(stocked);
    struct index_bucket *overflow = slab_take(&store->overflow);
    move_slot((struct slot){overflow, 0}, (struct slot){bucket, BUCKET_LAST});
    bucket_set(overflow, 1, entry.tag, entry.reference);
    bucket_set(bucket, BUCKET_LAST, 0, offset_in_pool(store, overflow));
}

void index_replace(struct store *store, uint64_t hash, const uint8_t *old, uint64_t reference)
{
    struct slot slot = slot_of(store, hash, old);

    bucket_set(slot.bucket, slot.number, bucket_tag(hash), reference);
}

void index_remove(struct store *store, uint64_t hash, const uint8_t *record)
{
    struct slot hole = slot_of(store, hash, record);
    struct index_bucket *last = store_bucket_of(&store->hot, hash);
    struct index_bucket *before = NULL;

    for (struct index_bucket *next; (next = next_bucket(store, last)); last = next)
        before = last;
    bucket_set(hole.bucket, hole.number, 0, 0);
    if (!before)
        return;
    if (hole.bucket != last)
        move_slot(hole, (struct slot){last, first_slot(slots_with_keys(last))});

    /* A last key fits where the link to it is. */
    uint32_t left = slots_with_keys(last);
    if ((left & (left - 1)) == 0) {
        move_slot((struct slot){before, BUCKET_LAST}, (struct slot){last, first_slot(left)});
        free_overflow(store, last);
    }
}

uint32_t index_list(const struct store *store, const struct index_bucket *bucket,
                    struct slot_entry entries[CHAIN_MAX_KEYS])
{
    uint32_t count = 0;

    for (; bucket; bucket = next_bucket(store, bucket)) {
        for (uint32_t slots = slots_with_keys(bucket); slots; slots &= slots - 1) {
            uint32_t slot = first_slot(slots);

            entries[count++] = (struct slot_entry){bucket->tags[slot], bucket_offset(bucket, slot)};
        }
    }
    return count;
}

void index_clear(struct store *store, struct index_bucket *bucket)
{
    for (struct index_bucket *overflow = next_bucket(store, bucket); overflow;) {
        struct index_bucket *next = next_bucket(store, overflow);

        free_overflow(store, overflow);
        overflow = next;
    }
    *bucket = (struct index_bucket){0};
}
