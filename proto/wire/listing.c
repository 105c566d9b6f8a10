#include "proto/wire/listing.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

void listing_slots_encode(struct encoder *out, const struct slot_set *slots)
{
    for (size_t i = 0; i < COUNT_OF(slots->words); i++)
        encode_u64(out, slots->words[i]);
}

void listing_slots_decode(struct decoder *in, struct slot_set *slots)
{
    for (size_t i = 0; i < COUNT_OF(slots->words); i++)
        slots->words[i] = decode_u64(in);
}

void listing_head_encode(struct encoder *out, const struct listing_head *head)
{
    encode_u64(out, head->seed);
    encode_u32(out, head->workers);
    encode_u32(out, head->epoch);
    encode_u8(out, head->has_holes);
    listing_slots_encode(out, &head->slots);
}

void listing_head_decode(struct decoder *in, struct listing_head *head)
{
    head->seed = decode_u64(in);
    head->workers = decode_u32(in);
    head->epoch = decode_u32(in);
    head->has_holes = decode_u8(in) != 0;
    listing_slots_decode(in, &head->slots);
}

uint64_t listing_place(struct bytes key, uint64_t seed)
{
    return reverse_bits(XXH3_64bits_withSeed(key.data, key.size, seed));
}
