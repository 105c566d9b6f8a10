/* A queue of bytes that holds messages, each after its u16 size. Zeroed, it is empty. */
#pragma once

#include "proto/base/bytes.h"

/* Room for the refusal of a lane at every worker. */
enum { SPOOL_MAX_SIZE = 256 << 10 };

struct spool {
    uint8_t *data;
    size_t start;
    size_t end;
    size_t capacity;
};

static inline size_t spool_size(const struct spool *spool)
{
    return spool->end - spool->start;
}

/* Both return false, and add nothing, at the bound or if memory runs out. */
bool spool_add_bytes(struct spool *spool, struct bytes bytes);
bool spool_add_message(struct spool *spool, struct bytes message);

/* Up to `most` bytes from an offset, which stay in the spool. */
struct bytes spool_peek(const struct spool *spool, size_t offset, size_t most);

/* What these take, or that shows, is valid until something is added. */
struct bytes spool_take_bytes(struct spool *spool, size_t most);
bool spool_take_message(struct spool *spool, struct bytes *message);

void spool_free(struct spool *spool);
