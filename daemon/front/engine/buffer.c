#include "daemon/front/engine/buffer_private.h"

#include <stdlib.h>

#include "daemon/serve/server.h"

enum { MAX_SPARE = 1 << 20 }; /* the most that a buffer grows beyond what was asked */

static uint8_t *allocate(struct front_budget *budget, size_t size)
{
    if (atomic_fetch_add(&budget->used, size) + size <= budget->limit &&
        server_charge(budget->server, size)) {
        uint8_t *data = malloc(size);

        if (data)
            return data;
        server_refund(budget->server, size);
    }
    budget->used -= size;
    return NULL;
}

/* An input that is the only grown one may take more, so that the largest value can be stored. */
static uint8_t *allocate_for(const struct front_buffer *buffer, size_t size)
{
    struct front_budget *budget = buffer->budget;

    if (!buffer->is_input)
        return allocate(budget, size);

    size_t own = front_buffer_is_grown(buffer) ? buffer->capacity : 0;
    size_t others = atomic_fetch_add(&budget->used_by_inputs, size) - own;
    uint8_t *data =
        others == 0 || others + size <= budget->limit / 4 * 3 ? allocate(budget, size) : NULL;
    if (!data)
        budget->used_by_inputs -= size;
    return data;
}

static void move_to(struct front_buffer *buffer, uint8_t *data, size_t capacity)
{
    struct bytes contents = front_buffer_contents(buffer);

    ASSERT(contents.size <= capacity);
    memmove(data, contents.data, contents.size);
    if (data != buffer->data && front_buffer_is_grown(buffer)) {
        free(buffer->data);
        server_refund(buffer->budget->server, buffer->capacity);
        buffer->budget->used -= buffer->capacity;
        if (buffer->is_input)
            buffer->budget->used_by_inputs -= buffer->capacity;
    }
    buffer->data = data;
    buffer->capacity = capacity;
    buffer->start = 0;
    buffer->end = contents.size;
}

void front_buffer_init(struct front_buffer *buffer, uint8_t base[FRONT_BUFFER_BASE],
                       struct front_budget *budget)
{
    *buffer = (struct front_buffer){.capacity = FRONT_BUFFER_BASE, .budget = budget};
    buffer->data = buffer->base = base;
}

void front_buffer_close(struct front_buffer *buffer)
{
    front_buffer_take(buffer, front_buffer_size(buffer));
    front_buffer_trim(buffer);
}

void front_buffer_trim(struct front_buffer *buffer)
{
    if (front_buffer_is_grown(buffer) && front_buffer_size(buffer) <= FRONT_BUFFER_BASE)
        move_to(buffer, buffer->base, FRONT_BUFFER_BASE);
}

bool front_buffer_make_room(struct front_buffer *buffer, size_t room)
{
    size_t needed = front_buffer_size(buffer) + room;

    if (needed <= buffer->capacity) {
        move_to(buffer, buffer->data, buffer->capacity);
        return true;
    }

    size_t capacity = needed + MIN(buffer->capacity, MAX_SPARE);
    uint8_t *data = allocate_for(buffer, capacity);
    if (!data) {
        capacity = needed;
        data = allocate_for(buffer, capacity);
    }
    if (!data)
        return false;
    move_to(buffer, data, capacity);
    return true;
}
