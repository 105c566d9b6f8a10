/*
 * A scan goes through the keys in the order of their hashes read backwards. Each bucket is one
 * range of that order at any size of the index, and a cursor is just a place in it.
 */
#include "daemon/store/private.h"

struct placed_record {
    uint64_t place;
    const uint8_t *record;
};

static uint64_t reverse_bits(uint64_t n)
{
    n = (n & 0x5555555555555555) << 1 | (n >> 1 & 0x5555555555555555);
    n = (n & 0x3333333333333333) << 2 | (n >> 2 & 0x3333333333333333);
    n = (n & 0x0f0f0f0f0f0f0f0f) << 4 | (n >> 4 & 0x0f0f0f0f0f0f0f0f);
    return __builtin_bswap64(n);
}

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

/* Prefetches the records of the next bucket, and the bucket after that. */
static void look_ahead(const struct store *store, uint64_t next)
{
    struct slot_entry entries[CHAIN_MAX_KEYS];
    uint32_t count = index_list(store, bucket_at_place(store, next), entries);

    for (uint32_t i = 0; i < count; i++)
        store_prefetch_lines(store_record_at(&store->hot, entries[i].reference));
    __builtin_prefetch(bucket_at_place(store, next_bucket_place(&store->hot, next)));
}

static uint32_t sort_bucket(const struct store *store, uint64_t from, struct placed_record *sorted)
{
    struct slot_entry entries[CHAIN_MAX_KEYS];
    uint32_t listed = index_list(store, bucket_at_place(store, from), entries);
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

    for (; buckets > 0; buckets--) {
        uint64_t next = next_bucket_place(&store->hot, *cursor);

        look_ahead(store, next);
        uint32_t count = sort_bucket(store, *cursor, sorted);
        for (uint32_t i = 0; i < count; i++) {
            struct item item;

            record_read(sorted[i].record, &item);
            if (!visit(context, record_key(sorted[i].record), &item)) {
                *cursor = sorted[i].place;
                return true;
            }
        }
        *cursor = next;
        if (next == 0)
            return false;
    }
    return true;
}
