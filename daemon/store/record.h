/*
 * A record in the log. Its size is even, and it starts with a 16-bit head:
 *
 *   short  head (hits, value size, key size), version, key, value
 *   long   head (hits, options, key size), version, value size, [expiry], [flags, marks],
 *          key, value
 *   dead   head (its own size), then anything
 *
 * The value of a large record is a pointer to its extent.
 */
#pragma once

#include "daemon/store/store.h"

enum {
    RECORD_LONG_KEY = 0x1ff,
    RECORD_WITH_EXPIRY = 1 << 9,
    RECORD_WITH_FLAGS = 1 << 10,
    RECORD_IS_LARGE = 1 << 11,
    RECORD_MAX_KEY = RECORD_LONG_KEY + 1,
    RECORD_LONG_HEADER = STORE_SHORT_HEADER + 2,
    RECORD_EXPIRY_SIZE = 8,
    RECORD_FLAGS_SIZE = 5
};

static inline bool record_is_dead(const uint8_t *record)
{
    return load_u16(record) & STORE_HEAD_DEAD;
}

static inline void record_set_dead(uint8_t *record, uint32_t size)
{
    store_u16(record, (uint16_t)(STORE_HEAD_DEAD | size));
}

static inline uint32_t record_hits(const uint8_t *record)
{
    return (uint32_t)(load_u16(record) & STORE_HEAD_HITS) / STORE_HEAD_HIT;
}

static inline void record_set_hits(uint8_t *record, uint32_t hits)
{
    store_u16(record,
              (uint16_t)((load_u16(record) & ~(uint32_t)STORE_HEAD_HITS) | hits * STORE_HEAD_HIT));
}

static inline bool record_head_has(uint32_t head, uint32_t option)
{
    return (head & STORE_HEAD_LONG) && (head & option);
}

static inline uint32_t record_header_size(uint32_t head)
{
    if (!(head & STORE_HEAD_LONG))
        return STORE_SHORT_HEADER;
    return RECORD_LONG_HEADER + (head & RECORD_WITH_EXPIRY ? RECORD_EXPIRY_SIZE : 0U) +
           (head & RECORD_WITH_FLAGS ? RECORD_FLAGS_SIZE : 0U);
}

static inline struct bytes record_key(const uint8_t *record)
{
    uint32_t head = load_u16(record);
    uint32_t mask = head & STORE_HEAD_LONG ? RECORD_LONG_KEY : STORE_HEAD_SHORT_KEY;

    return bytes_of(record + record_header_size(head), (head & mask) + 1);
}

static inline struct bytes record_value(const uint8_t *record)
{
    struct bytes key = record_key(record);

    return bytes_of(key.data + key.size, load_u16(record) & STORE_HEAD_LONG
                                             ? load_u16(record + STORE_SHORT_HEADER)
                                             : store_short_value_size(record));
}

static inline uint32_t record_size(const uint8_t *record)
{
    if (record_is_dead(record))
        return load_u16(record) & ~(uint32_t)STORE_HEAD_DEAD;
    struct bytes value = record_value(record);
    return ROUND_UP((uint32_t)(value.data + value.size - record), 2);
}

static inline uint64_t record_version(const uint8_t *record)
{
    return load_u64(record + STORE_VERSION_AT);
}

/* 0 for never. */
static inline uint64_t record_expiry_ms(const uint8_t *record)
{
    return record_head_has(load_u16(record), RECORD_WITH_EXPIRY)
               ? load_u64(record + RECORD_LONG_HEADER)
               : 0;
}

static inline struct extent *record_extent(const uint8_t *record)
{
    void *extent = NULL;

    if (record_head_has(load_u16(record), RECORD_IS_LARGE))
        memcpy(&extent, record_value(record).data, sizeof extent);
    return extent;
}

void record_read(const uint8_t *record, struct item *item);

uint32_t record_size_for(struct bytes key, const struct item *item);

/* Writes a record with no hits. The item's value may lie in the record that this replaces. */
void record_write(uint8_t *record, struct bytes key, const struct item *item);
