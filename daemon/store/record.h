/*
 * A record in the log. Its size is even, and it starts with a 16-bit head:
 *
 *   short  head (hits, value size, key size), version, key, value
 *   long   head (hits, options, key size), version, value size, [expiry], [flags, marks],
 *          key, value
 *   dead   head (its own size), then anything
 *
 * The value of a large record is a pointer to its extent, or in a stub the size, place and checksum
 * of a value on disk. A record that has shrunk is followed by its slack: a dead record that never
 * had a key, and into which it may grow again.
 */
#pragma once

#include "daemon/store/item.h"

enum {
    RECORD_HIT = 1 << 12,
    RECORD_HITS = 3 * RECORD_HIT,
    RECORD_LONG = 1 << 14,
    RECORD_DEAD = 1 << 15,

    RECORD_SHORT_KEY = 0x1f,
    RECORD_SHORT_VALUE_SHIFT = 5,
    RECORD_SHORT_MAX_VALUE = 0x7f,

    RECORD_LONG_KEY = 0x1ff,
    RECORD_WITH_EXPIRY = 1 << 9,
    RECORD_WITH_FLAGS = 1 << 10,
    RECORD_IS_LARGE = 1 << 11,

    RECORD_SLACK = RECORD_DEAD | 1 << 14
};

enum {
    RECORD_MAX_KEY = RECORD_LONG_KEY + 1,
    RECORD_HEAD_SIZE = 2,
    RECORD_VERSION_AT = RECORD_HEAD_SIZE,
    RECORD_SHORT_HEADER = RECORD_VERSION_AT + 8,
    RECORD_LONG_HEADER = RECORD_SHORT_HEADER + 2,
    RECORD_EXPIRY_SIZE = 8,
    RECORD_FLAGS_SIZE = 5,
    RECORD_MOST_BEFORE_VALUE =
        RECORD_LONG_HEADER + RECORD_EXPIRY_SIZE + RECORD_FLAGS_SIZE + RECORD_MAX_KEY
};

enum { STUB_VALUE_SIZE_AT = 0, STUB_PLACE_AT = 4, STUB_CHECKSUM_AT = 12, STUB_SIZE = 20 };

/* Where the parts of a live record lie. */
struct record_form {
    uint32_t head; /* with no hits */
    uint32_t key_at;
    uint32_t key_size;
    uint32_t value_size; /* for a large record, the size of the pointer, or STUB_SIZE */
};

STORE_INLINE bool record_head_has(uint32_t head, uint32_t option)
{
    return (head & (RECORD_LONG | option)) == (RECORD_LONG | option);
}

STORE_INLINE uint32_t record_long_header_size(uint32_t head)
{
    return RECORD_LONG_HEADER + (head & RECORD_WITH_EXPIRY ? RECORD_EXPIRY_SIZE : 0U) +
           (head & RECORD_WITH_FLAGS ? RECORD_FLAGS_SIZE : 0U);
}

STORE_INLINE struct record_form record_short_form(const uint8_t *record)
{
    uint32_t head = load_u16(record) & (RECORD_HIT - 1);

    return (struct record_form){head, RECORD_SHORT_HEADER, (head & RECORD_SHORT_KEY) + 1,
                                head >> RECORD_SHORT_VALUE_SHIFT};
}

STORE_INLINE struct record_form record_long_form(const uint8_t *record)
{
    uint32_t head = (load_u16(record) & (RECORD_HIT - 1)) | RECORD_LONG;

    return (struct record_form){head, record_long_header_size(head), (head & RECORD_LONG_KEY) + 1,
                                load_u16(record + RECORD_SHORT_HEADER)};
}

STORE_INLINE struct record_form record_form_of(const uint8_t *record)
{
    return load_u16(record) & RECORD_LONG ? record_long_form(record) : record_short_form(record);
}

/* The key has 1 to RECORD_MAX_KEY bytes. */
STORE_INLINE struct record_form record_form_for(size_t key_size, const struct item *item)
{
    uint32_t key_bits = (uint32_t)key_size - 1;
    uint32_t head = RECORD_LONG | (item->expires_at_ms ? RECORD_WITH_EXPIRY : 0U) |
                    (item->flags || item->marks ? RECORD_WITH_FLAGS : 0U) |
                    (item->extent || item->on_disk ? RECORD_IS_LARGE : 0U) | key_bits;

    if (head <= (RECORD_LONG | RECORD_SHORT_KEY) && item->size <= RECORD_SHORT_MAX_VALUE)
        return (struct record_form){item->size << RECORD_SHORT_VALUE_SHIFT | key_bits,
                                    RECORD_SHORT_HEADER, key_bits + 1, item->size};
    return (struct record_form){head, record_long_header_size(head), key_bits + 1,
                                item->extent    ? (uint32_t)sizeof(void *)
                                : item->on_disk ? (uint32_t)STUB_SIZE
                                                : item->size};
}

STORE_INLINE uint32_t record_form_size(struct record_form form)
{
    return ROUND_UP(form.key_at + form.key_size + form.value_size, 2);
}

STORE_INLINE bool record_is_dead(const uint8_t *record)
{
    return load_u16(record) & RECORD_DEAD;
}

/* The size of the record if it is slack, else 0. */
STORE_INLINE uint32_t record_slack_size(const uint8_t *record)
{
    uint32_t head = load_u16(record);

    return head >= RECORD_SLACK ? head - RECORD_SLACK : 0;
}

STORE_INLINE uint32_t record_size(const uint8_t *record)
{
    return record_is_dead(record) ? load_u16(record) & ~(uint32_t)RECORD_SLACK
                                  : record_form_size(record_form_of(record));
}

STORE_INLINE uint32_t record_hits(const uint8_t *record)
{
    return (uint32_t)(load_u16(record) & RECORD_HITS) / RECORD_HIT;
}

STORE_INLINE void record_set_hits(uint8_t *record, uint32_t hits)
{
    store_u16(record, (uint16_t)((load_u16(record) & ~(uint32_t)RECORD_HITS) | hits * RECORD_HIT));
}

STORE_INLINE struct bytes record_key(const uint8_t *record)
{
    struct record_form form = record_form_of(record);

    return bytes_of(record + form.key_at, form.key_size);
}

STORE_INLINE uint64_t record_version(const uint8_t *record)
{
    return load_u64(record + RECORD_VERSION_AT);
}

/* 0 for never. */
STORE_INLINE uint64_t record_expiry_ms(const uint8_t *record)
{
    return record_head_has(load_u16(record), RECORD_WITH_EXPIRY)
               ? load_u64(record + RECORD_LONG_HEADER)
               : 0;
}

/* NULL unless the record is large, and is no stub. */
STORE_INLINE struct extent *record_extent(const uint8_t *record, struct record_form form)
{
    void *extent = NULL;

    if (record_head_has(form.head, RECORD_IS_LARGE) && form.value_size != STUB_SIZE)
        memcpy((void *)&extent, record + form.key_at + form.key_size, sizeof extent);
    return extent;
}

/* Reads all but a large record's extent and size. */
STORE_INLINE struct item record_read_small(const uint8_t *record, struct record_form form)
{
    struct item item = {.value = record + form.key_at + form.key_size,
                        .size = form.value_size,
                        .version = record_version(record)};

    if (record_head_has(form.head, RECORD_WITH_EXPIRY))
        item.expires_at_ms = load_u64(record + RECORD_LONG_HEADER);
    if (record_head_has(form.head, RECORD_WITH_FLAGS)) {
        item.flags = load_u32(record + form.key_at - RECORD_FLAGS_SIZE);
        item.marks = record[form.key_at - 1];
    }
    return item;
}

/* Writes what lies between the head and the key. */
STORE_INLINE void record_write_fields(uint8_t *record, struct record_form form,
                                      const struct item *item)
{
    store_u64(record + RECORD_VERSION_AT, item->version);
    if (!(form.head & RECORD_LONG))
        return;
    store_u16(record + RECORD_SHORT_HEADER, (uint16_t)form.value_size);
    if (form.head & RECORD_WITH_EXPIRY)
        store_u64(record + RECORD_LONG_HEADER, item->expires_at_ms);
    if (form.head & RECORD_WITH_FLAGS) {
        store_u32(record + form.key_at - RECORD_FLAGS_SIZE, item->flags);
        record[form.key_at - 1] = item->marks;
    }
}

/* Points the item at the value as stored. Until then its value may lie in the same record. */
STORE_INLINE void record_write(uint8_t *record, struct record_form form, uint32_t hits,
                               struct bytes key, struct item *item)
{
    uint8_t *value = record + form.key_at + form.key_size;

    if (UNLIKELY(item->extent))
        memcpy(value, (const void *)&item->extent, sizeof(void *));
    else if (UNLIKELY((uintptr_t)item->value - (uintptr_t)record <= RECORD_MOST_BEFORE_VALUE))
        memmove(value, item->value, form.value_size);
    else
        copy_small(value, item->value, form.value_size);
    copy_small(record + form.key_at, key.data, key.size);
    store_u16(record, (uint16_t)(form.head | hits * RECORD_HIT));
    record_write_fields(record, form, item);
    item->value = item->extent ? NULL : value;
}
