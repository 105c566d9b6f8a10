#include "proto/link/verbs/spool.h"

#include <stdlib.h>

enum { PREFIX_SIZE = 2, GROWTH_UNIT = 512 };

static bool make_room(struct spool *spool, size_t more)
{
    size_t size = spool_size(spool);

    if (spool->capacity - spool->end >= more)
        return true;
    if (size + more > SPOOL_MAX_SIZE)
        return false;
    if (size > 0)
        memmove(spool->data, spool->data + spool->start, size);
    spool->start = 0;
    spool->end = size;
    if (spool->capacity - size >= more)
        return true;

    size_t capacity = ROUND_UP(size + more, GROWTH_UNIT);
    uint8_t *data = realloc(spool->data, capacity);

    if (!data)
        return false;
    spool->data = data;
    spool->capacity = capacity;
    return true;
}

bool spool_add_bytes(struct spool *spool, struct bytes bytes)
{
    if (bytes.size == 0)
        return true;
    if (!make_room(spool, bytes.size))
        return false;
    memcpy(spool->data + spool->end, bytes.data, bytes.size);
    spool->end += bytes.size;
    return true;
}

bool spool_add_message(struct spool *spool, struct bytes message)
{
    uint8_t prefix[PREFIX_SIZE];

    store_u16(prefix, (uint16_t)message.size);
    return message.size <= UINT16_MAX && make_room(spool, sizeof prefix + message.size) &&
           spool_add_bytes(spool, bytes_of(prefix, sizeof prefix)) &&
           spool_add_bytes(spool, message);
}

struct bytes spool_peek(const struct spool *spool, size_t offset, size_t most)
{
    size_t size = MIN(most, spool_size(spool) - offset);

    return bytes_of(size > 0 ? spool->data + spool->start + offset : NULL, size);
}

struct bytes spool_take_bytes(struct spool *spool, size_t most)
{
    struct bytes taken = spool_peek(spool, 0, most);

    spool->start += taken.size;
    return taken;
}

bool spool_take_message(struct spool *spool, struct bytes *message)
{
    if (spool_size(spool) < PREFIX_SIZE)
        return false;
    size_t size = load_u16(spool->data + spool->start);

    if (spool_size(spool) - PREFIX_SIZE < size)
        return false;
    spool->start += PREFIX_SIZE;
    *message = spool_take_bytes(spool, size);
    return true;
}

void spool_free(struct spool *spool)
{
    free(spool->data);
    *spool = (struct spool){0};
}
