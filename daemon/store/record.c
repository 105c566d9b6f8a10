#include "daemon/store/record.h"

#include "daemon/store/extent.h"

enum { SHORT_MAX_VALUE = STORE_HEAD_SHORT_VALUE >> STORE_HEAD_VALUE_SHIFT };

static uint32_t head_for(struct bytes key, const struct item *item)
{
    uint32_t key_bits = (uint32_t)key.size - 1;
    uint32_t options = (item->expires_at_ms ? RECORD_WITH_EXPIRY : 0U) |
                       (item->flags || item->marks ? RECORD_WITH_FLAGS : 0U) |
                       (item->extent ? RECORD_IS_LARGE : 0U);

    if (!options && key_bits <= STORE_HEAD_SHORT_KEY && item->size <= SHORT_MAX_VALUE)
        return item->size << STORE_HEAD_VALUE_SHIFT | key_bits;
    return STORE_HEAD_LONG | options | key_bits;
}

static struct bytes value_for(const struct item *item)
{
    return item->extent ? bytes_of(&item->extent, sizeof(void *))
                        : bytes_of(item->value, item->size);
}

uint32_t record_size_for(struct bytes key, const struct item *item)
{
    size_t size = record_header_size(head_for(key, item)) + key.size + value_for(item).size;

    return (uint32_t)ROUND_UP(size, 2);
}

void record_write(uint8_t *record, struct bytes key, const struct item *item)
{
    uint32_t head = head_for(key, item);
    uint8_t *key_at = record + record_header_size(head);
    struct bytes value = value_for(item);

    if (value.size > 0)
        memmove(key_at + key.size, value.data, value.size);
    memmove(key_at, key.data, key.size);
    store_u16(record, (uint16_t)head);
    store_u64(record + STORE_VERSION_AT, item->version);
    if (head & STORE_HEAD_LONG)
        store_u16(record + STORE_SHORT_HEADER, (uint16_t)value.size);
    if (record_head_has(head, RECORD_WITH_EXPIRY))
        store_u64(record + RECORD_LONG_HEADER, item->expires_at_ms);
    if (record_head_has(head, RECORD_WITH_FLAGS)) {
        store_u32(key_at - RECORD_FLAGS_SIZE, item->flags);
        key_at[-1] = item->marks;
    }
}

void record_read(const uint8_t *record, struct item *item)
{
    struct bytes value = record_value(record);
    struct extent *extent = record_extent(record);

    *item = (struct item){.value = extent ? NULL : value.data,
                          .extent = extent,
                          .size = extent ? extent->size : (uint32_t)value.size,
                          .version = record_version(record),
                          .expires_at_ms = record_expiry_ms(record)};
    if (record_head_has(load_u16(record), RECORD_WITH_FLAGS)) {
        const uint8_t *key_at = record_key(record).data;

        item->flags = load_u32(key_at - RECORD_FLAGS_SIZE);
        item->marks = key_at[-1];
    }
}
