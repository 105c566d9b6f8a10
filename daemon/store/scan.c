/*
 * A scan goes through the keys in the order of their hashes read backwards. Each bucket is one
 * range of that order at any size of the index, and a cursor is just a place in it. The clients
 * of a managed cluster work that place out too, with listing_place().
 */
#include "daemon/store/private.h"

struct placed_record {
    uint64_t place;
    const uint8_t *record;
};

/* The first place in the next bucket, which is 0 after the last. */
static uint64_t next_bucket_place(const struct store_hot *hot, uint64_t place)
{
    uint64_t twin = (reverse_bits(place) & hot->mask) | ((hot->mask >> 1) + 1);
    uint64_t mask = twin < hot->buckets ? hot->mask : hot->mask >> 1;

    return (place | ~reverse_bits(mask)) + 1;
}

static const struct index_bucket *bucket_at_place(const struct store *store, uint64_t place)
{
    return store_bucket_of(&store->hot, reverse_bits(place));
}

static bool is_empty(const struct index_bucket *bucket)
{
    return bucket_match(bucket, 0) == (1U << BUCKET_SLOTS) - 1 && bucket_link(bucket) == 0;
}

static void prefetch_records(const struct store *store, const struct index_bucket *bucket)
{
    struct slot_entry entries[CHAIN_MAX_KEYS];
    uint32_t count = index_list(store, bucket, entries);

    for (uint32_t i = 0; i < count; i++)
        store_prefetch_lines(store_record_at(&store->hot, entries[i].reference));
}

static uint32_t sort_bucket(const struct store *store, const struct index_bucket *bucket,
                            uint64_t from, struct placed_record *sorted)
{
    struct slot_entry entries[CHAIN_MAX_KEYS];
    uint32_t listed = index_list(store, bucket, entries);
    uint32_t count = 0;

    for (uint32_t i = 0; i < listed; i++) {
        const uint8_t *record = store_record_at(&store->hot, entries[i].reference);
        uint64_t place = reverse_bits(store_hash(&store->hot, record_key(record)));

        if (place < from || has_expired(store, record_expiry_ms(record)))
            continue;
        uint32_t at = count++;
        for (; at > 0 && sorted[at - 1].place > place; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = (struct placed_record){place, record};
    }
    return count;
}

bool store_scan(struct store *store, uint64_t *cursor, uint32_t buckets, store_visitor *visit,
                void *context)
{
    struct placed_record sorted[CHAIN_MAX_KEYS];
    uint64_t next = next_bucket_place(&store->hot, *cursor);
    const struct index_bucket *bucket = bucket_at_place(store, *cursor);
    const struct index_bucket *second = bucket_at_place(store, next);

    for (; buckets > 0; buckets--) {
        uint64_t after_next = next_bucket_place(&store->hot, next);
        const struct index_bucket *third = bucket_at_place(store, after_next);

        __builtin_prefetch(third);
        if (!is_empty(second))
            prefetch_records(store, second);
        uint32_t count = is_empty(bucket) ? 0 : sort_bucket(store, bucket, *cursor, sorted);
        for (uint32_t i = 0; i < count; i++) {
            struct item item = record_read(sorted[i].record, record_form_of(sorted[i].record));

            if (!visit(context, record_key(sorted[i].record), &item)) {
                *cursor = sorted[i].place;
                return true;
            }
        }
        *cursor = next;
        if (next == 0)
            return false;
        next = after_next;
        bucket = second;
        second = third;
    }
    return true;
}
