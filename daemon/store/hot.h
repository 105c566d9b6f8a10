/*
 * The small path, inlined into the worker: a hit on a small value, a miss, and an overwrite that
 * leaves the record's form as it is. All else goes to the general calls. Include store.h, not this.
 */
#pragma once

#include "daemon/store/bucket.h"
#include "daemon/store/record.h"
#include "daemon/store/store.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

enum { STORE_BLOCK_SHIFT = 16, STORE_BLOCK_BUCKETS = (1 << STORE_BLOCK_SHIFT) / CACHE_LINE };

enum { STORE_SHORT_HASH = 16 }; /* the longest key whose hash is worked out inline */

/* The pool starts with one cache line for each block, which its holder may use. */
static inline void *pool_block_line(uint8_t *base, uint64_t block)
{
    return base + block * CACHE_LINE;
}

/* The first member of struct store. */
struct store_hot {
    uint8_t *base;
    struct index_bucket **directory; /* the blocks that hold the buckets */
    uint64_t buckets;
    uint64_t mask; /* covers twice the largest power of two within `buckets` */
    uint64_t seed;
    uint64_t next_version;
    uint64_t now_ms;
    uint32_t epoch; /* even; moves on whenever memory that a hint may name is given up */
    bool evict;
};

uint64_t store_hash_long(const uint8_t *key, size_t size, uint64_t seed);
bool store_peek_any(struct store *store, const struct lookup *lookup, struct item *item);
/* Changes *item even if it fails. */
enum status store_put_any(struct store *store, const struct lookup *lookup,
                          struct store_rules rules, struct item *item);

/* `flatten` inlines all of XXH3, and the bound on the size then leaves only its short branch. */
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

STORE_INLINE void store_hash_key(const struct store *store, struct bytes key, struct lookup *lookup)
{
    const struct store_hot *hot = (const struct store_hot *)store;

    *lookup = (struct lookup){.key = key, .hash = store_hash(hot, key), .epoch = hot->epoch};
}

STORE_INLINE void store_find_bucket(const struct store *store, struct lookup *lookup)
{
    lookup->hint = store_bucket_of((const struct store_hot *)store, lookup->hash);
}

STORE_INLINE void store_prefetch_bucket(const struct store *store, struct bytes key,
                                        struct lookup *lookup)
{
    store_hash_key(store, key, lookup);
    store_find_bucket(store, lookup);
    __builtin_prefetch(lookup->hint);
}

/* A slot refers to a record by half its offset in the pool, above a class for its size. */
enum { STORE_CLASS_BITS = 3, STORE_CLASSES = 1 << STORE_CLASS_BITS };

/* The lines that are prefetched. The processor sees for itself that a longer record goes on. */
static const uint8_t store_class_lines[STORE_CLASSES] = {2, 3, 4, 5, 6, 8, 12, 18};

STORE_INLINE uint8_t *store_record_at(const struct store_hot *hot, uint64_t reference)
{
    return hot->base + 2 * (reference >> STORE_CLASS_BITS);
}

/* A record starts anywhere in a line, so even a short one mostly lies in two. */
STORE_INLINE void store_prefetch_lines(const uint8_t *record)
{
    __builtin_prefetch(record);
    __builtin_prefetch(record + CACHE_LINE);
}

STORE_INLINE bool store_find_record(const struct store *store, struct lookup *lookup)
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
        return true;
    }
    uint64_t reference = bucket_offset(bucket, (uint32_t)__builtin_ctz(matches));
    lookup->hint = store_record_at(hot, reference);
    lookup->size_class = reference % STORE_CLASSES;
    lookup->epoch++;
    return false;
}

STORE_INLINE bool store_prefetch_record(const struct store *store, struct lookup *lookup)
{
    bool overflowed = store_find_record(store, lookup);

    store_prefetch_lines(lookup->hint);
    return overflowed;
}

STORE_INLINE const void *store_accounts_of(const struct store *store, const struct lookup *lookup)
{
    uint8_t *base = ((const struct store_hot *)store)->base;

    return pool_block_line(base, (size_t)((uint8_t *)lookup->hint - base) >> STORE_BLOCK_SHIFT);
}

STORE_INLINE void store_prefetch_rest(const struct lookup *lookup)
{
    const uint8_t *record = lookup->hint;

    for (size_t line = 2; line < store_class_lines[lookup->size_class]; line++)
        __builtin_prefetch(record + line * CACHE_LINE);
}

STORE_INLINE uint64_t store_words_differ(const uint8_t *a, const uint8_t *b, size_t at)
{
    return load_u64(a + at) ^ load_u64(b + at);
}

/* For keys of at least one byte. */
STORE_INLINE bool store_keys_equal(const uint8_t *a, const uint8_t *b, size_t size)
{
    if (UNLIKELY(size < 8)) {
        if (size < 4)
            return a[0] == b[0] && a[size / 2] == b[size / 2] && a[size - 1] == b[size - 1];
        return load_u32(a) == load_u32(b) && load_u32(a + size - 4) == load_u32(b + size - 4);
    }
    uint64_t differ = store_words_differ(a, b, 0) | store_words_differ(a, b, size - 8);
    if (size <= 16)
        return differ == 0;
    differ |= store_words_differ(a, b, 8) | store_words_differ(a, b, size - 16);
    if (size <= 32)
        return differ == 0;
    if (size > 48)
        return memcmp(a, b, size) == 0;
    return (differ | store_words_differ(a, b, 16) | store_words_differ(a, b, size - 24)) == 0;
}

STORE_INLINE bool store_record_has_key(const uint8_t *record, struct record_form form,
                                       struct bytes key)
{
    return LIKELY(form.key_size == key.size) &&
           LIKELY(store_keys_equal(record + form.key_at, key.data, key.size));
}

STORE_INLINE bool store_hint_is_a_record(const struct store_hot *hot, const struct lookup *lookup)
{
    return LIKELY(lookup->epoch == hot->epoch + 1) && LIKELY(!record_is_dead(lookup->hint));
}

/* True only if the key is absent. It looks at the index anew, since a put may have come between. */
STORE_INLINE bool store_surely_lacks(const struct store_hot *hot, const struct lookup *lookup)
{
    const struct index_bucket *bucket = store_bucket_of(hot, lookup->hash);

    return bucket_match(bucket, bucket_tag(lookup->hash)) == 0 && bucket_link(bucket) == 0;
}

STORE_INLINE bool store_is_past(const struct store *store, uint64_t expires_at_ms)
{
    return expires_at_ms - 1 < ((const struct store_hot *)store)->now_ms;
}

STORE_INLINE void store_count_hit(const struct store_hot *hot, uint8_t *record)
{
    if (hot->evict && (load_u16(record) & RECORD_HITS) != RECORD_HITS)
        store_u16(record, (uint16_t)(load_u16(record) + RECORD_HIT));
}

/* Leaves *item alone unless the record is this key's, and is not past its time. */
STORE_INLINE bool store_read_if_current(const struct store *store, uint8_t *record,
                                        struct record_form form, struct bytes key,
                                        struct item *item)
{
    struct item found = record_read_small(record, form);

    if (!store_record_has_key(record, form, key) ||
        (record_head_has(form.head, RECORD_WITH_EXPIRY) &&
         UNLIKELY(store_is_past(store, found.expires_at_ms))))
        return false;
    found.record = record;
    *item = found;
    return true;
}

/* The general calls get a copy of the item, so that the caller's can stay in registers. */
STORE_INLINE bool store_peek(struct store *store, const struct lookup *lookup, struct item *item)
{
    const struct store_hot *hot = (const struct store_hot *)store;
    uint8_t *record = lookup->hint;
    struct item found;

    if (UNLIKELY(lookup->epoch != hot->epoch + 1)) {
        if (store_surely_lacks(hot, lookup))
            return false;
    } else if (!(load_u16(record) & (RECORD_DEAD | RECORD_LONG))) {
        if (store_read_if_current(store, record, record_short_form(record), lookup->key, item))
            return true;
    } else if (LIKELY(!(load_u16(record) & (RECORD_DEAD | RECORD_IS_LARGE)))) {
        if (store_read_if_current(store, record, record_long_form(record), lookup->key, item))
            return true;
    }
    if (!store_peek_any(store, lookup, &found))
        return false;
    *item = found;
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

/*
 * Whether a small value can replace the record with no change to any account. A segment knows a
 * time before which none of its records expires, and a later expiry leaves that true.
 */
STORE_INLINE bool store_keeps_form(const struct store *store, const uint8_t *record,
                                   struct record_form form, const struct item *item)
{
    struct record_form wanted = record_form_for(form.key_size, item);
    uint64_t old_expiry_ms = record_expiry_ms(record);

    return wanted.head == form.head && wanted.value_size == form.value_size &&
           item->expires_at_ms >= old_expiry_ms && !store_is_past(store, old_expiry_ms);
}

STORE_INLINE enum status store_put(struct store *store, const struct lookup *lookup,
                                   struct store_rules rules, struct item *item)
{
    struct store_hot *hot = (struct store_hot *)store;
    uint8_t *record = lookup->hint;

    if (LIKELY(rules.bits == 0 && !item->extent) && store_hint_is_a_record(hot, lookup)) {
        struct record_form form = record_form_of(record);

        if (store_keeps_form(store, record, form, item) &&
            store_record_has_key(record, form, lookup->key)) {
            uint8_t *value = record + form.key_at + form.key_size;

            item->version = hot->next_version++;
            store_count_hit(hot, record);
            record_write_fields(record, form, item);
            copy_small(value, item->value, item->size);
            item->value = value;
            return STATUS_OK;
        }
    }

    struct item stored;
    item_copy(&stored, item);
    enum status status = store_put_any(store, lookup, rules, &stored);
    if (status == STATUS_OK)
        item_copy(item, &stored);
    return status;
}
