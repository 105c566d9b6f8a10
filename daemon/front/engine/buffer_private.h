/*
 * A connection's input or output. It starts in fixed memory that is charged with the connection,
 * and grows out of a budget that all connections share. Inputs leave a quarter of that to outputs,
 * so that writes which wait for the disk cannot keep reads from being answered.
 *
 * Threads: one at a time may use a buffer. Any may use the budget.
 */
#pragma once

#include <stdatomic.h>

#include "daemon/base/assert.h"

enum { FRONT_BUFFER_BASE = 32 << 10 };

struct server;

struct front_budget {
    struct server *server;
    _Atomic size_t limit; /* the part of sessions.memory that grown buffers may take */
    _Atomic size_t used;
    _Atomic size_t used_by_inputs;
};

struct front_buffer {
    uint8_t *data;
    size_t start; /* the contents lie between these two */
    size_t end;
    size_t capacity;
    uint8_t *base;
    struct front_budget *budget;
    bool is_input;
};

void front_buffer_init(struct front_buffer *buffer, uint8_t base[FRONT_BUFFER_BASE],
                       struct front_budget *budget);

/* Drops the contents, and returns what the buffer took from the budget. */
void front_buffer_close(struct front_buffer *buffer);

/* Returns to the fixed memory, if the contents fit there. */
void front_buffer_trim(struct front_buffer *buffer);

/* The part of front_buffer_reserve() that moves or grows the buffer. */
bool front_buffer_make_room(struct front_buffer *buffer, size_t room);

/* Makes room after the contents, which may move. False if the budget does not allow it now. */
static inline bool front_buffer_reserve(struct front_buffer *buffer, size_t room)
{
    return LIKELY(buffer->capacity - buffer->end >= room) || front_buffer_make_room(buffer, room);
}

static inline size_t front_buffer_size(const struct front_buffer *buffer)
{
    return buffer->end - buffer->start;
}

static inline struct bytes front_buffer_contents(const struct front_buffer *buffer)
{
    return bytes_of(buffer->data + buffer->start, front_buffer_size(buffer));
}

static inline bool front_buffer_is_grown(const struct front_buffer *buffer)
{
    return buffer->data != buffer->base;
}

/* Where the room starts. Write there, and then commit what was written. */
static inline uint8_t *front_buffer_room(const struct front_buffer *buffer)
{
    return buffer->data + buffer->end;
}

static inline void front_buffer_commit(struct front_buffer *buffer, const uint8_t *end)
{
    ASSERT_CHECKED(end >= buffer->data + buffer->start && end <= buffer->data + buffer->capacity);
    buffer->end = (size_t)(end - buffer->data);
}

/* The bytes taken stay where they are until the buffer is next written to. */
static inline void front_buffer_take(struct front_buffer *buffer, size_t size)
{
    ASSERT_CHECKED(size <= front_buffer_size(buffer));
    buffer->start += size;
    if (buffer->start == buffer->end)
        buffer->start = buffer->end = 0;
}
