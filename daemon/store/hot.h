/*
 * The small path, inlined into the worker: a hit on a short record, and an overwrite of one with
 * a value of the same size. All else goes to the general calls. Include store.h, not this.
 */
#pragma once

#include "daemon/store/bucket.h"
#include "daemon/store/store.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

enum { STORE_BLOCK_SHIFT = 16, STORE_BLOCK_BUCKETS = (1 << STORE_BLOCK_SHIFT) / CACHE_LINE };

enum { STORE_SHORT_HASH = 16 }; /* the longest key whose hash is worked out inline */

/* The first 16 bits of a record. record.h has the whole layout. */
enum {
    STORE_HEAD_SHORT_KEY = 0x1f,
    STORE_HEAD_VALUE_SHIFT = 5,
    STORE_HEAD_SHORT_VALUE = 0x7f << STORE_HEAD_VALUE_SHIFT,
    STORE_HEAD_HIT = 1 << 12,
    STORE_HEAD_HITS = 3 * STORE_HEAD_HIT,
    STORE_HEAD_LONG = 1 << 14,
    STORE_HEAD_DEAD = 1 << 15,
    STORE_VERSION_AT = 2,
    STORE_SHORT_HEADER = 10
};

/* The first member of struct store. */
struct store_hot {
    uint8_t *base;
    struct index_bucket **directory; /* the blocks that hold the buckets */
    uint64_t buckets;
    uint64_t mask; /* covers twice the largest power of two within `buckets` */
    uint64_t seed;
    uint64_t epoch; /* even; moves on whenever memory that a hint may name is given up */
    uint64_t next_version;
    bool evict;
};

uint64_t store_hash_long(const uint8_t *key, size_t size, uint64_t seed);
bool store_peek_any(struct store *store, const struct lookup *lookup, struct item *item);
/* Changes *item even if it fails. */
enum status store_put_any(struct store *store, const struct lookup *lookup,
                          struct store_rules rules, struct item *item);

/* `flatten` inlines all of XXH3 here, and the bound on the size then leaves only its short branch.
 */
__attribute__((flatten)) static inline uint64_t store_hash_short(struct bytes key, uint64_t seed)
{
    if (key.size > STORE_SHORT_HASH)
        __builtin_unreachable();
    return XXH3_64bits_withSeed(key.data, key.size, seed);
}

STORE_INLINE uint64_t store_hash(const struct store_hot *hot, struct bytes key)
{
    if (LIKELY(key.size <= STORE_SHORT_HASH))
        return store_hash_short(key, hot->seed);
    return store_hash_long(key.data, key.size, hot->seed);
}

STORE_INLINE struct index_bucket *store_bucket_at(const struct store_hot *hot, uint64_t number)
{
    return hot->directory[number / STORE_BLOCK_BUCKETS] + number % STORE_BLOCK_BUCKETS;
}

/* Linear hashing: a bucket that is not split yet also holds the keys of its future twin. */
STORE_INLINE struct index_bucket *store_bucket_of(const struct store_hot *hot, uint64_t hash)
{
    /* As arithmetic, because no predictor can guess this branch. */
    bool unsplit = (hash & hot->mask) >= hot->buckets;

    return store_bucket_at(hot, hash & (hot->mask >> unsplit));
}

STORE_INLINE void store_find_bucket(const struct store *store, struct bytes key,
                                    struct lookup *lookup)
{
    const struct store_hot *hot = (const struct store_hot *)store;
    uint64_t hash = store_hash(hot, key);
    struct index_bucket *bucket = store_bucket_of(hot, hash);

    *lookup = (struct lookup){.key = key, .hash = hash, .hint = bucket, .epoch = hot->epoch};
}

STORE_INLINE void store_prefetch_bucket(const struct store *store, struct bytes key,
                                        struct lookup *lookup)
{
    store_find_bucket(store, key, lookup);
    __builtin_prefetch(lookup->hint);
}

/* A slot refers to a record by half its offset in the pool, above a class for its size. */
enum { STORE_CLASS_BITS = 3, STORE_CLASSES = 1 << STORE_CLASS_BITS };

/* The bytes that are prefetched. The processor sees for itself that a longer record goes on. */
static const uint16_t store_class_bytes[STORE_CLASSES] = {58, 96, 144, 208, 320, 576, 832, 1152};

STORE_INLINE uint8_t *store_record_at(const struct store_hot *hot, uint64_t reference)
{
    return hot->base + 2 * (reference >> STORE_CLASS_BITS);
}

/* A record starts anywhere in a line, so even a short one mostly lies in two. */
STORE_INLINE void store_prefetch_lines(const uint8_t *record)
{
    __builtin_prefetch(record);
    __builtin_prefetch(record + CACHE_LINE - sizeof(uint64_t));
}

STORE_INLINE bool store_prefetch_record(const struct store *store, struct lookup *lookup)
{
    const struct store_hot *hot = (const struct store_hot *)store;
    const struct index_bucket *bucket = lookup->hint;

    if (UNLIKELY(lookup->epoch != hot->epoch))
        return false;
    uint32_t matches = bucket_match(bucket, bucket_tag(lookup->hash));
    if (UNLIKELY(matches == 0)) {
        if (bucket_link(bucket) == 0)
            return false;
        lookup->hint = hot->base + bucket_link(bucket);
        __builtin_prefetch(lookup->hint);
        return true;
    }
    uint64_t reference = bucket_offset(bucket, (uint32_t)__builtin_ctz(matches));
    uint8_t *record = store_record_at(hot, reference);
    store_prefetch_lines(record);
    if (UNLIKELY(reference % STORE_CLASSES != 0)) {
        for (int at = store_class_bytes[reference % STORE_CLASSES] - 1; at >= CACHE_LINE;
             at -= CACHE_LINE)
            __builtin_prefetch(record + at);
        __builtin_prefetch(record + CACHE_LINE);
    }
    lookup->hint = record;
    lookup->epoch++;
    return false;
}

STORE_INLINE uint64_t store_words_differ(const uint8_t *a, const uint8_t *b, size_t at)
{
    return load_u64(a + at) ^ load_u64(b + at);
}

/* For 1 to 32 bytes. */
STORE_INLINE bool store_short_keys_equal(const uint8_t *a, const uint8_t *b, size_t size)
{
    if (UNLIKELY(size < 8)) {
        if (size < 4)
            return a[0] == b[0] && a[size / 2] == b[size / 2] && a[size - 1] == b[size - 1];
        return load_u32(a) == load_u32(b) && load_u32(a + size - 4) == load_u32(b + size - 4);
    }
    uint64_t differ = store_words_differ(a, b, 0) | store_words_differ(a, b, size - 8);
    if (size > 16)
        differ |= store_words_differ(a, b, 8) | store_words_differ(a, b, size - 16);
    return differ == 0;
}

/* Whether the hint is this key's record, live and short. */
STORE_INLINE bool store_hint_holds(const struct store_hot *hot, const struct lookup *lookup)
{
    const uint8_t *record = lookup->hint;
    const size_t checked = STORE_HEAD_DEAD | STORE_HEAD_LONG | STORE_HEAD_SHORT_KEY;

    return LIKELY(lookup->epoch == hot->epoch + 1) &&
           LIKELY((load_u16(record) & checked) + 1 == lookup->key.size) &&
           LIKELY(store_short_keys_equal(record + STORE_SHORT_HEADER, lookup->key.data,
                                         lookup->key.size));
}

STORE_INLINE uint32_t store_short_value_size(const uint8_t *record)
{
    return (uint32_t)(load_u16(record) & STORE_HEAD_SHORT_VALUE) >> STORE_HEAD_VALUE_SHIFT;
}

STORE_INLINE void store_count_hit(const struct store_hot *hot, uint8_t *record)
{
    if (hot->evict && (load_u16(record) & STORE_HEAD_HITS) != STORE_HEAD_HITS)
        store_u16(record, (uint16_t)(load_u16(record) + STORE_HEAD_HIT));
}

/* The general calls get a copy of the item, so that the caller's can stay in registers. */
STORE_INLINE bool store_peek(struct store *store, const struct lookup *lookup, struct item *item)
{
    const struct store_hot *hot = (const struct store_hot *)store;
    uint8_t *record = lookup->hint;

    if (UNLIKELY(!store_hint_holds(hot, lookup))) {
        struct item found;

        if (!store_peek_any(store, lookup, &found))
            return false;
        *item = found;
        return true;
    }
    *item = (struct item){.value = record + STORE_SHORT_HEADER + lookup->key.size,
                          .size = store_short_value_size(record),
                          .version = load_u64(record + STORE_VERSION_AT),
                          .record = record};
    return true;
}

STORE_INLINE void store_note_use(struct store *store, const struct item *item)
{
    store_count_hit((const struct store_hot *)store, item->record);
}

STORE_INLINE bool store_get(struct store *store, const struct lookup *lookup, struct item *item)
{
    if (!store_peek(store, lookup, item))
        return false;
    store_note_use(store, item);
    return true;
}

STORE_INLINE enum status store_put(struct store *store, const struct lookup *lookup,
                                   struct store_rules rules, struct item *item)
{
    struct store_hot *hot = (struct store_hot *)store;
    uint8_t *record = lookup->hint;
    bool plain =
        (rules.bits | item->flags | item->marks | item->expires_at_ms) == 0 && !item->extent;

    if (UNLIKELY(!plain || !store_hint_holds(hot, lookup) ||
                 store_short_value_size(record) != item->size)) {
        struct item stored = *item;
        enum status status = store_put_any(store, lookup, rules, &stored);

        if (status == STATUS_OK)
            *item = stored;
        return status;
    }
    uint8_t *value = record + STORE_SHORT_HEADER + lookup->key.size;
    item->version = hot->next_version++;
    store_count_hit(hot, record);
    store_u64(record + STORE_VERSION_AT, item->version);
    copy_small(value, item->value, item->size);
    item->value = value;
    return STATUS_OK;
}
